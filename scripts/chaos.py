"""Kill and freeze Temporal's workers while they drive runs: `python scripts/chaos.py --runs 200`.

Every run must end with the right output, unaided, and only work in flight may be repeated. Then a pause must outlast
the death of every worker and of the server. The program starts a PostgreSQL and a Temporal server of its own.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

from plait import END, START, Context, Graph, Paused, Resume, Runnable
from plait.stores import PostgresStore
from plait.temporal import DEFAULT_QUEUE, TemporalRunnable, Worker

WORKERS = 3
LAPS = 4
AT_ONCE = 24
PATIENCE = 300


class Entry(NamedTuple):
    """A line of the log. The work of one stage starts only when that of the stage before is recorded."""

    run_id: str
    stage: int
    work: str
    pid: int


async def work(ctx: Context, stage: int, name: str) -> None:
    with ctx.deps.open("a") as log:
        log.write(f"{ctx.run_id} {stage} {name} {os.getpid()}\n")
    await asyncio.sleep(random.uniform(0.05, 0.5))


async def lap(numbers: list[int], ctx: Context) -> list[int]:
    await work(ctx, len(numbers), "lap")
    return [*numbers, 3 * numbers[-1] + 1]


async def square(number: int, ctx: Context) -> int:
    await work(ctx, LAPS + 1, f"square-{number}")
    return number**2


async def fan(numbers: list[int], ctx: Context) -> list[int]:
    return await ctx.map(square, numbers[-2:], queue=DEFAULT_QUEUE if numbers[0] % 4 == 0 else None)


async def report(numbers: list[int], ctx: Context) -> AsyncIterator[str]:
    for number in numbers:
        yield f"{number};"
        await work(ctx, LAPS + 2, f"report-{number}")


async def approve(seconds: float, ctx: Context) -> str:
    return ctx.interrupt("Go on?", expects=str, deadline=seconds, default="the default")


def expected(number: int) -> str:
    numbers = [number]
    for _ in range(LAPS):
        numbers.append(3 * numbers[-1] + 1)
    return "".join(f"{each**2};" for each in numbers[-2:])


def graphs(store: PostgresStore) -> list[Runnable[Any, str]]:
    busy = Graph[list[int], str](name="busy")
    for node in (lap, fan, report):
        busy.add_node(node.__name__, node)
    busy.add_edge(START, "lap")
    busy.add_branch("lap", lambda numbers: "lap" if len(numbers) <= LAPS else "fan", ["lap", "fan"])
    busy.add_edge("fan", "report")
    busy.add_edge("report", END)
    asking = Graph[float, str](name="asking")
    asking.add_node("approve", approve)
    asking.add_edge(START, "approve")
    asking.add_edge("approve", END)
    return [busy.compile(store=store), asking.compile(store=store)]


async def serve(url: str, address: str, lease: str, log: str) -> None:
    apps = [app.bind(deps=Path(log)) for app in graphs(PostgresStore(url, lease=float(lease)))]
    async with Worker([*apps, square], address):
        print("ready", flush=True)
        await asyncio.Event().wait()


class Fleet:
    """Worker processes, and what has been done to them."""

    def __init__(self, start: Callable[[], Popen[bytes]], log: Path) -> None:
        self._start, self._log = start, log
        self.workers = [start() for _ in range(WORKERS)]
        self.killed: set[int] = set()
        self.frozen: set[int] = set()

    def entries(self) -> list[Entry]:
        rows = (line.split() for line in self._log.read_text().split("\n")[:-1])
        return [Entry(run_id, int(stage), name, int(pid)) for run_id, stage, name, pid in rows]

    async def ready(self) -> None:
        for worker in self.workers:
            assert worker.stdout and await asyncio.to_thread(worker.stdout.readline), "a worker did not start"

    async def busy_worker(self, rng: random.Random) -> Popen[bytes]:
        """One that has just begun some work, so that what is done to it matters."""
        seen = len(self.entries())
        while True:
            await asyncio.sleep(rng.uniform(0.01, 0.1))
            active = {entry.pid for entry in self.entries()[seen:]} - self.frozen
            if busy := [worker for worker in self.workers if worker.pid in active]:
                return rng.choice(busy)

    def replace(self, worker: Popen[bytes]) -> None:
        worker.kill()
        worker.wait()
        self.killed.add(worker.pid)
        self.workers[self.workers.index(worker)] = self._start()

    async def harass(self, rng: random.Random, options: argparse.Namespace) -> None:
        """Freeze one worker for longer than its leases last, and kill others at random while the runs begin."""
        frozen = await self.busy_worker(rng)
        frozen.send_signal(signal.SIGSTOP)
        self.frozen.add(frozen.pid)
        asyncio.get_running_loop().call_later(1.5 * options.lease, frozen.send_signal, signal.SIGCONT)
        for begun in sorted(rng.randrange(options.runs - 2) for _ in range(options.kills)):
            while len({entry.run_id for entry in self.entries()}) < begun:
                await asyncio.sleep(0.1)
            self.replace(await self.busy_worker(rng))

    def repeats(self) -> tuple[int, list[str]]:
        """How often work was repeated, and each time that it was not in flight on a worker that was lost."""
        count, faults, stages = 0, [], defaultdict[str, int](int)
        last: dict[tuple[str, int, str], int] = {}
        for entry in self.entries():
            is_stale = entry.pid in self.frozen  # it may begin one more step on waking, and cannot record it
            if entry.stage < stages[entry.run_id] and not is_stale:
                faults.append(f"{entry} came after stage {stages[entry.run_id]}")
            stages[entry.run_id] = max(entry.stage, stages[entry.run_id])
            if (before := last.get(entry[:3])) is not None:
                count += 1
                if before not in self.killed | self.frozen and not is_stale:
                    faults.append(f"{entry} repeats the work of a healthy worker")
            last[entry[:3]] = entry.pid
        return count, faults


async def call(app: TemporalRunnable[list[int], str], number: int) -> str:
    """Returns what went wrong, if anything. The runs take turns at three ways of calling."""
    run_id = f"run-{number}"
    try:
        if number % 3 == 0:
            output = await app.invoke([number], run_id=run_id)
        elif number % 3 == 1:
            output = "".join([chunk async for chunk in app.stream([number], run_id=run_id)])
        else:
            output = await app.result(await app.start([number], run_id=run_id))
    except Exception as error:
        return f"{run_id} raised {error!r}"
    return "" if output == expected(number) else f"{run_id} gave {output!r}"


async def storm(app: TemporalRunnable[list[int], str], fleet: Fleet, options: argparse.Namespace) -> list[str]:
    async def in_turn(number: int) -> str:
        async with room:
            await asyncio.sleep(rng.random())
            return await call(app, number)

    rng, began, room = random.Random(options.seed), time.monotonic(), asyncio.Semaphore(AT_ONCE)
    harassing = asyncio.create_task(fleet.harass(rng, options))
    outcomes = await asyncio.gather(*map(in_turn, range(options.runs)))
    if harassing.done():
        harassing.result()
    harassing.cancel()
    repeated, faults = fleet.repeats()
    print(
        f"{outcomes.count('')} of {options.runs} runs right in {time.monotonic() - began:.0f} s, with"
        f" {len(fleet.killed)} workers killed and {len(fleet.frozen)} frozen; {repeated} of {len(fleet.entries())}"
        f" steps were repeats, {len(faults)} of them not in flight"
    )
    return [*filter(None, outcomes), *faults, *([] if repeated else ["no work was cut off, so nothing is shown"])]


async def blackout(app: TemporalRunnable[float, str], fleet: Fleet, server: Any) -> list[str]:
    """One question is answered after the restart, and another's deadline gives its default."""
    questions = {}
    for run_id, seconds in (("answered", 3600.0), ("timed", 3.0)):
        try:
            await app.invoke(seconds, run_id=run_id)
        except Paused as pause:
            questions[run_id] = pause.interrupts[0].id
    for worker in fleet.workers:
        worker.kill()
    server.__exit__()
    await asyncio.to_thread(server.__enter__)
    for worker in list(fleet.workers):
        fleet.replace(worker)
    await fleet.ready()
    outputs = [await app.invoke(Resume("answered", {questions["answered"]: "yes"}))]
    while (await app.runs.info("timed")).status == "paused":
        await asyncio.sleep(0.1)
    outputs.append(await app.result("timed"))
    print(f"after a restart of every worker and the server, two pauses ended with {outputs}")
    return [] if outputs == ["yes", "the default"] else ["a pause ended wrongly"]


async def check(fleet: Fleet, url: str, server: Any, options: argparse.Namespace) -> list[str]:
    async with asyncio.timeout(PATIENCE + options.runs), PostgresStore(url, lease=options.lease) as store:
        busy, asking = (TemporalRunnable(app, server.address) for app in graphs(store))
        await fleet.ready()
        if faults := await storm(busy, fleet, options):
            return faults
        return await blackout(asking, fleet, server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--lease", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return asyncio.run(serve(*options.serve))
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.temporal import processes, servers

    with tempfile.TemporaryDirectory() as folder, servers(Path(folder, "temporal.db")) as (url, server):
        (log := Path(folder, "log")).touch()
        with processes() as start:
            command = Path(__file__).resolve(), "--serve", url, server.address, options.lease, log
            faults = asyncio.run(check(Fleet(partial(start, *command, stdout=PIPE), log), url, server, options))
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
