"""What a run has done so far, folded from its records, and the way that new records reach the store."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from plait.errors import CodecError, Interrupt, StoreError
from plait.journal import records
from plait.journal.codec import Classes, Ref, Row, Values
from plait.journal.ledger import Lease
from plait.journal.records import (
    Address,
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
    prefixes,
)


class Journal:
    """`save`, `load` and `add` may be called from the threads of `def` nodes too."""

    lease: Lease
    conversation: str | None = None

    def __init__(self, values: Values, past: Iterable[Record] = ()) -> None:
        self.values = values
        self.nonce = ""
        self.shape: Ref = 0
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
        self.waiting: set[Address] = set()
        """Work that is not entered, since all that it waits for is still unanswered."""
        self.has_news = False
        """Whether this call has raised a question that the caller has not seen."""
        self._open: dict[Address, dict[str, Question]] = {}
        self._shown: set[str] = set()
        self._unwritten: list[Record] = []
        self._lock = threading.RLock()
        for record in past:
            self._fold(record)

    def save(self, value: object, classes: Classes) -> Ref:
        with self._lock:
            return self.values.save(value, classes)

    def load(self, ref: Ref, classes: Classes) -> Any:
        with self._lock:
            return self.values.load(ref, classes)

    def shown(self, ref: Ref, classes: Classes) -> Any:
        """A value for people to look at: plain data if its class is not at hand."""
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

    def take(self) -> tuple[list[bytes], list[Row]]:
        """All that has yet to be written, as rows."""
        with self._lock:
            unwritten, self._unwritten = self._unwritten, []
            return [records.encode(unwritten)] if unwritten else [], self.values.take_new()

    async def flush(self) -> None:
        """Wait until all that was added is durable."""
        try:
            await self.lease.write(*self.take())
        except StoreError as error:
            error.run_id = self.lease.run_id
            raise

    def key(self, *parts: object) -> str:
        """A name that is the same wherever this run is driven, and that no other run has."""
        return blake2b(repr((self.nonce, parts)).encode(), digest_size=16).hexdigest()

    def enter(self, address: Address) -> bool:
        """Whether to start the work at an address. If so, it will ask its open questions again or drop them."""
        if address in self.waiting:
            return False
        self._open.pop(address, None)
        return True

    def ask(self, question: Question) -> None:
        with self._lock:
            self._open.setdefault(question.address, {})[question.id] = question
            self.has_news |= question.id not in self._shown

    def questions(self) -> list[Question]:
        """The open questions, but for those inside work that has finished all the same."""
        return [
            question
            for here in self._open.values()
            for question in here.values()
            if self.outputs.keys().isdisjoint(prefixes(question.address[: -1 if question.kind == "after" else None]))
        ]

    def interrupts(self, classes: Classes) -> list[Interrupt]:
        return [
            Interrupt(
                q.id, q.path, q.kind, None if q.info is None else self.shown(q.info, classes), q.expects, q.public
            )
            for q in self.questions()
        ]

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
                self.nonce, self.shape = record.nonce, record.shape
            case Noted():
                self.notes = record.notes
            case Stopped(status="paused"):
                self._open, self.going = {}, []
                self._shown = {question.id for question in record.questions}
                for question in record.questions:
                    self.ask(question)
                    if question.saved is not None:
                        self.saved[question.address] = question.saved
            case Resumed():
                self._resume(record)

    def _resume(self, record: Resumed) -> None:
        self.shape = record.shape
        if record.edited:
            self.state_calls = {address: call for address, call in self.state_calls.items() if call.wrote}
        self.waiting = set()
        for question in self.questions():
            if question.kind != "dynamic":
                self.passed.add((question.address, question.kind))
            elif question.id in record.answers:
                self.answers[question.address, question.key] = record.answers[question.id]
            else:
                self.waiting.update(prefixes(question.address))
                continue
            self.going.append(self._open[question.address].pop(question.id))
            self._shown.discard(question.id)
        self.waiting.difference_update(*(prefixes(question.address) for question in self.going))
