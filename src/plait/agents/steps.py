"""The two halves of a turn: the model's reply, and the results of its calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from plait import concat
from plait.agents.history import repair
from plait.agents.state import AgentState, Meter, over_budget, refusal
from plait.errors import UsageError, suggest
from plait.messages import Message, ToolCall, Usage
from plait.models import ChatModel, ModelError, ToolSpec
from plait.runtime import Component, Context, Endpoint, Reply
from plait.tools import ToolsNode

_ended: ContextVar[set[str | None]] = ContextVar("ended")
"""The ids of a turn's replies that have ended. Such a reply is no draft: it may have failed, or been rejected."""


@dataclass(frozen=True)
class Request:
    """What the model is about to be sent. A `before_model` hook returns it, or a copy made by `dataclasses.replace`."""

    __plait_stored__ = "plait.Request"

    messages: list[Message]
    """The instructions, and then the history."""
    tools: Sequence[str]
    """The names of the tools that it is shown. It cannot call any other."""


def prompt(_: Any, state: AgentState, ctx: Context[AgentState]) -> list[Message]:
    """The messages for the next turn, if there is a budget for one. This is the turn's only copy of the history."""
    if state.max_turns is not None and state.turns >= state.max_turns:
        raise over_budget("max_turns", state, ctx)
    if state.max_tokens is not None and state.usage.total_tokens >= state.max_tokens:
        raise over_budget("max_tokens", state, ctx)
    return [Message.system(state.instructions), *state.messages] if state.instructions else state.messages.copy()


def offer(request: Request, state: AgentState, ctx: Context[AgentState]) -> list[Message]:
    state.offered = tuple(request.tools)
    return sendable(request.messages, "what before_model returned", ctx)


def sendable(messages: object, source: str, ctx: Context[Any]) -> list[Message]:
    """Messages from the user's code, repaired or refused."""
    if not isinstance(messages, list) or not all(isinstance(each, Message) for each in messages):
        raise refusal(f"{source} must be a list of Message, not this {type(messages).__name__}", ctx)
    try:
        return repair(messages)
    except UsageError as error:
        raise refusal(f"in {source}, {error}", ctx) from None


class Model(Component[list[Message], Message]):
    """A chat model that is shown the agent's tools, and whose every reply is paid for, whether or not it is kept."""

    kind = "model"

    def __init__(self, model: ChatModel, tools: Tools, schema: Mapping[str, Any] | None) -> None:
        if not isinstance(model, ChatModel):
            raise UsageError(f"an agent's model is a ChatModel, such as OpenAIChat(name), not {model!r:.60}")
        self.name, self.attributes = model.name, model.attributes
        self._model = model if schema is None else model.with_options(output_schema=schema)
        self._tools, self._schema = tools, schema
        self._fixed = None if tools.are_chosen or tools.static_specs is None else self._showing(tools.static_specs)

    def stand_in(self, alternative: Any) -> Any:
        """What `fallback` runs: a backup model is shown the same tools and schema."""
        return Model(alternative, self._tools, self._schema) if isinstance(alternative, ChatModel) else alternative

    async def run(self, messages: list[Message], ctx: Context[Meter]) -> Message:
        try:
            reply = await (self._fixed or await self._for_this_turn(ctx)).run(messages, ctx)
        except ModelError as error:
            _pay(_spent_on(error), ctx)
            raise
        if reply.usage is not None:
            _pay(reply.usage, ctx)
        return reply

    async def run_stream(self, messages: list[Message], ctx: Context[Meter]) -> AsyncIterator[Message]:
        chunks: Any = (self._fixed or await self._for_this_turn(ctx)).run_stream(messages, ctx)
        usage, id = None, None

        def end(usage: Usage | None) -> None:
            _ended.get(set()).add(id)
            _pay(usage, ctx)

        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    usage, id = chunk.usage + usage if chunk.usage else usage, chunk.id
                    yield chunk
        except Exception as error:
            end(_spent_on(error) or usage)
            raise
        end(usage)

    async def _for_this_turn(self, ctx: Context[Any]) -> ChatModel:
        specs = {spec.name: spec for spec in await self._tools.specs()}
        names = ctx.state(lambda state: state.offered) if self._tools.are_chosen else specs
        for unknown in set(names) - specs.keys():
            raise UsageError(f"before_model chose {unknown!r}, which is not a tool: {suggest(str(unknown), specs)}")
        return self._showing([specs[name] for name in names])

    def _showing(self, specs: Sequence[ToolSpec]) -> ChatModel:
        return self._model.with_options(tools=specs or None)


