"""The side channel from a worker to a caller: one table beside the store's own, which the caller polls.

Polling needs no session, so it works through a transaction pooler, and on SQLite.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from plait.errors import StoreError, UnknownRunError, UsageError
from plait.journal.store import RunInfo
from plait.stores.sql import Cursor, SQLStore
from plait.streams.tasks import wait_out

T = TypeVar("T")

logger = logging.getLogger("plait")

PLACED = "plait:placed"
"""The graph name under which placed work is stored. Its id is 32 characters, a colon, and the id of its run."""

Message = tuple[Literal["chunks", "events", "end", "requeued"], bytes]
"""The end has the error, if there is one. A run that is requeued from outside goes on, and its caller leaves."""

_KEPT_S = 600
_BACKLOG = 1 << 20  # bytes that may wait to be written before the run is held back
_TABLE = """CREATE TABLE IF NOT EXISTS plait_messages (
    ticket TEXT, attempt BIGINT, number BIGINT, run_id TEXT NOT NULL, created DOUBLE PRECISION NOT NULL,
    data {blob} NOT NULL, PRIMARY KEY (ticket, attempt, number))"""
_decode = msgspec.msgpack.Decoder(list[Message]).decode


class Batch(NamedTuple):
    attempt: int
    """Higher for each worker that takes the run over. What a stalled one still writes is never read."""
    number: int
    messages: list[Message]


class Channel:
    def __init__(self, store: Any) -> None:
        if not isinstance(store, SQLStore):
            has = "no store" if store is None else f"a {type(store).__name__}"
            raise UsageError(
                f"a graph on Temporal needs a store that its callers and workers share, and this one has {has};"
                " pass store=PostgresStore(url) to compile() or bind()"
            )
        self.store = store
        self._ready = False
        self._asked: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[set[str], asyncio.Task[dict[str, RunInfo]]]]
        self._asked = WeakKeyDictionary()
        self._cost = 0.0

    async def write(self, run_id: str, ticket: str, batch: Batch) -> None:
        row = ticket, batch.attempt, batch.number, run_id, msgspec.msgpack.encode(batch.messages)
        sql = f"INSERT INTO plait_messages VALUES (?, ?, ?, ?, {self.store._NOW}, ?) ON CONFLICT DO NOTHING"
        await self._transact(lambda db: db.execute(sql, row), write=True)

    async def read(self, ticket: str, after: Batch) -> list[Batch]:
        sql = (
            "SELECT attempt, number, data FROM plait_messages WHERE ticket = ? AND (attempt, number) > (?, ?)"
            " ORDER BY attempt, number LIMIT 64"
        )
        rows = await self._transact(lambda db: db.execute(sql, (ticket, *after[:2])).fetchall(), write=False)
        return [Batch(attempt, number, _decode(data)) for attempt, number, data in rows]

    async def info(self, run_id: str) -> RunInfo:
        """A run's head. All who wait on one event loop share a query, so that a wide `map` cannot swamp the store."""
        loop = asyncio.get_running_loop()
        if loop not in self._asked:
            self._asked[loop] = set(), loop.create_task(self._infos(loop))
        run_ids, task = self._asked[loop]
        run_ids.add(run_id)
        await wait_out([task])
        if run_id not in task.result():
            raise UnknownRunError(f"run {run_id!r} has been deleted")
        return task.result()[run_id]

    async def sweep(self) -> list[str]:
        """Delete the messages that nobody will read. Returns the ids of the placed work that no run still needs."""

        def work(db: Cursor) -> list[str]:
            db.execute(
                "DELETE FROM plait_messages WHERE NOT EXISTS (SELECT 1 FROM plait_runs r"
                " WHERE r.run_id = plait_messages.run_id"
                f" AND (r.status IN ('queued', 'running') OR r.updated > {self.store._NOW} - {_KEPT_S}))"
            )
            spent = db.execute(
                "SELECT run_id FROM plait_runs piece WHERE graph = ? AND NOT EXISTS"
                " (SELECT 1 FROM plait_runs r WHERE r.run_id = substr(piece.run_id, 34) AND r.status <> 'done')",
                (PLACED,),
            )
            return [run_id for (run_id,) in spent.fetchall()]

        return await self._transact(work, write=True)

    async def _infos(self, loop: asyncio.AbstractEventLoop) -> dict[str, RunInfo]:
        try:
            await asyncio.sleep(min(4 * self._cost, 0.25))
        finally:
            run_ids, _ = self._asked.pop(loop)
        began = monotonic()
        heads = await asyncio.to_thread(self.store.heads, [*run_ids])
        self._cost = monotonic() - began
        return {head.info.run_id: head.info for head in heads}

    async def _transact(self, work: Callable[[Cursor], T], *, write: bool) -> T:
        def blocking() -> T:
            if not self._ready:
                self.store._transact(self._create, write=True)
                self._ready = True
            return self.store._transact(work, write=write)

        return await asyncio.to_thread(blocking)

    def _create(self, db: Cursor) -> None:
        db.execute("UPDATE plait_format SET version = version")  # a lock, since IF NOT EXISTS alone can race
        db.execute(_TABLE.format(**self.store._TYPES))


class Sender:
    """One attempt's messages. Those that come while a batch is being written go out together in the next."""

    def __init__(self, channel: Channel, run_id: str, ticket: str, attempt: int) -> None:
        self._channel, self._run_id, self._ticket, self._attempt = channel, run_id, ticket, attempt
        self._waiting: list[Message] = []
        self._size = self._written = 0
        self._task: asyncio.Task[None] | None = None
        self.is_broken = False
        """Whether a message was lost. None follows it, so the caller turns to the stored output."""

    async def send(self, message: Message) -> None:
        if self.is_broken:
            return
        self._waiting.append(message)
        self._size += len(message[1])
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write())
        if self._size > _BACKLOG:
            await self.flush()

    async def flush(self) -> None:
        await wait_out([self._task] if self._task else [])

    async def _write(self) -> None:
        while self._waiting:
            batch, self._waiting, self._size = Batch(self._attempt, self._written, self._waiting), [], 0
            try:
                await self._channel.write(self._run_id, self._ticket, batch)
            except StoreError as error:
                logger.warning("the stream of run %r is cut off: %s", self._run_id, error)
                self.is_broken = True
                return
            self._written += 1
