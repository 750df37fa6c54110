"""How a durable step scales, on SQLite with every commit synced: `python -m bench.durable`.

Each step adds one frozen message to a history. The program fails if a target is missed.
"""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

from plait import END, START, Graph, Runnable
from plait.messages import Message
from plait.stores import SQLiteStore

ROUNDS = 5
STEPS = 300
RUNS = 100

History = list[Message]


def message(number: int) -> Message:
    return Message.user(f"{number:05} " * 80)


def growing(until: int, times: list[float]) -> Runnable[History, History]:
    async def step(history: History) -> History:
        times.append(time.perf_counter())
        return [*history, message(len(history))]

    graph = Graph[History, History]()
    graph.add_node("step", step)
    graph.add_edge(START, "step")
    graph.add_branch("step", lambda history: "step" if len(history) < until else END, ["step", END])
    return graph.compile(max_steps=until)


async def microseconds_a_step(store: SQLiteStore, length: int) -> float:
    times: list[float] = []
    await growing(length + STEPS, times).bind(store=store).invoke([message(n) for n in range(length)])
    return 1e6 * median(later - earlier for earlier, later in pairwise(times))


async def steps_a_second(store: SQLiteStore, runs: int) -> float:
    steps = max(STEPS, 30 * runs) // runs
    app, start = growing(steps, []).bind(store=store), time.perf_counter()
    await asyncio.gather(*(app.invoke([]) for _ in range(runs)))
    return runs * steps / (time.perf_counter() - start)


async def bytes_a_step(store: SQLiteStore, steps: int) -> float:
    async with store:
        await growing(steps, []).bind(store=store).invoke([])
    return store.path.stat().st_size / steps


async def compare(
    measure: Callable[[SQLiteStore, int], Awaitable[float]], sizes: tuple[int, int], rounds: int = ROUNDS
) -> list[list[float]]:
    """The figures at each size, taken in turns so that both meet the same noise."""
    figures: list[list[float]] = [[], []]
    for _ in range(rounds):
        for size, found in zip(sizes, figures, strict=True):
            with tempfile.TemporaryDirectory() as folder:
                async with SQLiteStore(Path(folder, "runs.db")) as store:
                    found.append(await measure(store, size))
    return figures


def report(what: str, small: float, large: float, *, most: float = float("inf"), least: float = 0) -> bool:
    met = least <= large / small <= most
    target = f"at least {least}" if least else f"at most {most}"
    print(f"{what}: {small:.0f} and {large:.0f}, ratio {large / small:.2f} ({target}: {'met' if met else 'MISSED'})")
    return met


async def main() -> bool:
    short, long = map(min, await compare(microseconds_a_step, (2_000, 20_000)))
    is_flat = report("µs a step, at 2,000 and 20,000 messages", short, long, most=2)
    alone, together = map(max, await compare(steps_a_second, (1, RUNS)))
    shares = report(f"steps a second, of 1 and {RUNS} runs", alone, together, least=3)
    short, long = map(min, await compare(bytes_a_step, (1_000, 10_000), rounds=1))
    return report("bytes a step, over 1,000 and 10,000 steps", short, long, most=1.1) and is_flat and shares


if __name__ == "__main__":
    raise SystemExit(0 if asyncio.run(main()) else 1)