def _spent_on(error: Exception) -> Usage | None:
    return error.partial.usage if isinstance(error, ModelError) and error.partial else None


def _pay(usage: Usage | None, ctx: Context[Meter]) -> None:
    def add(meter: Meter) -> None:
        meter.usage += usage

    if usage is not None:
        _anew(ctx.states, add)  # the agents around this one pay too


def _anew[S](call: Callable[[Callable[[S], None]], object], change: Callable[[S], None]) -> None:
    """Make a change that belongs to this attempt. Those of a node's earlier attempts are on record, and come first."""
    made = False

    def make(state: S) -> None:
        nonlocal made
        made = True
        change(state)

    while not made:
        call(make)


def keeping_drafts(next: Endpoint) -> Callable[[Any, Context[AgentState]], Any]:
    """Middleware that keeps the text of a reply which is cancelled. It is outermost, so any guard has seen the text."""

    async def passing_on(reply: Reply, ctx: Context[AgentState]) -> AsyncIterator[Message]:
        chunks: list[Message] = []
        _ended.set(ended := set[str | None]())
        try:
            async for chunk in reply:
                chunks.append(chunk)
                yield chunk
        except asyncio.CancelledError, GeneratorExit:
            if chunks and chunks[-1].id not in ended:
                draft = concat(chunks).as_incomplete()
                _anew(ctx.state, lambda state: setattr(state, "unfinished", [draft]))
            raise

    def endpoint(value: Any, ctx: Context[AgentState]) -> Any:
        reply = next(value, ctx)
        return passing_on(reply, ctx) if reply.streams else reply

    return endpoint


keeping_drafts.transparent = keeping_drafts.idle = True  # type: ignore[attr-defined]


class Tools(ToolsNode):
    """Runs the calls that the model was allowed, and stores each result in the state as soon as it has one."""

    are_chosen = False
    """Whether a hook chooses among them for each turn."""

    @property
    def may_return_directly(self) -> bool:
        results = (Message.tool("", "", name=spec.name) for spec in self.static_specs or ())
        return self.static_specs is None or any(map(self.returns_directly, results))

    def answering(self, ctx: Context[Any]) -> Callable[[ToolCall, Context[Any]], Awaitable[Message]]:
        return self.answer if self.are_chosen or ctx.is_stored else super().answer

    async def answer(self, call: ToolCall, ctx: Context[AgentState]) -> Message:
        if self.are_chosen and call.name not in (offered := ctx.state(lambda state: state.offered or ())):
            text = f"There is no tool {call.name!r:.80}: {suggest(call.name[:80], offered)}"
            result = Message.tool(call.id, text, is_error=True, name=call.name)
        else:
            result = await super().answer(call, ctx)
        ctx.state(lambda state: state.unfinished.append(result))
        return result


def keep_reply(reply: Message, ctx: Context[AgentState]) -> bool:
    """Returns whether the reply has calls. If so, it enters the history only together with their results."""
    calls = len(reply.tool_calls)

    def keep(state: AgentState) -> bool:
        state.turns += 1
        state.tool_calls += calls
        state.unfinished = [reply] if calls else []
        if not calls:
            state.messages.append(reply)
        return state.has_too_many_calls()

    if ctx.state(keep) and calls:
        # A call of its own: the change above is replayed on a resume, and this must see a limit that was raised.
        ctx.state(lambda state: _allow_calls(state, ctx))
    return calls > 0


def _allow_calls(state: AgentState, ctx: Context[AgentState]) -> None:
    if state.has_too_many_calls():
        raise over_budget("max_tool_calls", state, ctx)


def keep_results(results: list[Message], state: AgentState) -> list[Message]:
    state.messages += (state.unfinished[0], *results)
    state.unfinished = []
    return results
