"""How a stored run stands, and the order that its last caller left with it. Callers and workers read both alike."""

import asyncio
import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from plait.errors import LeaseLostError, Path, StoreError
from plait.journal import records
from plait.journal.codec import Values
from plait.journal.journal import Journal
from plait.journal.ledger import Ledger
from plait.journal.records import Noted, Question, Record, Resumed, Started, Stopped
from plait.journal.store import RunInfo
from plait.temporal.channel import Channel
from plait.temporal.workflow import Job

_NOTE = "plait.temporal"
_MISHAPS = (StoreError.__name__, LeaseLostError.__name__, asyncio.CancelledError.__name__)
"""A run that ends of these has not stopped: its store has failed, or its worker's event loop was torn down."""


class Site(msgspec.Struct):
    """Where placed work lies in its graph."""

    run_id: str
    path: Path
    steps: list[tuple[str | None, str]]
    """From the top down: the graph that the node before has called, unless it is that graph, and a node in it."""
    function: str | None
    """The name of a `map` function. Without one, the work is the last node's body."""
    form: tuple[int, int]
    streaming: bool
    live: bool
    is_redacted: bool
    """The redaction itself stays with the run, so nothing inside the work may be shown."""


class Order(msgspec.Struct, omit_defaults=True):
    """What a caller asks of the workers. It is committed with the queued run, so no worker can see an older one."""

    ticket: str = msgspec.field(default_factory=lambda: os.urandom(16).hex())
    """What the caller's messages are found under in the channel."""
    nonce: str = ""
    """That of its run. A fork has a copy of the order, which is not meant for it."""
    queue: str = ""
    is_new: bool = False
    """Whether the caller gave an input. To the worker, every call is a resume."""
    chunks: bool = False
    events: list[str] = []
    """The types of event that are wanted."""
    max_steps: int | None = None
    options: bytes = b""
    site: Site | None = None

    @property
    def streams(self) -> bool:
        return self.chunks or bool(self.events)

    def serves(self, other: Order) -> bool:
        """Whether a caller with the other order loses nothing by following this one."""
        is_plain = other.queue == self.queue and not other.max_steps and not other.options
        return is_plain and self.chunks >= other.chunks and set(self.events) >= set(other.events)

    def unwatched(self) -> Order:
        """The same, for when its caller has had its answer."""
        return msgspec.structs.replace(self, is_new=False, chunks=False, events=[])

    async def job(self, graph: str, run_id: str, channel: Channel) -> Job:
        store, is_placed = await channel.identity(), self.site is not None
        return Job(graph, run_id, self.nonce, store, channel.store.lease, self.queue, is_placed)

    def noted(self, notes: dict[str, str]) -> Noted:
        return Noted({**notes, _NOTE: msgspec.json.encode(self).decode()})


class Standing(NamedTuple):
    info: RunInfo
    nonce: str
    stopped: Stopped | None
    """How it has ended or paused. None while it has to be driven."""
    questions: list[Question]
    """Those at which it is paused."""
    order: Order | None
    is_awaited: bool
    """Whether the run has not stopped since the order was given."""
    attempts: int
    """How often it has been taken up since it last got anywhere."""

    @property
    def deadline(self) -> float | None:
        """When a paused run goes on by itself. Never while it waits at a gate, which any resume would pass."""
        questions = self.questions
        if (self.order and self.order.site) or any(question.kind != "dynamic" for question in questions):
            return None
        return min((question.deadline for question in questions if question.deadline is not None), default=None)


async def standing(book: Ledger, run_id: str) -> Standing:
    info, rows, _ = await book.read(run_id, values=False)
    return standing_of(info, records.decode(rows, run_id))


def standing_of(info: RunInfo, past: Sequence[Record]) -> Standing:
    nonce, stopped, note, is_awaited, attempts = "", None, None, False, 0
    for record in past:
        match record:
            case Started():
                nonce = record.nonce
            case Noted():
                if record.notes.get(_NOTE, note) != note:
                    note, is_awaited = record.notes[_NOTE], True
            case Resumed():
                stopped, attempts = None, attempts + 1
            case Stopped(failure=failure) if failure and failure.kind in _MISHAPS:
                pass
            case Stopped(status=status) if status != "queued":
                stopped, is_awaited, attempts = record, False, 0
            case _:
                stopped, attempts = None, 0
    order = None if note is None else msgspec.json.decode(note, type=Order)
    if order is not None and order.nonce != nonce:
        order, is_awaited = None, False
    questions = Journal(Values(), past).questions() if stopped and stopped.status == "paused" else []
    return Standing(info, nonce, stopped, questions, order, is_awaited, attempts)
