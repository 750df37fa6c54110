"""What an agent's turn costs: `python -m bench.agents`. The program fails if a target is missed.

A turn is one reply of a scripted model with two calls, and their results. Stored turns are on SQLite with every commit
synced, in LangGraph too, and the two are compared by the clock.
"""

import asyncio
import json
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from bench.durable import report
from plait.agents import Agent
from plait.messages import Message, ToolCall
from plait.stores import SQLiteStore
from plait.testing import ScriptedModel

ROUNDS = 8
TURNS = 20
LONG = 2_000
TARGET = 3
TEXT = "A sentence of the usual length, said by either side of a conversation. " * 3

Run = Callable[[], Awaitable[object]]


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def calls_after(history: Sequence[object], turns: int) -> list[tuple[str, dict[str, int]]]:
    turn = len(history) // 3
    return [(f"call-{turn}-{n}", {"a": turn, "b": n}) for n in range(2)] if turn < turns else []


def adding(turns: int, times: list[float] | None = None, **binding: Any) -> Agent:
    def reply(history: list[Message]) -> Message:
        if times is not None:
            times.append(time.process_time())
        calls = [ToolCall(id, "add", json.dumps(arguments)) for id, arguments in calls_after(history, turns)]
        return Message.assistant("" if calls else "done", calls)

    return Agent(ScriptedModel(reply), [add], max_turns=None, **binding)


def scripted_reply(history: Sequence[object]) -> Any:
    from langchain_core.messages import AIMessage

    calls = [{"id": id, "name": "add", "args": args} for id, args in calls_after(history, TURNS)]
    return AIMessage("" if calls else "done", tool_calls=calls)


def langgraph(saver: Any = None) -> Any:
    """Its ready-made agent, which like Plait's calls a chat model, and records each tool call on its own."""
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, *_: Any, **__: Any) -> Any:
            return self

        def _generate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
            return ChatResult(generations=[ChatGeneration(message=scripted_reply(messages))])

        async def _agenerate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
            return self._generate(messages)

    return create_agent(Scripted(), [add], checkpointer=saver)


def bare_langgraph(saver: Any) -> Any:
    """The least that it can do: a function in the model's place, and one record for all of a reply's calls."""
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    async def model(state: MessagesState) -> dict[str, Any]:
        return {"messages": [scripted_reply(state["messages"])]}

    graph: Any = StateGraph(MessagesState)
    graph.add_node("model", model).add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile(checkpointer=saver)


async def fastest(runs: Sequence[Run], clock: Callable[[], float]) -> list[float]:
    """Microseconds a turn for each, taken in turns so that all meet the same noise."""

    async def timed(run: Run) -> float:
        start = clock()
        await run()
        return (clock() - start) / TURNS * 1e6

    rounds = [[await timed(run) for run in runs] for _ in range(ROUNDS + 1)]
    return list(map(min, zip(*rounds, strict=True)))


def ahead(what: str, ours: float, theirs: float) -> bool:
    met = theirs / ours >= TARGET
    print(
        f"{what:<28}{ours:>7.0f}{theirs:>11.0f}{theirs / ours:>7.1f}  (at least {TARGET}: {'met' if met else 'MISSED'})"
    )
    return met


async def in_each_form() -> list[bool]:
    agent, peer, given = adding(TURNS), langgraph(), ({"messages": "go"}, {"recursion_limit": 4 * TURNS})

    async def drain(stream: Any) -> None:
        async for _ in stream:
            pass

    forms: dict[str, tuple[Run, Run]] = {
        "invoke": (lambda: agent.invoke("go"), lambda: peer.ainvoke(*given)),
        "stream": (lambda: drain(agent.stream("go")), lambda: drain(peer.astream(*given, stream_mode="messages"))),
        "events": (lambda: drain(agent.events("go")), lambda: drain(peer.astream_events(*given))),
        "sync.invoke": (
            lambda: asyncio.to_thread(agent.sync.invoke, "go"),
            lambda: asyncio.to_thread(asyncio.run, peer.ainvoke(*given)),
        ),
    }
    return [ahead(f"{name}, CPU", *await fastest(runs, time.process_time)) for name, runs in forms.items()]


async def stored(folder: Path) -> bool:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with (
        SQLiteStore(folder / "ours.db") as store,
        AsyncSqliteSaver.from_conn_string(f"{folder}/peer.db") as saver,
    ):

        def in_new_thread(peer: Any) -> Awaitable[object]:
            return peer.ainvoke({"messages": "go"}, {"configurable": {"thread_id": time.time_ns()}}, durability="sync")

        runs = [partial(in_new_thread, build(saver)) for build in (langgraph, bare_langgraph)]
        ours, theirs, bare = await fastest([partial(adding(TURNS, store=store).invoke, "go"), *runs], time.perf_counter)
    met = ahead("invoke on SQLite", ours, theirs)
    print(f"{'  against a bare graph':<28}{ours:>7.0f}{bare:>11.0f}{bare / ours:>7.1f}")
    return met


def stays_flat(what: str, times: list[float]) -> bool:
    spans = [1e6 * (later - earlier) for earlier, later in pairwise(times)]
    return report(f"µs of CPU a turn, early and late in {what}", median(spans[:100]), median(spans[-100:]), most=2)


async def long_run(folder: Path) -> bool:
    times: list[float] = []
    async with SQLiteStore(folder / "run.db") as store:
        await adding(LONG, times, store=store).invoke("go")
    return stays_flat(f"a run of {LONG:,}", times)


async def conversation(folder: Path, turns: int, times: list[float]) -> float:
    """Bytes a turn, where each turn is a run of its own: a user's message and the answer."""
    async with SQLiteStore(folder / f"{turns}.db") as store:
        agent = Agent(ScriptedModel(lambda history: f"{len(history)} {TEXT}"), store=store)
        for turn in range(turns):
            times.append(time.process_time())
            await agent.invoke(f"{turn} {TEXT}", conversation="long")
    return store.path.stat().st_size / turns


async def main(folder: Path) -> bool:
    print(f"{'µs a turn':<28}{'Plait':>7}{'LangGraph':>11}{'ratio':>7}")
    met = [*await in_each_form(), await stored(folder), await long_run(folder)]
    times: list[float] = []
    short, long = await conversation(folder, LONG // 10, []), await conversation(folder, LONG, times)
    met.append(report(f"bytes a turn, in conversations of {LONG // 10} and {LONG:,}", short, long, most=1.1))
    return stays_flat(f"a conversation of {LONG:,}", times) and all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        raise SystemExit(0 if asyncio.run(main(Path(name))) else 1)
