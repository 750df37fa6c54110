"""Plait, through its public API and with default settings."""

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from bench.peers.workloads import Run, Script, Stream, SyncRun, chunks, message
from plait import END, START, Context, Graph


async def _inc(x: int) -> int:
    return x + 1


def _inc_def(x: int) -> int:
    return x + 1


async def _worker(x: int) -> int:
    await asyncio.sleep(0)
    return x + 1


def _line(graph: Any, functions: list[Callable[..., Any]]) -> Any:
    nodes = [graph.add_node(f"n{i}", function) for i, function in enumerate(functions)]
    for source, target in pairwise([START, *nodes, END]):
        graph.add_edge(source, target)
    return graph.compile()


def chain(n: int, delay: float = 0) -> Run:
    async def slow(x: int) -> int:
        await asyncio.sleep(delay)
        return x + 1

    app = _line(Graph[int, int](), [slow if delay else _inc] * n)
    return lambda: app.invoke(0)


def loop(n: int) -> Run:
    graph = Graph[int, int]()
    graph.add_node("a", _inc)
    graph.add_node("b", _inc)
    graph.add_edge(START, "a")
    graph.add_edge("a", "b")
    graph.add_branch("b", lambda x: "a" if x < n else END, ["a", END])
    app = graph.compile(max_steps=n)
    return lambda: app.invoke(0)


def fanout(n: int) -> Run:
    async def join(total: int) -> int:
        return total

    graph = Graph[int, int]()
    graph.add_node("join", join, merge=sum)
    graph.add_edge("join", END)
    for i in range(n):
        worker = graph.add_node(f"w{i}", _worker)
        graph.add_edge(START, worker)
        graph.add_edge(worker, "join")
    app = graph.compile()
    return lambda: app.invoke(0)


def fanout_map(n: int) -> Run:
    async def spread(x: int, ctx: Context) -> int:
        return sum(await ctx.map(_worker, [x] * n, limit=n))

    app = _line(Graph[int, int](), [spread])
    return lambda: app.invoke(0)


def stream(n: int, stages: int, delay: float = 0) -> Stream:
    async def source(count: int) -> AsyncIterator[str]:
        async for chunk in chunks(count, delay):
            yield chunk

    async def transform(upstream: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in upstream:
            yield chunk + "+"

    app = _line(Graph[int, str](), [source, *[transform] * stages])
    return lambda: app.stream(n)


def agent(rounds: int) -> Run:
    import json

    from plait.agents import Agent
    from plait.messages import Message, ToolCall
    from plait.testing import ScriptedModel

    script = Script(rounds)

    def reply(history: list[Message]) -> Message:
        calls = [ToolCall(id=i, name="add", arguments=json.dumps(args)) for i, args in script.next_calls()]
        return Message.assistant("" if calls else "done", tool_calls=calls)

    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return script.add(a, b)

    app = Agent(ScriptedModel(reply), tools=[add])

    async def run() -> int:
        script.reset()
        return script.finish((await app.invoke("go")).text)

    return run


def durable(n: int, directory: Path) -> Run:
    from plait.messages import Message
    from plait.stores import SQLiteStore

    async def step(history: list[Message]) -> list[Message]:
        return [*history, Message.user(message(len(history))["content"])]

    graph = Graph[list[Message], list[Message]]()
    graph.add_node("step", step)
    graph.add_edge(START, "step")
    graph.add_branch("step", lambda history: "step" if len(history) < n else END, ["step", END])

    async def run() -> int:
        async with SQLiteStore(directory / "db") as store:
            return len(await graph.compile(store=store, max_steps=n).invoke([]))

    return run


def chain_sync(n: int) -> SyncRun:
    app = _line(Graph[int, int](), [_inc_def] * n)
    return lambda: app.sync.invoke(0)


def chain_def(n: int) -> Run:
    app = _line(Graph[int, int](), [_inc_def] * n)
    return lambda: app.invoke(0)
