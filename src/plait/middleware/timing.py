"""`timeout`: limits on how long a node may take, in all and for each chunk."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from math import inf
from typing import Any

from plait.errors import UsageError
from plait.middleware.checks import check_seconds
from plait.middleware.errors import NodeTimeoutError
from plait.runtime import Context
from plait.runtime.attempts import Diverted, streams
from plait.runtime.endpoints import Endpoint, Middleware


def timeout(
    seconds: float | None = None, *, first_chunk: float | None = None, between_chunks: float | None = None
) -> Middleware:
    """Cancel the node, and fail it with `NodeTimeoutError`, if it takes too long.

    `seconds` limits the whole of it. `first_chunk` and `between_chunks` limit each wait for a chunk, and do not count
    the time that a slow reader holds the node back. With either, a node that can stream does, in every call form.
    """
    limits = {"seconds": seconds, "first_chunk": first_chunk, "between_chunks": between_chunks}
    if all(limit is None for limit in limits.values()):
        raise UsageError("timeout needs seconds, first_chunk or between_chunks")
    for name, limit in limits.items():
        if limit is not None:
            check_seconds(f"timeout's {name}", limit)
    return _Timeout(seconds or inf, first_chunk or inf, between_chunks or inf)


@dataclass(frozen=True)
class _Timeout:
    seconds: float
    first_chunk: float
    between_chunks: float
    transparent = True

    def __call__(self, next: Endpoint) -> Any:
        needs_chunks = min(self.first_chunk, self.between_chunks) < inf

        def endpoint(value: Any, ctx: Context[Any, Any]) -> Any:
            if needs_chunks:
                ctx = Diverted(ctx, chunked=True)
            return (self._chunks if streams(ctx) else self._whole)(next, value, ctx)

        return endpoint

    async def _whole(self, next: Endpoint, value: Any, ctx: Context[Any, Any]) -> Any:
        with _Alarm(self.seconds) as alarm:
            alarm.expect("output", self.first_chunk)
            return await next(value, ctx)

    async def _chunks(self, next: Endpoint, value: Any, ctx: Context[Any, Any]) -> AsyncIterator[Any]:
        async with next(value, ctx) as reply:
            with _Alarm(self.seconds) as alarm:
                alarm.expect("first chunk", self.first_chunk)
                async for chunk in reply:
                    alarm.rest()
                    yield chunk
                    alarm.expect("next chunk", self.between_chunks)


class _Alarm:
    """Cancels the current task, but only while that waits for the node, and turns the cancellation into an error.

    A chunk moves the deadline and not the timer, which sets itself again when it finds that it is early.
    """

    timer: asyncio.TimerHandle | None = None
    error: NodeTimeoutError | None = None

    def __init__(self, seconds: float) -> None:
        self.loop = asyncio.get_running_loop()
        task: Any = asyncio.current_task()
        self.task, self.cancels = task, task.cancelling()
        self.seconds, self.end = seconds, self.loop.time() + seconds
        self.due = self.set_for = inf

    def __enter__(self) -> _Alarm:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.timer is not None:
            self.timer.cancel()
        if self.error is not None and self.task.uncancel() <= self.cancels:
            raise self.error from None

    def expect(self, what: str, within: float) -> None:
        now = self.loop.time()
        self.what, self.within, self.due = what, within, min(self.end, now + within)
        if now >= self.end:
            raise self._lateness()
        if self.due < self.set_for:
            self._set()

    def rest(self) -> None:
        self.due = inf
        if self.error is not None:  # the node has swallowed its cancellation
            raise self.error

    def _set(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.set_for = self.due
        self.timer = self.loop.call_at(self.due, self._ring) if self.due < inf else None

    def _ring(self) -> None:
        if self.due > self.set_for:
            self._set()
        else:
            self.error = self._lateness()
            self.task.cancel()

    def _lateness(self) -> NodeTimeoutError:
        if self.due == self.end:
            return NodeTimeoutError(f"it did not finish within {self.seconds} s")
        return NodeTimeoutError(f"its {self.what} did not come within {self.within} s")
