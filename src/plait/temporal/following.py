"""Waiting for a run that a worker drives."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from plait.errors import DispatchError, Paused, StoreError
from plait.journal.codec import Classes
from plait.journal.ledger import ledger
from plait.journal.records import Stopped
from plait.journal.store import RunInfo
from plait.streams.tasks import stop
from plait.temporal.channel import Channel, Place
from plait.temporal.connection import Connection, Trouble
from plait.temporal.packing import unpack, unpack_error, unpack_events
from plait.temporal.relaying import Chunks, Events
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
    followers: dict[str, list[Follower]] = field(default_factory=dict)
    """Those that are waiting, by the ids of their runs."""


class Follower:
    """One call's wait. That for placed work outlasts the absence of a server, since the run that waits is safe."""

    chunks: Chunks | None = None
    events: Events | None = None
    has_ended = False
    """Whether the worker's last message has come."""
    error: BaseException | None = None
    """What the call on the worker has raised."""

    def __init__(self, fleet: Fleet, job: Job, order: Order, classes: Classes) -> None:
        self.fleet, self.job, self.order, self.classes = fleet, job, order, classes
        self._last, self._loop, self._left = Place(order.ticket), asyncio.get_running_loop(), asyncio.Event()

    async def wait(self) -> str | None:
        """Wait until the run has stopped and all its messages are passed on. Or else return why nobody drives it."""
        tasks = [asyncio.create_task(self._persist(work)) for work in (self._poll, self._look_out, self._until_left)]
        (others := self.fleet.followers.setdefault(self.job.run_id, [])).append(self)
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task.done()).result()
        finally:
            others.remove(self)
            if not others:
                self.fleet.followers.pop(self.job.run_id, None)
            await stop(tasks)

    def leave(self) -> None:
        """Make `wait` raise what a local call does when its run is requeued. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._left.set)

    async def _until_left(self) -> None:
        await self._left.wait()
        raise Paused(self.job.run_id, ())

    async def _persist(self, work: Callable[[], Awaitable[str | None]]) -> str | None:
        while self.job.is_placed:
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
            info = (await self.fleet.channel.head(self.job.run_id)).info
            if info.version != version and (stopped := await self._stopped(info)):
                return await self._hear_out(stopped)
            version = info.version
            await asyncio.sleep(min(0.005 + (monotonic() - heard) / 20, 0.05 if streams else 0.25))
        return None

    async def _stopped(self, info: RunInfo) -> Stopped | None:
        """The status alone does not tell, since a run that has failed through no fault of its own goes on."""
        if info.status in ("queued", "running"):
            return None
        return (await standing(ledger(self.fleet.channel.store), info.run_id)).stopped

    async def _hear_out(self, stopped: Stopped) -> None:
        if stopped.failure or (self.order.streams and stopped.status != "cancelled"):
            heard = monotonic()
            while not self.has_ended and monotonic() - heard < _LAST_WORD_S:
                if await self._read():
                    heard = monotonic()
                else:
                    await asyncio.sleep(0.01)

    async def _read(self) -> bool:
        batches = await self.fleet.channel.read(self._last)
        for batch in batches:
            if batch.place.attempt != self._last.attempt:
                if self.chunks:
                    self.chunks.restart()
                if self.events:
                    await self.events.restart()
            self._last = batch.place
            for kind, data in batch.messages:
                if kind == "end":
                    self.has_ended, self.error = True, unpack_error(data) if data else None
                elif kind == "chunks" and self.chunks:
                    await self.chunks.take(unpack(data, self.classes))
                elif kind == "part" and self.chunks:
                    self.chunks.end_part()
                elif kind == "events" and self.events:
                    await self.events.take(unpack_events(data, self.classes))
        return bool(batches)

    async def _look_out(self) -> str:
        """Return once the run has had no worker for a while, for a reason that was there at two looks in a row."""
        patience, driven, before = self.fleet.patience, monotonic(), None
        while True:
            await asyncio.sleep(patience / 2)
            info = (await self.fleet.channel.head(self.job.run_id)).info
            if info.owned or await self._stopped(info):
                driven, before = monotonic(), None
                continue
            try:
                trouble = await self.fleet.connection.trouble(self.job)
            except DispatchError as error:
                trouble = None if self.job.is_placed else Trouble(str(error))
            if trouble and (trouble.is_final or (before and monotonic() - driven >= patience)):
                return trouble.reason
            before = trouble
