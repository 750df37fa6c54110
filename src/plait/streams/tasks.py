"""Ending tasks and iterators for certain, even while the caller is cancelled again and again."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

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


async def apart(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine in a task of its own, which is cancelled only once however often the caller is."""
    loop = asyncio.get_running_loop()
    task, ended = loop.create_task(coroutine), _Ended(loop=loop)
    task.add_done_callback(ended)
    try:
        await ended
    except asyncio.CancelledError:
        await stop([task])
        raise
    return task.result()


class _Ended(asyncio.Future[None]):
    """A future that is its own callback. `asyncio.shield` takes five more objects, which shows with many runs."""

    __slots__ = ()

    def __call__(self, _: object) -> None:
        if not self.done():
            self.set_result(None)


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
