"""Recall at 5 of keyword, vector and fused search, with their default settings, on the questions in `recall_data`.

Run as `python -m bench.recall`.
"""

import asyncio
import json
from math import comb
from pathlib import Path

from plait.retrieval import Document, FastEmbedder, FusedRetriever, Indexer, KeywordIndex, QdrantIndex

DATA = Path(__file__).with_name("recall_data")


def answered(found: list[Document], answers: list[dict[str, str]]) -> bool:
    """Whether a passage that was found holds one of the labelled quotes."""
    return any(
        Path(passage.source).name == answer["file"] and answer["quote"] in " ".join(passage.text.split())
        for passage in found
        for answer in answers
    )


def compare(ours: set[int], theirs: set[int]) -> str:
    """The questions that only one of two searches answers, and the two-sided sign test of that split."""
    won, lost = len(ours - theirs), len(theirs - ours)
    tail = sum(comb(won + lost, count) for count in range(min(won, lost) + 1)) / 2 ** (won + lost)
    return f"wins {won}, loses {lost} (p = {min(1, 2 * tail):.2g})"


async def main() -> None:
    questions = [json.loads(line) for line in (DATA / "questions.jsonl").read_text("utf-8").splitlines()]
    async with KeywordIndex() as keyword, QdrantIndex(FastEmbedder()) as vector:
        report = await Indexer(keyword, vector).invoke(DATA / "starlette")
        print(f"{len(questions)} questions, {report.total} files, {report.passages} passages")
        hits: dict[str, set[int]] = {}
        for name, retriever in {"keyword": keyword, "vector": vector, "fused": FusedRetriever(keyword, vector)}.items():
            hits[name] = {
                number
                for number, each in enumerate(questions)
                if answered(await retriever.search(each["question"], 5), each["answers"])
            }
            print(f"{name:8} recall at 5: {len(hits[name]) / len(questions):.3f} ({len(hits[name])})")
    for other in ("keyword", "vector"):
        print(f"against {other}, fused {compare(hits['fused'], hits[other])}")


if __name__ == "__main__":
    asyncio.run(main())
