"""CPU time for a call through Plait's `ToolsNode` and LangGraph's `ToolNode`: `python -m bench.tools`.

Each is the one node of a compiled graph with default settings, and gets the same functions and the same calls. The
time is that of the whole graph's call, divided by the number of tool calls in it.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel

ROUNDS = 5
CALLS_A_ROUND = 400
TARGET = 0.1

Run = Callable[[], Awaitable[list[str]]]


class Item(BaseModel):
    sku: str
    count: int


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def add_later(a: int, b: int) -> int:
    """Add two numbers, after a turn of the event loop."""
    await asyncio.sleep(0)
    return a + b


def add_in_thread(a: int, b: int) -> int:
    """Add two numbers, in a plain function."""
    return a + b


async def total(items: list[Item]) -> int:
    """Count what is in an order."""
    return sum(item.count for item in items)


NUMBERS = {"a": 4, "b": 6}
WORKLOADS: dict[str, tuple[Callable[..., Any], dict[str, Any], int]] = {
    "1 call": (add, NUMBERS, 1),
    "2 calls": (add, NUMBERS, 2),
    "100 calls": (add, NUMBERS, 100),
    "8 calls that wait": (add_later, NUMBERS, 8),
    "8 calls in threads": (add_in_thread, NUMBERS, 8),
    "8 calls with 10 models each": (total, {"items": [{"sku": f"sku-{n}", "count": 1} for n in range(10)]}, 8),
}
"""The tool, its arguments, and the number of calls in one reply. Every result is 10."""


def plait(fn: Callable[..., Any], arguments: dict[str, Any], count: int) -> Run:
    from plait import Chain
    from plait.messages import Message, ToolCall
    from plait.tools import ToolsNode

    app = Chain[Message, list[Message]]().then(ToolsNode([fn])).compile()
    reply = Message.assistant("", [ToolCall(str(n), fn.__name__, json.dumps(arguments)) for n in range(count)])

    async def run() -> list[str]:
        return [message.text for message in await app.invoke(reply)]

    return run


def langgraph(fn: Callable[..., Any], arguments: dict[str, Any], count: int) -> Run:
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, StateGraph
    from langgraph.prebuilt import ToolNode

    graph: Any = StateGraph(list)
    app = graph.add_node("tools", ToolNode([fn])).add_edge(START, "tools").compile()
    reply = AIMessage("", tool_calls=[{"id": str(n), "name": fn.__name__, "args": arguments} for n in range(count)])

    async def run() -> list[str]:
        return [message.content for message in await app.ainvoke([reply])]

    return run


async def microseconds_per_call(run: Run, count: int) -> float:
    replies = CALLS_A_ROUND // count
    start = time.process_time()
    results = [await run() for _ in range(replies)]
    spent = time.process_time() - start
    if results != [["10"] * count] * replies:
        raise RuntimeError(f"wrong results: {results[0]}")
    return spent / (replies * count) * 1e6


async def compare() -> bool:
    """Print the table, and say whether every row meets the target."""
    print(f"{'µs of CPU a call':<30}{'Plait':>8}{'LangGraph':>11}{'ratio':>7}")
    ratios: list[float] = []
    for name, (fn, arguments, count) in WORKLOADS.items():
        runs = [peer(fn, arguments, count) for peer in (plait, langgraph)]
        rounds = [[await microseconds_per_call(run, count) for run in runs] for _ in range(ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        ratios.append(ours / theirs)
        print(f"{name:<30}{ours:>8.1f}{theirs:>11.1f}{ratios[-1]:>7.3f}")
    return max(ratios) <= TARGET


if __name__ == "__main__" and not asyncio.run(compare()):
    raise SystemExit(f"a ratio is above the target, {TARGET}")
