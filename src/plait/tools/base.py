"""`Tool`: the way of one call, from the model's arguments through approval and the function to its result."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypedDict

from plait.errors import UsageError, suggest
from plait.graph.forms import Form
from plait.messages import Message, ToolCall
from plait.models import ToolSpec
from plait.runtime import Component, Context, body
from plait.runtime.call import unobserved_caller
from plait.streams import concat
from plait.tools.approval import Permit, Predicate
from plait.tools.arguments import Arguments, ArgumentsError
from plait.tools.results import ToolTimeoutError, refusal, result


class ToolOptions(TypedDict, total=False):
    """What can be set for a tool."""

    name: str | None
    description: str | None
    approval: bool | Predicate
    """Whether a person must approve each call. A predicate gets the checked arguments as a dict, defaults included."""
    timeout: float | None
    """Seconds that one attempt may take. Waiting for a person does not count."""
    return_directly: bool
    """Whether its result ends an agent's run."""
    idempotent: bool
    """Whether an approved call may run again after a failure or a crash."""


class Tool[**P, R](Component[ToolCall, Message]):
    """A component from a model's call to the tool message that answers it. Make one with `tool`.

    Bad arguments and a declined approval give an error result. What the function raises is raised, so that middleware
    and callbacks see it; a `ToolsNode` then makes a result of it. Calling a tool calls its function, and nothing else.
    """

    kind = "tool"

    def __init__(self, fn: Callable[P, R], arguments: Arguments, options: ToolOptions) -> None:
        self.name = options.get("name") or ""
        self.spec = ToolSpec(self.name, options.get("description") or "", arguments.schema)
        self.return_directly = options.get("return_directly", False)
        self._fn, self._arguments, self._options = fn, arguments, options
        self._approval, self._timeout = options.get("approval", False), options.get("timeout")
        self._check_options()
        self._form = form = Form(fn, by_name=True)
        signature = form.signature
        self._takes_keywords = form.native and not signature.context and all(p.keyword for p in signature.parameters)
        self._is_plain = not signature.context and not signature.streams and self._approval is False
        self.stored_types = (signature.returns, *(each.type for each in signature.parameters))

    def _check_options(self) -> None:
        for key in self._options.keys() - ToolOptions.__optional_keys__:
            raise UsageError(f"a tool has no option {key!r}: {suggest(key, ToolOptions.__optional_keys__)}")
        if not isinstance(self._approval, bool) and not callable(self._approval):
            raise UsageError(f"approval= of {self.name!r} takes True, False or a function, not {self._approval!r}")
        if self._timeout is not None and not (isinstance(self._timeout, int | float) and self._timeout > 0):
            raise UsageError(f"timeout= of {self.name!r} takes seconds above 0, not {self._timeout!r}")

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._fn(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def _invoke_in(self, item: Context, call: ToolCall) -> Awaitable[Message]:
        """`invoke`, from a `map` item that does nothing else.

        If nothing records, watches or wraps the call, that item can stand for the tool, which halves the cost.
        """
        visit = item._visit
        if self._is_plain and not self._bound and unobserved_caller() is visit:
            visit._path = (*visit.scope.path, visit.node.name, self.name)
            return self.run(call, item)
        return self.invoke(call)

    async def run(self, call: ToolCall, ctx: Context) -> Message:
        try:
            arguments = self._arguments.parse(call.arguments)
        except ArgumentsError as error:
            return self._invalid(call, error)
        if self._approval is False and self._timeout is None:
            return result(call, await self._start(call, arguments, ctx))
        async with await self._permit(call, arguments, ctx) as permit:
            if permit.outcome is None:
                async with self._in_time():
                    permit.outcome = result(call, await self._start(call, permit.arguments, ctx))
        return self._noted(permit.outcome, permit)

    def _start(self, call: ToolCall, arguments: dict[str, Any], ctx: Context) -> Any:
        """An awaitable, or an async iterator if the function streams."""
        if self._takes_keywords:
            return self._form.fn(**arguments)
        return body.start(ctx._visit, self._form, arguments)

    def _invalid(self, call: ToolCall, error: ArgumentsError) -> Message:
        return refusal(call, f"{self.name} was not run. Correct this and call it again: {error}")

    async def _permit(self, call: ToolCall, arguments: dict[str, Any], ctx: Context) -> Permit:
        # The person is shown the tool that will run, whatever name the call has.
        permit = Permit(replace(call, name=self.name), ctx, arguments)
        if self._approval is not False:
            is_approved = await permit.ask(None if self._approval is True else self._approval, self._arguments)
            if is_approved and not self._options.get("idempotent"):
                await permit.spend()
        return permit

    def _noted(self, outcome: Message, permit: Permit) -> Message:
        if not permit.note or self.return_directly:
            return outcome
        return replace(outcome, parts=(*outcome.parts, permit.note))

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                yield
        except TimeoutError as error:
            if not limit.expired():
                raise
            raise ToolTimeoutError(
                f"{self.name} timed out after {self._timeout:g} s, so its outcome is unknown."
            ) from error


class StreamingTool[**P, R](Tool[P, R]):
    """The tool of a generator. Its chunks are tool messages, which join to its result."""

    run = None  # type: ignore[assignment]

    async def run_stream(self, call: ToolCall, ctx: Context) -> AsyncIterator[Message]:
        try:
            arguments = self._arguments.parse(call.arguments)
        except ArgumentsError as error:
            yield self._invalid(call, error)
            return
        chunks: list[Message] = []
        async with await self._permit(call, arguments, ctx) as permit:
            if permit.outcome is None:
                async with self._in_time():
                    async for value in body.start(ctx._visit, self._form, permit.arguments):
                        chunks.append(result(call, value, end="\n"))
                        yield chunks[-1]
                permit.outcome = concat(chunks or [result(call, "")])
        rest = self._noted(result(call, "") if chunks else permit.outcome, permit)
        if rest.parts or not chunks:
            yield rest
