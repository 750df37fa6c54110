"""Blocking on async work from plain code: on a loop of Plait's own, or, in a `def` node, on the loop of its run."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from plait.errors import UsageError
from plait.runtime import threads
from plait.streams.tasks import cancel

if TYPE_CHECKING:
    from plait.runtime.visit import Visit


_IDLE_LIMIT = 8


class Portal:
    """An event loop that runs in whichever thread waits on it. It is kept between calls, and so are its connections."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._work: Callable[[], None] | None = None
        self._lendable = False
        self._borrower: threading.Thread | None = None
        self._lock = threading.Lock()

    def wait[T](self, start: Callable[[], Awaitable[T]]) -> T:
        async def main() -> T:
            return await start()

        task = self.loop.create_task(main())
        task.add_done_callback(lambda _: self.loop.stop())
        if asyncio._get_running_loop() is None:
            self._run(task)
            return task.result()
        future = threads.submit(lambda: self._run(task))  # a notebook's own loop has this thread
        try:
            future.result()
        except KeyboardInterrupt:
            self.loop.call_soon_threadsafe(cancel, task)
            future.result()
            raise
        return task.result()

    def _run(self, task: asyncio.Task[Any]) -> None:
        interruption = None
        while not task.done():
            try:
                self.loop.run_forever()
                if (work := self._work) is not None:
                    self._work = None
                    work()
            except (KeyboardInterrupt, SystemExit) as error:
                if interruption is not None and interruption is not error:
                    raise  # a second Ctrl-C does not wait for the clean-up
                interruption = error
                cancel(task)
        if interruption is not None:
            if not task.cancelled():
                task.exception()
            raise interruption

    async def in_place[T](self, work: Callable[[], T]) -> T:
        """Stop the loop, which must have nothing else to do, and run a function in the waiting thread itself."""
        done: asyncio.Future[T] = self.loop.create_future()
        context = copy_context()

        def run() -> None:
            self._lendable = True
            try:
                try:
                    result = context.run(threads.guarded, work)
                finally:
                    self._take_back()
            except KeyboardInterrupt, SystemExit:
                raise
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(result)

        self._work = run
        self.loop.stop()
        return await done

    def lend(self) -> None:
        """A function that runs in place has need of the loop after all, so another thread turns it meanwhile."""
        with self._lock:
            if self._lendable and self._borrower is None:
                self._borrower = threading.Thread(target=self.loop.run_forever, name="plait-loop", daemon=True)
                self._borrower.start()

    def _take_back(self) -> None:
        with self._lock:
            self._lendable, borrower, self._borrower = False, self._borrower, None
        if borrower is not None:
            self.loop.call_soon_threadsafe(self.loop.stop)
            borrower.join()

    def close(self) -> None:
        async def end() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self.loop.shutdown_asyncgens()

        self.wait(end)
        self.loop.close()


_idle: list[Portal] = []


@contextmanager
def portal() -> Iterator[Portal]:
    """A portal that no other call is using."""
    try:
        taken = _idle.pop()
    except IndexError:
        taken = Portal()
    try:
        yield taken
    finally:
        if len(_idle) < _IDLE_LIMIT:
            _idle.append(taken)
        else:
            taken.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _disown_idle() -> None:
    """After a fork. Closing a loop here would take its descriptors out of the selector that the parent still uses."""
    _inherited.extend(_idle)
    _idle.clear()


_inherited: list[Portal] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_idle)


def wait_in_run[T](visit: Visit, start: Callable[[], Awaitable[T]]) -> T:
    """From a `def` node's thread, do async work as part of its visit."""
    from concurrent.futures import wait

    run = visit.scope.run
    if asyncio._get_running_loop() is run.loop:
        raise UsageError("this code runs on the event loop, which `sync` would block; await the async form instead")
    visit.check_open()
    if run.portal is not None:
        run.portal.lend()

    async def owned() -> T:
        visit.check_open()
        task = asyncio.current_task()
        visit.own(task)
        try:
            return await start()
        finally:
            visit.disown(task)

    future = asyncio.run_coroutine_threadsafe(owned(), run.loop)
    while not wait([future], timeout=0.25).done:
        visit.check_open()  # its loop may have stopped for good
    if future.cancelled():
        raise UsageError("the node was cancelled, so its context can no longer be used", path=visit.path)
    return future.result()
