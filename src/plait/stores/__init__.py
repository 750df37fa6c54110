"""The stores that keep runs: in memory, in a SQLite file or in PostgreSQL. Each is usable as soon as it is made."""

import os

from plait.journal.codec import register
from plait.journal.store import Change, Head, NewRun, RunInfo, Status, Store
from plait.runtime.runs import RunDetails, RunFailure, Runs, Step, Stored
from plait.stores.memory import MemoryStore
from plait.stores.postgres import PostgresStore
from plait.stores.sqlite import SQLiteStore

__all__ = [
    "Change",
    "Head",
    "MemoryStore",
    "NewRun",
    "PostgresStore",
    "RunDetails",
    "RunFailure",
    "RunInfo",
    "Runs",
    "SQLiteStore",
    "Status",
    "Step",
    "Store",
    "Stored",
    "open_store",
    "register",
]


def open_store(target: str | os.PathLike[str]) -> SQLiteStore | PostgresStore:
    """The store at a `postgresql://` URL, or else in the SQLite file at a path."""
    if isinstance(target, str) and target.lstrip().startswith(("postgresql://", "postgres://")):
        return PostgresStore(target)
    return SQLiteStore(target)
