"""Apache Burr. An Application holds one run's state, so each run builds one from a shared Graph."""

import asyncio
from collections.abc import AsyncIterator
from itertools import pairwise
from typing import Any

from burr.core import ApplicationBuilder, Condition, GraphBuilder, State, action
from burr.core.action import streaming_action

from bench.peers.workloads import Run, Stream, SyncRun, chunks


@action(reads=["x"], writes=["x"])
async def _inc(state: State) -> State:
    return state.update(x=state["x"] + 1)


@action(reads=["x"], writes=["x"])
def _inc_def(state: State) -> State:
    return state.update(x=state["x"] + 1)


@action(reads=[], writes=[])
async def _end(state: State) -> State:
    return state


def _line(n: int, node: Any) -> Any:
    names = [f"n{i}" for i in range(n)]
    g = GraphBuilder().with_actions(**dict.fromkeys(names, node))
    return g.with_transitions(*pairwise(names)).build()


def _app(graph: Any) -> Any:
    return ApplicationBuilder().with_graph(graph).with_state(x=0).with_entrypoint("n0").build()


def _runner(graph: Any, last: str) -> Run:
    async def run() -> int:
        return (await _app(graph).arun(halt_after=[last]))[2]["x"]

    return run


def chain(n: int, delay: float = 0) -> Run:
    @action(reads=["x"], writes=["x"])
    async def slow(state: State) -> State:
        await asyncio.sleep(delay)
        return state.update(x=state["x"] + 1)

    return _runner(_line(n, slow if delay else _inc), f"n{n - 1}")


def loop(n: int) -> Run:
    again = Condition.lmda(lambda s: s["x"] < n, ["x"])
    g = GraphBuilder().with_actions(n0=_inc, n1=_inc, end=_end)
    return _runner(g.with_transitions(("n0", "n1"), ("n1", "n0", again), ("n1", "end")).build(), "end")


def stream(n: int, stages: int, delay: float = 0) -> Stream:
    """An action streams only to the caller, so there can be no stages."""

    @streaming_action(reads=[], writes=[])
    async def source(state: State) -> AsyncIterator[tuple[dict[str, str], State | None]]:
        async for chunk in chunks(n, delay):
            yield {"chunk": chunk}, None
        yield {}, state

    graph = _line(1, source)

    async def run() -> AsyncIterator[str]:
        _, results = await _app(graph).astream_result(halt_after=["n0"])
        async for result in results:
            yield result["chunk"]

    return run


def chain_sync(n: int) -> SyncRun:
    graph = _line(n, _inc_def)
    return lambda: _app(graph).run(halt_after=[f"n{n - 1}"])[2]["x"]


def chain_def(n: int) -> Run:
    return _runner(_line(n, _inc_def), f"n{n - 1}")
