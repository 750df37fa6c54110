"""Kill, race and freeze the owners of real runs, on SQLite and on PostgreSQL: `python scripts/crashes.py --rounds 200`.

It starts a PostgreSQL of its own, as the tests do, and stops with an error at the first promise that is broken.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from plait import END, START, Chain, Context, Graph, Paused, PlaitError, Resume, RunBusyError, Runnable
from plait.stores import PostgresStore, SQLiteStore

LAPS = 6
LEASE = 1.0
PATIENCE = 60
FORK = multiprocessing.get_context("fork")  # the parent never opens a store, so its children start clean


@dataclass
class Ledger:
    entries: list[str] = field(default_factory=list)


@dataclass
class Process:
    """What a run's nodes know of the process that drives them."""

    parent: Connection
    endless: bool = False


def laps_graph() -> Runnable[int, int]:
    """A loop around two parallel arms. Each piece of work reports to the parent, and changes the state."""

    async def work(name: str, ctx: Context[Ledger, Process]) -> str:
        ctx.deps.parent.send((name, ctx.idempotency_key))
        ctx.state(lambda ledger: ledger.entries.append(name))
        await asyncio.sleep(random.random() / 500)
        return name

    async def plain(lap: int, ctx: Context[Ledger, Process]) -> str:
        return await work(f"{lap} plain", ctx)

    async def pieces(lap: int, ctx: Context[Ledger, Process]) -> int:
        await ctx.once("once", work, f"{lap} once", ctx)
        await ctx.map(work, [f"{lap} item a", f"{lap} item b"])
        return lap

    async def join(lap: int, done: str) -> int:
        return lap + 1

    def again(lap: int, ctx: Context[Ledger, Process]) -> str:
        return "head" if lap < LAPS or ctx.deps.endless else END

    graph = Graph[int, int](state=Ledger)
    graph.add_passthrough("head")
    for node in (plain, pieces, join):
        graph.add_node(node.__name__, node)
    for source, target in (START, "head"), ("head", "plain"), ("head", "pieces"):
        graph.add_edge(source, target)
    graph.add_edge("plain", "join", into="done")
    graph.add_edge("pieces", "join", into="lap")
    graph.add_branch("join", again, ["head", END])
    return graph.compile(max_steps=10**6)


async def refund(order: str, ctx: Context[Any, Process]) -> str:
    if ctx.interrupt(f"Refund {order}?", expects=bool):
        ctx.deps.parent.send("paid")
    return "done"


LOOP, REFUND = laps_graph(), Chain[str, str]().then(refund).compile()
Task = Callable[[Runnable[Any, Any]], Awaitable[Any]]


class Child:
    """A process that does one task with a graph, and sends what its nodes report and then `Result`."""

    def __init__(self, target: str, graph: Runnable[Any, Any], task: Task, endless: bool = False) -> None:
        self.pipe, theirs = FORK.Pipe(duplex=False)

        async def main() -> None:
            async with (SQLiteStore if is_file(target) else PostgresStore)(target, lease=LEASE) as store:
                try:
                    theirs.send(Result(await task(graph.bind(store=store, deps=Process(theirs, endless)))))
                except PlaitError as error:
                    theirs.send(Result(type(error).__name__))

        self.process = FORK.Process(target=lambda: asyncio.run(main()), daemon=True)
        self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        assert self.process.pid is not None
        os.kill(self.process.pid, number)

    def freeze(self) -> None:
        assert self.process.pid is not None
        self.signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def rest(self) -> tuple[list[Any], Any]:
        """All the reports that have not been read, and the result, once the process has ended."""
        messages = []
        try:
            while self.pipe.poll(PATIENCE):
                messages.append(self.pipe.recv())
        except EOFError:
            pass
        self.process.kill()
        self.process.join()
        self.pipe.close()
        return (messages[:-1], messages[-1].value) if messages and type(messages[-1]) is Result else (messages, None)


@dataclass
class Result:
    value: Any


def is_file(target: str) -> bool:
    return "://" not in target


def is_locked(path: str) -> bool:
    with closing(sqlite3.connect(path, timeout=0)) as db:
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def require(holds: object, promise: str) -> None:
    if not holds:
        raise SystemExit(f"BROKEN: {promise}")


def take_over(run_id: str) -> Task:
    """Resume a run once its lease has run out. Gives what was on record, the output, the state and the version."""

    async def task(app: Runnable[Any, Any]) -> Any:
        while True:
            steps = (await app.runs.inspect(run_id)).steps
            try:
                output = await app.invoke(Resume(run_id))
            except RunBusyError:
                await asyncio.sleep(0.05)
                continue
            details = await app.runs.inspect(run_id)
            assert details.state is not None
            return [step.output.value for step in steps], output, details.state.value.entries, details.info.version

    return task


def all_work(laps: int) -> list[str]:
    return sorted(f"{lap} {name}" for lap in range(laps) for name in ("plain", "once", "item a", "item b"))


