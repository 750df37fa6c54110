"""The bases of retrieval's parts. Plait's own parts are built on them just as a user's are."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from pathlib import Path
from typing import Self

from plait.errors import UsageError
from plait.retrieval.document import Document, LoadError
from plait.runtime import Component, Context

DEFAULT_LIMIT = 5
MAX_QUERY_LENGTH = 10_000

logger = logging.getLogger("plait.retrieval")


class Loader(Component[str | Path, list[Document]], ABC):
    """Turns a location, such as a folder, into documents. Define `sources` and `load`.

    As a node it streams one list for each source, and logs a warning for each source that cannot be read.
    """

    kind = "loader"

    @abstractmethod
    async def sources(self, location: str | Path) -> Sequence[str]:
        """The sources at `location`."""

    @abstractmethod
    async def load(self, source: str, location: str | Path) -> list[Document]:
        """The documents of one source of `location`, each with that `source`. Raises `LoadError` if unreadable."""

    async def gone(self, sources: Collection[str], location: str | Path) -> Collection[str]:
        """Those of `sources` that belonged to `location` and no longer exist. An `Indexer` removes their passages.

        `sources` are in an index but not at `location` now. Some may come from other locations, so none is the default.
        """
        return ()

    async def run_stream(self, location: str | Path, ctx: Context) -> AsyncIterator[list[Document]]:
        for source in await self.sources(location):
            try:
                yield await self.load(source, location)
            except LoadError as error:
                logger.warning("Skipped %r: %s", source, error)


class Splitter(Component[list[Document], list[Document]]):
    """Cuts documents into passages, each with its document's `source`. Define `run(documents, ctx: Context)`."""

    kind = "splitter"


class Embedder(Component[list[str], list[list[float]]]):
    """Turns texts into vectors, one for each and in order. Define `run(texts, ctx: Context)`."""

    kind = "embedder"

    @property
    def space(self) -> str:
        """Names what decides the vectors. An index keeps it, and refuses an embedder with another."""
        return self.name

    async def embed_query(self, query: str) -> list[float]:
        """The vector of a query. Override it for a model that treats queries and passages differently."""
        [vector] = await self.invoke([query])
        return vector


class Retriever(Component[str, list[Document]], ABC):
    """Finds the documents that best match a query, best first. Define `search`.

    It returns up to `limit` of them; one call can ask for another number with `options={"retriever": {"limit": 3}}`.
    """

    kind = "retriever"
    limit: int = DEFAULT_LIMIT

    @abstractmethod
    async def search(self, query: str, limit: int) -> list[Document]:
        """Up to `limit` documents, best first."""

    async def run(self, query: str, ctx: Context) -> list[Document]:
        limit = positive("limit", ctx.options.get("limit", self.limit))
        if not isinstance(query, str):
            raise UsageError(f"{self.name} takes a query as a str, not as {type(query).__name__}")
        if len(query) > MAX_QUERY_LENGTH:
            raise UsageError(f"the query has {len(query):,} characters: shorten it to {MAX_QUERY_LENGTH:,} or fewer")
        return await self.search(query, limit) if query.strip() else []


class Index(Retriever):
    """A retriever that an `Indexer` can fill. Define `add`, `remove`, `entries` and `search`."""

    @abstractmethod
    async def add(self, documents: list[Document]) -> list[str]:
        """Keep the documents, and return their ids. Adding one again changes nothing."""

    @abstractmethod
    async def remove(self, ids: list[str]) -> None:
        """Drop the documents with these ids, if it has them."""

    @abstractmethod
    async def entries(self) -> dict[str, str]:
        """The `id` of every document that it keeps, with that document's `source`."""

    async def aclose(self) -> None:
        """Release its files and connections, as the end of `async with` does."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def positive(name: str, value: object) -> int:
    """The setting `name`, which must be a count of at least one."""
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
    return value
