import random

import pytest

from plait.retrieval import Document, KeywordIndex, RetrievalError

TEXTS = {
    "returns": "Items are returned within thirty days.",
    "operators": "Cats AND dogs, NOT near the door.",
    "cafe": "The Café opens at nine🥰",
    "setting": "Set max_age for a cookie.",
    "decoy": "The age of max, the dog.",
    "chinese": "我们在三十天内接受退货。",
    "cat": "我的猫很好",
    "japanese": "配送にはPlaitを使います。",
    "korean": "환불은 일주일이 걸립니다",
    "thai": "ร้านเปิดทุกวัน",
    "hindi": "यह किताब नई है",
    "hindi-decoy": "वह कुतुब मीनार",
    "russian": "Доставка бесплатна",
}


@pytest.fixture
async def index():
    async with KeywordIndex() as index:
        await index.add([Document(text, source) for source, text in TEXTS.items()])
        yield index


@pytest.mark.parametrize(
    ("query", "source"),
    [
        ("How do I return an item?", "returns"),
        ("CAFE", "cafe"),
        ("nine", "cafe"),
        ("ｃａｆｅ\u0301", "cafe"),  # noqa: RUF001
        ("max_age", "setting"),
        ("怎么退货", "chinese"),
        ("猫", "cat"),
        ("plait", "japanese"),
        ("환불", "korean"),
        ("เปิด", "thai"),
        ("किताब", "hindi"),
        ("ДОСТАВКА", "russian"),
        ('"thirty', "returns"),
        ("NOT", "operators"),
        ("AND", "operators"),
        ("NEAR(cats door)", "operators"),
        ("terms:cookie* -^", "setting"),
        ("thirty\0days\ud800", "returns"),
        ("'); DROP TABLE plait_passages_1; -- cookie", "setting"),
    ],
    ids=ascii,
)
async def test_a_query_is_searched_as_text_in_any_script(index, query, source):
    assert (await index.invoke(query))[0].source == source


@pytest.mark.parametrize("query", ["", "  ", '"', "*", "\0", "zebra", "thir*"])
async def test_a_query_that_shares_no_word_finds_nothing(index, query):
    assert await index.invoke(query) == []


async def test_no_query_is_a_syntax_error(index):
    rng = random.Random(0)
    pieces = [*"\"'()*^:+-{},_ \0\u0301\u0e31\ud800²", "OR", "NOT", "NEAR", "猫"]
    for _ in range(300):
        query = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        assert "setting" in [each.source for each in await index.search(f"{query} cookie", 20)], ascii(query)


async def test_a_file_that_is_not_an_index_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes " * 100)
    async with KeywordIndex(path) as index:
        with pytest.raises(RetrievalError, match=r"notes\.txt.*not a database"):
            await index.invoke("notes")
    assert path.read_text() == "my notes " * 100
