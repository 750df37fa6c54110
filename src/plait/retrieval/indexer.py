"""Bringing indexes up to date with a location, at the cost of only what has changed."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path

from plait.errors import UsageError
from plait.retrieval.bases import Index, Loader, Splitter
from plait.retrieval.document import Document, LoadError
from plait.retrieval.files import FileLoader
from plait.retrieval.splitter import TextSplitter
from plait.runtime import Component, Context
from plait.streams import register_concat

BATCH = 64
"""The passages that go to an index in one call. They may come from many small files, or from part of a large one."""


@dataclass(frozen=True, slots=True)
class IndexReport:
    """How far indexing has come. Each report includes all before it, so a stream of them joins to the last."""

    __plait_stored__ = "plait.IndexReport"

    total: int
    """The sources at the location."""
    done: int = 0
    """The sources that have been read or skipped."""
    passages: int = 0
    """The passages in them, whether or not they are new."""
    added: int = 0
    """The passages that some index lacked."""
    removed: int = 0
    """The passages that were dropped because their source has changed or gone."""
    skipped: tuple[tuple[str, str], ...] = ()
    """Each source that could not be read, and why. What an index had of it is kept."""

    def __str__(self) -> str:
        counts = f"{self.added} added, {self.removed} removed"
        return f"{self.done} of {self.total} sources ({len(self.skipped)} skipped), {self.passages} passages ({counts})"


register_concat(IndexReport, lambda reports: reports[-1])


class Indexer(Component[str | Path, IndexReport]):
    """Loads a location, splits it, and makes each of `indexes` match it. `stream` reports progress as it goes.

    Run it again after a change or a failure: it adds only the passages that an index lacks, and removes those of
    changed and deleted sources. What came from other locations stays.
    """

    kind = "indexer"

    def __init__(self, *indexes: Index, loader: Loader | None = None, splitter: Splitter | None = None) -> None:
        if not indexes or not all(isinstance(each, Index) for each in indexes):
            raise UsageError("Indexer takes one or more indexes, as in Indexer(keyword, vector)")
        self.indexes = indexes
        self.loader = loader or FileLoader()
        self.splitter = splitter or TextSplitter()

    async def run_stream(self, location: str | Path, ctx: Context) -> AsyncIterator[IndexReport]:
        sources = dict.fromkeys(await self.loader.sources(location))
        total = len(sources)
        held = [await index.entries() for index in self.indexes]
        ids_of = await asyncio.to_thread(_by_source, held)
        new: deque[tuple[str, Document]] = deque()
        stale: list[str] = []
        skipped: list[tuple[str, str]] = []
        found = added = 0
        for done, source in enumerate(sources):
            if done % max(1, total // 100) == 0:
                yield IndexReport(total, done, found, added, 0, tuple(skipped))
            try:
                passages = await self._passages(source, location)
            except LoadError as error:
                skipped.append((source, str(error)))
            else:
                found += len(passages)
                new += [(key, passage) for key, passage in passages.items() if any(key not in ids for ids in held)]
                stale += ids_of[source] - passages.keys()
            while len(new) >= BATCH or (new and done == total - 1):
                batch = [new.popleft() for _ in range(min(BATCH, len(new)))]
                for index, ids in zip(self.indexes, held, strict=True):
                    await index.add([passage for key, passage in batch if key not in ids])
                added += len(batch)
                yield IndexReport(total, done, found, added, 0, tuple(skipped))
        # Removing comes last, so a failure on the way leaves the old passages rather than none.
        for source in await self.loader.gone(ids_of.keys() - sources.keys(), location):
            stale += ids_of[source]
        for index, ids in zip(self.indexes, held, strict=True):
            await index.remove([key for key in stale if key in ids])
        yield IndexReport(total, total, found, added, len(stale), tuple(skipped))

    async def _passages(self, source: str, location: str | Path) -> dict[str, Document]:
        passages = await self.splitter.invoke(await self.loader.load(source, location))
        if stray := next((each for each in passages if each.source != source), None):
            raise UsageError(
                f"a passage of {source!r} has the source {stray.source!r}, so it could never be updated: "
                f"{self.loader.name} and {self.splitter.name} must give each document the source that was loaded"
            )
        return await asyncio.to_thread(lambda: {passage.id: passage for passage in passages})


def _by_source(held: Iterable[dict[str, str]]) -> defaultdict[str, set[str]]:
    ids_of = defaultdict[str, set[str]](set)
    for entries in held:
        for key, source in entries.items():
            ids_of[source].add(key)
    return ids_of
