"""The floor: each workload hand-written with the standard library."""

import asyncio

from bench.peers.workloads import Run


def fanout(n: int) -> Run:
    async def worker(x: int) -> int:
        await asyncio.sleep(0)
        return x + 1

    async def run() -> int:
        return sum(await asyncio.gather(*(worker(0) for _ in range(n))))

    return run


fanout_map = fanout
