"""Ending tasks and iterators for certain, even while the caller is cancelled again and again."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Generator
from contextvars import Context
from types import coroutine
from typing import Any
from weakref import WeakSet

doomed: WeakSet[asyncio.Future[Any]] = WeakSet()
"""The tasks that `cancel` has been called on."""


async def wait_out(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all are done. A cancellation meanwhile does not reach them, and is raised afterwards."""
    cancelled = None
    while pending := [future for future in futures if not future.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancelled = error
    for future in futures:
        if not future.cancelled():
            future.exception()  # marks it as seen, so that asyncio does not log it
    if cancelled is not None:
        raise cancelled


def cancel(task: asyncio.Future[Any]) -> None:
    """Cancel a task for good, and only once, so that its clean-up is not cut short."""
    if not task.done() and task not in doomed:
        doomed.add(task)
        task.cancel()


async def stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until their `finally` blocks have run."""
    for task in tasks:
        cancel(task)
    await wait_out(tasks)


@coroutine
def apart[T](work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine in a task of its own, which is cancelled only once however often the caller is."""
    shield = _Shield(asyncio.get_running_loop().create_task(work))
    try:
        yield shield
    except BaseException:
        if shield.cancellation is None or not shield.task.done():
            raise
    if shield.cancellation is not None:
        raise shield.cancellation
    return shield.task.result()  # type: ignore[no-any-return]


class _Shield:
    """A future-like object, as `asyncio.isfuture` defines one, that keeps its waiter until a task has ended.

    With `asyncio.shield`, a call would take seven more objects and another turn of the loop.
    """

    __slots__ = ("_asyncio_future_blocking", "_loop", "cancellation", "task")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self.task, self._loop, self._asyncio_future_blocking = task, task.get_loop(), True
        self.cancellation: asyncio.CancelledError | None = None

    def add_done_callback(self, resume: Callable[[Any], None], *, context: Context) -> None:
        self.task.add_done_callback(resume, context=context)

    def cancel(self, msg: object = None) -> bool:
        if self.task.done():
            return False  # the waiter is cancelled when it resumes
        self.cancellation = cancellation(msg)
        cancel(self.task)
        return True


def cancellation(msg: object) -> asyncio.CancelledError:
    """The error of `Future.cancel(msg)`. anyio knows its own cancellations by their message."""
    return asyncio.CancelledError() if msg is None else asyncio.CancelledError(msg)


async def close(iterator: object) -> None:
    """Close an async iterator, if it is of a kind that can be closed."""
    if (aclose := getattr(iterator, "aclose", None)) is not None:
        await aclose()


def wake(waiters: list[asyncio.Future[None]]) -> None:
    """Wake and forget all that `sleep` in this list."""
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
    waiters.clear()


def sleep(waiters: list[asyncio.Future[None]]) -> asyncio.Future[None]:
    """A future for the next `wake` of this list. Unlike `asyncio.Event`, a list is free while nobody waits."""
    waiter = asyncio.get_running_loop().create_future()
    waiters.append(waiter)
    return waiter
