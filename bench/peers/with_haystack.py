"""Haystack's Pipeline and Agent."""

import asyncio
from typing import Any

from haystack import Pipeline, component
from haystack.core.component.types import Variadic
from haystack.dataclasses import ChatMessage, ToolCall

from bench.peers.workloads import Run, Script


@component
class Inc:
    def __init__(self, delay: float | None = None, by: int = 1) -> None:
        self.delay, self.by = delay, by

    @component.output_types(x=int)
    def run(self, x: int) -> dict[str, int]:
        raise NotImplementedError  # every component must declare a sync twin

    @component.output_types(x=int)
    async def run_async(self, x: int) -> dict[str, int]:
        if self.delay is not None:
            await asyncio.sleep(self.delay)
        return {"x": x + self.by}


def _runner(p: Pipeline, last: str, width: int = 4) -> Run:
    async def run() -> int:
        return (await p.run_async({"n0": {"x": 0}}, concurrency_limit=width))[last]["x"]

    return run


def fanout(n: int) -> Run:
    @component
    class Join:
        @component.output_types(x=int)
        def run(self, xs: Variadic[int]) -> dict[str, int]:
            raise NotImplementedError

        @component.output_types(x=int)
        async def run_async(self, xs: Variadic[int]) -> dict[str, int]:
            return {"x": sum(xs)}

    p = Pipeline()
    p.add_components({"n0": Inc(by=0), "join": Join()})
    for i in range(n):
        p.add_component(f"w{i}", Inc(delay=0))
        p.connect("n0.x", f"w{i}.x").connect(f"w{i}.x", "join.xs")
    return _runner(p, "join", width=n)


def agent(rounds: int) -> Run:
    from haystack.components.agents import Agent
    from haystack.tools import create_tool_from_function

    script = Script(rounds)

    @component
    class Model:
        @component.output_types(replies=list[ChatMessage])
        def run(self, messages: list[ChatMessage], tools: Any = None) -> dict[str, Any]:
            raise NotImplementedError

        @component.output_types(replies=list[ChatMessage])
        async def run_async(self, messages: list[ChatMessage], tools: Any = None) -> dict[str, Any]:
            calls = [ToolCall("add", a, i) for i, a in script.next_calls()]
            return {"replies": [ChatMessage.from_assistant(None if calls else "done", tool_calls=calls)]}

    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return script.add(a, b)

    app = Agent(chat_generator=Model(), tools=[create_tool_from_function(add)])

    async def run() -> int:
        script.reset()
        out = await app.run_async([ChatMessage.from_user("go")])
        return script.finish(out["last_message"].text)

    return run
