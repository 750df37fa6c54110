"""Using a blocking object, such as a connection, from any event loop without blocking it."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

from plait.errors import UsageError


class Resource[T]:
    """An object that is opened on first use and used only in threads of its own: by default, by one call at a time.

    Calls queue for those threads, so any number of them can wait without taking threads from other work.
    """

    def __init__(self, name: str, opener: Callable[[], AbstractContextManager[T]], *, threads: int = 1) -> None:
        self._name = name
        self._opener = opener
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=f"plait-{name}")
        self._opening = threading.Lock()
        self._opened: T | None = None
        self._exits = ExitStack()
        # A script need not close it: this also runs when it is dropped, and at exit.
        self._release = weakref.finalize(self, self._exits.close)

    async def use[R](self, work: Callable[[T], R]) -> R:
        """Call `work` with the object."""
        try:
            done = self._pool.submit(lambda: work(self._open()))
        except RuntimeError:
            raise UsageError(f"this {self._name} is closed: make a new one") from None
        return await asyncio.wrap_future(done)

    async def aclose(self) -> None:
        """Let the calls that were made finish, and close the object."""
        await asyncio.to_thread(self._close)

    def _open(self) -> T:
        with self._opening:
            if self._opened is None:
                self._opened = self._exits.enter_context(self._opener())
            return self._opened

    def _close(self) -> None:
        self._pool.shutdown()
        self._release()
