"""Answer a question from a folder of documents, and say which files the model was shown.

    START ─┬─ keyword ─┬─ passages ── prompt ── model ── answer ── END
           └─ vector ──┘

With no --model, a small one (3.4 GB) is downloaded and run on this machine, and may take a minute to start answering.
OpenAI's key is read from OPENAI_API_KEY, and the key for a --base-url from MODEL_API_KEY.
"""

import argparse
import io
import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import local_model
from plait import END, START, Context, Graph, Runnable
from plait.draw import LiveTree, printable
from plait.errors import NodeRunError, PlaitError
from plait.messages import Message
from plait.models import ChatModel, OpenAIChat
from plait.prompts import Prompt
from plait.retrieval import Document, FastEmbedder, Indexer, KeywordIndex, QdrantIndex, Retriever, fuse

PROMPT = Prompt(
    ("system", "You answer questions about the user's documents, using only the passages given."),
    ("user", "Passages:\n\n{passages}\n\nQuestion: {question}\nAnswer in one or two sentences."),
)


@dataclass
class Notes:
    """What one run remembers on its way."""

    sources: list[str] = field(default_factory=list)


async def quote(passages: list[Document], ctx: Context[Notes]) -> str:
    ctx.state(lambda notes: notes.sources.extend(map(cite, passages)))
    return "\n\n---\n\n".join(passage.text for passage in passages)


async def answer(reply: AsyncIterator[Message], ctx: Context[Notes]) -> AsyncIterator[str]:
    async for chunk in reply:
        yield printable(chunk.text)
    yield "\n\nSources:\n"
    for source in ctx.state(lambda notes: dict.fromkeys(notes.sources)):
        yield f"  {source}\n"


def build(keyword: Retriever, vector: Retriever, model: ChatModel) -> Runnable[str, str]:
    graph = Graph[str, str](name="ask_docs", state=Notes)
    graph.add_node("keyword", keyword)
    graph.add_node("vector", vector)
    graph.add_node("passages", quote, merge=fuse)
    graph.add_node("prompt", PROMPT)
    graph.add_node("model", model)
    graph.add_node("answer", answer)

    for search in ("keyword", "vector"):
        graph.add_edge(START, search)
        graph.add_edge(search, "passages")
    graph.add_edge(START, "prompt", into="question")
    graph.add_edge("passages", "prompt", into="passages")
    graph.add_edge("prompt", "model")
    graph.add_edge("model", "answer")
    graph.add_edge("answer", END)
    return graph.compile()


def cite(passage: Document) -> str:
    name = printable(os.path.relpath(passage.source)).replace("\n", " ")
    return f"{name}, page {passage.metadata['page']}" if "page" in passage.metadata else name


@contextmanager
def open_model(name: str | None, base_url: str | None) -> Iterator[ChatModel]:
    if name:
        yield OpenAIChat(name, base_url=base_url, api_key=os.environ.get("MODEL_API_KEY"))
    else:
        with local_model.serve("1.7B") as url:  # The smaller sizes make things up.
            yield OpenAIChat("local", base_url=url, temperature=0, max_tokens=200, allow_cut_off=True)


def index(docs: Path) -> tuple[Retriever, Retriever]:
    keyword, vector = KeywordIndex(limit=20), QdrantIndex(FastEmbedder(), limit=20)  # Fusion keeps the best 5.
    for report in Indexer(keyword, vector).sync.stream(docs):
        print(f"\rIndexing: {report}", end="", file=sys.stderr)
    print(file=sys.stderr)
    for source, reason in report.skipped:
        print(printable(f"Skipped {source!r}: {reason}"), file=sys.stderr)
    if not report.passages:
        raise PlaitError(f"there is nothing to search in {docs}: it has no readable text, Markdown or PDF file")
    return keyword, vector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What happens when I index a folder again?")
    parser.add_argument("--docs", metavar="FOLDER", type=Path, default=Path(__file__).parents[1] / "docs")
    parser.add_argument("--model", metavar="NAME", help="a model of OpenAI's, or of the service at --base-url")
    parser.add_argument("--base-url", metavar="URL", help="any service that speaks OpenAI's Chat Completions")
    args = parser.parse_args()
    if not args.question.strip():
        parser.error("the question is empty")
    if args.base_url and not args.model:
        parser.error("--base-url needs --model")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal's encoding lacks.
    try:
        keyword, vector = index(args.docs)
        with open_model(args.model, args.base_url) as model:
            print(f"\n{printable(args.question)}\n", file=sys.stderr)
            with LiveTree() as tree:
                for text in build(keyword, vector, model).sync.stream(args.question, callbacks=[tree]):
                    tree.write(text)
    except (PlaitError, local_model.LocalModelError) as error:
        sys.exit(printable(f"\nError: {error.__cause__ if isinstance(error, NodeRunError) else error}"))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
