"""What every index does alike."""

import asyncio
from dataclasses import replace

import pytest

from plait.errors import UsageError
from plait.retrieval import Document, FastEmbedder, KeywordIndex, QdrantIndex

EMBEDDER = FastEmbedder(threads=1)
REFUNDS = Document("Refunds are paid within a week.", "refunds", {"page": 1, "tags": ["money", None]})
SHIPPING = Document("Parcels are shipped within a day.", "shipping")


@pytest.fixture(params=[KeywordIndex, lambda *path: QdrantIndex(EMBEDDER, *path)], ids=["keyword", "qdrant"])
def make(request):
    if request.param is not KeywordIndex:
        request.getfixturevalue("local_embedder")
    return request.param


async def test_documents_are_added_once_found_and_removed(make):
    async with make() as index:
        assert (await index.entries(), await index.invoke("refunds"), await index.add([])) == ({}, [], [])
        await index.remove([REFUNDS.id])
        assert await index.add([REFUNDS, SHIPPING, REFUNDS]) == [REFUNDS.id, SHIPPING.id, REFUNDS.id]
        await index.add([replace(SHIPPING, score=1.0)])
        assert await index.entries() == {REFUNDS.id: "refunds", SHIPPING.id: "shipping"}
        best, second = await index.invoke("refunds within")
        assert replace(best, score=None) == REFUNDS and best.score > second.score
        await index.remove([REFUNDS.id])
        assert [each.source for each in await index.invoke("refunds within")] == ["shipping"]


async def test_any_text_comes_back_exactly_after_reopening(make, tmp_path):
    odd = Document("refunds \0 \ud800 😀", "caf\udce9.md", {"big": 2**80, "\0": 0.1})
    async with make(tmp_path / "new" / "index") as index:
        await index.add([odd])
    async with make(tmp_path / "new" / "index") as index:
        assert [replace(each, score=None) for each in await index.invoke("refunds")] == [odd]
        assert await index.entries() == {odd.id: odd.source}


@pytest.mark.parametrize("metadata", [{"at": object()}, {"pair": (1, 2)}, {1: "one"}, {"x": float("nan")}])
async def test_metadata_that_would_not_come_back_is_refused(make, metadata):
    async with make() as index:
        with pytest.raises(UsageError, match="from 'odd'"):
            await index.add([REFUNDS, Document("text", "odd", metadata)])
        assert await index.entries() == {}


async def test_a_call_chooses_its_limit_and_bad_calls_are_refused(make):
    async with make() as index:
        await index.add([REFUNDS, SHIPPING])
        assert len(await index.invoke("within", options={"retriever": {"limit": 1}})) == 1
        with pytest.raises(UsageError, match="limit must be"):
            await index.invoke("within", options={"retriever": {"limit": -1}})
        with pytest.raises(UsageError, match="shorten it"):
            await index.invoke("word " * 10_000)
    with pytest.raises(UsageError, match="is closed"):
        await index.invoke("within")


async def test_one_index_serves_many_runs_on_several_loops(make, tmp_path):
    async with make(tmp_path / "index") as index:
        await index.add([REFUNDS])
        writes = [index.add([Document(f"Parcel {number}")]) for number in range(10)]
        reads = [index.invoke("refunds") for _ in range(10)]
        reads += [asyncio.to_thread(index.sync.invoke, "refunds") for _ in range(4)]
        results = await asyncio.gather(*reads, *writes)
        assert {found[0].source for found in results[: len(reads)]} == {"refunds"}
        assert len(await index.entries()) == 11
