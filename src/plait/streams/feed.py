"""One buffer between the writer of a stream and any number of readers.

Chunks lie in a chain of small pages. The feed knows only the last page, and each cursor the page that it is on, so a
page is freed as soon as the slowest cursor has left it. A `Flow` holds the first page for a reader that has yet to
start, and holds nobody back. A writer that has filled a page waits until its readers have reached that page.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from plait.errors import StreamClosedError
from plait.streams.concat import concat
from plait.streams.hunger import Hunger, feed_all
from plait.streams.tasks import sleep, wake

PAGE = 32
"""Chunks in a page. A writer is at most two pages ahead of a reader."""
TAP_LAG = 512
"""Pages that a tap may fall behind before it is cut off."""


class Page[T]:
    __slots__ = ("chunks", "next", "number")

    def __init__(self, number: int) -> None:
        self.chunks: list[T] = []
        self.number = number
        self.next: Page[T] | None = None


class Feed[T]:
    """The writer's end. `of` is the declared type of the chunks."""

    __slots__ = ("ended", "error", "hungry", "joining", "of", "page", "readers", "stalled", "taps")

    def __init__(self, of: object = Any) -> None:
        self.of = of
        self.page: Page[T] = Page(0)
        self.ended = False
        self.error: BaseException | None = None
        self.readers: list[Cursor[T]] = []
        self.taps: list[Cursor[T]] = []
        self.hungry: list[Hunger] = []
        self.stalled: list[asyncio.Future[None]] = []
        self.joining: list[asyncio.Future[None]] = []

    def put(self, chunk: T) -> bool:
        """Add a chunk. True means that the writer must now `await make_room()`."""
        chunks = self.page.chunks
        chunks.append(chunk)
        if self.hungry:
            feed_all(self.hungry)
        return len(chunks) >= PAGE

    async def make_room(self) -> None:
        """Start a new page, and wait for the readers that are too far behind."""
        if self.stalled:  # One of several writers waits already. With a page each, every turn would wake them all.
            await sleep(self.stalled)
            return
        full = self.page
        full.next = self.page = Page(full.number + 1)
        for tap in [tap for tap in self.taps if tap.page.number < full.number - TAP_LAG]:
            tap.close()
        if not self.readers:
            await asyncio.sleep(0)  # a writer that nobody holds back must still let others run
        while self.holds_back(full.number):
            await sleep(self.stalled)

    def holds_back(self, number: int) -> bool:
        return any(reader.page.number < number for reader in self.readers)

    async def send(self, chunk: T) -> None:
        if self.put(chunk):
            await self.make_room()

    def end(self, error: BaseException | None = None) -> None:
        """End the stream. Readers get `error` after the last chunk. Only the first call counts."""
        if not self.ended:
            self.ended = True
            self.error = error
            if self.hungry:
                feed_all(self.hungry)
            wake(self.joining)

    async def finished(self) -> None:
        """Wait for the end of the stream, and raise its error if it has one."""
        while not self.ended:
            await sleep(self.joining)
        if self.error is not None:
            raise self.error


class Flow[T]:
    """A stream from its start, which can be read any number of times."""

    __slots__ = ("feed", "first")

    def __init__(self, feed: Feed[T]) -> None:
        self.feed = feed
        self.first = feed.page

    @classmethod
    def of(cls, chunks: Iterable[T], of: object = Any) -> Flow[T]:
        """A stream that has already ended."""
        feed: Feed[T] = Feed(of)
        feed.page.chunks.extend(chunks)
        feed.ended = True
        return cls(feed)

    def chunks(self) -> list[T]:
        """All that has been written so far."""
        found: list[T] = []
        page: Page[T] | None = self.first
        while page is not None:
            found += page.chunks
            page = page.next
        return found

    async def join(self) -> T:
        await self.feed.finished()
        return concat(self.chunks(), self.feed.of)


class Cursor[T]:
    """A reader's place in a feed. Cancelling a read loses nothing.

    It holds the writer back from its first read, or from `hold()`, until it is closed. A `tap` never does.
    """

    __slots__ = ("chunks", "feed", "group", "index", "page", "spare")

    def __init__(self, flow: Flow[T], *, tap: bool = False) -> None:
        self.feed = flow.feed
        self.page = flow.first
        self.chunks = flow.first.chunks
        self.index = 0
        self.spare: Hunger | None = None
        self.group: list[Cursor[T]] | None = None
        if tap:
            self.group = self.feed.taps
            self.group.append(self)

    def hold(self) -> Cursor[T]:
        if self.group is None:
            self.group = self.feed.readers
            self.group.append(self)
        return self

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        while (index := self.index) == len(self.chunks):
            if (hunger := self.advance()) is not None:
                await hunger
                self.spare = hunger
        self.index = index + 1
        return self.chunks[index]

    def rest(self) -> Flow[T]:
        """The stream from the start of this page."""
        flow = Flow(self.feed)
        flow.first = self.page
        return flow

    def advance(self) -> Hunger | None:
        """At the end of a page's chunks: turn the page, or give a future for more, or raise the stream's end.

        Once that future has been awaited, it may be put in `spare`.
        """
        feed = self.feed
        if self.group is None:
            self.hold()
        if (page := self.page.next) is not None:
            self.page, self.chunks, self.index = page, page.chunks, 0
            wake(feed.stalled)
            return None
        if feed.ended:
            raise feed.error or StopAsyncIteration
        hunger, self.spare = self.spare or Hunger(asyncio.get_running_loop()), None
        feed.hungry.append(hunger)
        return hunger

    def close(self) -> None:
        """Stop holding the writer back, and let go of the buffer."""
        feed = self.feed
        if self.group is not None and self in self.group:
            self.group.remove(self)
        self.feed = Feed()
        self.feed.end(StreamClosedError("this stream was closed before it was read to its end"))
        self.page, self.chunks, self.index = self.feed.page, [], 0
        wake(feed.stalled)
        if feed.hungry:
            feed_all(feed.hungry)

    async def aclose(self) -> None:
        self.close()
