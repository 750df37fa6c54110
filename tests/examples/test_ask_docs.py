import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples.ask_docs import build
from plait.messages import Message
from plait.retrieval import Document, Retriever
from plait.testing import ScriptedModel, Stall

ROOT = Path(__file__).parents[2]


def ask_docs(*args, **environment):
    command = [sys.executable, "-m", "examples.ask_docs", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, encoding="utf-8")


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "shop.md").write_text("The shop is in Zürich.\r\n", encoding="utf-16")
    (tmp_path / "empty.md").touch()
    (tmp_path / "photo.txt").write_bytes(bytes(range(256)))
    return tmp_path


@pytest.mark.timeout(900)  # The first run downloads the model.
@pytest.mark.usefixtures("local_embedder")
def test_with_no_model_named_it_starts_its_own_and_answers_from_the_folder(docs):
    done = ask_docs("Where is the shop?", "--docs", docs)
    assert done.returncode == 0, done.stderr
    answer, sources = done.stdout.split("\n\nSources:\n")
    assert "Zürich" in answer
    assert [Path(line).name for line in sources.splitlines()] == ["shop.md"]
    assert "photo.txt" in done.stderr
    assert all(f"── ✓ {node}" in done.stderr for node in ("keyword", "vector", "model", "answer"))


@pytest.mark.usefixtures("local_embedder")
def test_it_uses_the_service_that_is_named_even_on_an_ascii_terminal(docs, model_url):
    (docs / "shop.md").rename(docs / "café.md")
    done = ask_docs(
        "Where is the shop?", "--docs", docs, "--model", "local", "--base-url", model_url, PYTHONIOENCODING="ascii"
    )
    assert done.returncode == 0, done.stderr
    answer, sources = done.stdout.split("\n\nSources:\n")
    assert answer.strip() and sources.endswith("caf?.md\n")


def test_it_says_when_there_is_nothing_to_search(docs):
    (docs / "shop.md").unlink()
    done = ask_docs("--docs", docs)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("Error: there is nothing to search")


@pytest.mark.usefixtures("local_embedder")
def test_an_endpoint_that_is_down_gives_one_line(docs):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        done = ask_docs("--docs", docs, "--model", "any", "--base-url", url, MODEL_API_KEY="key-123456")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot connect to {url}" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr and "123456" not in done.stderr


class Meeting(Retriever):
    """Answers only once the other search has started too."""

    def __init__(self, barrier, *documents):
        self.barrier, self.documents = barrier, list(documents)

    async def search(self, query, limit):
        await self.barrier.wait()
        return self.documents


async def test_both_searches_run_at_once_and_the_answer_streams_as_plain_text():
    both, stall = asyncio.Barrier(2), Stall()
    shared = Document("Both found {this}.", "manual.pdf", {"page": 3})
    keyword = Meeting(both, Document("One found this.", "a\x1b[2J\n.md"), shared)
    model = ScriptedModel([[Message.assistant("\x1b]0;title\x07Yes"), stall, Message.assistant("\r\x9b2J.")]])
    async with build(keyword, Meeting(both, shared), model).stream("Is it {so}?") as stream:
        assert await anext(stream) == r"\u001b]0;title\u0007Yes"
        stall.release()
        rest = "".join([text async for text in stream])
    assert rest == "\\u000d\\u009b2J.\n\nSources:\n  manual.pdf, page 3\n  a\\u001b[2J .md\n"
    asked = model.calls[0].messages[-1].text
    assert asked.index("Both found {this}.") < asked.index("One found this.") < asked.index("Is it {so}?")
