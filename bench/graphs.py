"""Time Plait beside its best rival on each workload, and hold the ratio against the target.

    python -m bench.graphs [GLOB ...]

Every figure comes from a fresh process, is the best of several checked runs, and has the garbage collector on.
The rival "asyncio" is the same work written by hand: the floor.
"""

import argparse
import asyncio
import gc
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from bench.peers.workloads import TELEMETRY_OFF

Figures = dict[str, float]


class Target(NamedTuple):
    name: str
    workload: str  # a builder of bench.peers
    size: int
    figure: str
    rival: str  # "peer", or "peer.builder" where the peer's best builder has another name
    ratio: float  # rival's figure / Plait's must reach this


TARGETS = [
    Target("graph/chain-100", "chain", 100, "cpu_us", "burr", 15),
    Target("graph/chain-1000", "chain", 1000, "cpu_us", "burr", 15),
    Target("graph/loop", "loop", 1000, "cpu_us", "burr", 15),
    Target("graph/fanout-100", "fanout", 100, "cpu_us", "haystack", 8),
    Target("graph/fanout-1000", "fanout", 1000, "cpu_us", "asyncio", 0.6),
    Target("graph/map-1000", "fanout_map", 1000, "cpu_us", "asyncio", 0.6),
    Target("graph/stream", "stream", 0, "cpu_us", "burr", 4),
    Target("graph/stream-5-stages", "stream", 5, "cpu_us", "langgraph.stream_lcel", 15),
    Target("graph/trickle-5-stages", "trickle", 5, "cpu_us", "langgraph.stream_lcel", 4),
    Target("graph/5000-runs", "concurrent", 5000, "wall_s", "burr", 5),
    Target("graph/5000-runs-memory", "concurrent", 5000, "kb_per_run", "burr", 2),
    Target("graph/compile-1000", "compile", 1000, "cpu_us", "pydantic", 1),
    Target("durable/step-200", "durable", 200, "wall_us", "langgraph.durable_delta", 3),
    Target("durable/step-2000", "durable", 2000, "wall_us", "langgraph.durable_delta", 3),
    Target("durable/bytes-2000", "durable", 2000, "bytes", "langgraph.durable_delta", 2),
    Target("agent/turn", "agent", 10, "cpu_us", "haystack", 3),
    Target("def/sync-api", "chain_sync", 100, "wall_us", "burr", 2),
    Target("def/async-api", "chain_def", 100, "wall_us", "burr", 2),
]
CHUNKS = 10_000
SUSPEND = -1  # asyncio.sleep() with this gives up one turn of the loop and sets no timer
BUDGET_S = 0.7
ROUNDS = 2


async def timed(run: Callable[[], Any], expected: object, units: int) -> Figures:
    wall, cpu = time.perf_counter(), time.process_time()
    result = run()
    if inspect.isawaitable(result):
        result = await result
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if result != expected:
        raise AssertionError(f"wrong result: {str(result)[:80]}")
    return {"wall_us": wall * 1e6 / units, "cpu_us": cpu * 1e6 / units, "wall_s": wall}


async def best(once: Callable[[], Awaitable[Figures]]) -> Figures:
    gc.collect()
    deadline = time.perf_counter() + BUDGET_S
    samples = [await once()]
    while time.perf_counter() < deadline:
        samples.append(await once())
    return {key: min(sample[key] for sample in samples) for key in samples[0]}


def memory_kb(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])


async def measure(rival: str, workload: str, n: int) -> Figures:
    peer, _, builder = rival.partition(".")
    builder = builder or {"concurrent": "chain", "compile": "chain", "trickle": "stream"}.get(workload, workload)
    build = getattr(importlib.import_module(f"bench.peers.with_{peer}"), builder)
    match workload:
        case "stream" | "trickle":  # a trickle's source suspends before each chunk, as a model's does
            stream = build(CHUNKS, n, SUSPEND if workload == "trickle" else 0)
            expected = [str(i) + "+" * n for i in range(CHUNKS)]

            async def drain() -> list[str]:
                return [chunk async for chunk in stream()]

            return await best(lambda: timed(drain, expected, CHUNKS))
        case "durable":

            async def once() -> Figures:
                with tempfile.TemporaryDirectory() as folder:
                    figures = await timed(build(n, Path(folder)), n, n)
                    return figures | {"bytes": sum(file.stat().st_size for file in Path(folder).rglob("*"))}

            return await best(once)
        case "concurrent":  # five nodes of 50 ms each, so 0.25 s at best
            run = build(5, 0.05)
            await run()
            gc.collect()
            before = memory_kb("VmRSS")
            figures = await timed(lambda: asyncio.gather(*(run() for _ in range(n))), [5] * n, n)
            return figures | {"kb_per_run": (memory_kb("VmHWM") - before) / n}
        case "compile":
            return await best(lambda: timed(lambda: callable(build(n)), True, n))
        case "agent":
            run = build(n)
            return await best(lambda: timed(run, 2 * n, n + 1))
        case _:
            run = build(n)
            return await best(lambda: timed(run, n, n))


def in_new_process(rival: str, target: Target) -> float:
    command = [sys.executable, "-m", "bench.graphs", "--measure", rival, target.workload, str(target.size)]
    done = subprocess.run(command, env=os.environ | TELEMETRY_OFF, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{rival}: {done.stderr.strip().splitlines()[-1]}")
    return float(json.loads(done.stdout.splitlines()[-1])[target.figure])


def meets(target: Target) -> bool:
    try:
        pairs = [(in_new_process("plait", target), in_new_process(target.rival, target)) for _ in range(ROUNDS)]
    except RuntimeError as error:
        print(f"{target.name:24} {error}")
        return False
    ours, theirs = (min(column) for column in zip(*pairs, strict=True))
    met = theirs >= target.ratio * ours
    print(
        f"{target.name:24} {target.figure:10} plait {ours:<10.3g} {target.rival:24} {theirs:<10.3g}"
        f" ratio {theirs / ours:<7.3g} target {target.ratio:<4g} {'met' if met else 'SHORT'}",
        flush=True,
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--measure", nargs=3, metavar=("PEER", "WORKLOAD", "SIZE"), help="one figure, in process")
    args = parser.parse_args()
    if args.measure:
        rival, workload, size = args.measure
        print(json.dumps(asyncio.run(measure(rival, workload, int(size)))))
        return 0
    chosen = [target for target in TARGETS if any(fnmatch(target.name, glob) for glob in args.globs)]
    short = [target.name for target in chosen if not meets(target)]
    print(f"{len(chosen) - len(short)} of {len(chosen)} targets met", *short, sep="; ")
    return 1 if short or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
