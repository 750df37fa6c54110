"""A stream that is written by hand."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Self

from plait.errors import StreamClosedError, UsageError
from plait.streams.stream import Stream
from plait.streams.tasks import sleep, wake


def pipe(capacity: int = 1) -> tuple[Writer[Any], Stream[Any]]:
    """A writer and the stream that it feeds. `send` waits while `capacity` chunks are unread."""
    if capacity < 1:
        raise UsageError(f"a pipe's capacity must be at least 1, not {capacity}")
    buffer: _Buffer[Any] = _Buffer(capacity)
    return Writer(buffer), Stream(buffer)


class Writer[T]:
    """The writing end of a `pipe`. Leaving its `async with` ends the stream, with the block's error if it raised."""

    def __init__(self, buffer: _Buffer[T]) -> None:
        self._buffer = buffer

    @property
    def closed(self) -> bool:
        """Whether either end has been closed."""
        return self._buffer.end is not None

    async def send(self, chunk: T) -> None:
        """Add a chunk. Raises `StreamClosedError` once either end is closed, which tells a producer to stop."""
        buffer = self._buffer
        while len(buffer.chunks) >= buffer.capacity and buffer.end is None:
            await sleep(buffer.waiters)
        if buffer.end is not None:
            raise StreamClosedError("this pipe was closed")
        buffer.chunks.append(chunk)
        wake(buffer.waiters)

    def close(self, error: BaseException | None = None) -> None:
        """End the stream. The reader gets the chunks that were sent, and then `error` if there is one."""
        if self._buffer.end is None:
            self._buffer.end = error or StopAsyncIteration()
            wake(self._buffer.waiters)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):
            error = StreamClosedError("the pipe's writer was cancelled")  # which must not cancel the reader
        self.close(error)


class _Buffer[T](AsyncIterator[T]):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.chunks: deque[T] = deque()
        self.end: BaseException | None = None
        self.waiters: list[asyncio.Future[None]] = []

    async def __anext__(self) -> T:
        while not self.chunks:
            if self.end is not None:
                raise self.end
            await sleep(self.waiters)
        wake(self.waiters)
        return self.chunks.popleft()

    async def aclose(self) -> None:
        self.end = StreamClosedError("this pipe was closed")
        self.chunks.clear()
        wake(self.waiters)
