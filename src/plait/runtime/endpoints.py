"""What middleware is made of. One `Endpoint` stands for both the plain and the streamed form of a node."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any, Self

from plait.runtime import body
from plait.runtime.context import Context
from plait.runtime.visit import Visit
from plait.streams.tasks import close


class Reply:
    """A node's output. `await` gives it whole and `async for` in chunks, whichever the node makes. Use it once."""

    __slots__ = ("_source", "_visit", "streams")

    def __init__(self, source: Any, visit: Visit) -> None:
        self._source, self._visit = source, visit
        self.streams = hasattr(source, "__aiter__")
        """Whether it is made in chunks."""
        visit.own(self)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._whole().__await__()

    async def _whole(self) -> Any:
        if self.streams:
            return body.join(self._visit, [chunk async for chunk in self], self._visit.form.output_type)
        return await self._source

    def __aiter__(self) -> AsyncIterator[Any]:
        if not self.streams:
            self._source, self.streams = self._one(self._source), True
        self._visit.own(self._source)
        return aiter(self._source)  # type: ignore[no-any-return]

    @staticmethod
    async def _one(source: Awaitable[Any]) -> AsyncIterator[Any]:
        yield await source

    async def aclose(self) -> None:
        """Stop the node now. Otherwise that happens when the middleware ends."""
        if self.streams:
            await close(self._source)
        elif hasattr(self._source, "close"):
            self._source.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


Endpoint = Callable[[Any, Context[Any, Any]], Reply]
"""Runs a node on an input. The input is a `Stream` if the node takes one."""

Middleware = Callable[[Endpoint], Callable[[Any, Context[Any, Any]], Any]]
"""Wraps an endpoint in a like function: a coroutine, an async generator, or one that returns a `Reply`.

One that passes every chunk on at once and unchanged may say so, with an attribute `transparent = True`. Then the chunks
of a retry inside it are shown in `events()` as they come.
"""


class Provisional:
    """Lets middleware take back the chunks that it has yielded, in order to try again.

    Call `Provisional.begin(ctx)` before the first attempt. Unless a caller reads them as a plain stream, the chunks
    are then kept from the next nodes until the middleware has finished.
    """

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._held: list[Any] | None = None
        self._delivered = False

    @staticmethod
    def begin(ctx: Context[Any, Any]) -> Provisional:
        visit = ctx._visit.origin
        own = visit.provisional or Provisional(visit)
        if own._held is None and not (visit.streams and visit.is_live):
            own._held = []
        return own

    async def discard(self, error: BaseException | None = None) -> bool:
        """Void the attempt, which failed with `error` or was rejected. False means that it is too late for that."""
        visit = self._visit
        has_read_a_stream = visit.form.by_name and any(each.streams for each in visit.form.signature.parameters)
        if self._delivered or visit.paused or has_read_a_stream:
            return False
        if self._held:
            self._held.clear()
        if visit.scope.watch is not None:
            await visit.scope.watch.discarded(visit, error)
        return True


async def outgoing(visit: Visit, chunks: Any, *, shown: bool) -> AsyncIterator[Any]:
    """Pass chunks on, except those that middleware may yet take back. `shown` ones go to `events()` at once."""
    outer, own = visit.provisional, Provisional(visit)
    watch = visit.scope.watch if shown else None
    visit.provisional = own
    try:
        async for chunk in chunks:
            if watch is not None:
                await watch.chunk(visit, chunk)
            if own._held is None:
                own._delivered = True
                yield chunk
            else:
                own._held.append(chunk)
    finally:
        visit.provisional = outer
    for chunk in own._held or ():
        yield chunk
