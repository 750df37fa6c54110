"""A store in PostgreSQL, which many machines can share.

Nothing outlasts a transaction (no prepared statement, setting or lock), so it works through a transaction pooler.
"""

import os
import re
import time
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from plait.errors import StoreError, UsageError, needs_extra
from plait.stores.pool import Pool, gate
from plait.stores.sql import BASES, Cursor, SQLStore

if TYPE_CHECKING:
    import psycopg


_PATIENCE = 5  # seconds to wait for a connection, and to keep trying after one is lost
_SILENCE = 20  # seconds to wait for an answer from a server that is connected
_ROWS_AT_ONCE = 1000
_SETUP_LOCK = int.from_bytes(b"plait")
# A lost connection, a server that is stopping, starting or full, a deadlock, and a transaction that stalled.
_PASSING = ("08", "57P", "53300", "40", "25P03")


class PostgresStore(SQLStore):
    """Keeps runs in the database at a `postgresql://` URL, in tables that it makes on first use.

    A run whose owner has died can be taken over after `lease` seconds. Needs the `postgres` extra.
    """

    _TYPES: ClassVar = {
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "key": "BIGINT PRIMARY KEY",
        "blob": "BYTEA",
    }
    _NOW = "date_part('epoch', clock_timestamp())"

    def __init__(self, url: str, *, lease: float = 10) -> None:
        super().__init__(lease=lease)
        self._settings = _parse(url)
        self._pool: Pool[psycopg.Connection[Any]] = Pool()
        self._ready = False
        self._failing_since: float | None = None
        # The server ends the transaction of a frozen process, whose row locks would keep a successor out.
        stall = max(1000, int(min(lease, 60) * 1000 / 3))
        self._begin_write = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {stall}"
        )

    def __repr__(self) -> str:
        shown = (f"{key}={self._settings[key]!r}" for key in ("host", "port", "dbname") if key in self._settings)
        return f"PostgresStore({', '.join(shown)})"

    def close(self) -> None:
        super().close()
        self._pool.clear()

    def _add(self, db: Cursor, table: str, rows: list[tuple[str, int, bytes]]) -> None:
        if len(rows) == 1:
            super()._add(db, table, rows)
            return
        sql = (
            f"INSERT INTO {table} SELECT (SELECT {BASES[table]} FROM plait_runs WHERE run_id = run) + place, data"
            " FROM unnest(%b::text[], %b::bigint[], %b::bytea[]) AS new (run, place, data)"
        )
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            db.execute(sql, [*map(list, zip(*rows[start : start + _ROWS_AT_ONCE], strict=True))])

    def _transact[T](self, work: Callable[[Cursor], T], *, write: bool) -> T:
        import psycopg

        self._check_open()
        pause = 0.0
        while True:
            try:
                with gate:
                    return self._attempt(work, write)
            except psycopg.Error as error:
                if not self._may_retry(error):
                    raise StoreError(f"{self!r} could not be {'written' if write else 'read'}: {error}") from error
            self._pool.clear()  # the others were most likely dropped too
            time.sleep(pause)
            pause = min(2 * pause + 0.01, 0.5)

    def _may_retry(self, error: psycopg.Error) -> bool:
        """Patience is shared, so that calls queued behind an outage do not each wait it out."""
        import psycopg

        state = error.sqlstate
        if not (state.startswith(_PASSING) if state else isinstance(error, psycopg.OperationalError)):
            return False
        since = self._failing_since = self._failing_since or time.monotonic()
        return self._ready and time.monotonic() - since < _PATIENCE

    def _attempt[T](self, work: Callable[[Cursor], T], write: bool) -> T:
        import psycopg

        connection = self._pool.take() or _connect(self._settings)
        try:
            db = _Cursor(connection.cursor(binary=True))
            if not self._ready:
                self._prepare(connection, db)
            connection.execute(self._begin_write if write else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            try:
                result = work(db)
            except Exception as error:
                if not isinstance(error, psycopg.Error):
                    connection.rollback()
                raise
            connection.commit()
            self._failing_since = None
            return result
        finally:
            if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                self._pool.give(connection)
            else:
                connection.close()

    def _prepare(self, connection: psycopg.Connection[Any], db: Cursor) -> None:
        connection.execute(f"{self._begin_write}; SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
        tables = db.execute(
            "SELECT relname::text FROM pg_class WHERE pg_table_is_visible(oid)"
            " AND relname IN ('plait_format', 'plait_runs', 'plait_records', 'plait_values')"
        )
        if not self._has_tables(db, [name for (name,) in tables.fetchall()]):
            self._create_tables(db)
        connection.commit()
        self._ready = True


class _Cursor:
    """A psycopg cursor that takes `?` for a parameter."""

    def __init__(self, cursor: psycopg.Cursor[Any]) -> None:
        self._cursor, self.rowcount = cursor, 0

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        self.rowcount = self._cursor.execute(sql.replace("?", "%s"), parameters).rowcount
        return self._cursor

    def executemany(self, sql: str, rows: Sequence[Sequence[Any]], /) -> None:
        """Send all in one message. In a pipeline, the server would wait for a frozen client without any timeout."""
        import psycopg

        if len(rows) == 1:
            self.execute(sql, rows[0])
            return
        script, sql = psycopg.ClientCursor(self._cursor.connection), sql.replace("?", "%s")
        self.rowcount = script.execute(";".join([script.mogrify(sql, row) for row in rows])).rowcount
        while script.nextset():
            self.rowcount += script.rowcount


def _connect(settings: dict[str, Any]) -> psycopg.Connection[Any]:
    return _connection_class().connect(**settings, autocommit=True, prepare_threshold=None)


@cache
def _connection_class() -> type[psycopg.Connection[Any]]:
    import psycopg

    class Connection(psycopg.Connection[Any]):
        """Gives up on a server or pooler that is connected but silent, for which libpq has no timeout."""

        def wait[T](self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
            return super().wait(self._bounded(gen), *args, **kwargs)

        def _bounded[T](self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
            heard, ready = time.monotonic(), None
            while time.monotonic() - heard < _SILENCE:
                try:
                    waits_for = steps.send(ready)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                if ready := (yield waits_for):  # psycopg also sends "not ready" several times a second
                    heard = time.monotonic()
            self.close()
            raise psycopg.OperationalError(f"the server has not answered for {_SILENCE} seconds")

    return Connection


def _parse(url: str) -> dict[str, Any]:
    """The connection's settings. A bad URL is refused here, because the driver's errors would quote its password."""
    with needs_extra("postgres"):
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict

    url = url.strip()
    try:
        given = conninfo_to_dict(url)
    except ProgrammingError, UnicodeError:
        given = None
    # An unescaped @ or / in a password turns the rest of it into the host, the port or the database's name.
    if (
        given is None
        or re.match(r"\w+://[^?]*[@/][^?]*@", url)
        or "@" in str(given.get("host"))[1:]
        or not re.fullmatch(r"[\d,]*", str(given.get("port", "")))
    ):
        raise UsageError(
            "this is no PostgreSQL URL; write postgresql://user:password@host:port/database,"
            " with any @ / ? or % in the password as %40 %2F %3F or %25"
        )
    defaults = {
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _PATIENCE),
        "keepalives_idle": 5,
        "keepalives_interval": 2,
        "keepalives_count": 3,
        "tcp_user_timeout": 10_000,
        "fallback_application_name": "plait",
    }
    return {**defaults, **given, "client_encoding": "utf8"}
