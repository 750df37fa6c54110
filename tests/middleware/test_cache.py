import asyncio
from collections.abc import AsyncIterator
from itertools import count
from threading import Lock

import pytest

from plait import Chain, Context, concat
from plait.errors import UsageError
from plait.messages import Message, ToolCall
from plait.middleware import cache, retry
from plait.models import ToolSpec, UnavailableError
from plait.testing import ScriptedModel, Stall
from plait.tools import ToolError, ToolsNode, tool
from tests.support.watching import Log, cause_of, wrapped


def numbering():
    numbers = count()
    return lambda _: next(numbers)


async def test_one_users_output_never_reaches_another():
    app = wrapped(numbering(), cache(scope=lambda ctx: ctx.deps))
    assert [await app.invoke("q", deps=user) for user in ("ann", "bob", "ann")] == [0, 1, 0]
    assert "scope is None" in str(await cause_of(app.invoke("q")))
    with pytest.raises(UsageError, match="scope"):
        cache(scope=None)


async def test_inputs_that_only_compare_equal_are_told_apart():
    app = wrapped(numbering(), cache(scope="all"))
    assert [await app.invoke(value) for value in (1, True, 1.0, [1], (1,), [1])] == [0, 1, 2, 3, 4, 3]


async def test_nodes_do_not_share_their_outputs():
    app = Chain().parallel(a=lambda x: x + 1, b=lambda x: x + 2).compile(middleware=cache(scope="all"))
    assert [await app.invoke(0), await app.invoke(0)] == [{"a": 1, "b": 2}] * 2


async def test_a_models_options_are_part_of_the_key():
    app = wrapped(ScriptedModel(["one", "two", "three"]), cache(scope="all"))
    settings = [{}, {"temperature": 1}, {"tools": [ToolSpec("add")]}, {"tools": [ToolSpec("add")]}]
    replies = [await app.invoke("hi", options={"model": options}) for options in settings]
    assert [reply.text for reply in replies] == ["one", "two", "three", "three"]


async def test_so_are_the_options_of_what_the_node_calls():
    async def tone(_, ctx: Context):
        return ctx.options["tone"]

    app = wrapped(wrapped(tone), cache(scope="all"))
    for key in ("function", ("node", "node")):
        assert [await app.invoke("", options={key: {"tone": each}}) for each in ("warm", "dry")] == ["warm", "dry"]


async def test_a_tools_result_answers_the_new_call_and_its_error_is_not_kept():
    runs = count()

    @tool
    async def weather(city: str) -> str:
        """The weather in a city."""
        if not (run := next(runs)):
            raise ToolError("try again")
        return f"{city} {run}"

    app, seen = Chain().then(ToolsNode([weather])).compile(middleware={"tool": cache(scope="all")}), []
    for id in "abc":
        (result,) = await app.invoke(Message.assistant([ToolCall(id=id, name="weather", arguments='{"city": "Oslo"}')]))
        seen.append((result.call_id, result.is_error or result.text))
    assert seen == [("a", True), ("b", "Oslo 1"), ("c", "Oslo 1")]


async def test_an_output_that_cannot_be_copied_and_a_scope_that_cannot_be_a_key_are_named():
    assert "cannot copy" in str(await cause_of(wrapped(lambda _: Lock(), cache(scope="all")).invoke("")))
    assert "hashable" in str(await cause_of(wrapped(str, cache(scope=lambda ctx: {})).invoke("")))


async def test_the_least_recently_used_and_the_old_are_dropped(waits):
    app = wrapped(numbering(), cache(scope="all", size=2, ttl=60))
    assert [await app.invoke(key) for key in "abacab"] == [0, 1, 0, 2, 0, 3]
    await asyncio.sleep(60)
    assert await app.invoke("b") == 4


async def test_changing_an_output_does_not_change_the_cache():
    app = wrapped(lambda _: [[1]], cache(scope="all"))
    for _ in range(3):
        (inner,) = await app.invoke(0)
        assert inner.pop() == 1


async def test_only_a_whole_good_stream_is_kept_and_it_serves_every_form():
    model = ScriptedModel([["cut", Stall()], ["bad", UnavailableError("dropped")], "all of it"])
    app = wrapped(model, retry(delay=0), cache(scope="all"))
    async with app.stream("hi") as chunks:
        await anext(chunks)
    assert [event async for event in app.events("hi")][-1].output.text == "all of it"
    assert [chunk.text async for chunk in app.stream("hi")] == ["all", " of", " it"]
    reply = await app.invoke("hi", callbacks=(log := Log()))
    assert log.at("node") == [("answered", reply)]
    assert reply.text == "all of it"


async def test_a_stream_is_known_by_its_chunks():
    numbers = count()

    async def read(chunks: AsyncIterator[str]) -> str:
        return concat([chunk async for chunk in chunks]) + str(next(numbers))

    app = wrapped(read, cache(scope="all"))
    assert [await app.collect(list(text)) for text in ("ab", "ac", "ab")] == ["ab0", "ac1", "ab0"]


async def test_an_input_that_cannot_be_compared_needs_a_key():
    value = {"id": 1, "connection": object()}
    assert "pass key=" in str(await cause_of(wrapped(numbering(), cache(scope="all")).invoke(value)))
    app = wrapped(numbering(), cache(scope="all", key=lambda value: value["id"]))
    assert [await app.invoke(value), await app.invoke(value)] == [0, 0]
