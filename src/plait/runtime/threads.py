"""The threads in which `def` functions and generators run."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from plait.streams.feed import PAGE

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from plait.runtime.visit import Visit


THREADS = 256
"""How many `def` functions run at once, at each depth of nesting."""
_CLEANUP_S = 0.25
_END = object()

_depth = ContextVar("plait.threads", default=0)


@cache
def _pool(depth: int) -> Executor:
    """A function that waits for others waits on a deeper pool than its own, so nested calls cannot starve."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(THREADS, thread_name_prefix=f"plait-{depth}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def submit[T](work: Callable[[], T]) -> Future[T]:
    """Start `work` in a thread, with a copy of the caller's context variables."""
    context, depth = copy_context(), _depth.get()
    context.run(_depth.set, depth + 1)
    return _pool(depth).submit(context.run, guarded, work)


def guarded[T](work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # which no asyncio future can carry
        raise RuntimeError("the function raised StopIteration") from error


async def call[T](work: Callable[[], T], visit: Visit) -> T:
    """A cancel returns at once, and leaves the function to finish unheard."""
    if visit.in_place and (portal := visit.scope.run.portal):
        return await portal.in_place(work)
    run = visit.scope.run
    waiter = run.loop.create_future()
    if run.wakeups is None:
        run.wakeups = Wakeups(run.loop)
    future = submit(work)
    future.add_done_callback(partial(run.wakeups.add, waiter))
    try:
        await waiter
    except BaseException:
        future.cancel()
        _abandon(future, visit)
        raise
    return future.result()


class Wakeups:
    """Functions that end together wake the loop once, since that is a system call and a switch of threads."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._is_due = False

    def add(self, waiter: asyncio.Future[None], _: object) -> None:
        self._waiters.append(waiter)
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_due = False  # first, so that a waiter added from here on is either seen below or wakes the loop again
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)


async def iterate[T](make: Callable[[], Iterable[T]], visit: Visit | None) -> AsyncIterator[T]:
    """Make, drive and close a generator in one thread, a few chunks ahead of the reader."""
    loop = asyncio.get_running_loop()
    chunks: asyncio.Queue[Any] = asyncio.Queue()
    room, stopped = threading.Semaphore(PAGE), False

    def work() -> None:
        source = make()
        try:
            for chunk in source:
                if stopped:
                    break
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)
                room.acquire()
                if stopped:
                    break
        finally:
            if hasattr(source, "close"):
                source.close()

    future = submit(work)
    done = asyncio.wrap_future(future)
    done.add_done_callback(lambda _: chunks.put_nowait(_END))
    try:
        while (chunk := await chunks.get()) is not _END:
            room.release()
            yield chunk
        await done
    finally:
        stopped = True
        room.release()
        if not future.cancel():
            await asyncio.wait([done], timeout=_CLEANUP_S)  # long enough for a generator at rest to run its `finally`
        if not done.cancel() and not done.cancelled():
            done.exception()
        _abandon(future, visit)


def _abandon(future: Future[Any], visit: Visit | None) -> None:
    if visit is not None and not future.done():
        origin = visit.origin
        origin.abandoned = [*origin.abandoned, future]


async def outwait(visit: Visit) -> None:
    """Wait for the threads of earlier attempts, so that a node never runs beside itself."""
    for future in visit.abandoned:
        if not future.done():
            ended = asyncio.Event()
            future.add_done_callback(_notifier(ended))
            await ended.wait()
    visit.abandoned = ()


def _notifier(event: asyncio.Event) -> Callable[[object], None]:
    loop = asyncio.get_running_loop()

    def notify(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(event.set)

    return notify
