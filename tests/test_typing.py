"""Both type checkers accept right graphs, and reject exactly the lines that are marked."""

import re
import subprocess
import sys

import pytest

PROGRAM = """
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, assert_type

from plait import END, START, Chain, Context, Graph, Node, Resume, Runnable, Stream
from plait.events import Event, NodeEnd

@dataclass
class Ledger:
    total: int = 0

async def count(text: str) -> int: return len(text)
async def words(text: str, ctx: Context[Ledger]) -> AsyncIterator[str]:
    assert_type(ctx.state(lambda ledger: ledger.total), int)
    assert_type(ctx.interrupt("sure?", expects=bool), bool)
    assert_type(await ctx.map(count, [text]), list[int])
    yield text
async def upper(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks: yield chunk
async def both(text: str, size: int) -> str: return text
def halve(size: int) -> float: return size / 2

graph = Graph[str, float](state=Ledger)
counted = assert_type(graph.add_node("count", count), Node[str, int])
worded = assert_type(graph.add_node("words", words), Node[str, str])
uppered = assert_type(graph.add_node("upper", upper), Node[str, str])
halved = assert_type(graph.add_node("halve", halve, inline=True), Node[int, float])
nested = assert_type(graph.add_node("nested", Graph[str, bytes]().compile()), Node[str, bytes])
graph.add_edge(START, worded)
graph.add_edge(worded, uppered)
graph.add_edge(uppered, counted)
graph.add_edge(counted, halved)
graph.add_edge(counted, graph.add_node("both", both), into="size")
graph.add_edge(counted, worded, via=str)
graph.add_edge(halved, END)
graph.add_edge(counted, worded)  # rejected
graph.add_edge(uppered, halved)  # rejected
graph.add_edge(nested, uppered)  # rejected

def wider_stream(stream: Stream[bool]) -> Stream[int]: return stream
def wider_graph(app: Runnable[object, bool]) -> Runnable[str, int]: return app
def too_wide(app: Runnable[str, int]) -> Runnable[object, int]: return app  # rejected

async def main() -> None:
    app = graph.compile()
    assert_type(await app.invoke("a"), float)
    assert_type(app.sync.invoke(Resume("run")), float)
    assert_type(await anext(app.events("a", only=NodeEnd)), NodeEnd)
    assert_type(next(app.sync.events("a", only=NodeEnd)), NodeEnd)
    assert_type(await anext(app.events("a", only=lambda event: not event.path)), Event)
    untyped = Chain().then(count).compile()
    assert_type(untyped, Runnable[Any, Any])
    await app.invoke(1)  # rejected
    await app.invoke("a", timeuot=1)  # rejected
"""


@pytest.mark.parametrize(
    "command", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_a_mismatched_edge_between_handles_is_rejected(command, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, "-m", *command, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+)(?::|:\d+ -) error", done.stdout)}
    marked = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# rejected")}
    assert rejected == marked, done.stdout + done.stderr
