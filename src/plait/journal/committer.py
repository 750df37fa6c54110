"""The one writer of a store: it shares commits between runs, finds the write that fails one, and renews leases."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from plait.errors import LeaseLostError, StoreError
from plait.journal.store import Change, Head, Status, Store
from plait.journal.worker import BEAT, Worker, post, resolve

if TYPE_CHECKING:
    from plait.journal.lease import Lease
    from plait.journal.ledger import Ledger


class Job:
    """Changes that land together. The last is to the lease's own run."""

    __slots__ = ("changes", "future", "landed", "lease")

    def __init__(self, lease: Lease, changes: Sequence[Change]) -> None:
        self.lease, self.changes, self.landed = lease, changes, False
        self.future: asyncio.Future[None] = lease.loop.create_future()

    def shows_in(self, head: Head | None) -> bool:
        change = self.changes[-1]
        return change.drop_run if head is None else head.owner == change.owner and head.info.version >= change.version


class Committer:
    """Writes all that is waiting in one commit, and between commits renews the leases and looks for their signals."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.leases: dict[str, Lease] = {}
        self._store = store
        self._ledger = ledger  # kept alive, and so the store's only one, for as long as the thread runs
        self._beat = min(BEAT, store.lease / 8)
        self._worker = Worker(self._work, self._beat, self.leases)
        self._lock = threading.RLock()  # a store that does not block is written by its callers' threads
        self._due = 0.0

    def submit(self, job: Job) -> None:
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

    def _work(self, jobs: list[Job]) -> None:
        with self._lock:
            if jobs:
                self._commit(jobs)
                by_loop: dict[asyncio.AbstractEventLoop, list[Job]] = {}
                for job in jobs:
                    by_loop.setdefault(job.lease.loop, []).append(job)
                for loop, theirs in by_loop.items():
                    post(loop, _finish, theirs)
            if self.leases and monotonic() >= self._due:
                self._tend()
                self._due = monotonic() + self._beat / 2

    def _commit(self, jobs: list[Job]) -> None:
        started = monotonic()
        try:
            self._apply(jobs)
        except Exception as error:
            for job in jobs:
                if not job.landed:
                    job.lease.error = job.lease.error or store_error(error)
        stuck = []
        for job in jobs:
            lease, change = job.lease, job.changes[-1]
            if not change.hold:
                self.leases.pop(lease.owner, None)
                if not job.landed:
                    stuck.append(lease)
            elif job.landed:
                lease.renewed = started
                if change.status:
                    self.leases[lease.owner] = lease
            elif isinstance(lease.error, LeaseLostError):
                self._drop(lease, lease.error)
        if stuck:
            with suppress(Exception):  # then the leases run out by themselves
                heads = self._own_heads(stuck).values()
                self._store.commit([freeing(head, head.owner, "failed") for head in heads if head.info.owned])

    def _apply(self, jobs: list[Job]) -> None:
        """Land every job that can land, halving a batch to find those that cannot. Raise if the store is down."""
        if not (jobs := [job for job in jobs if job.lease.error is None]):
            return
        failure = None
        try:
            if self._store.commit([change for job in jobs for change in job.changes]):
                for job in jobs:
                    job.landed = True
                return
        except Exception as error:
            failure = store_error(error)
            self._store.commit([])  # if even this fails, no job is to blame, and trying each would only take long
        heads = {head.info.run_id: head for head in self._store.heads([job.lease.run_id for job in jobs])}
        for job in jobs:
            job.landed = job.shows_in(heads.get(job.lease.run_id))
        left = [job for job in jobs if not job.landed]
        if len(jobs) > 1:
            self._apply(left[: len(left) // 2])
            self._apply(left[len(left) // 2 :])
        elif left:
            left[0].lease.error = failure or _lost(left[0].lease)

    def _tend(self) -> None:
        for lease in list(self.leases.values()):
            if lease.loop.is_closed():
                self.leases.pop(lease.owner, None)
        leases, started = list(self.leases.values()), monotonic()
        try:
            heads, due = self._own_heads(leases), {}
            for lease in leases:
                if (head := heads.get(lease.owner)) is None:
                    self._drop(lease, _lost(lease))
                    continue
                if head.signals:
                    post(lease.loop, lease.hear, head.signals)
                if started - lease.renewed > self._store.lease / 4:
                    same = (head.owner, head.info.version)
                    due[lease] = Change(lease.run_id, same, *same, head.length, touch=False)
            if due and self._store.commit(list(due.values())):
                for lease in due:
                    lease.renewed = started
        except Exception as error:
            for lease in leases:
                if monotonic() - lease.renewed > self._store.lease:
                    self._drop(lease, store_error(error))

    def _own_heads(self, leases: list[Lease]) -> dict[str, Head]:
        """By owner, the heads of those leases that nobody has taken over."""
        mine = {(lease.run_id, lease.owner) for lease in leases}
        heads = self._store.heads([run_id for run_id, _ in mine])
        return {head.owner: head for head in heads if (head.info.run_id, head.owner) in mine}

    def _drop(self, lease: Lease, error: StoreError) -> None:
        lease.error = lease.error or error
        if self.leases.pop(lease.owner, None):
            post(lease.loop, lease.lose, error)


def _finish(jobs: list[Job]) -> None:
    for job in jobs:
        resolve(job.future, None, None if job.landed else job.lease.error)


def store_error(error: Exception) -> StoreError:
    """The error as a StoreError of its own, since each run that it fails marks it with its id."""
    if isinstance(error, StoreError):
        wrapped, cause = type(error)(str(error)), error.__cause__
    else:
        wrapped, cause = StoreError(f"the store failed: {type(error).__name__}: {error}"), error
    wrapped.__cause__ = cause
    return wrapped


def freeing(head: Head, owner: str, status: Status) -> Change:
    version = head.info.version
    return Change(head.info.run_id, (head.owner, version), owner, version + 1, head.length, status=status, hold=False)


def _lost(lease: Lease) -> LeaseLostError:
    return LeaseLostError(f"run {lease.run_id!r} was taken over after its lease ran out, so this owner may not write")
