"""The innermost endpoint: one attempt at a node, made by its own code or by something that stands in for it."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.graph.forms import Form, Table
from plait.runtime import body, performing, threads
from plait.runtime.context import Context
from plait.runtime.endpoints import Endpoint, Reply
from plait.runtime.scope import CURRENT
from plait.runtime.visit import PauseSignal, Visit
from plait.streams import Stream

if TYPE_CHECKING:
    from plait.journal.records import Address

Veil = Callable[[Any], Any]
"""Gives a value as those who watch the run may see it."""


class StandIn(NamedTuple):
    """What runs in a node's place, under the node's path and with its options."""

    name: str
    """Keeps its records apart from the node's."""
    body: Any
    table: Table
    owner: object
    """The middleware that has put it there."""


class Diverted(Context[Any, Any]):
    """A context through which middleware tells the innermost endpoint what to run, and how it may be watched."""

    __slots__ = ("form", "stand_in", "veils")

    form: Form
    stand_in: StandIn | None
    veils: Sequence[Veil]

    def __init__(
        self,
        ctx: Context[Any, Any],
        *,
        stand_in: StandIn | None = None,
        chunked: bool = False,
        veil: Veil | None = None,
    ) -> None:
        """Add to what `ctx` says. With `chunked`, a form that streams is run, if there is one."""
        visit = ctx._visit
        super().__init__(visit, ctx._state_type)
        self.form, self.veils = (ctx.form, ctx.veils) if type(ctx) is Diverted else (visit.form, ())
        self.stand_in = stand_in or stand_in_of(ctx)
        if stand_in or chunked:
            self.form = (self.stand_in or visit.node).table[visit.form.takes_stream][chunked or streams(ctx)]
        if veil:
            self.veils = (veil, *self.veils)


def stand_in_of(ctx: Context[Any, Any]) -> StandIn | None:
    return ctx.stand_in if type(ctx) is Diverted else None


def streams(ctx: Context[Any, Any]) -> bool:
    """Whether middleware should pass the output on in chunks."""
    return ctx._visit.form.gives_stream or (type(ctx) is Diverted and ctx.form.gives_stream)


class Attempt(Visit):
    """After a failure, the next attempt finds what was recorded. After a success that was rejected, it starts anew."""

    stand_in: StandIn | None = None
    veils: Sequence[Veil] = ()

    def __init__(self, visit: Visit, ctx: Context[Any, Any] | None) -> None:
        self.scope, self.node, self.form, self.after = visit.scope, visit.node, visit.form, visit.after
        self.parent = self.base = visit
        if visit.successes:
            self.segment = ("attempt", "", visit.successes)
        if type(ctx) is Diverted:
            self.form, self.stand_in, self.veils = ctx.form, ctx.stand_in, ctx.veils
            if ctx.stand_in:
                self.parent = self.base = visit.piece(("attempt", ctx.stand_in.name, 0))

    @property
    def address(self) -> Address:
        assert self.base is not None
        return self.base.address if self.segment is None else (*self.base.address, self.segment)

    def start(self, value: Any) -> body.Started:
        return body.start(self, self.form, value) if self.stand_in else performing.start_node(self, value)

    async def prepare(self, visit: Visit, value: Any) -> Any:
        """Return the input in the shape that the form takes. A stream is closed when this attempt ends."""
        await threads.outwait(visit)
        if self.form.takes_stream:
            value = Stream(value) if isinstance(value, AsyncIterable) else self.read(value)
            self.own(value)
        elif visit.form.takes_stream and isinstance(value, Stream):
            value = await value.join(visit.form.input_type)
        if (watch := visit.scope.watch) is not None:
            await watch.started(visit, value, self)
        return value

    async def fail(self, visit: Visit, error: BaseException) -> None:
        stopped = isinstance(error, GeneratorExit)  # by middleware that has read enough
        visit.failure = None if stopped else error
        await self.end(asyncio.CancelledError() if stopped else error)


def attempt(value: Any, ctx: Context[Any, Any]) -> Reply:
    visit = ctx._visit
    form: Form = ctx.form if type(ctx) is Diverted else visit.form
    return Reply((_streamed if form.gives_stream else _plain)(visit, ctx, value), visit, form.gives_stream)


async def idly(endpoint: Endpoint, visit: Visit, value: Any) -> Any:
    """`_plain`, cut down for a brisk node's first attempt. Its idle middleware is entered only if that fails."""
    own, form = Attempt(visit, None), visit.form
    CURRENT.set(own)
    try:
        output = await (form.call(value, Context(own, form.state_type)) if form.native else own.start(value))
        if own.owned or own.paused:
            await own.release()
        return output
    except BaseException as error:
        await own.fail(visit, error)
        if not isinstance(error, Exception):
            raise
    finally:
        own.closed = True
        CURRENT.set(visit)
    return await endpoint(value, Context(visit, form.state_type))


async def _plain(visit: Visit, ctx: Context[Any, Any], value: Any) -> Any:
    """Every turn of an agent comes through here, so what is seldom needed is skipped with a test."""
    if visit.paused:
        raise PauseSignal
    if visit.failure is not None and not visit.attempts:  # that of the attempt which `idly` has made
        visit.attempts = 1
        raise visit.failure
    own, outside = Attempt(visit, ctx), CURRENT.get()
    visit.attempts += 1
    CURRENT.set(own)
    try:
        if visit.scope.watch or visit.abandoned or own.form.takes_stream or visit.form.takes_stream:
            value = await own.prepare(visit, value)
        output = await own.start(value)
        if own.owned or own.paused:
            await own.release()
    except BaseException as error:
        await own.fail(visit, error)
        raise
    finally:
        own.closed = True
        visit.paused |= own.paused
        CURRENT.set(outside)
    visit.successes += 1
    return output


async def _streamed(visit: Visit, ctx: Context[Any, Any], value: Any) -> AsyncIterator[Any]:
    if visit.paused:
        raise PauseSignal
    own, outside = Attempt(visit, ctx), CURRENT.get()
    visit.attempts += 1
    CURRENT.set(own)
    try:
        async for chunk in own.start(await own.prepare(visit, value)):
            yield chunk
        await own.end()
    except BaseException as error:
        await own.fail(visit, error)
        raise
    finally:
        visit.paused |= own.paused
        CURRENT.set(outside)
    visit.successes += 1
