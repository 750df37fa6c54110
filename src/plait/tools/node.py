"""`ToolsNode`, which runs the calls in a model's reply."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from plait.errors import CodecError, StoreError, UsageError, suggest
from plait.messages import Message, ToolCall
from plait.models import ToolSpec
from plait.runtime import Component, Context
from plait.tools.base import Tool
from plait.tools.declaring import tool
from plait.tools.results import cut, failure, refusal, result


@runtime_checkable
class Toolset(Protocol):
    """Tools that have to be fetched, such as an MCP server's."""

    async def tools(self) -> Sequence[Tool[..., Any]]: ...


class ToolsNode(Component[Message, list[Message]]):
    """A component from a model's reply to one tool message for each of its calls, in their order.

    At most `limit` calls run at once. With `in_order`, each waits for the one before it, also while that is paused.
    An unknown tool, bad arguments or an exception is an error result. Text past `max_chars` is cut, and says so.
    """

    kind = "tools"
    inner_kinds = ("tool",)

    def __init__(
        self,
        tools: Iterable[Tool[..., Any] | Toolset | ToolSpec | Callable[..., Any]],
        *,
        limit: int = 16,
        in_order: bool = False,
        max_chars: int = 100_000,
    ) -> None:
        if not isinstance(tools, Iterable):
            raise UsageError(f"tools are given in a list: write [{tools!r:.60}]")
        if limit < 1 or max_chars < 1:
            raise UsageError(f"limit and max_chars must be at least 1, not {limit} and {max_chars}")
        self._limit, self._in_order, self._max_chars = limit, in_order, max_chars
        self._sources = [_declared(each) for each in tools]
        self._tools = _by_name(each for each in self._sources if isinstance(each, Tool))
        self._is_complete = len(self._tools) == len(self._sources)
        self.static_specs = tuple(each.spec for each in self._tools.values()) if self._is_complete else None
        """What `specs` gives, or None if a toolset has to be asked."""

    async def specs(self) -> tuple[ToolSpec, ...]:
        """The tools as a model sees them. A toolset is asked once."""
        if not self._is_complete:
            found: list[Tool[..., Any]] = []
            for source in self._sources:
                found += [source] if isinstance(source, Tool) else await source.tools()
            self._tools, self._is_complete = _by_name(found), True
        return self.static_specs or tuple(each.spec for each in self._tools.values())

    def returns_directly(self, message: Message) -> bool:
        """Whether a message is the successful result of a tool with `return_directly`."""
        called = self._tools.get(message.name or "")
        return called is not None and called.return_directly and not message.is_error

    async def run(self, message: Message, ctx: Context) -> list[Message]:
        calls = message.tool_calls
        if message.is_incomplete:
            return [refusal(call, "The reply was cut off, so this call was not run.") for call in calls]
        if not self._is_complete:
            await self.specs()
        answer = self.answering(ctx)
        if self._in_order:
            return [(await ctx.map(answer, [call]))[0] for call in calls]
        ctx._visit.only_maps = len(calls) <= self._limit  # or else a call could start before the last is on record
        return await ctx.map(answer, calls, limit=self._limit)

    def answering(self, ctx: Context) -> Callable[[ToolCall, Context], Awaitable[Message]]:
        """What each call of this run goes through. A subclass whose `answer` is not always needed may leave it out."""
        return self.answer

    async def answer(self, call: ToolCall, ctx: Context) -> Message:
        """The result of one call. A subclass may refuse a call here, or take note of its result."""
        if (called := self._tools.get(call.name)) is None:
            return refusal(call, f"There is no tool {call.name!r:.80}: {suggest(call.name[:80], self._tools)}")
        try:
            message = await called._invoke_in(ctx, call)
        except Exception as error:
            if isinstance(error, StoreError | CodecError) and error.run_id == ctx.run_id:
                raise  # the run itself cannot be recorded, which no model can put right
            message = failure(call, error)
        if type(message) is not Message or message.call_id != call.id or message.name != call.name:
            message = result(call, message)  # middleware, such as a cache, has answered in the tool's place
        return message if len(message.text) <= self._max_chars else cut(message, self._max_chars)


def _declared(source: Any) -> Tool[..., Any] | Toolset:
    if isinstance(source, Tool) or (isinstance(source, Toolset) and callable(source.tools)):
        return source
    if not isinstance(made := tool(source), Tool):
        raise UsageError(f"{source!r:.60} is not a tool: give a function, or a method of an instance")
    return made


def _by_name(tools: Iterable[Tool[..., Any]]) -> dict[str, Tool[..., Any]]:
    named: dict[str, Tool[..., Any]] = {}
    for each in tools:
        if each.name in named:
            raise UsageError(f"two tools are named {each.name!r}: give one another name=, or its server a prefix=")
        named[each.name] = each
    return named
