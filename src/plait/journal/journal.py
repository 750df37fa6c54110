"""What a run has done so far, folded from its records, and the way that new records reach the store."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import blake2b
from time import time
from typing import Any

from msgspec.structs import replace

from plait.errors import CodecError, Interrupt, StoreError
from plait.journal import records
from plait.journal.codec import Classes, Ref, Row, Values
from plait.journal.ledger import Lease
from plait.journal.records import (
    Address,
    Called,
    Noted,
    Output,
    Question,
    Record,
    Resumed,
    Routed,
    Started,
    StateCalled,
    StateSaved,
    Stopped,
    is_moot,
    prefixes,
)
from plait.journal.shape import Leeway

_SOON_S = 0.001


class Journal:
    """`save`, `load`, `add` and `ask` may be called from the threads of `def` nodes too."""

    lease: Lease
    conversation: str | None = None
    leeway = Leeway()
    """What the migrations allow of a graph that has changed."""

    def __init__(self, values: Values, past: Iterable[Record] = ()) -> None:
        self.values = values
        self.nonce = ""
        self.shapes: dict[Address, Ref] = {}
        """Those of the run's own graph, at the empty address, and of the graphs that its nodes have called."""
        self.notes: dict[str, str] = {}
        self.outputs: dict[Address, Output] = {}
        self.routes: dict[Address, tuple[str, ...]] = {}
        self.states: dict[Address, Ref] = {}
        self.state_calls: dict[Address, StateCalled] = {}
        self.saved: dict[Address, Ref] = {}
        self.answers: dict[tuple[Address, str], Ref] = {}
        self.passed: set[tuple[Address, str]] = set()
        """The static pauses that a resume has gone past."""
        self.going: list[Question] = []
        """The questions that were answered or passed since the last pause."""
        self._shown: dict[str, Question] = {}
        self._marks: list[str] = []

        # The rest is of this call alone.
        self.waiting: set[Address] = set()
        """Work that is not entered, since all that it waits for is still unanswered."""
        self.has_input = False
        """Whether this call was given the input, and so need not load it from its record."""
        self.has_news = False
        """Whether this call has raised a question that the caller has not seen."""
        self.lent: set[Address] = set()
        """The states of which a node may hold a part, and so edit it unseen."""
        self._asked: dict[Address, dict[str, Question]] = {}
        self._unwritten: list[Record] = []
        self._added = self._durable = 0
        self._lock = threading.RLock()
        for record in past:
            self._fold(record)

    def save(self, value: object, classes: Classes) -> Ref:
        with self._lock:
            return self.values.save(value, classes)

    def load(self, ref: Ref, classes: Classes) -> Any:
        with self._lock:
            return self.values.load(ref, classes)

    def fingerprint(self, value: object) -> str:
        with self._lock:
            return self.values.fingerprint(value)

    def shown(self, ref: Ref | None, classes: Classes) -> Any:
        """A value for people to look at: plain data if its class is not at hand."""
        if ref is None:
            return None
        try:
            return self.load(ref, classes)
        except CodecError:
            return self.values.plain(ref)

    def add(self, *new: Record) -> None:
        """Queue records, which the next `flush` commits together."""
        with self._lock:
            for record in new:
                self._fold(record)
            self._unwritten += new
            self._added += len(new)

    def take(self) -> tuple[list[bytes], list[Row]]:
        """All that has yet to be written, as rows."""
        with self._lock:
            unwritten, self._unwritten = self._unwritten, []
            return [records.encode(unwritten)] if unwritten else [], self.values.take_new()

    async def flush(self) -> None:
        """Wait until all that was added is durable."""
        if (added := self._added) == self._durable:
            return
        try:
            await self.lease.write(*self.take())
        except StoreError as error:
            error.run_id = self.lease.run_id
            raise
        self._durable = max(self._durable, added)

    def flush_soon(self) -> None:
        """Have all that was added written in a moment, unless a `flush` has done it by then."""
        self.lease.loop.call_later(_SOON_S, self._write_behind)

    def _write_behind(self) -> None:
        if self._unwritten:
            with suppress(StoreError):  # the next `flush` raises it
                self.lease.write(*self.take())

    def key(self, *parts: object) -> str:
        """A name that is the same wherever this run is driven, and that no other run has."""
        return blake2b(repr((self.nonce, parts)).encode(), digest_size=16).hexdigest()

    def resume(self, answers: Mapping[str, Ref], shape: Ref, edits: list[StateSaved]) -> None:
        """Go on with these answers. What waits only for other questions will not be entered."""
        self.add(Resumed(time(), shape, dict(answers), bool(edits)), *edits)
        for question in self.questions():
            self.ask(question)
            self.waiting.update(prefixes(question.address))
        self.waiting.difference_update(*(prefixes(question.address) for question in self.going))

    def enter(self, address: Address) -> bool:
        """Whether to start the work at an address. If so, it will ask its open questions again or drop them."""
        if address in self.waiting:
            return False
        self._asked.pop(address, None)
        return True

    def ask(self, question: Question) -> None:
        with self._lock:
            if (known := self._shown.get(question.id)) is None:
                self.has_news = True
            elif known.deadline is not None and question.deadline is not None:
                question = replace(question, deadline=known.deadline)  # it counts from when it was first asked
            self._asked.setdefault(question.address, {})[question.id] = question

    def pause(self) -> Stopped:
        """The record of a pause with the questions that are open now."""
        asked = {q.id: q for here in self._asked.values() for q in here.values() if not is_moot(q, self.outputs)}
        new = tuple(question for question in asked.values() if question != self._shown.get(question.id))
        return Stopped("paused", time(), new, tuple(each for each in self._shown if each not in asked))

    def questions(self) -> list[Question]:
        """The questions that are on record and open."""
        return [question for question in self._shown.values() if not is_moot(question, self.outputs)]

    def interrupts(self, classes: Classes) -> list[Interrupt]:
        def show(q: Question) -> Interrupt:
            info, expects, default = (self.shown(ref, classes) for ref in (q.info, q.expects, q.default))
            deadline = None if q.deadline is None else datetime.fromtimestamp(q.deadline, UTC)
            return Interrupt(q.id, q.path, q.kind, info, expects, q.public, deadline, default)

        return list(map(show, self.questions()))

    def _fold(self, record: Record) -> None:
        match record:
            case Output():
                self.outputs[record.address] = record
            case Routed():
                self.routes[record.address] = record.targets
            case StateSaved():
                self.states[record.address] = record.value
            case StateCalled():
                self.state_calls[record.address] = record
            case Started():
                self.nonce, self.shapes[()] = record.nonce, record.shape
            case Called():
                self.shapes[record.address] = record.shape
            case Noted():
                self.notes = record.notes
            case Stopped(status="paused"):
                self._fold_pause(record)
            case Resumed():
                self._fold_resume(record)

    def _fold_pause(self, record: Stopped) -> None:
        self.going = []
        for each in record.withdrawn:
            self._shown.pop(each, None)
        for question in record.questions:
            self._shown[question.id] = question
            if question.kind != "dynamic":
                self._marks.append(question.id)
            elif question.saved is not None:
                self.saved[question.address] = question.saved

    def _fold_resume(self, record: Resumed) -> None:
        self.shapes[()] = record.shape
        if record.edited:
            self.state_calls = {address: call for address, call in self.state_calls.items() if call.wrote}
        for each in [*self._marks, *record.answers]:
            if (question := self._shown.pop(each, None)) is None:
                continue
            self.going.append(question)
            if question.kind == "dynamic":
                self.answers[question.address, question.key] = record.answers[each]
            else:
                self.passed.add((question.address, question.kind))
        self._marks = []
