import random

import pytest

from plait.errors import UsageError
from plait.retrieval import Document, TextSplitter


@pytest.mark.parametrize("seed", range(30))
async def test_passages_fit_and_lose_nothing_however_long_the_text(seed):
    rng = random.Random(seed)
    size = rng.randint(5, 60)
    pieces = ["word", "é漢字😀", " ", " ", ". ", "\n", "\n\n", "\n# Title\n", "\n```\n", "x" * 90, " " * 400]
    text = "".join(rng.choices(pieces, [rng.random() ** 3 for _ in pieces], k=rng.randint(0, 2000)))
    passages = await TextSplitter(size, overlap=0).invoke([Document(text, rng.choice(["a.md", "a.txt"]))])
    assert all(0 < len(each.text) <= size for each in passages)
    assert "".join("".join(each.text for each in passages).split()) == "".join(text.split())


async def test_neighbours_overlap_and_no_word_is_cut_in_a_long_text():
    words = [f"w{number}" for number in range(5000)]
    passages = [each.text.split() for each in await TextSplitter(100).invoke([Document(" ".join(words))])]
    assert list(dict.fromkeys(word for passage in passages for word in passage)) == words
    assert all(passages[at][-1] in passages[at + 1] for at in range(len(passages) - 1))


async def test_markdown_is_cut_at_its_headings_and_keeps_source_and_metadata():
    text = "# One\n\nFirst part.\n\n# Two\n\nSecond part."
    assert await TextSplitter(30).invoke([Document(text, "a.MD", {"page": 2})]) == [
        Document("# One\n\nFirst part.", "a.MD", {"page": 2}),
        Document("# Two\n\nSecond part.", "a.MD", {"page": 2}),
    ]


@pytest.mark.parametrize(("size", "overlap"), [(0, 0), (10, 10), (10, -1)])
def test_impossible_sizes_are_refused(size, overlap):
    with pytest.raises(UsageError, match="must be"):
        TextSplitter(size, overlap=overlap)
