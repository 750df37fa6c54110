"""A thread that works off a queue and ends when it is idle, and the way back from it to an event loop."""

import asyncio
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import Empty, SimpleQueue

BEAT = 0.25  # seconds between two looks at the leases, and of idleness before a thread ends


class Worker[T]:
    """A thread that hands `work` all that is queued, at least once a beat. It lives while it has items or `duties`."""

    def __init__(self, work: Callable[[list[T]], None], beat: float = BEAT, duties: Collection[object] = ()) -> None:
        self._work, self._beat, self._duties = work, beat, duties
        self._queue: SimpleQueue[T | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._in_hand = 0

    def load(self) -> int:
        return self._queue.qsize() + self._in_hand

    def put(self, item: T) -> None:
        self._queue.put(item)
        self.start()

    def start(self) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="plait-store", daemon=True)
                thread.start()
                self._thread = thread

    def join(self, timeout: float | None) -> None:
        with self._lock:
            if (thread := self._thread) is None:
                return
            self._queue.put(None)
        thread.join(timeout)

    def _run(self) -> None:
        stopping = False
        while True:
            try:
                batch = [self._queue.get(timeout=self._beat)]
            except Empty:
                batch = []
            while not self._queue.empty():
                batch.append(self._queue.get())
            stopping = stopping or None in batch
            self._in_hand = len(batch)
            self._work([item for item in batch if item is not None])
            self._in_hand = 0
            with self._lock:
                if self._queue.empty() and (stopping or not (batch or self._duties)):
                    self._thread = None
                    return


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *args: object) -> None:
    with suppress(RuntimeError):  # the loop has been closed, so nobody is waiting
        loop.call_soon_threadsafe(callback, *args)


def resolve[T](future: asyncio.Future[T], result: T, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
        future.exception()  # counts as retrieved, since a caller may drop the future
