"""Merging the rankings of several searches into one."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from plait.errors import UsageError
from plait.retrieval.bases import DEFAULT_LIMIT, Retriever, positive
from plait.retrieval.document import Document

# The constant of reciprocal rank fusion (Cormack, Clarke and Büttcher, 2009): it keeps one first place from winning.
DAMPING = 60


def fuse(rankings: Iterable[Iterable[Document]], limit: int = DEFAULT_LIMIT) -> list[Document]:
    """The best `limit` documents of several rankings. Each scores the sum of 1 / (60 + its place) over the rankings.

    Only places count, so the searches' scores need not be comparable. Documents with the same source and text are one.
    It fits `add_node(..., merge=fuse)`.
    """
    scores: dict[tuple[str, str], float] = defaultdict(float)
    first: dict[tuple[str, str], Document] = {}
    for ranking in rankings:
        seen: dict[tuple[str, str], Document] = {}
        for document in ranking:
            seen.setdefault((document.source, document.text), document)
        for place, (key, document) in enumerate(seen.items(), 1):
            scores[key] += 1 / (DAMPING + place)
            first.setdefault(key, document)
    best = sorted(scores, key=scores.__getitem__, reverse=True)[: positive("limit", limit)]
    return [replace(first[key], score=scores[key]) for key in best]


class FusedRetriever(Retriever):
    """Asks all of `retrievers` at once for their best `depth` documents, and fuses the rankings with `fuse`."""

    def __init__(self, *retrievers: Retriever, limit: int = DEFAULT_LIMIT, depth: int = 20) -> None:
        if not retrievers or not all(isinstance(each, Retriever) for each in retrievers):
            raise UsageError("FusedRetriever takes one or more retrievers, as in FusedRetriever(keyword, vector)")
        self.retrievers = retrievers
        self.limit = positive("limit", limit)
        self.depth = positive("depth", depth)

    async def search(self, query: str, limit: int) -> list[Document]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each.search(query, max(limit, self.depth))) for each in self.retrievers]
        except ExceptionGroup as failures:
            failure = failures.exceptions[0]
            raise failure from failure.__cause__
        return fuse((task.result() for task in tasks), limit)
