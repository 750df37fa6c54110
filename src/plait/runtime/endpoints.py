"""What middleware is made of. One `Endpoint` stands for both the plain and the streamed form of a node."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any, Self

from plait.errors import UsageError
from plait.runtime import body
from plait.runtime.context import Context
from plait.runtime.scope import CURRENT
from plait.runtime.visit import Visit
from plait.streams.tasks import close


class Reply:
    """A node's output. `await` gives it whole and `async for` in chunks, whichever the node makes. Use it once."""

    __slots__ = ("_guarded", "_source", "_used", "_visit", "streams")

    def __init__(self, source: Any, visit: Visit, streams: bool) -> None:
        self._source, self._visit = source, visit
        self._used = self._guarded = False
        self.streams = streams
        """Whether it is made in chunks."""
        visit.own(self)

    def __await__(self) -> Generator[Any, None, Any]:
        if self._used:
            raise _used_twice()
        self._used = True
        if self.streams:
            return self._joined().__await__()
        self._visit.disown(self)  # whoever awaits it now sees it to its end
        return self._source.__await__()  # type: ignore[no-any-return]

    async def _joined(self) -> Any:
        visit = self._visit
        visit.own(self._source)
        return await body.joined(visit, outgoing(visit, self._source, joined=True), visit.form.output_type)

    def __aiter__(self) -> AsyncIterator[Any]:
        if self._used:
            raise _used_twice()
        self._used = True
        visit = self._visit
        if not self.streams:
            return _one(self._source)
        visit.own(self._source)
        if self._guarded:
            self._source = _guarded(visit, self._source)
            visit.own(self._source)
        return aiter(self._source)  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        """Stop the node now. Otherwise that happens when the middleware ends."""
        self._visit.disown(self)
        if self.streams:
            await close(self._source)
            self._visit.disown(self._source)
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
of a retry inside it are shown in `events()` as they come. One that has nothing to do when a node returns a whole value
at its first attempt may say `idle = True`. It may then be entered only once that attempt has failed.
"""


class Provisional:
    """Lets middleware take back the chunks that it has yielded, in order to try again.

    Call `Provisional.begin(ctx)` before the first attempt. Unless a caller reads them as a plain stream, the chunks
    are then kept from the next nodes until the middleware has finished.
    """

    def __init__(self, visit: Visit, joined: bool = False) -> None:
        self._visit = visit
        self._joined = joined
        self._held: list[Any] | None = None
        self._delivered = False

    @staticmethod
    def begin(ctx: Context[Any, Any]) -> Provisional:
        visit = ctx._visit.origin
        own = visit.provisional or Provisional(visit)
        if own._held is None and (own._joined or not (visit.streams and visit.is_live)):
            own._held = []
        return own

    async def discard(self, error: BaseException | None = None) -> bool:
        """Void the attempt, which failed with `error` or was rejected. False means that it is too late for that."""
        visit = self._visit
        if self._delivered or visit.paused:
            return False
        if self._held:
            self._held.clear()
        if visit.scope.watch is not None:
            await visit.scope.watch.discarded(visit, error)
        return True


async def outgoing(visit: Visit, chunks: Any, *, shown: bool = False, joined: bool = False) -> AsyncIterator[Any]:
    """Pass chunks on, except those that middleware may yet take back.

    `shown` ones go to `events()` at once. Those that will be `joined` reach nobody early, so all can be taken back.
    """
    outer, own = visit.provisional, Provisional(visit, joined)
    watch = visit.scope.watch if shown and visit.scope.watch and visit.scope.watch.shows_chunks(visit) else None
    visit.provisional = own
    try:
        async for chunk in chunks:
            if watch is not None and watch.chunk(visit, chunk):
                await watch.make_room()
            if own._held is None:
                own._delivered = True
                yield chunk
            else:
                own._held.append(chunk)
    finally:
        visit.provisional = outer
    for chunk in own._held or ():
        yield chunk


async def _guarded(visit: Visit, source: Any) -> AsyncIterator[Any]:
    """Chunks for middleware that may change them, or call other things between them, which is not the node's work."""
    outside, chunks = CURRENT.get(), outgoing(visit, source)
    try:
        async for chunk in chunks:
            inside = CURRENT.get()
            CURRENT.set(outside)
            try:
                yield chunk
            finally:
                CURRENT.set(inside)
    except GeneratorExit:
        await close(source)
        raise
    finally:
        await close(chunks)
        CURRENT.set(outside)


async def _one(source: Awaitable[Any]) -> AsyncIterator[Any]:
    yield await source


def _used_twice() -> UsageError:
    return UsageError("a Reply can be awaited or iterated only once: keep its value, or call the endpoint again")
