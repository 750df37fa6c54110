"""The async face of a store: who owns which run, and the threads that keep the store off the event loop.

Every write is a compare-and-set on the run's `(owner, version)`. That one rule fences an owner that was replaced,
leaves no gap after a failed write, and makes a retry harmless. Whoever takes a lease in a conversation also changes the
head of its newest run, in the same commit, so the same rule gives a conversation one owner at a time.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, time_ns
from typing import Any, Generic, NamedTuple, TypeVar, get_args
from weakref import WeakValueDictionary, finalize, ref
from zlib import crc32

from plait.errors import (
    DamagedStoreError,
    LeaseLostError,
    RunBusyError,
    RunExistsError,
    StoreError,
    UnknownRunError,
    UsageError,
)
from plait.journal.store import MAX_NAME, MAX_ROWS, Change, Head, NewRun, Row, RunInfo, Status, Store

__all__ = ["Lease", "Ledger", "Saved", "ledger"]

T = TypeVar("T")

MAX_SIGNAL = 4096
_BEAT = 0.25  # seconds between two looks at the leases, and of idleness before a thread ends
_READERS = 4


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
        self._committer = _Committer(self._store, self)
        self._readers = [_Worker(self._serve) for _ in range(_READERS)]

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
                raise _busy(newest or follows, "has just been changed by another caller")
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
                raise _busy(head.info, "is being driven by another caller")
            if head.info.version != info.version:
                raise _busy(head.info, "has just been changed by another caller")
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
                [_unseal(row, "record", run_id) for row in records],
                [(row[0], _unseal(row, "value", run_id)) for row in rows],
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
        text = f"{_token()}:{data.hex()} "  # the token tells a second message from one that a store sent twice

        def send() -> bool:
            heads = self._store.heads([run_id])
            if not (heads and heads[0].info.owned and self._store.signal(run_id, heads[0].owner, text)):
                return False
            if lease := self._committer.leases.get(heads[0].owner):
                _post(lease._loop, lease._hear, heads[0].signals + text)
            return True

        return await self._ask(send)

    def close(self, timeout: float | None = None) -> None:
        """Block until what is queued has been written and the threads have ended. Leases are no longer renewed."""
        self._committer.close(timeout)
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
                raise _busy(head.info, "is being driven by another caller")
        return newest + [head for head in running if newest and head.info.run_id != newest[0].info.run_id]

    async def _take(
        self,
        lease: Lease,
        rivals: list[Head],
        records: Sequence[bytes],
        values: Sequence[Row],
        survey: Callable[[], Any],
    ) -> Lease:
        fences = [_free(head, lease._owner, head.info.status)._replace(touch=False) for head in rivals]
        try:
            await lease._submit(*fences, lease._next(records, values)._replace(status="running"))
        except asyncio.CancelledError:
            # The commit goes ahead without us. Its release is queued now, in case we are cancelled again.
            await asyncio.wait([lease._end(lease._next((), ()), "cancelled")], timeout=1)
            raise
        except LeaseLostError:
            pass
        else:
            return lease
        await self._ask(survey)  # we lost a race, and a second look names the winner
        raise RunBusyError(f"another caller got to run {lease.run_id!r} or its conversation first; try again")

    async def _ask(self, question: Callable[[], T]) -> T:
        """Call something that uses the store, off the event loop."""
        if not self._store.blocking:
            return _guarded(question)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        min(self._readers, key=_Worker.load).put((question, future))
        return await future

    def _serve(self, questions: list[tuple[Callable[[], Any], asyncio.Future[Any]]]) -> None:
        for question, future in questions:
            try:
                _post(future.get_loop(), _resolve, future, _guarded(question), None)
            except Exception as error:
                _post(future.get_loop(), _resolve, future, None, error)


class Lease:
    """The right to write one run, renewed until it is released. Use it on the event loop that took it."""

    on_signal: Callable[[bytes], None] | None = None
    """Called with each message from `Ledger.signal`. Messages wait until it is set."""
    on_lost: Callable[[StoreError], None] | None = None
    """Called once if the run has another owner, or may have one because the lease could not be renewed."""

    def __init__(
        self,
        ledger: Ledger,
        run_id: str,
        conversation: str | None,
        expect: tuple[str, int] | NewRun,
        version: int,
        length: int,
    ) -> None:
        self.run_id = run_id
        self._ledger, self._conversation = ledger, conversation
        self._loop = asyncio.get_running_loop()
        self._owner = _token()
        # The head as it will be once all that is queued has been written.
        self._expect, self._version, self._length = expect, version, length
        self._ended = False
        self._heard: set[str] = set()
        self._renewed = 0.0
        self._error: StoreError | None = None

    @property
    def version(self) -> int:
        """That of the run, once all that is queued has been written."""
        return self._version

    def write(self, records: Sequence[bytes], values: Sequence[Row]) -> asyncio.Future[None]:
        """Queue a write. The future resolves when it is durable; dropping or cancelling that does not stop it."""
        return self._submit(self._next(records, values))

    async def release(self, status: Status, records: Sequence[bytes] = (), values: Sequence[Row] = ()) -> None:
        """Make a last write and end the lease. If any write failed, free the run as `"failed"` and raise its error."""
        await self._end(self._next(records, values), status)

    async def rewrite(
        self, status: Status, records: Sequence[bytes] | None, drop_values: Collection[int] | None
    ) -> None:
        """Replace the records (None deletes the run), delete values of the scope (None: all), and end the lease."""
        if records is None and self._conversation is None:
            drop_values = None
        elif records is None:
            try:
                if len(await self._ledger.runs(conversation=self._conversation, limit=2)) == 1:
                    drop_values = None  # they would outlive the last run that can reach them
            except BaseException:
                self._end(self._next((), ()), status)
                raise
        refs = None if drop_values is None else [each for each in drop_values if 0 <= each < MAX_ROWS]
        self._length = 0
        change = self._next(records or (), ())._replace(drop_records=True, drop_values=refs, drop_run=records is None)
        await self._end(change, status)

    def _next(self, records: Sequence[bytes], values: Sequence[Row]) -> Change:
        if self._ended:
            raise LeaseLostError(f"the lease on run {self.run_id!r} has been released")
        try:
            rows, sealed = _seal(enumerate(records, self._length)), _seal(values)
        except StoreError as error:  # fails like any other write, so that no later one is applied
            rows, sealed, self._error = [], [], self._error or error
        self._version += 1
        self._length += len(rows)
        expect, self._expect = self._expect, (self._owner, self._version)
        return Change(self.run_id, expect, self._owner, self._version, self._length, rows, sealed)

    def _end(self, change: Change, status: Status) -> asyncio.Future[None]:
        self._ended = True
        return self._submit(change._replace(status=status, hold=False))

    def _submit(self, *changes: Change) -> asyncio.Future[None]:
        job = _Job(self, changes)
        self._ledger._committer.submit(job)
        return job.future

    def _hear(self, signals: str) -> None:
        for signal in signals.split():
            if self.on_signal and not self._ended and signal not in self._heard:
                self._heard.add(signal)
                self.on_signal(bytes.fromhex(signal.partition(":")[2]))

    def _lose(self, error: StoreError) -> None:
        if self.on_lost and not self._ended:
            self.on_lost(error)


class _Job:
    """Changes that land together. The last is to the lease's own run."""

    __slots__ = ("changes", "future", "landed", "lease")

    def __init__(self, lease: Lease, changes: Sequence[Change]) -> None:
        self.lease, self.changes, self.landed = lease, changes, False
        self.future: asyncio.Future[None] = lease._loop.create_future()

    def shows_in(self, head: Head | None) -> bool:
        change = self.changes[-1]
        return change.drop_run if head is None else head.owner == change.owner and head.info.version >= change.version


