"""Vector search, on Qdrant."""

import json
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.errors import PlaitError, UsageError, needs_extra
from plait.retrieval.bases import DEFAULT_LIMIT, Embedder, Index, positive
from plait.retrieval.document import Document, RetrievalError, from_json, to_json
from plait.retrieval.resource import Resource

if TYPE_CHECKING:
    from qdrant_client import QdrantClient


PAGE = 10_000
UPLOAD = 128
SERVER_CONNECTIONS = 16


class QdrantIndex(Index):
    """Finds the passages that are nearest in meaning to the query, by the cosine of `embedder`'s vectors.

    Qdrant runs inside this process, in memory or in the folder `path`, which one index at a time can use. For more
    than some 20,000 passages, or several processes, give the `url` of a server, and its `api_key` if it has one.
    """

    def __init__(
        self,
        embedder: Embedder,
        path: str | Path | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        collection: str = "plait",
        limit: int = DEFAULT_LIMIT,
    ) -> None:
        if url is not None and (path is not None or not url):
            raise UsageError("give QdrantIndex either a path or the url of a server, such as 'http://localhost:6333'")
        self.embedder = embedder
        self.collection = collection
        self.limit = positive("limit", limit)
        # The collection's one vector is named for its embedder, so that another embedder's are never mixed in.
        self._vector = re.sub(r"[^\w.-]", "_", embedder.space)
        self._ready = False
        self._api_key = api_key
        where: dict[str, Any]
        if url is not None:
            self._place = re.sub(r"(?<=//).*@", "", url)
            where = {"url": url, "api_key": api_key, "timeout": 60, "check_compatibility": False}
        elif path is not None:
            self._place = str(Path(path).expanduser().absolute())
            where = {"path": self._place, "force_disable_check_same_thread": True}
        else:
            self._place = "memory"
            where = {"location": ":memory:"}
        self._client = Resource("QdrantIndex", partial(_connect, where), threads=SERVER_CONNECTIONS if url else 1)

    async def add(self, documents: list[Document]) -> list[str]:
        ids: list[str] = []
        for start in range(0, len(documents), UPLOAD):
            batch = documents[start : start + UPLOAD]
            vectors = await self.embedder.invoke([document.text for document in batch])
            if len(vectors) != len(batch):
                raise RetrievalError(f"{self.embedder.name} gave {len(vectors)} vectors for {len(batch)} texts")
            ids += await self._use(partial(self._upsert, batch, vectors))
        return ids

    async def remove(self, ids: list[str]) -> None:
        def delete(client: QdrantClient) -> None:
            if self._exists(client):
                for start in range(0, len(ids), PAGE):
                    client.delete(self.collection, [str(uuid.UUID(key)) for key in ids[start : start + PAGE]])

        await self._use(delete)

    async def entries(self) -> dict[str, str]:
        def scroll(client: QdrantClient) -> dict[str, str]:
            entries: dict[str, str] = {}
            offset, more = None, self._exists(client)
            while more:
                points, offset = client.scroll(self.collection, limit=PAGE, offset=offset, with_payload=["source"])
                entries |= {uuid.UUID(str(point.id)).hex: json.loads(_field(point, "source")) for point in points}
                more = offset is not None
            return entries

        return await self._use(scroll)

    async def search(self, query: str, limit: int) -> list[Document]:
        def nearest(client: QdrantClient) -> list[Document]:
            if not self._exists(client):
                return []
            found = client.query_points(self.collection, vector, using=self._vector, limit=limit)
            return [from_json(_field(point, "document"), point.score) for point in found.points]

        vector = await self.embedder.embed_query(query)
        return await self._use(nearest)

    async def aclose(self) -> None:
        await self._client.aclose()

    def _upsert(self, documents: list[Document], vectors: list[list[float]], client: QdrantClient) -> list[str]:
        from qdrant_client import models

        ids = [document.id for document in documents]
        points = [
            models.PointStruct(
                id=str(uuid.UUID(key)),
                vector={self._vector: vector},
                payload={"source": json.dumps(document.source), "document": to_json(document)},
            )
            for key, document, vector in zip(ids, documents, vectors, strict=True)
        ]
        if not self._exists(client):
            shape = models.VectorParams(size=len(vectors[0]), distance=models.Distance.COSINE)
            try:
                client.create_collection(self.collection, {self._vector: shape})
            except Exception:
                if not self._exists(client):  # Otherwise another caller has just made it.
                    raise
        client.upsert(self.collection, points)
        return ids

    def _exists(self, client: QdrantClient) -> bool:
        """Whether the collection has been made. One that was made for another embedder is an error."""
        if not self._ready and client.collection_exists(self.collection):
            vectors = client.get_collection(self.collection).config.params.vectors
            names = list(vectors) if isinstance(vectors, dict) else []
            if names != [self._vector]:
                raise RetrievalError(
                    f"the collection {self.collection!r} in {self._place} holds vectors of "
                    f"{' and '.join(names) or 'another program'}, not of {self.embedder.space}: "
                    "use the embedder that made it, or index again under another `collection`"
                )
            self._ready = True
        return self._ready

    async def _use[T](self, work: Callable[[QdrantClient], T]) -> T:
        try:
            return await self._client.use(work)
        except PlaitError:
            raise
        except Exception as error:  # The client's errors have no common base, and differ for embedded and remote.
            reason = " ".join(str(error).split())
            if self._api_key:
                reason = reason.replace(self._api_key, "***")
            cause = None if self._api_key else error
            raise RetrievalError(f"cannot use the Qdrant index in {self._place}: {reason}") from cause


@contextmanager
def _connect(where: dict[str, Any]) -> Iterator[QdrantClient]:
    with needs_extra("qdrant"):
        from qdrant_client import QdrantClient

    with closing(QdrantClient(**where)) as client:
        yield client


def _field(point: Any, name: str) -> str:
    value: str = point.payload[name]
    return value
