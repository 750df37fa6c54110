"""`concurrency_limit` and `rate_limit`: making nodes wait for their turn, across all runs, loops and threads."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any

from plait.middleware.checks import check_count, check_seconds
from plait.middleware.gates import Gate
from plait.middleware.replay import Replay, reads_streams
from plait.middleware.slots import Slots, call_in
from plait.runtime import Context
from plait.runtime.endpoints import Middleware
from plait.runtime.visit import Visit
from plait.streams.tasks import wake


def concurrency_limit(limit: int) -> Middleware:
    """Let at most `limit` of the nodes that this one object wraps run at once. The others wait, in order.

    Nodes that depend on each other cannot deadlock. One that runs inside another may use that one's place. One that
    takes a stream asks for a place only when the stream has ended. While any waits, those that stream are not held
    back by slow readers.
    """
    check_count("concurrency_limit's limit", limit)
    return _ConcurrencyLimit(limit)


def rate_limit(calls: int, per: float = 1) -> Middleware:
    """Start at most `calls` of the nodes that this one object wraps in any `per` seconds. The others wait, in order."""
    check_count("rate_limit's calls", calls)
    check_seconds("rate_limit's per", per)
    return _RateLimit(calls, per)


class _Place:
    """A place that has been taken. The calls inside its holder can borrow it, one at a time."""

    def __init__(self, limit: _ConcurrencyLimit, outer: _Place | None) -> None:
        self.limit: _ConcurrencyLimit | None = limit
        self.outer, self.loan = outer, Slots(1)


_innermost: ContextVar[_Place | None] = ContextVar("plait.places", default=None)


class _ConcurrencyLimit(Gate):
    def __init__(self, limit: int) -> None:
        self._slots = Slots(limit)
        self._streaming: dict[Visit, None] = {}

    @asynccontextmanager
    async def passage(self, value: Any, ctx: Context[Any, Any]) -> AsyncIterator[Any]:
        visit, outer = ctx._visit, _innermost.get()
        if reads_streams(visit.form):  # whatever writes them may need a place too
            replay = Replay(visit, value)
            await replay.whole()
            value = await replay.again()
        slots = await self._take(outer)
        _innermost.set(place := _Place(self, outer))
        if visit.feed is not None:
            self._streaming[visit] = None
        try:
            yield value
        finally:
            self._streaming.pop(visit, None)
            place.limit = None
            _innermost.set(outer)
            slots.give_back()

    async def _take(self, lender: _Place | None) -> Slots:
        if self._slots.take_if_free():
            return self._slots
        while lender is not None and lender.limit is not self:
            lender = lender.outer
        slots = self._slots if lender is None else lender.loan
        await slots.take(self._unblock_all)
        return slots

    def before_chunk(self, ctx: Context[Any, Any]) -> None:
        if self._slots.waiters or ((place := _innermost.get()) and place.outer and place.outer.loan.waiters):
            _unblock(ctx._visit)

    def _unblock_all(self) -> None:
        for visit in list(self._streaming):
            call_in(visit.scope.run.loop, _unblock, visit)


def _unblock(visit: Visit) -> None:
    """Let a node's stream run ahead of its readers, one of which may be what is waiting for its place."""
    if visit.feed is not None:
        visit.feed.readers.clear()
        wake(visit.feed.stalled)


class _RateLimit(Gate):
    def __init__(self, calls: int, per: float) -> None:
        self._per = per
        self._starts: deque[float] = deque(maxlen=calls)
        self._turn = Slots(1)

    @asynccontextmanager
    async def passage(self, value: Any, ctx: Context[Any, Any]) -> AsyncIterator[Any]:
        """Only the first in line sleeps, so one that is cancelled has used nothing up."""
        starts = self._starts
        await self._turn.take()
        try:
            while len(starts) == starts.maxlen and (early := starts[0] + self._per - monotonic()) > 0:
                await asyncio.sleep(early)
            starts.append(monotonic())
        finally:
            self._turn.give_back()
        yield value