class _Committer:
    """Writes all that is waiting in one commit, and between commits renews the leases and looks for their signals."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.leases: dict[str, Lease] = {}
        self._store = store
        self._ledger = ledger  # kept alive, and so the store's only one, for as long as the thread runs
        self._beat = min(_BEAT, store.lease / 8)
        self._worker = _Worker(self._work, self._beat, self.leases)
        self._lock = threading.RLock()  # a store that does not block is written by its callers' threads
        self._due = 0.0

    def submit(self, job: _Job) -> None:
        if self._store.blocking:
            self._worker.put(job)
            return
        with self._lock:
            self._commit([job])
        self._worker.start()
        _finish([job])

    def close(self, timeout: float | None) -> None:
        self._worker.join(timeout)
        for lease in list(self.leases.values()):
            self._drop(lease, StoreError(f"the store was closed while run {lease.run_id!r} was being driven"))

    def _work(self, jobs: list[_Job]) -> None:
        with self._lock:
            if jobs:
                self._commit(jobs)
                by_loop: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
                for job in jobs:
                    by_loop.setdefault(job.lease._loop, []).append(job)
                for loop, theirs in by_loop.items():
                    _post(loop, _finish, theirs)
            if self.leases and monotonic() >= self._due:
                self._tend()
                self._due = monotonic() + self._beat / 2

    def _commit(self, jobs: list[_Job]) -> None:
        started = monotonic()
        try:
            self._apply(jobs)
        except Exception as error:
            for job in jobs:
                if not job.landed:
                    job.lease._error = job.lease._error or _store_error(error)
        stuck = []
        for job in jobs:
            lease, change = job.lease, job.changes[-1]
            if not change.hold:
                self.leases.pop(lease._owner, None)
                if not job.landed:
                    stuck.append(lease)
            elif job.landed:
                lease._renewed = started
                if change.status:
                    self.leases[lease._owner] = lease
            elif isinstance(lease._error, LeaseLostError):
                self._drop(lease, lease._error)
        if stuck:
            with suppress(Exception):  # then the leases run out by themselves
                heads = self._own_heads(stuck).values()
                self._store.commit([_free(head, head.owner, "failed") for head in heads if head.info.owned])

    def _apply(self, jobs: list[_Job]) -> None:
        """Land every job that can land, halving a batch to find those that cannot. Raise if the store is down."""
        if not (jobs := [job for job in jobs if job.lease._error is None]):
            return
        failure = None
        try:
            if self._store.commit([change for job in jobs for change in job.changes]):
                for job in jobs:
                    job.landed = True
                return
        except Exception as error:
            failure = _store_error(error)
            self._store.commit([])  # if even this fails, no job is to blame, and trying each would only take long
        heads = {head.info.run_id: head for head in self._store.heads([job.lease.run_id for job in jobs])}
        for job in jobs:
            job.landed = job.shows_in(heads.get(job.lease.run_id))
        left = [job for job in jobs if not job.landed]
        if len(jobs) > 1:
            self._apply(left[: len(left) // 2])
            self._apply(left[len(left) // 2 :])
        elif left:
            left[0].lease._error = failure or _lost(left[0].lease)

    def _tend(self) -> None:
        for lease in list(self.leases.values()):
            if lease._loop.is_closed():
                self.leases.pop(lease._owner, None)
        leases, started = list(self.leases.values()), monotonic()
        try:
            heads, due = self._own_heads(leases), {}
            for lease in leases:
                if (head := heads.get(lease._owner)) is None:
                    self._drop(lease, _lost(lease))
                    continue
                if head.signals:
                    _post(lease._loop, lease._hear, head.signals)
                if started - lease._renewed > self._store.lease / 4:
                    same = (head.owner, head.info.version)
                    due[lease] = Change(lease.run_id, same, *same, head.length, touch=False)
            if due and self._store.commit(list(due.values())):
                for lease in due:
                    lease._renewed = started
        except Exception as error:
            for lease in leases:
                if monotonic() - lease._renewed > self._store.lease:
                    self._drop(lease, _store_error(error))

    def _own_heads(self, leases: list[Lease]) -> dict[str, Head]:
        """By owner, the heads of those leases that nobody has taken over."""
        mine = {(lease.run_id, lease._owner) for lease in leases}
        heads = self._store.heads([run_id for run_id, _ in mine])
        return {head.owner: head for head in heads if (head.info.run_id, head.owner) in mine}

    def _drop(self, lease: Lease, error: StoreError) -> None:
        lease._error = lease._error or error
        if self.leases.pop(lease._owner, None):
            _post(lease._loop, lease._lose, error)


class _Worker(Generic[T]):
    """A thread that hands `work` all that is queued, at least once a beat. It lives while it has items or `duties`."""

    def __init__(self, work: Callable[[list[T]], None], beat: float = _BEAT, duties: Collection[object] = ()) -> None:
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


def _post(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *args: object) -> None:
    with suppress(RuntimeError):  # the loop has been closed, so nobody is waiting
        loop.call_soon_threadsafe(callback, *args)


def _finish(jobs: list[_Job]) -> None:
    for job in jobs:
        _resolve(job.future, None, None if job.landed else job.lease._error)


def _resolve(future: asyncio.Future[T], result: T, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
        future.exception()  # counts as retrieved, since a caller may drop the future


def _guarded(question: Callable[[], T]) -> T:
    try:
        return question()
    except (StoreError, RunBusyError, RunExistsError, UnknownRunError):
        raise
    except Exception as error:
        raise _store_error(error) from error


def _store_error(error: Exception) -> StoreError:
    """The error as a StoreError of its own, since each run that it fails marks it with its id."""
    if isinstance(error, StoreError):
        wrapped, cause = type(error)(str(error)), error.__cause__
    else:
        wrapped, cause = StoreError(f"the store failed: {type(error).__name__}: {error}"), error
    wrapped.__cause__ = cause
    return wrapped


def _free(head: Head, owner: str, status: Status) -> Change:
    version = head.info.version
    return Change(head.info.run_id, (head.owner, version), owner, version + 1, head.length, status=status, hold=False)


def _token() -> str:
    return os.urandom(8).hex()


def _seal(rows: Iterable[Row]) -> list[Row]:
    """Add to each row a checksum that starts from its number, so that a row in the wrong place is caught too."""
    sealed = []
    for number, data in rows:
        if not 0 <= number < MAX_ROWS:
            raise StoreError(f"a store numbers records and values from 0 to {MAX_ROWS - 1}, and cannot keep {number}")
        sealed.append((number, crc32(data, number).to_bytes(4) + data))
    return sealed


def _unseal(row: Row, kind: str, run_id: str) -> bytes:
    number, sealed = row
    if isinstance(sealed, bytes) and crc32(data := sealed[4:], number).to_bytes(4) == sealed[:4]:
        return data
    raise DamagedStoreError(f"{kind} {number} of run {run_id!r} fails its checksum; restore the store from a backup")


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


def _busy(info: RunInfo | None, why: str) -> RunBusyError:
    assert info is not None
    within = "" if info.conversation is None else f" of conversation {info.conversation!r}"
    error = RunBusyError(f"run {info.run_id!r}{within} {why}; try again when that caller is done")
    error.run_id = info.run_id
    return error


def _lost(lease: Lease) -> LeaseLostError:
    return LeaseLostError(f"run {lease.run_id!r} was taken over after its lease ran out, so this owner may not write")
