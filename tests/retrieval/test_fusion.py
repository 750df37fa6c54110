import asyncio

import pytest

from plait import END, START, Graph
from plait.errors import UsageError
from plait.retrieval import Document, FusedRetriever, Retriever, fuse


def ranking(letters):
    return [Document(letter, "source", score=-place) for place, letter in enumerate(letters)]


class Fixed(Retriever):
    def __init__(self, letters):
        self.letters = letters

    async def search(self, query, limit):
        return ranking(self.letters)[:limit]


def test_a_document_that_two_searches_agree_on_comes_first():
    fused = fuse([ranking("abc"), ranking("dec"), []], limit=3)
    assert [(each.text, each.score) for each in fused] == [("c", 2 / 63), ("a", 1 / 61), ("d", 1 / 61)]


def test_a_repeat_in_one_ranking_counts_once_and_another_source_is_no_repeat():
    fused = fuse([[*ranking("abbb"), Document("a", "other")]])
    assert [(each.text, each.source) for each in fused] == [("a", "source"), ("b", "source"), ("a", "other")]


async def test_a_fused_retriever_looks_deeper_than_it_answers():
    retriever = FusedRetriever(Fixed("abc"), Fixed("dec"))
    assert [each.text for each in await retriever.invoke("q", options={"retriever": {"limit": 1}})] == ["c"]


async def test_fuse_merges_the_arms_of_a_graph():
    graph = Graph[str, list[Document]]()
    graph.add_node("best", lambda found: found[:1], merge=fuse)
    for letters in ["abc", "dec"]:
        graph.add_node(letters, Fixed(letters))
        graph.add_edge(START, letters)
        graph.add_edge(letters, "best")
    graph.add_edge("best", END)
    assert [each.text for each in await graph.compile().invoke("q")] == ["c"]


async def test_a_search_that_fails_stops_the_others_and_raises_its_own_error():
    started, stopped = asyncio.Event(), asyncio.Event()

    class Stalled(Retriever):
        async def search(self, query, limit):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

    class Broken(Retriever):
        async def search(self, query, limit):
            await started.wait()
            raise ConnectionError("down")

    with pytest.raises(ConnectionError, match="down"):
        await FusedRetriever(Stalled(), Broken()).invoke("q")
    assert stopped.is_set()


def test_a_list_in_place_of_retrievers_is_refused():
    with pytest.raises(UsageError, match="one or more retrievers"):
        FusedRetriever([Fixed("a")])
