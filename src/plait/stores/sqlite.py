"""A store in one SQLite file, which the processes of one machine can share."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import ClassVar

from plait.errors import DamagedStoreError, StoreError, UsageError
from plait.journal.store import Change
from plait.stores.pool import Pool, gate
from plait.stores.sql import Cursor, SQLStore, erases

_PATIENCE = 20  # seconds to wait for another process's write lock
_SMALL = 64 * 2**20  # bytes of a file that is rebuilt in well under a lease

_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 16777216;
"""

# Closing any descriptor of a file drops all of the process's locks on it, so nobody connects while one is being made.
_creating = threading.Lock()


class _Connection(sqlite3.Connection):
    log_pages = 0
    """How long it lets the log grow."""


class SQLiteStore(SQLStore):
    """Keeps runs in the file at `path`, made on first use and readable by its owner alone. Commits are synced to disk.

    A run whose owner has died can be taken over after `lease` seconds.
    """

    _TYPES: ClassVar = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "key": "INTEGER PRIMARY KEY", "blob": "BLOB"}
    _NOW = "((julianday('now') - 2440587.5) * 86400)"

    def __init__(self, path: str | os.PathLike[str], *, lease: float = 10) -> None:
        super().__init__(lease=lease)
        name = os.fspath(path)
        if re.match(r"\s*[\w+]{2,}:/|.*\bpassword\s*=", name):  # not shown, since it may hold a password
            raise UsageError(
                "a store is named by a file's path or by a postgresql:// URL, and SQLiteStore takes a path"
            )
        if name in ("", ":memory:") or "\0" in name:
            raise UsageError(f"{name!r} is no file's path; to keep runs in memory, use MemoryStore()")
        self.path = Path(name).expanduser().resolve()
        self._pool: Pool[_Connection] = Pool()
        self._log_pages = 256
        self._locked_until = 0.0  # so that the writes which are queued behind a frozen process do not each wait it out
        self._has_scraps = False
        self._rebuild_after = 0.0  # so that many deletions in a row spend a twentieth of their time on rebuilding

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def close(self) -> None:
        super().close()
        if self._has_scraps:
            self._scrub(rebuild=True)
            self._has_scraps = False
        self._pool.clear()

    def commit(self, changes: Sequence[Change]) -> bool:
        # A short log is soon written over in place, which syncs faster than a file that grows. But a commit that many
        # runs share would fill it at once, and pay for a checkpoint every time.
        self._log_pages = 256 if len(changes) < 16 else 2048
        landed = super().commit(changes)
        if landed and any(map(erases, changes)):
            self._has_scraps = True
            self._scrub(rebuild=time.monotonic() >= self._rebuild_after)
        return landed

    def _transact[T](self, work: Callable[[Cursor], T], *, write: bool) -> T:
        self._check_open()
        if write and time.monotonic() < self._locked_until:
            raise self._locked()
        try:
            with gate:
                connection = self._pool.take() or self._connect()
                try:
                    if connection.log_pages != (pages := self._log_pages):
                        (connection.log_pages,) = connection.execute(f"PRAGMA wal_autocheckpoint = {pages}").fetchone()
                    with connection:
                        return work(connection.execute("BEGIN IMMEDIATE" if write else "BEGIN"))
                finally:
                    self._pool.give(connection)
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise DamagedStoreError(f"{self!r} is no Plait store, or a damaged one: {error}") from error
            if code == sqlite3.SQLITE_BUSY:
                self._locked_until = time.monotonic() + _PATIENCE / 20
                raise self._locked() from error
            raise StoreError(f"{self!r} could not be {'written' if write else 'read'}: {error}") from error

    def _locked(self) -> StoreError:
        return StoreError(f"{self!r} has been locked by another process for {_PATIENCE} seconds; wake or end that one")

    def _connect(self) -> _Connection:
        with _creating:
            with suppress(FileExistsError):
                self.path.touch(0o600, exist_ok=False)  # SQLite gives its -wal and -shm files the same mode
            if self.path.stat().st_size == 1:  # SQLite would take it for an empty database, and overwrite it
                raise DamagedStoreError(f"{self!r} is no Plait store: file is not a database")
            connection = _Connection(self.path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        def has_tables() -> bool:
            return self._has_tables(db, [name for (name,) in db.execute("SELECT tbl_name FROM sqlite_master")])

        db = connection.cursor()
        ready = has_tables()  # before anything is written, so that a foreign file is left as it is
        db.executescript(_SETTINGS)
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except sqlite3.OperationalError as error:  # this statement does not wait for a lock by itself
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        if not ready:
            with connection:
                db.execute("BEGIN IMMEDIATE")
                if not has_tables():
                    self._create_tables(db)

    def _scrub(self, *, rebuild: bool) -> None:
        """Remove the copies of deleted rows that `secure_delete` does not reach. Writers wait meanwhile.

        The log has some. So may the unused part of a page that a row once moved out of, until the file is rebuilt.
        """
        started = time.monotonic()
        # The deletion itself is committed, so a long reader or a full disk must not fail it, or hold it up for long.
        with suppress(sqlite3.Error, OSError), gate, closing(self._connect()) as connection:
            connection.execute("PRAGMA busy_timeout = 1000")
            try:
                if rebuild and self.path.stat().st_size <= _SMALL:
                    connection.executescript("PRAGMA temp_store = MEMORY; VACUUM")
                    self._has_scraps = False
                    self._rebuild_after = started + 20 * (time.monotonic() - started)
            finally:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
