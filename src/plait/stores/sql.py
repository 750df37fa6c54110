"""The tables and the statements of a store, for SQLite and PostgreSQL alike.

A record's or a value's `id` is the number of its run or scope times `MAX_ROWS`, plus its own. So one integer key finds,
orders and clusters the rows, and there is no second index to write or to store.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, ClassVar, Protocol

from plait.errors import DamagedStoreError
from plait.journal.store import MAX_ROWS, Change, Head, NewRun, Row, RunInfo, Status
from plait.stores.base import BaseStore

FORMAT = 1

_SCHEMA = """
CREATE TABLE plait_format (version INTEGER NOT NULL);
CREATE TABLE plait_runs (
    number {serial},
    run_id TEXT NOT NULL UNIQUE,
    graph TEXT NOT NULL,
    conversation TEXT,
    scope BIGINT,
    status TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL,
    updated DOUBLE PRECISION NOT NULL,
    expires DOUBLE PRECISION,
    owner TEXT NOT NULL,
    version BIGINT NOT NULL,
    length BIGINT NOT NULL,
    signals TEXT NOT NULL
);
CREATE INDEX plait_runs_status ON plait_runs (status, number);
CREATE INDEX plait_runs_graph ON plait_runs (graph, number);
CREATE INDEX plait_runs_conversation ON plait_runs (conversation, number) WHERE conversation IS NOT NULL;
CREATE UNIQUE INDEX plait_runs_first ON plait_runs (conversation) WHERE conversation IS NOT NULL AND scope IS NULL;
CREATE TABLE plait_records (id {key}, data {blob} NOT NULL);
CREATE TABLE plait_values (id {key}, data {blob} NOT NULL)
"""

BASES = {"plait_records": f"number * {MAX_ROWS}", "plait_values": f"COALESCE(scope, number) * {MAX_ROWS}"}
_ADD = {
    table: f"INSERT INTO {table} VALUES ((SELECT {base} FROM plait_runs WHERE run_id = ?) + ?, ?)"
    for table, base in BASES.items()
}


class Cursor(Protocol):
    """The part of a DB-API cursor that is used here, with `?` for a parameter."""

    @property
    def rowcount(self) -> int: ...
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Any: ...
    def executemany(self, sql: str, rows: Sequence[Sequence[Any]], /) -> Any: ...


class _Conflict(Exception):
    """A head was not as expected, so the transaction is rolled back."""


class SQLStore(BaseStore):
    """A store in a SQL database. A subclass gives the dialect and the transactions."""

    _TYPES: ClassVar[dict[str, str]]
    _NOW: ClassVar[str]
    """The database's clock, in seconds since 1970."""

    def __init__(self, *, lease: float) -> None:
        super().__init__(lease=lease)
        now = self._NOW
        self._select = (
            f"SELECT run_id, graph, conversation, status, created, updated, expires > {now}, version, owner, length,"
            " signals FROM plait_runs"
        )
        update = (
            f"UPDATE plait_runs SET owner = ?, version = ?, length = ?, expires = {now} + ?,"
            f" updated = CASE WHEN ? THEN {now} ELSE updated END{{}} WHERE run_id = ? AND owner = ? AND version = ?"
        )
        # Naming the status would rewrite its index on every step, even with the same value.
        self._advance, self._restate = update.format(""), update.format(", status = ?, signals = ''")

    @abstractmethod
    def _transact[T](self, work: Callable[[Cursor], T], *, write: bool) -> T:
        """Call `work` in a transaction, which is rolled back if it raises. One that only reads sees a snapshot."""

    def commit(self, changes: Sequence[Change]) -> bool:
        try:
            self._transact(lambda db: self._apply(db, changes), write=True)
        except _Conflict:
            return False
        return True

    def heads(self, run_ids: Sequence[str]) -> list[Head]:
        def work(db: Cursor) -> list[Head]:
            pages = (run_ids[start : start + 500] for start in range(0, len(run_ids), 500))
            return [head for ids in pages for head in self._heads(db, f"run_id IN ({','.join('?' * len(ids))})", ids)]

        return self._transact(work, write=False)

    def find(
        self, *, status: Status | None, graph: str | None, conversation: str | None, after: str | None, limit: int
    ) -> list[Head]:
        # `|| ''` keeps a planner off an index. A conversation has the fewest runs, and then any status but "done".
        by_status = "status" if conversation is None else "status || ''"
        by_graph = "graph" if conversation is None and status in (None, "done") else "graph || ''"
        filters = {
            "conversation = ?": conversation,
            f"{by_status} = ?": status,
            f"{by_graph} = ?": graph,
            "number < (SELECT number FROM plait_runs WHERE run_id = ?)": after,
        }
        given = {test: value for test, value in filters.items() if value is not None}
        where = f"{' AND '.join(given) or 'TRUE'} ORDER BY number DESC LIMIT ?"
        return self._transact(lambda db: self._heads(db, where, [*given.values(), limit]), write=False)

    def read(self, run_id: str, *, values: bool) -> tuple[Head, list[Row], list[Row]] | None:
        def rows(db: Cursor, table: str) -> list[Row]:
            base = _base(db, table, run_id)
            sql = f"SELECT id - ?, data FROM {table} WHERE id >= ? AND id < ? ORDER BY id"
            return list(db.execute(sql, (base, base, base + MAX_ROWS)).fetchall())

        def work(db: Cursor) -> tuple[Head, list[Row], list[Row]] | None:
            if not (heads := self._heads(db, "run_id = ?", [run_id])):
                return None
            return heads[0], rows(db, "plait_records"), rows(db, "plait_values") if values else []

        return self._transact(work, write=False)

    def signal(self, run_id: str, owner: str, text: str) -> bool:
        sql = f"UPDATE plait_runs SET signals = signals || ? WHERE run_id = ? AND owner = ? AND expires > {self._NOW}"
        return self._transact(lambda db: bool(db.execute(sql, (text, run_id, owner)).rowcount), write=True)

    def _create_tables(self, db: Cursor) -> None:
        for statement in _SCHEMA.format(**self._TYPES).split(";"):
            db.execute(statement)
        db.execute("INSERT INTO plait_format VALUES (?)", (FORMAT,))

    def _has_tables(self, db: Cursor, tables: list[str]) -> bool:
        """Given the tables where ours belong, whether ours are there. Refuse any that this version did not make."""
        if not tables:
            return False
        if "plait_format" not in tables:
            raise DamagedStoreError(f"{self!r} is no Plait store: it has a table {tables[0]!r}; name another place")
        (found,) = db.execute("SELECT MAX(version) FROM plait_format").fetchone()
        if found != FORMAT:
            raise DamagedStoreError(f"{self!r} has format {found}, and this Plait reads format {FORMAT}; upgrade Plait")
        return True

    def _heads(self, db: Cursor, where: str, parameters: Sequence[object]) -> list[Head]:
        return [_head(*row) for row in db.execute(f"{self._select} WHERE {where}", parameters).fetchall()]

    def _apply(self, db: Cursor, changes: Sequence[Change]) -> None:
        # Neighbours of one kind share their statements, so a batch costs about the round trips of one change.
        for (new, restates, drops), group in groupby(changes, _kind):
            batch = list(group)
            if new:
                self._insert(db, batch)
            else:
                rows = [
                    (c.owner, c.version, c.length, self.lease if c.hold else None, c.touch)
                    + ((c.status, c.run_id, *c.expect) if restates else (c.run_id, *c.expect))
                    for c in batch
                ]
                _change_heads(db, self._restate if restates else self._advance, rows)
            if drops:
                for change in batch:
                    _drop(db, change)
            if records := [(c.run_id, *row) for c in batch for row in c.records]:
                self._add(db, "plait_records", records)
            if values := [(c.run_id, *row) for c in batch for row in c.values]:
                self._add(db, "plait_values", values)

    def _add(self, db: Cursor, table: str, rows: list[tuple[str, int, bytes]]) -> None:
        """Insert rows, each after the id of its run."""
        db.executemany(_ADD[table], rows)

    def _insert(self, db: Cursor, changes: list[Change]) -> None:
        rows, now = [], self._NOW
        for change in changes:
            new, scope = change.expect, None
            assert isinstance(new, NewRun)
            if new.conversation is not None:
                sql = "SELECT COALESCE(scope, number) FROM plait_runs WHERE conversation = ? LIMIT 1"
                if earlier := db.execute(sql, (new.conversation,)).fetchall():
                    if new.first:  # the unique index on first runs catches one that is not committed yet
                        raise _Conflict
                    scope = earlier[0][0]
            named = (change.run_id, new.graph, new.conversation, scope, change.status)
            rows.append((*named, self.lease if change.hold else None, change.owner, change.version, change.length))
        sql = (
            "INSERT INTO plait_runs (run_id, graph, conversation, scope, status, expires, owner, version, length,"
            f" created, updated, signals) VALUES (?, ?, ?, ?, ?, {now} + ?, ?, ?, ?, {now}, {now}, '')"
            " ON CONFLICT DO NOTHING"
        )
        _change_heads(db, sql, rows)


