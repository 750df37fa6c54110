"""The agent's graph. A part that is not asked for has no node.

START -> begin -> [before_model] -> model -> [after_model] -> [parse] -> END
                        ^                          |             |
                        +-------- tools <----------+             +-> [outcome] -> [after]
"""

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

from plait import END, START, Graph
from plait.agents import steps
from plait.agents.state import AgentState, Outcome, over_budget, refusal
from plait.messages import Message
from plait.middleware import Middleware
from plait.models import ChatModel, InvalidOutputError, OutputType
from plait.runtime import Context, Runnable

Input = str | Message | list[Message]
type Hook = Callable[..., Any]
type Instructions = str | Callable[[Context[AgentState]], str | Awaitable[str]]


@dataclass
class Recipe:
    """All that `Agent` was given. Its methods are the graph's nodes and branches."""

    name: str
    model: ChatModel
    tools: steps.Tools
    instructions: Instructions
    output: Any
    limits: Mapping[str, int | None]
    before: Hook | None
    before_model: Hook | None
    model_middleware: Sequence[Middleware]
    after_model: Hook | None
    tool_middleware: Sequence[Middleware]
    after: Hook | None

    def compile(self, *, detailed: bool) -> Runnable[Input, Any]:
        """With `detailed`, the graph's output is the `Outcome`."""
        reader = OutputType(self.output) if self.output else None
        gives: Any = Outcome if detailed else self.output or Message
        graph = Graph[Input, gives](self.name, state=AgentState)
        graph.add_node("begin", self.begin)
        graph.add_node("tools", self.tools, post=steps.keep_results)
        first, last = self._add_model(graph, reader, live=gives is Message)
        graph.add_edge(START, "begin")
        graph.add_edge("begin", first)
        self._add_branches(graph, first, last, reader, self._add_ends(graph, detailed))
        around_tools = {"tool": self.tool_middleware} if self.tool_middleware else None
        return graph.compile(max_steps=sys.maxsize, middleware=around_tools)  # it is the budgets that bound the loop

    def _add_model(self, graph: Graph[Any, Any], reader: OutputType[Any] | None, *, live: bool) -> tuple[str, str]:
        """Returns the node that starts a turn, and the one that gives its reply."""
        model = steps.Model(self.model, self.tools, reader.schema if reader else None)
        pre: Hook = steps.offer if self.before_model else steps.prompt
        outermost = [steps.keeping_drafts]
        if self.after_model:
            graph.add_node("model", model, pre=pre, middleware=self.model_middleware)
            graph.add_node("after_model", self.after_model, live=live, middleware=outermost)
            graph.add_edge("model", "after_model")
        else:
            graph.add_node("model", model, pre=pre, live=live, middleware=[*outermost, *self.model_middleware])
        if self.before_model:
            graph.add_node("request", self.request)
            graph.add_node("before_model", self.before_model)
            graph.add_edge("request", "before_model")
            graph.add_edge("before_model", "model")
        return "request" if self.before_model else "model", "after_model" if self.after_model else "model"

    def _add_ends(self, graph: Graph[Any, Any], detailed: bool) -> list[str]:
        """Returns where the answer goes. That is straight to END, so that a stream does not carry it twice."""
        if not detailed and not self.after:
            return [END]
        graph.add_node("outcome", outcome)
        if self.after:
            graph.add_node("after", self.after)
            graph.add_edge("outcome", "after")
        if detailed:
            graph.add_edge("outcome", END)
        return ["outcome"] if detailed else ["outcome", END]

    def _add_branches(
        self, graph: Graph[Any, Any], first: str, last: str, reader: OutputType[Any] | None, ends: list[str]
    ) -> None:
        answered, returns_directly = ["parse"] if reader else ends, self.tools.returns_directly

        def has_calls(reply: Message, ctx: Context[AgentState]) -> str | list[str]:
            # A branch is the first to see the reply whole, after all middleware, without holding its stream back.
            return "tools" if steps.keep_reply(reply, ctx) else answered

        def is_direct(results: list[Message]) -> str:
            return "direct" if any(map(returns_directly, results)) else first

        async def direct(results: list[Message]) -> Message:
            return next(filter(returns_directly, results))

        graph.add_branch(last, has_calls, ["tools", *answered])
        if self.tools.may_return_directly:
            graph.add_branch("tools", is_direct, ["direct", first])
            graph.add_node("direct", direct)
            for target in answered:
                graph.add_edge("direct", target)
        else:
            graph.add_edge("tools", first)
        if reader:
            graph.add_node("parse", _parser(reader, self.output))
            graph.add_branch("parse", lambda answer: first if answer is None else ends, [first, *ends])

    async def begin(self, input: Input, ctx: Context[AgentState]) -> None:
        """Close what an earlier run left open, add the input, and start the counts anew."""
        given = Message.user(input) if isinstance(input, str) else input
        messages = given if isinstance(given, list) else [given]
        if not any(message.parts for message in messages) or (isinstance(input, str) and input.isspace()):
            raise refusal("the agent's input is empty: give it some text, or messages", ctx)
        if self.before:  # inside this node, so that no safe point comes before the input is in the history
            (messages,) = await ctx.map(self.before, [messages.copy()])
        messages = steps.sendable(messages, "what before returned" if self.before else "the agent's input", ctx)
        text = self.instructions(ctx) if callable(self.instructions) else self.instructions
        instructions = await text if not isinstance(text, str) and isawaitable(text) else text
        if not isinstance(instructions, str):
            raise refusal(f"instructions must return text, not {type(instructions).__name__}", ctx)
        ctx.state(lambda state: state.restart(messages, instructions, self.limits))

    async def request(self, _: Any, ctx: Context[AgentState]) -> steps.Request:
        names = [spec.name for spec in await self.tools.specs()]
        return steps.Request(ctx.state(lambda state: steps.prompt(None, state, ctx)), names)


def _parser(reader: OutputType[Any], output: Any) -> Hook:
    async def parse(answer: Message, ctx: Context[AgentState]) -> output | None:
        """The typed answer, or None once the model has been told what to correct."""
        try:
            return reader.parse(answer)
        except InvalidOutputError as error:
            fault = str(error)

        def correct(state: AgentState) -> None:
            if state.max_corrections is not None and state.corrections >= state.max_corrections:
                raise over_budget("max_corrections", state, ctx, f": {fault}")
            state.corrections += 1
            state.messages.append(Message.user(f"Answer again with JSON alone, because {fault}"))

        return ctx.state(correct)

    return parse


async def outcome(output: Any, ctx: Context[AgentState]) -> Outcome[Any]:
    return Outcome(output, *ctx.state(lambda state: (state.messages[state.first :], state.usage)))
