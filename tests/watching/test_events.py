import asyncio
import json
import sys
from collections.abc import AsyncIterator
from datetime import date
from enum import Enum
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, HttpUrl, SecretStr

from plait import END, START, Callback, Chain, Context, Graph, NodeRunError, Paused
from plait.errors import UsageError
from plait.events import Chunk, Emitted, NodeEnd, jsonable
from plait.messages import Message
from plait.middleware import timeout
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from tests.support.watching import listed, settle, wrapped


async def test_tokens_of_a_model_called_inside_a_node_arrive_with_their_path():
    model = ScriptedModel(["two words"])

    async def ask(question: str, ctx: Context) -> str:
        await ctx.emit("asking")
        return (await model.invoke(question)).text

    events = await listed(wrapped(ask).events("hi"))
    assert [(event.type, "/".join(event.path)) for event in events] == [
        ("start", ""),
        ("start", "node"),
        ("emitted", "node"),
        ("start", "node/ScriptedModel"),
        *[("chunk", "node/ScriptedModel")] * 2,
        ("end", "node/ScriptedModel"),
        ("end", "node"),
        ("end", ""),
        ("result", ""),
    ]
    assert events[-1].output == "two words"
    assert [json.loads(event.to_json())["type"] for event in events] == [event.type for event in events]


async def test_a_node_reads_a_childs_events_and_the_parent_sees_them_once():
    child = wrapped(ScriptedModel(["two words"]))

    async def parent(text: str) -> list[str]:
        return [event.chunk.text async for event in child.events(text, only=Chunk)]

    events = await listed(Chain().then(parent).compile().events("hi"))
    assert [(event.path, event.chunk.text) for event in events if isinstance(event, Chunk)] == [
        (("parent", "node"), "two"),
        (("parent", "node"), " words"),
    ]
    assert [event.output for event in events if event.type == "result"] == [["two", " words"]]


async def test_visits_tell_apart_the_calls_under_one_path():
    model = ScriptedModel(lambda messages: messages[0].text)

    async def both(_, ctx: Context):
        return await ctx.map(model, ["a b", "c d"])

    texts = {}
    async for event in wrapped(both).events(0, only=Chunk):
        texts[event.visit] = texts.get(event.visit, "") + event.chunk.text
    assert sorted(texts.values()) == ["a b", "c d"]


async def test_a_failure_and_a_pause_are_events_and_then_raised():
    async def node(error, ctx: Context):
        if error:
            raise OSError("no")
        ctx.interrupt("well?")

    app = wrapped(node, store=MemoryStore())
    for given, raised, last in [(True, NodeRunError, "'node' raised OSError: no"), (False, Paused, "well?")]:
        with pytest.raises(raised):
            async for event in app.events(given):
                text = event.to_json()
        assert last in text


async def test_a_filter_is_classes_or_a_test(caplog):
    app = wrapped(lambda number: number + 1)
    assert [event.path for event in await listed(app.events(0, only=[NodeEnd]))] == [("node",), ()]
    assert [event.type for event in await listed(app.events(0, only=lambda event: event.output))][-1] == "result"
    assert len(caplog.messages) == 1
    with pytest.raises(UsageError, match=r"plait\.events"):
        await listed(app.events(0, only="chunk"))


@pytest.mark.parametrize("only", [Chunk, Emitted, NodeEnd])
async def test_a_stalled_reader_stops_the_run_and_closing_releases_it(only):
    made, closed = [], []

    async def produce(number: int, ctx: Context) -> AsyncIterator[int]:
        try:
            for _ in range(1 if only is NodeEnd else 100_000):
                made.append(1)
                await ctx.emit(number)
                yield number + 1
        finally:
            closed.append(1)

    graph = Graph()
    graph.add_node("produce", produce)
    graph.add_edge(START, "produce")
    graph.add_branch("produce", lambda number: "produce" if number < 100_000 else END, ["produce", END])
    before = asyncio.all_tasks()
    async with graph.compile(max_steps=100_000).events(0, only=only) as events:
        await anext(events)
        for _ in range(10):
            await settle()
        assert len(made) <= 100
    assert len(closed) == (len(made) if only is NodeEnd else 1)
    assert asyncio.all_tasks() == before


class Reader(Callback):
    async def on_stream_output(self, node, chunks):
        async for _ in chunks:
            pass


class Stalled(Callback):
    async def on_stream_input(self, node, chunks):
        await asyncio.Event().wait()


@pytest.mark.parametrize("through", ["events", "callback", "stalled callback", "timeout"])
async def test_memory_does_not_grow_with_the_chunks(through):
    blocks = []

    async def produce(count: int) -> AsyncIterator[str]:
        for number in range(count):
            if number % 25_000 == 0:
                blocks.append(sys.getallocatedblocks())
            yield f"chunk {number}"

    async def consume(chunks: AsyncIterator[str]) -> int:
        async for _ in chunks:
            pass
        return 0

    limits = [timeout(600, between_chunks=60)] if through == "timeout" else []
    app = Chain().then(wrapped(produce, *limits)).then(consume).compile(middleware=limits)
    if through == "events":
        async for _ in app.events(100_001):
            pass
    else:
        await app.invoke(100_001, callbacks={"callback": Reader(), "stalled callback": Stalled()}.get(through))
    assert blocks[-1] - blocks[1] < 2000


def test_any_value_becomes_json():
    class Colour(Enum):
        RED = "red"

    class Login(BaseModel):
        day: date
        password: SecretStr
        home: HttpUrl = Field(alias="homePage")

    cycle, unread = [], iter([1])
    cycle.append(cycle)
    value = {1: (b"hi", {Colour.RED}, float("nan")), "at": Path("a/b"), "lone": "\ud800", "rest": unread}
    assert jsonable(value) == {"1": ["aGk=", ["red"], "NaN"], "at": "a/b", "lone": "\ud800", "rest": "<list_iterator>"}
    assert list(unread) == [1]
    login = Login(day=date(2020, 1, 2), password="x", homePage="https://example.com/")
    assert jsonable(login) == {"day": "2020-01-02", "password": "**********", "homePage": "https://example.com/"}
    assert jsonable(cycle) == ["<list>"]
    assert jsonable({"kept": 1, "grid": {(0, 1): "a"}, "cycle": [cycle, 2]}) == {
        "kept": 1,
        "grid": {"[0, 1]": "a"},
        "cycle": [["<list>"], 2],
    }
    assert jsonable([Message.user("hi")])[0]["parts"] == ["hi"]