def erases(change: Change) -> bool:
    """Whether a change deletes anything."""
    return change.drop_records or change.drop_run or change.drop_values is None or bool(change.drop_values)


def _kind(change: Change) -> tuple[bool, bool, bool]:
    return isinstance(change.expect, NewRun), change.status is not None, erases(change)


def _change_heads(db: Cursor, sql: str, rows: Sequence[Sequence[object]]) -> None:
    db.executemany(sql, rows)
    if db.rowcount != len(rows):
        raise _Conflict


def _base(db: Cursor, table: str, run_id: str) -> int:
    return int(db.execute(f"SELECT {BASES[table]} FROM plait_runs WHERE run_id = ?", (run_id,)).fetchall()[0][0])


def _drop(db: Cursor, change: Change) -> None:
    for table, numbers in ("plait_records", None if change.drop_records else ()), ("plait_values", change.drop_values):
        base = _base(db, table, change.run_id)
        if numbers is None:
            db.execute(f"DELETE FROM {table} WHERE id >= ? AND id < ?", (base, base + MAX_ROWS))
        elif numbers:
            db.executemany(f"DELETE FROM {table} WHERE id = ?", [(base + number,) for number in numbers])
    if change.drop_run:
        db.execute("DELETE FROM plait_runs WHERE run_id = ?", (change.run_id,))


def _head(*row: Any) -> Head:
    run_id, graph, conversation, status, created, updated, owned, version, owner, length, signals = row
    times = datetime.fromtimestamp(created, UTC), datetime.fromtimestamp(updated, UTC)
    return Head(RunInfo(run_id, graph, conversation, status, *times, bool(owned), version), owner, length, signals)
