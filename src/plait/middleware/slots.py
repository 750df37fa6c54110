"""A fair semaphore that the event loops of several threads can share."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable


class Slots:
    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.RLock()  # the collector may close a generator that holds a slot, at any moment
        self.waiters: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def take_if_free(self) -> bool:
        with self._lock:
            if taken := self._free > 0:
                self._free -= 1
            return taken

    async def take(self, before_waiting: Callable[[], None] | None = None) -> None:
        with self._lock:
            if self.take_if_free():
                return
            waiter = asyncio.get_running_loop().create_future()
            self.waiters[waiter] = None
        try:
            if before_waiting is not None:
                before_waiting()
            await waiter
        except BaseException:
            with self._lock:
                if waiter in self.waiters:
                    del self.waiters[waiter]
                else:  # it was handed the slot just as it was cancelled
                    self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            while self.waiters:
                waiter, _ = self.waiters.popitem(last=False)
                if call_in(waiter.get_loop(), _wake, waiter):
                    return
            self._free += 1


def call_in(loop: asyncio.AbstractEventLoop, fn: Callable[..., None], *args: object) -> bool:
    """False if the loop has closed."""
    try:
        (loop.call_soon if loop is asyncio._get_running_loop() else loop.call_soon_threadsafe)(fn, *args)
    except RuntimeError:
        return False
    return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
