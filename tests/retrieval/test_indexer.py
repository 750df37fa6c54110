import os
import random
import shutil

import pytest

from plait import Context
from plait.errors import UsageError
from plait.retrieval import (
    Document,
    Embedder,
    Indexer,
    KeywordIndex,
    Loader,
    LoadError,
    QdrantIndex,
    RetrievalError,
    Splitter,
    TextSplitter,
)


class Counting(Embedder):
    """Records what it was asked to embed, and can fail after a number of texts."""

    def __init__(self):
        self.texts = []
        self.budget = float("inf")

    def run(self, texts: list[str], ctx: Context) -> list[list[float]]:
        if len(self.texts) >= self.budget:
            raise ConnectionError("down")
        self.texts += texts
        return [[1.0, len(text)] for text in texts]


@pytest.fixture
async def keyword():
    async with KeywordIndex() as index:
        yield index


@pytest.fixture
async def vector():
    async with QdrantIndex(Counting()) as index:
        yield index


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


async def texts(index):
    return sorted(each.text for each in await index.search("note", 1000))


async def test_indexing_again_costs_only_what_changed(tmp_path, keyword, vector):
    indexer = Indexer(keyword, vector, splitter=TextSplitter(12))
    write(
        tmp_path, {"a.md": "note one\n\nnote two", "b.md": "note three", "sub/c.md": "note four", "d.md": "note five"}
    )
    assert (await indexer.invoke(tmp_path)).added == 5
    write(tmp_path, {"a.md": "note one\n\nnote 2", "d.md": ""})
    shutil.rmtree(tmp_path / "sub")
    report = await indexer.invoke(tmp_path)
    assert (report.total, report.passages, report.added, report.removed) == (3, 3, 1, 3)
    assert vector.embedder.texts[5:] == ["note 2"]
    assert await texts(keyword) == await texts(vector) == ["note 2", "note one", "note three"]


@pytest.mark.parametrize("seed", range(5))
async def test_after_any_changes_an_index_equals_a_fresh_one(tmp_path, keyword, seed):
    rng, splitter = random.Random(seed), TextSplitter(10)
    for _ in range(15):
        path = tmp_path.joinpath(*rng.choices(["a.md", "b.md"], k=rng.randint(1, 3)))
        for above in path.parents:
            if above.is_file():
                above.unlink()
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if rng.random() < 0.7:
            write(path.parent, {path.name: "\n\n".join(f"note {rng.randrange(200)}" for _ in range(rng.randrange(90)))})
        async with KeywordIndex() as fresh:
            for index in (keyword, fresh):
                await Indexer(index, splitter=splitter).invoke(tmp_path)
            assert await keyword.entries() == await fresh.entries()


async def test_other_locations_and_added_documents_are_left_alone(tmp_path, keyword, monkeypatch):
    write(tmp_path, {"docs/a.md": "note a", "docs2/b.md": "note b", "docs/.own/c.md": "note c"})
    await keyword.add([Document("note d", "https://example.com/d"), Document("note e")])
    for folder in ["docs", "docs2", "docs/.own"]:
        await Indexer(keyword).invoke(tmp_path / folder)
    (tmp_path / "docs/a.md").unlink()
    (tmp_path / "docs2/b.md").unlink()
    monkeypatch.chdir(tmp_path / "docs")
    await Indexer(keyword).invoke(".")
    assert await texts(keyword) == ["note b", "note c", "note d", "note e"]


async def test_what_cannot_be_read_this_time_is_named_and_kept(tmp_path, keyword, monkeypatch):
    write(tmp_path, {"a.md": "note a", "locked/b.md": "note b", "z.md": "note z"})
    await Indexer(keyword).invoke(tmp_path)
    (tmp_path / "a.md").write_bytes(bytes(range(256)))
    write(tmp_path, {"z.md": "note y"})

    def scandir(path, real=os.scandir):  # Permissions would not stop the root user.
        if path == tmp_path / "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        report = await Indexer(keyword).invoke(tmp_path)
    assert [source for source, _ in report.skipped] == [str(tmp_path / "a.md"), str(tmp_path / "locked")]
    assert await texts(keyword) == ["note a", "note b", "note y"]


async def test_a_folder_that_is_missing_removes_nothing(tmp_path, keyword):
    write(tmp_path, {"docs/a.md": "note a"})
    await Indexer(keyword).invoke(tmp_path / "docs")
    shutil.rmtree(tmp_path / "docs")
    with pytest.raises(RetrievalError, match="cannot open"):
        await Indexer(keyword).invoke(tmp_path / "docs")
    assert await texts(keyword) == ["note a"]


async def test_after_a_failure_the_old_passages_remain_and_indexing_goes_on_where_it_stopped(tmp_path, keyword, vector):
    indexer = Indexer(keyword, vector, splitter=TextSplitter(10))
    write(tmp_path, {"a.md": "note old"})
    await indexer.invoke(tmp_path)
    new = [f"note {number}" for number in range(200)]
    write(tmp_path, {"a.md": "\n\n".join(new)})
    vector.embedder.budget = 100
    with pytest.raises(ConnectionError):
        await indexer.invoke(tmp_path)
    assert "note old" in await texts(keyword)
    vector.embedder.budget = 1000
    await indexer.invoke(tmp_path)
    assert vector.embedder.texts == ["note old", *new]
    assert await texts(keyword) == await texts(vector) == sorted(new)


async def test_progress_is_streamed_also_within_one_large_file(tmp_path, keyword):
    write(tmp_path, {"a.md": "\n\n".join(f"note {number}" for number in range(150)), "b.md": "note"})
    reports = [report async for report in Indexer(keyword, splitter=TextSplitter(10)).stream(tmp_path)]
    assert [(each.done, each.added) for each in reports] == [(0, 0), (0, 64), (0, 128), (1, 128), (1, 151), (2, 151)]
    assert str(reports[-1]) == "2 of 2 sources (0 skipped), 151 passages (151 added, 0 removed)"


class Tickets(Loader):
    def __init__(self, tickets):
        self.tickets = tickets

    async def sources(self, location):
        return list(self.tickets)

    async def load(self, source, location):
        if self.tickets[source] is None:
            raise LoadError("it is locked")
        return [Document(self.tickets[source], source)]


async def test_a_users_own_loader_fits(keyword):
    await Indexer(keyword, loader=Tickets({"t1": "note one", "t2": "note two"})).invoke("support")
    report = await Indexer(keyword, loader=Tickets({"t1": "note 1", "t3": None})).invoke("support")
    assert report.skipped == (("t3", "it is locked"),)
    assert await texts(keyword) == ["note 1", "note two"]


async def test_a_splitter_that_loses_the_source_is_refused(keyword):
    class Careless(Splitter):
        async def run(self, documents: list[Document], ctx: Context) -> list[Document]:
            return [Document(each.text) for each in documents]

    with pytest.raises(UsageError, match="Careless must give each document the source"):
        await Indexer(keyword, loader=Tickets({"t1": "note"}), splitter=Careless()).invoke("support")
