"""What Temporal costs a run, and what more workers give it: `python -m bench.temporal`.

It starts a PostgreSQL, a Temporal server and workers of its own. The times are by the clock, so they need an idle
machine with two cores. The program fails if a target is missed.
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

from temporalio import activity, worker, workflow
from temporalio.client import Client

from plait import Chain, Context, Runnable
from plait.stores import PostgresStore, SQLiteStore, Store
from plait.temporal import TemporalRunnable, Worker
from tests.support.temporal import processes, servers

NODES = 100
ITEMS, ITEM_LAPS = 8, 15_000_000
RUNS = 100
CHUNKS = 20_000
CHAIN_TARGET, MAP_TARGET = 20, 1.6

Apps = dict[str, Runnable[Any, Any]]


async def add_one(number: int) -> int:
    return number + 1


@activity.defn
async def add_one_activity(number: int) -> int:
    return number + 1


@workflow.defn(sandboxed=False)
class OneActivityANode:
    @workflow.run
    async def run(self, nodes: int) -> int:
        number = 0
        for _ in range(nodes):
            limit = timedelta(seconds=10)
            number = await workflow.execute_activity(add_one_activity, number, start_to_close_timeout=limit)
        return number


def crunch(laps: int) -> int:
    return sum(lap * lap for lap in range(laps))


async def spread(job: tuple[str, list[int]], ctx: Context) -> list[int]:
    return await ctx.map(crunch, job[1], queue=job[0])


async def tokens(count: int) -> AsyncIterator[str]:
    for _ in range(count):
        yield "token "


def graphs(store: Store) -> Apps:
    chains: dict[str, Any] = {name: Chain(name=name) for name in ("one", "chain", "spread", "tokens")}
    for name, node in (("one", add_one), ("spread", spread), ("tokens", tokens)):
        chains[name] = chains[name].then(node)
    for index in range(NODES):
        chains["chain"] = chains["chain"].then(add_one, name=f"node{index}")
    return {name: chain.compile(store=store) for name, chain in chains.items()}


async def serve(url: str, address: str, *queues: str) -> None:
    """With queues, a worker that has one core's worth of placed work at a time. Without, one for all the runs."""
    targets = [*graphs(PostgresStore(url)).values(), crunch]
    ours = Worker(targets, address, queues=queues, concurrency=1) if queues else Worker(targets, address)
    client = await Client.connect(address)
    theirs = worker.Worker(client, task_queue="plain", workflows=[OneActivityANode], activities=[add_one_activity])
    async with ours:
        print("ready", flush=True)
        await (asyncio.Event().wait() if queues else theirs.run())


async def seconds(call: Callable[[], Awaitable[Any]], expected: Any, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        assert await call() == expected
        times.append(time.perf_counter() - began)
    return median(times)


async def first_chunk(app: Runnable[int, str]) -> float:
    began = time.perf_counter()
    return [time.perf_counter() - began async for _ in app.stream(1)][0]  # noqa: RUF015 (it must be read to its end)


async def costs(name: str, apps: Apps) -> None:
    async def many() -> list[int]:
        return await asyncio.gather(*(apps["one"].invoke(0) for _ in range(RUNS)))

    async def stream() -> int:
        return len([chunk async for chunk in apps["tokens"].stream(CHUNKS)])

    call = await seconds(partial(apps["one"].invoke, 0), 1, 11)
    node = (await seconds(partial(apps["chain"].invoke, 0), NODES, 5) - call) / (NODES - 1)
    first = median([await first_chunk(apps["tokens"]) for _ in range(5)])
    chunks, runs = CHUNKS / await seconds(stream, CHUNKS, 1), RUNS / await seconds(many, [1] * RUNS, 1)
    print(f"{name:<12}{1e3 * call:>10.1f}{1e3 * node:>10.2f}{1e3 * first:>16.1f}{chunks:>10.0f}{runs:>8.0f}")


async def chain_ratio(app: Runnable[int, int], address: str) -> float:
    client = await Client.connect(address)
    plain = partial(client.execute_workflow, OneActivityANode.run, id="plain", task_queue="plain")
    await plain(2)
    theirs, ours = await seconds(partial(plain, NODES), NODES, 1), await seconds(partial(app.invoke, 0), NODES, 7)
    print(f"a chain of {NODES} nodes: {ours:.2f} s, and with one activity a node {theirs:.2f} s", end=": ")
    print(f"{theirs / ours:.1f}x (target {CHAIN_TARGET}x)")
    return theirs / ours


async def map_ratio(app: Runnable[Any, list[int]]) -> float:
    cheap = await seconds(partial(app.invoke, ("two", [0] * ITEMS)), [0] * ITEMS, 3)
    alone = await seconds(partial(app.invoke, ("one", [0])), [0], 5)
    print(f"a call with one placed item: {1e3 * alone:.0f} ms, and with {ITEMS} on two workers {1e3 * cheap:.0f} ms")
    expected = [(ITEM_LAPS - 1) * ITEM_LAPS * (2 * ITEM_LAPS - 1) // 6] * ITEMS
    one, two = [await seconds(partial(app.invoke, (each, [ITEM_LAPS] * ITEMS)), expected, 1) for each in ("one", "two")]
    print(f"a CPU-bound map of {ITEMS} items: {two:.2f} s on two workers, and {one:.2f} s on one", end=": ")
    print(f"{one / two:.2f}x (target {MAP_TARGET}x)")
    return one / two


async def measure(url: str, address: str, folder: Path) -> bool:
    async with SQLiteStore(folder / "runs.db") as embedded, PostgresStore(url) as shared:
        remote: Apps = {name: TemporalRunnable(app, address) for name, app in graphs(shared).items()}
        print(f"{'':<12}{'ms a call':>10}{'ms a node':>10}{'ms, first chunk':>16}{'chunks/s':>10}{'runs/s':>8}")
        for name, apps in (("SQLite", graphs(embedded)), ("PostgreSQL", graphs(shared)), ("Temporal", remote)):
            await costs(name, apps)
        ratios = await chain_ratio(remote["chain"], address), await map_ratio(remote["spread"])
    return ratios[0] >= CHAIN_TARGET and ratios[1] >= MAP_TARGET


def main() -> None:
    with servers() as (url, server), processes() as start, tempfile.TemporaryDirectory() as folder:
        command = "-m", "bench.temporal", "--serve", url, server.address
        for process in [start(*command, *queues, stdout=PIPE) for queues in ((), ("one", "two"), ("two",))]:
            assert process.stdout.readline(), "a worker did not start"
        if not asyncio.run(measure(url, server.address, Path(folder))):
            raise SystemExit("a ratio is below its target")


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[2:])) if sys.argv[1:2] == ["--serve"] else main()
