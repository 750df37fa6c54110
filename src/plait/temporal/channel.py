"""The side channel from a worker to a caller: a table beside the store's own, which the caller polls.

Polling needs no session, so it works through a transaction pooler, and on SQLite.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Literal, NamedTuple

import msgspec

from plait.errors import StoreError, UnknownRunError, UsageError
from plait.journal.store import MAX_NAME, Head
from plait.stores.sql import Cursor, SQLStore
from plait.streams.tasks import wait_out

PLACED = "plait:placed"
"""The graph name under which placed work is stored."""

Message = tuple[Literal["chunks", "part", "events", "end"], bytes]
"""A part says that a lap's live chunks are on record. The end has the error, if there is one."""

_KEPT_S = 600
_PAGE = 16  # batches that one reader gets at a time
_KEY = 32  # characters of a placed id that come before the colon and the id of its run
_SCHEMA = """
UPDATE plait_format SET version = version;
CREATE TABLE IF NOT EXISTS plait_identity (token TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS plait_messages (
    ticket TEXT, attempt BIGINT, number BIGINT, run_id TEXT NOT NULL, data {blob} NOT NULL,
    PRIMARY KEY (ticket, attempt, number));
INSERT INTO plait_identity SELECT '{token}' WHERE NOT EXISTS (SELECT 1 FROM plait_identity)
"""  # the first statement is a lock, since IF NOT EXISTS alone can race
_READ = f"""
SELECT asked.column1, attempt, number, data FROM (VALUES {{rows}}) asked JOIN plait_messages
ON ticket = asked.column2 AND (attempt, number) > (asked.column3, asked.column4) AND number <= asked.column4 + {_PAGE}
ORDER BY attempt, number"""
_FORGET = f"""
DELETE FROM plait_messages WHERE NOT EXISTS (SELECT 1 FROM plait_runs run WHERE run.run_id = plait_messages.run_id
    AND (run.status IN ('queued', 'running') OR run.updated > {{now}} - {_KEPT_S}))"""
_SPENT = f"""
SELECT run_id FROM plait_runs piece WHERE graph = '{PLACED}'
AND NOT EXISTS (SELECT 1 FROM plait_runs WHERE run_id = substr(piece.run_id, {_KEY + 2}) AND status <> 'done')
AND (length(run_id) < {MAX_NAME} OR substr(run_id, {_KEY + 2}) NOT IN
    (SELECT substr(run_id, 1, {MAX_NAME - _KEY - 1}) FROM plait_runs WHERE status <> 'done'))"""
_decode = msgspec.msgpack.Decoder(list[Message]).decode


def placed_id(key: str, run_id: str) -> str:
    """The id of placed work, by which `Channel.spent` finds its run. That run's id may have to be cut short."""
    return f"{key[:_KEY]}:{run_id}"[:MAX_NAME]


class Place(NamedTuple):
    """Where a batch of messages lies in the channel."""

    ticket: str
    attempt: int = 0
    """Higher for each worker that takes the run over. What a stalled one still writes is never read."""
    number: int = 0


class Batch(NamedTuple):
    place: Place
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
        self._identity = ""
        self._heads, self._batches = _Shared(self._find_heads), _Shared(self._find_batches)

    async def identity(self) -> str:
        """A token that is the same for all who share the store, whatever address they know it by."""

        def read(db: Cursor) -> str:
            return str(db.execute("SELECT token FROM plait_identity").fetchone()[0])

        def create(db: Cursor) -> str:
            for statement in _SCHEMA.format(token=os.urandom(8).hex(), **self.store._TYPES).split(";"):
                db.execute(statement)
            return read(db)

        if not self._identity:
            with suppress(StoreError):  # read first, since only the first process needs the right to create tables
                self._identity = await self._transact(read, write=False)
            self._identity = self._identity or await self._transact(create, write=True)
        return self._identity

    async def write(self, run_id: str, batch: Batch) -> None:
        row = *batch.place, run_id, msgspec.msgpack.encode(batch.messages)
        sql = "INSERT INTO plait_messages VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        await self._transact(lambda db: db.execute(sql, row), write=True)

    async def read(self, after: Place) -> list[Batch]:
        return await self._batches.get(after) or []

    async def head(self, run_id: str) -> Head:
        if (head := await self._heads.get(run_id)) is None:
            raise UnknownRunError(f"run {run_id!r} has been deleted")
        return head

    async def forget(self) -> None:
        """Delete the messages that nobody will read."""
        await self._transact(lambda db: db.execute(_FORGET.format(now=self.store._NOW)), write=True)

    async def spent(self) -> list[str]:
        """The ids of the placed work that no run still needs."""
        return [run_id for (run_id,) in await self._transact(lambda db: db.execute(_SPENT).fetchall(), write=False)]

    async def _find_heads(self, run_ids: list[str]) -> dict[str, Head]:
        return {head.info.run_id: head for head in await asyncio.to_thread(self.store.heads, run_ids)}

    async def _find_batches(self, places: list[Place]) -> dict[Place, list[Batch]]:
        def find(db: Cursor) -> dict[Place, list[Batch]]:
            found: dict[Place, list[Batch]] = {place: [] for place in places}
            asked = [(index, *place) for index, place in enumerate(places)]
            for page in (asked[start : start + 200] for start in range(0, len(asked), 200)):
                sql = _READ.format(rows=", ".join(["(?, ?, ?, ?)"] * len(page)))
                for index, attempt, number, data in db.execute(sql, [each for row in page for each in row]).fetchall():
                    if len(batches := found[places[index]]) < _PAGE:  # or a later attempt would skip an earlier's rest
                        batches.append(Batch(Place(places[index].ticket, attempt, number), _decode(data)))
            return found

        return await self._transact(find, write=False)

    async def _transact[T](self, work: Callable[[Cursor], T], *, write: bool) -> T:
        return await asyncio.to_thread(self.store._transact, work, write=write)


class _Shared[K, T]:
    """A query that all who wait on one event loop make together, so that a wide `map` cannot swamp the store."""

    def __init__(self, query: Callable[[list[K]], Coroutine[Any, Any, Mapping[K, T]]]) -> None:
        self._query, self._cost = query, 0.0
        self._next: dict[asyncio.AbstractEventLoop, tuple[set[K], asyncio.Task[Mapping[K, T]]]] = {}

    async def get(self, key: K) -> T | None:
        loop = asyncio.get_running_loop()
        if loop not in self._next:
            self._next[loop] = set(), loop.create_task(self._ask(loop))
        keys, task = self._next[loop]
        keys.add(key)
        await wait_out([task])
        return task.result().get(key)

    async def _ask(self, loop: asyncio.AbstractEventLoop) -> Mapping[K, T]:
        try:
            await asyncio.sleep(min(2 * self._cost, 0.25))
        finally:
            keys, _ = self._next.pop(loop)
        began = monotonic()
        found = await self._query([*keys])
        self._cost = monotonic() - began
        return found
