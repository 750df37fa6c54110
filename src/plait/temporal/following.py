"""Waiting for a run that a worker drives, and passing on its chunks and events as if it had never changed workers."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from plait.errors import ConcatError, DispatchError
from plait.events import Chunk, Discarded, Event, NodeEnd, NodeError
from plait.journal.codec import Classes
from plait.journal.ledger import ledger
from plait.runtime.watch import Watch
from plait.streams import concat
from plait.streams.feed import Feed
from plait.temporal.channel import Batch, Channel
from plait.temporal.connection import Connection, Trouble
from plait.temporal.packing import unpack, unpack_error, unpack_events
from plait.temporal.standing import Order, Standing, standing
from plait.temporal.workflow import Job

_LAST_WORD_S = 3  # a worker sends its last message after the run has stopped, and may die in between


@dataclass(frozen=True)
class Fleet:
    """The workers of one queue, and how to reach them."""

    connection: Connection
    channel: Channel
    queue: str
    patience: float


class Chunks:
    """Each attempt streams the output from its start, so what has already been passed on is skipped."""

    def __init__(self, of: object) -> None:
        self.feed: Feed[Any] = Feed(of)
        self._sent: list[Any] = []
        self._seen: int | None = 0
        """How far this attempt has come. None once it has said something else than an earlier one."""

    def restart(self) -> None:
        self._seen = 0

    async def take(self, chunks: list[Any]) -> None:
        for chunk in chunks:
            if self._seen is None:
                return
            if self._seen == len(self._sent):
                self._sent.append(chunk)
                await self.feed.send(chunk)
            elif chunk != self._sent[self._seen]:
                self._seen = None
                return
            self._seen += 1

    async def finish(self, stored: list[Any], *, has_ended: bool) -> bool:
        """Make up for what is missing from the stored output. False if what was sent is not the start of that."""
        if not has_ended or self._seen != len(self._sent):
            self.restart()
            await self.take(stored)
        if self._seen == len(self._sent):
            return True
        with suppress(ConcatError):  # the same output may have been cut differently
            sent, whole = concat(self._sent, self.feed.of), concat(stored, self.feed.of)
            if isinstance(whole, str | bytes) and len(whole) > len(sent) and whole[: len(sent)] == sent:
                await self.feed.send(whole[len(sent) :])
                return True
            return bool(sent == whole)
        return False


class Events:
    """Each attempt numbers its visits from 1, which is `own`. The chunks of a lost one are marked as discarded."""

    def __init__(self, watch: Watch, own: int, numbers: Iterator[int]) -> None:
        self._watch, self._own, self._fresh = watch, own, numbers
        self._numbers = {1: own}
        self._streaming: dict[int, Event] = {}

    async def restart(self) -> None:
        for event in self._streaming.values():
            await self._send(Discarded(event.run_id, event.path, event.kind, event.visit, 1))
        self._numbers, self._streaming = {1: self._own}, {}

    async def take(self, batch: list[Event]) -> None:
        for event in batch:
            if event.visit not in self._numbers:
                self._numbers[event.visit] = next(self._fresh)
            event.visit = self._numbers[event.visit]
            if isinstance(event, Chunk):
                self._streaming[event.visit] = event
            elif isinstance(event, NodeEnd | NodeError | Discarded):
                self._streaming.pop(event.visit, None)
            await self._send(event)

    async def _send(self, event: Event) -> None:
        if self._watch._put(event):
            await self._watch.make_room()


class Follower:
    chunks: Chunks | None = None
    events: Events | None = None
    has_ended = False
    """Whether the worker's last message has come."""
    error: BaseException | None = None
    """What the call on the worker has raised."""

    def __init__(self, fleet: Fleet, job: Job, order: Order, classes: Classes, *, outlasts_server: bool) -> None:
        self.fleet, self.job, self.order, self.classes = fleet, job, order, classes
        self._outlasts_server = outlasts_server
        self._last = Batch(0, 0, [])

    async def wait(self) -> None:
        """Return when the run has stopped, and all its messages have been passed on."""
        lookout = asyncio.create_task(self._look_out())
        try:
            stood = await self._poll(lookout)
        finally:
            lookout.cancel()
            await asyncio.gather(lookout, return_exceptions=True)
        stopped = stood and stood.stopped
        if stopped and (stopped.failure or (self.order.streams and stopped.status != "cancelled")):
            heard = monotonic()
            while not self.has_ended and monotonic() - heard < _LAST_WORD_S:
                heard = monotonic() if await self._read() else await asyncio.sleep(0.005, heard)

    async def _poll(self, lookout: asyncio.Task[None]) -> Standing | None:
        heard, version = monotonic(), None
        while True:
            if self.order.streams and await self._read():
                heard = monotonic()
                if self.has_ended:
                    return None
                continue
            info = await self.fleet.channel.info(self.job.run_id)
            if info.status != "running" and info.version != version:
                stood, version = await standing(ledger(self.fleet.channel.store), info.run_id), info.version
                if stood.stopped:
                    return stood
            elif monotonic() - heard > 1 and not self.order.streams and await self._read():
                return None  # it has been queued again from outside
            if lookout.done():
                lookout.result()
            await asyncio.sleep(min(0.005 + (monotonic() - heard) / 20, 0.05 if self.order.streams else 0.25))

    async def _read(self) -> bool:
        batches = await self.fleet.channel.read(self.order.ticket, self._last)
        for batch in batches:
            if batch.attempt != self._last.attempt:
                if self.chunks:
                    self.chunks.restart()
                if self.events:
                    await self.events.restart()
            self._last = batch
            for kind, data in batch.messages:
                if kind == "end":
                    self.has_ended, self.error = True, unpack_error(data) if data else None
                elif kind == "chunks" and self.chunks:
                    await self.chunks.take(unpack(data, self.classes))
                elif kind == "events" and self.events:
                    await self.events.take(unpack_events(data, self.classes))
        return bool(batches)

    async def _look_out(self) -> None:
        """Raise once the run has had no worker for a while, for a reason that was there at two looks in a row."""
        patience, run_id = self.fleet.patience, self.job.run_id
        driven, pause, before = monotonic(), 0.5, None
        while True:
            await asyncio.sleep(pause := min(2 * pause, patience / 2))
            info = await self.fleet.channel.info(run_id)
            trouble = None if info.owned else await self._trouble()
            driven = monotonic() if info.owned else driven
            if trouble and (trouble.is_final or (before and monotonic() - driven >= patience)):
                error = DispatchError(f"nobody drives the run: {trouble.reason}. Run {run_id!r} is kept as it is")
                error.run_id = run_id
                raise error
            before = trouble

    async def _trouble(self) -> Trouble | None:
        try:
            return await self.fleet.connection.trouble(self.job)
        except DispatchError as error:
            return None if self._outlasts_server else Trouble(str(error))
