"""Keyword search, on SQLite's FTS5."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from plait.retrieval.bases import DEFAULT_LIMIT, Index, positive
from plait.retrieval.document import Document, RetrievalError, from_json, to_json
from plait.retrieval.resource import Resource
from plait.retrieval.terms import match_expression, terms

# The 1 in the names is the version of the format, which includes how text becomes terms.
SCHEMA = """
CREATE TABLE IF NOT EXISTS plait_passages_1 (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, source TEXT NOT NULL, document TEXT NOT NULL
);
CREATE VIRTUAL TABLE IF NOT EXISTS plait_terms_1 USING fts5(
    terms, tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
);
"""
SEARCH = """
SELECT document, -cost
FROM (SELECT rowid, bm25(plait_terms_1) AS cost FROM plait_terms_1(?) ORDER BY cost, rowid LIMIT ?) AS best
JOIN plait_passages_1 ON number = best.rowid
ORDER BY cost, number
"""


class KeywordIndex(Index):
    """Finds the passages that share words with the query, ranked by BM25. It is kept in the file `path`, or in memory.

    Case, Latin accents and English word endings are ignored. A query is only ever text: it has no operators.
    """

    def __init__(self, path: str | Path | None = None, *, limit: int = DEFAULT_LIMIT) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.limit = positive("limit", limit)
        self._database = Resource("KeywordIndex", partial(_connect, self.path))

    async def add(self, documents: list[Document]) -> list[str]:
        return await self._transact(lambda database: [_insert(database, document) for document in documents])

    async def remove(self, ids: list[str]) -> None:
        def delete(database: sqlite3.Connection) -> None:
            keys = [(each,) for each in ids]
            database.executemany(
                "DELETE FROM plait_terms_1 WHERE rowid = (SELECT number FROM plait_passages_1 WHERE id = ?)", keys
            )
            database.executemany("DELETE FROM plait_passages_1 WHERE id = ?", keys)

        await self._transact(delete)

    async def entries(self) -> dict[str, str]:
        select = "SELECT id, source FROM plait_passages_1"
        return await self._transact(lambda database: {key: json.loads(at) for key, at in database.execute(select)})

    async def search(self, query: str, limit: int) -> list[Document]:
        def select(database: sqlite3.Connection) -> list[Document]:
            expression = match_expression(query)
            return [from_json(*row) for row in database.execute(SEARCH, (expression, limit))] if expression else []

        return await self._transact(select)

    async def aclose(self) -> None:
        await self._database.aclose()

    async def _transact[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction(database: sqlite3.Connection) -> T:
            with database:
                return work(database)

        try:
            return await self._database.use(transaction)
        except (sqlite3.Error, OSError) as error:
            raise RetrievalError(f"cannot use the keyword index in {self.path or 'memory'}: {error}") from error


@contextmanager
def _connect(path: Path | None) -> Iterator[sqlite3.Connection]:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path or ":memory:", timeout=30, check_same_thread=False)) as database:
        database.executescript(SCHEMA)
        yield database


def _insert(database: sqlite3.Connection, document: Document) -> str:
    key = document.id
    row = (key, json.dumps(document.source), to_json(document))
    inserted = database.execute("INSERT OR IGNORE INTO plait_passages_1 (id, source, document) VALUES (?, ?, ?)", row)
    if inserted.rowcount:
        words = " ".join(terms(document.text))
        database.execute("INSERT INTO plait_terms_1 (rowid, terms) VALUES (?, ?)", (inserted.lastrowid, words))
    return key
