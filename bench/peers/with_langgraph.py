"""LangGraph's StateGraph, and LangChain's pipe of generators."""

from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph

from bench.peers.workloads import Message, Run, Stream, chunks, message


def stream_lcel(n: int, stages: int, delay: float = 0) -> Stream:
    """Not LangGraph: langchain-core's LCEL pipe of generators."""
    from langchain_core.runnables import RunnableGenerator

    async def source(_: AsyncIterator[None]) -> AsyncIterator[str]:
        async for chunk in chunks(n, delay):
            yield chunk

    async def transform(upstream: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in upstream:
            yield chunk + "+"

    pipe: Any = RunnableGenerator(source)
    for _ in range(stages):
        pipe = pipe | RunnableGenerator(transform)
    return lambda: pipe.astream(None)


def _durable(n: int, directory: Path, schema: Any) -> Run:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def step(state: Any) -> dict[str, list[Message]]:
        return {"messages": [message(len(state["messages"]))]}

    async def route(state: Any) -> str:
        return "step" if len(state["messages"]) < n else END

    g = StateGraph(schema).add_node("step", step).add_edge(START, "step")
    g.add_conditional_edges("step", route, ["step", END])

    async def run() -> int:
        async with AsyncSqliteSaver.from_conn_string(str(directory / "db")) as saver:
            config: Any = {"configurable": {"thread_id": "t"}}
            app = g.compile(checkpointer=saver)
            await app.ainvoke({"messages": []}, config, durability="sync")
            return len((await app.aget_state(config)).values["messages"])

    return run


def durable_delta(n: int, directory: Path) -> Run:
    """LangGraph's fastest and smallest setting: a DeltaChannel that never snapshots."""

    def extend(state: list[Message], writes: Sequence[list[Message]]) -> list[Message]:
        return state + [m for write in writes for m in write]

    class State(TypedDict):
        messages: Annotated[list[Message], DeltaChannel(extend, snapshot_frequency=10**6)]

    return _durable(n, directory, State)
