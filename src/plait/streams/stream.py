"""`Stream`, the async iterator that Plait hands out, and the ways to derive one stream from others."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, Self, TypeVar

from plait.errors import StreamClosedError, UsageError
from plait.streams.concat import concat
from plait.streams.feed import Cursor, Feed, Flow
from plait.streams.tasks import close, stop

T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):  # noqa: UP046  (the list that `copy` returns would make it invariant)
    """An async iterator that can be closed, with `async with` or `aclose()`. Closing it closes what it reads from.

    `Stream(source)` wraps a list or any other iterable, async or not.
    """

    __plait_stream__ = True
    __slots__ = ("_chunks", "_upstream")

    def __init__(self, source: AsyncIterable[T_co] | Iterable[T_co], *upstream: object) -> None:
        self._chunks: AsyncIterator[T_co] = aiter(source) if isinstance(source, AsyncIterable) else _each(source)
        # A generator that was never started does not run its `finally`, so what it reads from is closed from here.
        self._upstream = (*upstream, source) if isinstance(source, Stream) else upstream

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._chunks

    def __anext__(self) -> Awaitable[T_co]:
        return self._chunks.__anext__()

    async def aclose(self) -> None:
        """Stop the stream, and wait until whatever fed it has cleaned up."""
        chunks, upstream = self._chunks, self._upstream
        self._chunks, self._upstream = _Closed(), ()
        try:
            await close(chunks)
        finally:
            for source in upstream:
                await close(source)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def join(self, of: object = Any) -> T_co:
        """Read to the end, and `concat` the chunks. `of` is the type whose empty value no chunks give."""
        async with self:
            return concat([chunk async for chunk in self], of)

    def map[U](self, convert: Callable[[T_co], U]) -> Stream[U]:
        return Stream((convert(chunk) async for chunk in self), self)

    def filter(self, keep: Callable[[T_co], object]) -> Stream[T_co]:
        return Stream((chunk async for chunk in self if keep(chunk)), self)

    def copy(self, count: int) -> list[Stream[T_co]]:
        """Streams that each give every chunk. This one is read once, as fast as the fastest of them asks.

        Chunks are kept until the slowest copy has read them. This stream is closed when all copies are.
        """
        if count < 1:
            raise UsageError(f"a stream needs at least 1 copy, not {count}")
        shared = _Shared(self)
        flow = Flow(shared.feed)
        return [Stream(_Copy(flow, shared)) for _ in range(count)]


class Named[T](NamedTuple):
    """A chunk of `merge_named`, with the name of its stream."""

    source: str
    chunk: T


class Ended(NamedTuple):
    """The mark in `merge_named` that one of its streams has no more chunks."""

    source: str


def merge[T](*streams: AsyncIterable[T]) -> Stream[T]:
    """The chunks of all the streams, as they come. An error in one ends the merge, and closes the others."""
    return Stream(_merged(streams), *streams)


def merge_named[T](streams: Mapping[str, AsyncIterable[T]]) -> Stream[Named[T] | Ended]:
    """Like `merge`, but says which stream each chunk is from, and when each has ended."""

    async def marked(name: str, stream: AsyncIterable[T]) -> AsyncIterator[Named[T] | Ended]:
        async for chunk in stream:
            yield Named(name, chunk)
        yield Ended(name)

    return merge(*(Stream(marked(name, stream), stream) for name, stream in streams.items()))


async def pour[T](source: AsyncIterable[T], feed: Feed[T]) -> None:
    """Write all of `source` to `feed`, and close it in the task that read it."""
    try:
        async for chunk in source:
            if feed.put(chunk):
                await feed.make_room()
    finally:
        await close(source)


async def _each[T](items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


async def _merged[T](streams: tuple[AsyncIterable[T], ...]) -> AsyncIterator[T]:
    feed: Feed[T] = Feed()
    cursor = Cursor(Flow(feed)).hold()
    left = len(streams)

    async def relay(stream: AsyncIterable[T]) -> None:
        nonlocal left
        try:
            await pour(stream, feed)
        except BaseException as error:
            feed.end(error)
            raise
        left -= 1
        if not left:
            feed.end()

    if tasks := [asyncio.create_task(relay(stream)) for stream in streams]:
        try:
            async for chunk in cursor:
                yield chunk
        finally:
            await stop(tasks)


class _Closed(AsyncIterator[Any]):
    async def __anext__(self) -> Any:
        raise StreamClosedError("this stream was closed")


class _FastestFeed[T](Feed[T]):
    """Waits only for the fastest reader, so that one task can read the copies one after another."""

    def holds_back(self, number: int) -> bool:
        return all(reader.page.number < number for reader in self.readers)


class _Shared[T]:
    """What the copies of a stream have in common. Its task starts with the first read and ends with the last copy."""

    def __init__(self, source: Stream[T]) -> None:
        self.source = source
        self.feed: Feed[T] = _FastestFeed()
        self.open = 0
        self.task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self.task is None:
            feed = self.feed  # the task must not hold `self`, or dropping the copies would not end it
            self.task = asyncio.create_task(pour(self.source, feed))
            self.task.add_done_callback(
                lambda task: feed.end(asyncio.CancelledError() if task.cancelled() else task.exception())
            )

    async def release(self) -> None:
        self.open -= 1
        if not self.open:
            await stop([self.task] if self.task else [])
            await self.source.aclose()

    def __del__(self) -> None:
        if self.task is not None and not self.task.get_loop().is_closed():
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)


class _Copy[T](AsyncIterator[T]):
    def __init__(self, flow: Flow[T], shared: _Shared[T]) -> None:
        self._cursor = Cursor(flow).hold()
        self._shared: _Shared[T] | None = shared
        shared.open += 1

    async def __anext__(self) -> T:
        if self._shared is not None:
            self._shared.start()
        return await self._cursor.__anext__()

    async def aclose(self) -> None:
        shared, self._shared = self._shared, None
        if shared is not None:
            self._cursor.close()
            await shared.release()

    def __del__(self) -> None:
        if self._shared is not None and self._cursor in self._shared.feed.readers:
            self._shared.feed.readers.remove(self._cursor)  # a dropped copy must not pin the buffer
