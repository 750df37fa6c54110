"""What watching a run costs in Plait and in LangGraph: `python -m bench watching`.

Each figure is the best CPU time of several rounds. Where LangGraph has several ways to do the job, its fastest counts.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import pairwise
from typing import Any, TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.graph import END, START, StateGraph
from langgraph.types import StreamWriter

from plait import Callback, Chain, Runnable
from plait.events import Chunk, NodeEnd

NODES, TOKENS, ROUNDS = 50, 5000, 15
LIMIT: Any = {"recursion_limit": NODES + 1}

Job = Callable[[], Awaitable[int]]
"""Does the work once, and returns how many nodes or tokens it has seen."""


class Count(TypedDict):
    x: int


async def add_one(state: Count) -> Count:
    return {"x": state["x"] + 1}


async def tokens(_: Count) -> AsyncIterator[str]:
    for _token in range(TOKENS):
        yield "word "


def ours(node: Any, length: int) -> Runnable[Any, Any]:
    chain = Chain[Any, Any]()
    for _ in range(length):
        chain.then(node)
    return chain.compile()


def theirs(node: Any, length: int) -> Any:
    graph, names = StateGraph(Count), [f"n{number}" for number in range(length)]
    for name in names:
        graph.add_node(name, node)
    for source, target in pairwise([START, *names, END]):
        graph.add_edge(source, target)
    return graph.compile()


def counting(stream: Callable[[], AsyncIterator[Any]], counts: Callable[[Any], object] = bool) -> Job:
    async def job() -> int:
        return sum([1 async for event in stream() if counts(event)])

    return job


def with_a_callback() -> list[Job]:
    class Ours(Callback):
        ends = 0

        def on_start(self, node: Any, input: Any) -> None:
            pass

        def on_end(self, node: Any, output: Any) -> None:
            self.ends += 1

    class Theirs(BaseCallbackHandler):
        run_inline = True  # otherwise each call costs a trip to a thread
        ends = 0

        def on_chain_start(self, *args: Any, **kwargs: Any) -> None:
            pass

        def on_chain_end(self, *args: Any, **kwargs: Any) -> None:
            self.ends += 1

    app, peer = ours(add_one, NODES), theirs(add_one, NODES)

    async def our_job() -> int:
        await app.invoke({"x": 0}, callbacks=(callback := Ours()))
        return callback.ends - 1

    async def their_job() -> int:
        await peer.ainvoke({"x": 0}, LIMIT | {"callbacks": [callback := Theirs()]})
        return callback.ends - 1

    return [our_job, their_job]


def through_events() -> list[Job]:
    """Both sides report the start and the end of every node."""
    app, peer = ours(add_one, NODES), theirs(add_one, NODES)
    return [
        counting(lambda: app.events({"x": 0}), lambda event: type(event) is NodeEnd and event.path),
        counting(lambda: peer.astream({"x": 0}, LIMIT, stream_mode="tasks"), lambda event: "result" in event),
        counting(
            lambda: peer.astream_events({"x": 0}, LIMIT, version="v2"),
            lambda event: event["event"] == "on_chain_end" and event["parent_ids"],
        ),
    ]


def tokens_through_events() -> list[Job]:
    async def write(state: Count, writer: StreamWriter) -> None:
        async for token in tokens(state):
            writer(token)

    app, peer = ours(tokens, 1), theirs(write, 1)
    return [
        counting(lambda: app.events({"x": 0}), lambda event: type(event) is Chunk),
        counting(lambda: peer.astream({"x": 0}, stream_mode="custom")),
    ]


WORKLOADS = {
    "a node, with a callback": (with_a_callback, NODES, 20),
    "a node, through events()": (through_events, NODES, 20),
    "a token, through events()": (tokens_through_events, TOKENS, 2),
}
"""The jobs with Plait's first, how much each does, and how many times faster Plait should be."""


async def microseconds(job: Job, size: int) -> float:
    start = time.process_time()
    if (seen := await job()) != size:
        raise RuntimeError(f"{seen} of {size} were seen")
    return (time.process_time() - start) / size * 1e6


async def best_of(jobs: list[Job], size: int) -> list[float]:
    """The jobs take turns, so that a busy spell of the machine falls on all. Each warms up again in its turn."""
    rounds = [[min([await microseconds(job, size) for _ in range(4)]) for job in jobs] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


async def compare() -> bool:
    """Print the table, and say whether every row meets its target."""
    print(f"{'µs of CPU for':<28}{'Plait':>8}{'LangGraph':>11}{'faster':>9}{'target':>8}")
    is_met = True
    for name, (make, size, target) in WORKLOADS.items():
        plait, *peers = await best_of(make(), size)
        is_met &= min(peers) / plait >= target
        print(f"{name:<28}{plait:>8.2f}{min(peers):>11.2f}{min(peers) / plait:>8.1f}x{target:>7}x")
    return is_met


if __name__ == "__main__" and not asyncio.run(compare()):
    raise SystemExit("a row is below its target")
