"""Database connections that are opened on demand, reused, and never carried across a fork. It has no thread."""

import os
import threading
import weakref
from contextlib import suppress
from typing import Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


class Pool[C: _Closable]:
    """The idle connections of one store. The ledger's few threads bound how many there are.

    Take, use and give back a connection inside `with gate:`.
    """

    def __init__(self) -> None:
        self._idle: list[C] = []
        weakref.finalize(self, _close_all, self._idle)
        gate.watch(self)

    def take(self) -> C | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give(self, connection: C) -> None:
        self._idle.append(connection)

    def clear(self) -> None:
        _close_all(self._idle)


class _Gate:
    """Holds a fork back until no connection is in use, and closes them all first.

    A child that shares a socket garbles its parent's session. One that inherits an open SQLite file believes that it
    has the parent's locks, even on new connections, and loses its writes when the parent removes the log.
    """

    def __init__(self) -> None:
        self._pools: weakref.WeakSet[Pool[_Closable]] = weakref.WeakSet()
        self._door = threading.Lock()
        self._left = threading.Condition()
        self._inside: list[None] = []

    def watch[C: _Closable](self, pool: Pool[C]) -> None:
        with self._door:
            self._pools.add(pool)  # type: ignore[arg-type]

    def __enter__(self) -> None:
        with self._door:
            self._inside.append(None)

    def __exit__(self, *exc_info: object) -> None:
        self._inside.pop()
        if self._door.locked():
            with self._left:
                self._left.notify()

    def shut(self) -> None:
        self._door.acquire()
        with self._left:
            self._left.wait_for(lambda: not self._inside)
        for pool in self._pools:
            pool.clear()

    def reopen(self) -> None:
        self._left = threading.Condition()  # in a child, a thread that is gone may hold the old one
        self._door.release()


def _close_all[C: _Closable](connections: list[C]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=gate.shut, after_in_parent=gate.reopen, after_in_child=gate.reopen)
