"""Ending tasks and iterators for certain, even while the caller is cancelled again and again."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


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


async def stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks once, and wait until their `finally` blocks have run."""
    for task in tasks:
        task.cancel()
    await wait_out(tasks)


async def apart(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine in a task of its own, which is cancelled only once however often the caller is."""
    task = asyncio.get_running_loop().create_task(coroutine)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await stop([task])
        raise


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
