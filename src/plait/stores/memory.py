"""A store in this process's memory. It is also the shortest example of the `Store` protocol."""

import os
import threading
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from time import monotonic, time

from plait.errors import StoreError
from plait.journal.store import Change, Head, NewRun, Row, RunInfo, Status
from plait.stores.base import BaseStore

_Label = tuple[str, str | None]
_EVERY_RUN: _Label = ("", None)

_lock = threading.RLock()  # one for all stores, so that a fork can wait until none is in mid-change
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(slots=True, eq=False)
class _Run:
    number: int
    run_id: str
    graph: str
    conversation: str | None
    values: dict[int, bytes]  # one dict for all the runs of a conversation
    records: list[Row] = field(default_factory=list)
    status: Status = "running"
    created: float = field(default_factory=time)
    updated: float = 0
    expires: float = 0
    owner: str = ""
    version: int = 0
    length: int = 0
    signals: str = ""

    def labels(self) -> list[_Label]:
        return [_EVERY_RUN, ("status", self.status), ("graph", self.graph), ("conversation", self.conversation)]

    def head(self) -> Head:
        times = datetime.fromtimestamp(self.created, UTC), datetime.fromtimestamp(self.updated, UTC)
        owned = self.expires > monotonic()
        info = RunInfo(self.run_id, self.graph, self.conversation, self.status, *times, owned, self.version)
        return Head(info, self.owner, self.length, self.signals)


class MemoryStore(BaseStore):
    """Keeps runs until the process ends: for tests, and for pauses that need not outlive it."""

    blocking = False

    def __init__(self, *, lease: float = 10) -> None:
        super().__init__(lease=lease)
        self._runs: dict[str, _Run] = {}
        self._index: dict[_Label, list[_Run]] = {}  # oldest first
        self._numbers = count()

    def __repr__(self) -> str:
        return "MemoryStore()"

    def commit(self, changes: Sequence[Change]) -> bool:
        with _lock:
            self._check_open()
            if not self._fits(changes):
                return False
            for change in changes:
                self._apply(change)
            return True

    def heads(self, run_ids: Sequence[str]) -> list[Head]:
        with _lock:
            self._check_open()
            return [run.head() for run_id in run_ids if (run := self._runs.get(run_id))]

    def find(
        self, *, status: Status | None, graph: str | None, conversation: str | None, after: str | None, limit: int
    ) -> list[Head]:
        filters = {"status": status, "graph": graph, "conversation": conversation}
        wanted: set[_Label] = {label for label in filters.items() if label[1] is not None} or {_EVERY_RUN}
        with _lock:
            self._check_open()
            runs = min((self._index.get(label, []) for label in wanted), key=len)
            if after is not None and after not in self._runs:
                return []
            end = len(runs) if after is None else bisect_left(runs, self._runs[after].number, key=_number)
            found: list[Head] = []
            for position in reversed(range(end)):
                if len(found) == limit:
                    break
                if wanted.issubset(runs[position].labels()):
                    found.append(runs[position].head())
            return found

    def read(self, run_id: str, *, values: bool) -> tuple[Head, list[Row], list[Row]] | None:
        with _lock:
            self._check_open()
            if (run := self._runs.get(run_id)) is None:
                return None
            return run.head(), run.records.copy(), sorted(run.values.items()) if values else []

    def signal(self, run_id: str, owner: str, text: str) -> bool:
        with _lock:
            run = self._runs.get(run_id)
            if run is None or run.owner != owner or run.expires <= monotonic():
                return False
            run.signals += text
            return True

    def _fits(self, changes: Sequence[Change]) -> bool:
        """Whether all the changes can be applied, each after those before it."""
        heads: dict[str, tuple[str, int] | None] = {}
        scopes: dict[str, _Label] = {}
        added: set[tuple[_Label, int]] = set()
        for change in changes:
            run, expect = self._runs.get(change.run_id), change.expect
            head = heads.get(change.run_id, run and (run.owner, run.version))
            if isinstance(expect, NewRun):
                label = ("conversation", expect.conversation)
                taken = expect.conversation is not None and (label in self._index or label in scopes.values())
                if head is not None or (expect.first and taken):
                    return False
                scopes[change.run_id] = ("run", change.run_id) if expect.conversation is None else label
            elif head != expect:
                return False
            elif run:
                scopes[run.run_id] = ("run", run.run_id) if run.conversation is None else run.labels()[-1]
            heads[change.run_id] = None if change.drop_run else (change.owner, change.version)
            scope = scopes[change.run_id]
            stored = run.values if run else self._index[scope][0].values if scope in self._index else {}
            for ref, _ in change.values:
                if ref in stored or (scope, ref) in added:
                    raise StoreError(f"run {change.run_id!r} wrote value {ref}, which its scope already has")
                added.add((scope, ref))
        return True

    def _apply(self, change: Change) -> None:
        if isinstance(new := change.expect, NewRun):
            earlier = None if new.conversation is None else self._index.get(("conversation", new.conversation))
            values = earlier[0].values if earlier else {}
            run = _Run(next(self._numbers), change.run_id, new.graph, new.conversation, values)
            self._runs[run.run_id] = run
            self._list(run, run.labels())
        run = self._runs[change.run_id]
        run.owner, run.version, run.length = change.owner, change.version, change.length
        run.expires = monotonic() + self.lease if change.hold else 0
        if change.touch:
            run.updated = time()
        if change.status:
            self._unlist(run, [("status", run.status)])
            self._list(run, [("status", change.status)])
            run.status, run.signals = change.status, ""
        if change.drop_records:
            run.records.clear()
        for ref in list(run.values) if change.drop_values is None else change.drop_values:
            run.values.pop(ref, None)
        run.records += change.records
        run.values.update(change.values)
        if change.drop_run:
            self._unlist(self._runs.pop(run.run_id), run.labels())

    def _list(self, run: _Run, labels: list[_Label]) -> None:
        for label in labels:
            insort(self._index.setdefault(label, []), run, key=_number)

    def _unlist(self, run: _Run, labels: list[_Label]) -> None:
        for label in labels:
            runs = self._index[label]
            del runs[bisect_left(runs, run.number, key=_number)]
            if not runs:
                del self._index[label]


def _number(run: _Run) -> int:
    return run.number