def kills(target: str, rounds: int, rng: random.Random) -> str:
    reports = []
    for number in range(rounds):
        child = Child(target, LOOP, lambda app, n=number: app.invoke(0, run_id=f"kill-{n}"), endless=True)  # type: ignore[misc]
        before = [child.pipe.recv() for _ in range(rng.randint(1, 4 * LAPS - 4))]
        time.sleep(rng.random() / 250)
        child.signal(signal.SIGKILL)
        reports.append(dict(before + child.rest()[0]))
    repeats: Counter[int] = Counter()
    for number, before_kill in enumerate(reports):
        after, (recorded, laps, entries, _) = Child(target, LOOP, take_over(f"kill-{number}")).rest()
        repeated = [name for name, _ in after if name in before_kill]
        last_lap = max(int(name.split()[0]) for name in before_kill)
        require(laps in (max(LAPS, last_lap + 1), max(LAPS, last_lap + 2)), "a resumed run gives the right output")
        require(sorted(entries) == all_work(laps), "each change of the state is applied once")
        require(sorted(before_kill | dict(after)) == all_work(laps), "no work is left out")
        require(not any(name in recorded for name, _ in after), "recorded work is not repeated")
        require(all(name.startswith(f"{last_lap} ") for name in repeated), "a node is durable before its successors")
        if f"{last_lap} item a" in before_kill:
            require(f"{last_lap} once" not in repeated, "a `once` call is durable before it returns")
        require(all(before_kill.get(name, key) == key for name, key in after), "a repeat has the same key")
        repeats[len(repeated)] += 1
    return f"{rounds} kills; by the number of pieces in flight that were repeated: {dict(sorted(repeats.items()))}"


def races(target: str, rounds: int) -> str:
    async def ask(app: Runnable[Any, Any]) -> list[tuple[str, str]]:
        approvals = []
        for number in range(rounds):
            try:
                await app.invoke(f"order {number}")
            except Paused as pause:
                approvals.append((pause.run_id, pause.interrupts[0].id))
        return approvals

    refusals: Counter[str] = Counter()
    for run_id, question in Child(target, REFUND, ask).rest()[1]:
        resume, barrier = Resume(run_id, {question: True}), FORK.Barrier(2)

        async def approve(app: Runnable[Any, Any], resume: Resume = resume, barrier: Any = barrier) -> Any:
            await app.runs.info(resume.run_id)  # connects, so that the race is for the run alone
            barrier.wait(PATIENCE)
            return await app.invoke(resume)

        ends = [child.rest() for child in [Child(target, REFUND, approve) for _ in range(2)]]
        (lost, refusal), won = sorted(ends)
        require(won == (["paid"], "done") and not lost, f"one approval acts once, but two processes gave {ends}")
        require(refusal in ("RunBusyError", "ResumeError"), f"the second approval is refused, not {refusal}")
        refusals[refusal] += 1
    require(refusals.total() == rounds, "every refund asks for approval")
    return f"{rounds} races, each paid once; the loser got {dict(refusals)}"


def freezes(target: str, rounds: int, rng: random.Random) -> str:
    nudges = 0
    for run_id in (f"freeze-{number}" for number in range(rounds)):
        owner = Child(target, LOOP, lambda app, name=run_id: app.invoke(0, run_id=name), endless=True)  # type: ignore[misc]
        owner.pipe.recv()
        time.sleep(rng.random() / 100)
        owner.freeze()
        try:
            # An owner that is frozen inside a commit keeps SQLite's lock. PostgreSQL takes its locks away.
            while is_file(target) and is_locked(target):
                nudges += 1
                owner.signal(signal.SIGCONT)
                time.sleep(rng.random() / 100)
                owner.freeze()
            taken = Child(target, LOOP, take_over(run_id)).rest()[1]
            require(isinstance(taken, tuple), f"a frozen owner is replaced, but its successor gave {taken}")
            _, laps, entries, version = taken
        finally:
            owner.signal(signal.SIGCONT)
        require((fate := owner.rest()[1]) == "LeaseLostError", f"an owner that was replaced is told so, not {fate}")
        require(sorted(entries) == all_work(laps), "each change of the state is applied once")
        later = Child(target, LOOP, take_over(run_id)).rest()[1]
        require(later[1:] == (laps, entries, version), "an owner that was replaced writes nothing")
    return f"{rounds} frozen owners wrote nothing on waking; {nudges} freezes fell inside a commit and were redone"


@contextmanager
def place(kind: str) -> Iterator[str]:
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/runs.db"
        return
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.postgres import postgres_server

    with postgres_server() as url:
        yield url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="of kills and of races; freezes get a tenth as many")
    parser.add_argument("--store", choices=["sqlite", "postgres"], help="both, unless one is named")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    import jsonschema  # noqa: F401  # once here, and not in each child
    import pydantic.type_adapter  # noqa: F401

    for kind in [options.store] if options.store else ["sqlite", "postgres"]:
        with place(kind) as target:
            print(f"{kind}: {kills(target, options.rounds, rng)}", flush=True)
            print(f"{kind}: {races(target, options.rounds)}", flush=True)
            print(f"{kind}: {freezes(target, max(options.rounds // 10, 1), rng)}", flush=True)


if __name__ == "__main__":
    main()
