"""Waiting for a run that a worker drives, and passing on its chunks and events as if it had never changed workers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from plait.errors import ConcatError, DispatchError, Paused, StoreError
from plait.events import Chunk, Discarded, Event, NodeEnd, NodeError
from plait.journal.codec import Classes
from plait.journal.ledger import ledger
from plait.journal.records import Stopped
from plait.runtime.watch import Watch
from plait.streams import concat
from plait.streams.feed import Feed
from plait.streams.tasks import stop
from plait.temporal.channel import Batch, Channel
from plait.temporal.connection import Connection, Trouble
from plait.temporal.packing import unpack, unpack_error, unpack_events
from plait.temporal.standing import Order, standing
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
    """`since` is the run's version when its caller joined it."""

    chunks: Chunks | None = None
    events: Events | None = None
    has_ended = False
    """Whether the worker's last message has come."""
    error: BaseException | None = None
    """What the call on the worker has raised."""

    def __init__(self, fleet: Fleet, job: Job, order: Order, classes: Classes, since: int) -> None:
        self.fleet, self.job, self.order, self.classes = fleet, job, order, classes
        self._since, self._last = since, Batch(0, 0, [])
        self._is_placed = order.site is not None
        """Then a run waits for it, which is safe while a server is away, and must not fail of that."""

    async def wait(self) -> str | None:
        """Wait until the run has stopped and all its messages are passed on. Or else return why nobody drives it."""
        tasks = [asyncio.create_task(self._persist(work)) for work in (self._poll, self._look_out)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            await stop(tasks)

    async def _persist(self, work: Callable[[], Awaitable[str | None]]) -> str | None:
        while self._is_placed:
            with suppress(StoreError):
                return await work()
            await asyncio.sleep(1)
        return await work()

    async def _poll(self) -> None:
        heard, version, streams = monotonic(), None, self.order.streams
        while not self.has_ended:
            if streams and await self._read():
                heard = monotonic()
                continue
            info = await self.fleet.channel.info(self.job.run_id)
            if info.version != version and info.status not in ("queued", "running"):
                if stopped := (await standing(ledger(self.fleet.channel.store), info.run_id)).stopped:
                    return await self._hear_out(stopped)
            elif version not in (None, info.version) and not streams and not self._is_placed:
                await self._read()  # it may have been requeued
            version = info.version
            await asyncio.sleep(min(0.005 + (monotonic() - heard) / 20, 0.05 if streams else 0.25))
        return None

    async def _hear_out(self, stopped: Stopped) -> None:
        if stopped.failure or (self.order.streams and stopped.status != "cancelled"):
            heard = monotonic()
            while not self.has_ended and monotonic() - heard < _LAST_WORD_S:
                if await self._read():
                    heard = monotonic()
                else:
                    await asyncio.sleep(0.01)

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
                elif kind == "requeued" and batch.attempt >= self._since and not self._is_placed:
                    self.has_ended, self.error = True, Paused(self.job.run_id, ())
                elif kind == "chunks" and self.chunks:
                    await self.chunks.take(unpack(data, self.classes))
                elif kind == "events" and self.events:
                    await self.events.take(unpack_events(data, self.classes))
        return bool(batches)

    async def _look_out(self) -> str:
        """Return once the run has had no worker for a while, for a reason that was there at two looks in a row."""
        patience, driven, pause, before = self.fleet.patience, monotonic(), 0.5, None
        while True:
            await asyncio.sleep(pause := min(2 * pause, patience / 2))
            info = await self.fleet.channel.info(self.job.run_id)
            if info.owned or info.status not in ("queued", "running"):
                driven, before = monotonic(), None
                continue
            try:
                trouble = await self.fleet.connection.trouble(self.job)
            except DispatchError as error:
                trouble = None if self._is_placed else Trouble(str(error))
            if trouble and (trouble.is_final or (before and monotonic() - driven >= patience)):
                return trouble.reason
            before = trouble
