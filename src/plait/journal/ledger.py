"""The async face of a store: reading runs, and deciding who may own one.

Every write is a compare-and-set on the run's `(owner, version)`. That one rule fences an owner that was replaced,
leaves no gap after a failed write, and makes a retry harmless. Whoever takes a lease in a conversation also changes the
head of its newest run, in the same commit, so the same rule gives a conversation one owner at a time.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import time_ns
from typing import Any, NamedTuple, get_args
from weakref import WeakValueDictionary, finalize, ref

from plait.errors import (
    DamagedStoreError,
    LeaseLostError,
    RunBusyError,
    RunExistsError,
    StoreError,
    UnknownRunError,
    UsageError,
)
from plait.journal.committer import Committer, freeing, store_error
from plait.journal.lease import Lease, new_token, unseal
from plait.journal.store import MAX_NAME, MAX_ROWS, Head, NewRun, Row, RunInfo, Status, Store
from plait.journal.worker import Worker, post, resolve

__all__ = ["CHANGED", "DRIVEN", "Lease", "Ledger", "Saved", "busy", "ledger"]


MAX_SIGNAL = 4096
_READERS = 4
DRIVEN = (
    "is being driven by another caller; try again when that caller is done or, if its process has died, "
    "when its lease has run out (in 10 seconds at most, by default)"
)
CHANGED = "has just been changed by another caller; try again when that caller is done"


class Saved(NamedTuple):
    """One snapshot of a run, with the values of its whole scope in the order of their refs."""

    info: RunInfo
    records: list[bytes]
    values: list[Row]


class Ledger:
    """Begins, reads and claims the runs of one store, for any number of event loops. Get it from `ledger(store)`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reset()
        finalize(self, _flush, ref(self))  # at exit, this runs before the store's older finalizer drops its connections

    def _reset(self) -> None:
        self.committer = Committer(self._store, self)
        self._readers = [Worker(self._serve) for _ in range(_READERS)]

    async def begin(
        self,
        run_id: str,
        *,
        graph: str,
        conversation: str | None = None,
        follows: RunInfo | None = None,
        records: Sequence[bytes] = (),
        values: Sequence[Row] = (),
    ) -> Lease:
        """Make a run, owned and with its first records. In a conversation, `follows` must be the newest run."""
        _check_names(run_id=run_id, graph=graph, conversation=conversation)

        def survey() -> list[Head]:
            if self._store.heads([run_id]):
                raise RunExistsError(f"the run id {run_id!r} is in use; choose another, or go on with Resume")
            if conversation is None:
                return []
            rivals = self._rivals(conversation)
            newest = rivals[0].info if rivals else None
            if (newest and (newest.run_id, newest.version)) != (follows and (follows.run_id, follows.version)):
                raise busy(newest or follows, CHANGED)
            return rivals

        rivals = [] if conversation is None else await self._ask(survey)
        # Versions start from the clock, so that those of a deleted run never fit a later run with its id.
        lease = Lease(self, run_id, conversation, NewRun(graph, conversation, follows is None), time_ns() // 1000, 0)
        return await self._take(lease, rivals, records, values, survey)

    async def claim(self, info: RunInfo, *, records: Sequence[bytes] = (), values: Sequence[Row] = ()) -> Lease:
        """Take over a run that has no owner, and has not changed since `info` was read."""

        def survey() -> tuple[Head, list[Head]]:
            head = self._head(info.run_id)
            if head.info.owned:
                raise busy(head.info, DRIVEN)
            if head.info.version != info.version:
                raise busy(head.info, CHANGED)
            rivals = [] if info.conversation is None else self._rivals(info.conversation)
            return head, [rival for rival in rivals if rival.info.run_id != info.run_id]

        head, rivals = await self._ask(survey)
        lease = Lease(self, info.run_id, info.conversation, (head.owner, info.version), info.version, head.length)
        return await self._take(lease, rivals, records, values, survey)

    async def info(self, run_id: str) -> RunInfo:
        """A run's head, or `UnknownRunError`."""
        _check_names(run_id=run_id)
        return (await self._ask(partial(self._head, run_id))).info

    async def read(self, run_id: str, *, values: bool = True) -> Saved:
        """All that is stored of a run, checked against its checksums."""
        _check_names(run_id=run_id)

        def load() -> Saved:
            if (found := self._store.read(run_id, values=values)) is None:
                raise _unknown(run_id)
            head, records, rows = found
            if (positions := [position for position, _ in records]) != list(range(head.length)):
                odd = min(set(range(head.length)).symmetric_difference(positions), default=0)
                fault = "is missing" if odd < head.length else "lies past the end"
                raise DamagedStoreError(f"record {odd} of run {run_id!r} {fault}; restore the store from a backup")
            return Saved(
                head.info,
                [unseal(row, "record", run_id) for row in records],
                [(row[0], unseal(row, "value", run_id)) for row in rows],
            )

        return await self._ask(load)

    async def runs(
        self,
        *,
        status: Status | None = None,
        graph: str | None = None,
        conversation: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> list[RunInfo]:
        """A page of runs, newest first. `after` is the last run of the page before, which must still exist."""
        _check_names(graph=graph, conversation=conversation, after=after)
        if status is not None and status not in get_args(Status):
            raise UsageError(f"{status!r} is no status; use one of {', '.join(get_args(Status))}")
        if not isinstance(limit, int) or limit < 0:
            raise UsageError(f"limit must be a whole number, 0 or more, not {limit!r}")

        def page() -> list[RunInfo]:
            most = min(limit, 2**62)
            heads = self._store.find(status=status, graph=graph, conversation=conversation, after=after, limit=most)
            if not heads and after is not None:
                self._head(after)  # a page after a deleted run must not pass for the end of the list
            return [head.info for head in heads]

        return await self._ask(page)

    async def signal(self, run_id: str, data: bytes) -> bool:
        """Leave a small message for the run's present owner, in any process. Return whether there is one."""
        _check_names(run_id=run_id)
        if len(data) > MAX_SIGNAL:
            raise UsageError(f"a signal holds at most {MAX_SIGNAL} bytes, not {len(data)}")
        text = f"{new_token()}:{data.hex()} "  # the token tells a second message from one that a store sent twice

        def send() -> bool:
            heads = self._store.heads([run_id])
            if not (heads and heads[0].info.owned and self._store.signal(run_id, heads[0].owner, text)):
                return False
            if lease := self.committer.leases.get(heads[0].owner):
                post(lease.loop, lease.hear, heads[0].signals + text)
            return True

        return await self._ask(send)

    def close(self, timeout: float | None = None) -> None:
        """Block until what is queued has been written and the threads have ended. Leases are no longer renewed."""
        self.committer.close(timeout)
        for reader in self._readers:
            reader.join(timeout)

    def _head(self, run_id: str) -> Head:
        if heads := self._store.heads([run_id]):
            return heads[0]
        raise _unknown(run_id)

    def _rivals(self, conversation: str) -> list[Head]:
        """The runs to fence on taking a lease in a conversation: its newest, then any with a stalled owner."""
        find = partial(self._store.find, graph=None, conversation=conversation, after=None)
        # The newest is read first, so that a lease taken between the two reads fails our compare-and-set on it.
        newest, running = find(status=None, limit=1), find(status="running", limit=MAX_ROWS)
        for head in running:
            if head.info.owned:
                raise busy(head.info, DRIVEN)
        return newest + [head for head in running if newest and head.info.run_id != newest[0].info.run_id]

    async def _take(
        self,
        lease: Lease,
        rivals: list[Head],
        records: Sequence[bytes],
        values: Sequence[Row],
        survey: Callable[[], Any],
    ) -> Lease:
        fences = [freeing(head, lease.owner, head.info.status)._replace(touch=False) for head in rivals]
        try:
            await lease.submit(*fences, lease.change(records, values)._replace(status="running"))
        except asyncio.CancelledError:
            # The commit goes ahead without us. Its release is queued now, in case we are cancelled again.
            await asyncio.wait([lease.end(lease.change((), ()), "cancelled")], timeout=1)
            raise
        except LeaseLostError:
            pass
        else:
            return lease
        await self._ask(survey)  # we lost a race, and a second look names the winner
        raise RunBusyError(f"another caller got to run {lease.run_id!r} or its conversation first; try again")

    async def _ask[T](self, question: Callable[[], T]) -> T:
        """Call something that uses the store, off the event loop."""
        if not self._store.blocking:
            return _guarded(question)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        min(self._readers, key=Worker.load).put((question, future))
        return await future

    def _serve(self, questions: list[tuple[Callable[[], Any], asyncio.Future[Any]]]) -> None:
        for question, future in questions:
            try:
                post(future.get_loop(), resolve, future, _guarded(question), None)
            except Exception as error:
                post(future.get_loop(), resolve, future, None, error)


_ledgers: WeakValueDictionary[int, Ledger] = WeakValueDictionary()  # by id: a ledger keeps its store alive
_ledgers_lock = threading.RLock()


def ledger(store: Store) -> Ledger:
    """The ledger of a store."""
    with _ledgers_lock:
        if (found := _ledgers.get(id(store))) is None:
            found = _ledgers[id(store)] = Ledger(store)
        return found


def _flush(weak: ref[Ledger]) -> None:
    if alive := weak():
        alive.close(timeout=2)


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and must not renew its leases."""
    global _ledgers_lock
    _ledgers_lock = threading.RLock()
    for each in list(_ledgers.values()):
        each._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def _guarded[T](question: Callable[[], T]) -> T:
    try:
        return question()
    except StoreError, RunBusyError, RunExistsError, UnknownRunError:
        raise
    except Exception as error:
        raise store_error(error) from error


def _check_names(**names: object) -> None:
    for what, name in names.items():
        if name is None and what != "run_id":
            continue
        if not isinstance(name, str):
            raise UsageError(f"{what} must be a str, not {type(name).__name__}")
        if len(name) > MAX_NAME or not (name or what == "graph"):
            raise UsageError(f"{what} must have 1 to {MAX_NAME} characters, not {len(name)}")
        if not name.isprintable() and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name):
            raise UsageError(f"{what} {name!r} holds a NUL or a lone surrogate, which a database cannot; leave it out")


def _unknown(run_id: str) -> UnknownRunError:
    return UnknownRunError(f"the store has no run {run_id!r}; check the id, and that this is the store it was run with")


def busy(info: RunInfo | None, why: str) -> RunBusyError:
    assert info is not None
    within = "" if info.conversation is None else f" of conversation {info.conversation!r}"
    error = RunBusyError(f"run {info.run_id!r}{within} {why}")
    error.run_id = info.run_id
    return error
