"""The stores that keep runs: in memory, in a SQLite file or in PostgreSQL. Each is usable as soon as it is made."""

from __future__ import annotations

import os

from plait.journal.store import Change, Head, NewRun, RunInfo, Status, Store
from plait.stores.memory import MemoryStore
from plait.stores.postgres import PostgresStore
from plait.stores.sqlite import SQLiteStore

__all__ = [
    "Change",
    "Head",
    "MemoryStore",
    "NewRun",
    "PostgresStore",
    "RunInfo",
    "SQLiteStore",
    "Status",
    "Store",
    "open_store",
]


def open_store(target: str | os.PathLike[str]) -> SQLiteStore | PostgresStore:
    """The store at a `postgresql://` URL, or else in the SQLite file at a path."""
    if isinstance(target, str) and target.lstrip().startswith(("postgresql://", "postgres://")):
        return PostgresStore(target)
    return SQLiteStore(target)
