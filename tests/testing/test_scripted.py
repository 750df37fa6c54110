import asyncio
import tracemalloc

import pytest

from plait.errors import UsageError
from plait.messages import Message, Reasoning, ToolCall, Usage
from plait.models import CutOffError, RateLimitError, UnavailableError
from plait.streams import concat
from plait.testing import ScriptedModel, Stall

CALLS = [ToolCall("1", "add", "{}"), ToolCall("2", "add", "{}")]


async def test_it_gives_its_replies_in_turn_and_says_when_they_run_out():
    model = ScriptedModel(
        ["one", RateLimitError("slow down"), CALLS[0], Message.assistant("so", finish_reason="length")]
    )
    assert (await model.invoke("hi")).text == "one"
    with pytest.raises(RateLimitError):
        await model.invoke("hi")
    assert (await model.invoke("hi")).tool_calls == (CALLS[0],)
    with pytest.raises(CutOffError):
        await model.invoke("hi")
    with pytest.raises(UsageError, match="more often"):
        await model.invoke("hi")


async def test_a_function_of_the_messages_may_be_plain_or_async():
    async def shout(messages):
        return messages[-1].text.upper()

    for function in shout, lambda messages: messages[-1].text.upper():
        model = ScriptedModel(function)
        assert (await model.invoke("a b")).text == "A B"
        assert [chunk.text async for chunk in model.stream("a b")] == ["A", " B"]


@pytest.mark.parametrize("calls", [[], CALLS])
async def test_a_streamed_reply_joins_to_the_plain_one(calls):
    reply = Message.assistant([Reasoning("hm"), " Two  words\n"], calls, usage=Usage(1, 2), finish_reason="stop")
    model = ScriptedModel(lambda _: reply)
    chunks = [chunk async for chunk in model.stream("hi")]
    assert len(chunks) > 3 and concat(chunks) == await model.invoke("hi") == reply


async def test_it_fails_in_mid_stream():
    chunks = []
    with pytest.raises(UnavailableError) as caught:
        async for chunk in ScriptedModel([["So ", "far", UnavailableError("dropped"), "never"]]).stream("hi"):
            chunks.append(chunk.text)
    assert (chunks, caught.value.partial.text) == (["So ", "far"], "So far")


async def test_a_stall_holds_calls_until_it_is_released_and_survives_a_cancel():
    stall = Stall()
    model = ScriptedModel(lambda _: ["one", stall, " two"])
    cancelled, waiting = [asyncio.create_task(model.invoke("hi")) for _ in range(2)]
    await stall.reached()
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert not waiting.done()
    stall.release()
    assert (await waiting).text == (await model.invoke("hi")).text == "one two"


async def test_calls_are_recorded_as_they_were_made():
    model = ScriptedModel(lambda _: "ok")
    history = [Message.user("a")]
    await model.invoke(history)
    history.append(Message.user("b"))
    await model.invoke(history)
    history[0] = Message.user("c")
    await model.invoke(history)
    await model.invoke(history[:1])
    assert ["".join(each.text for each in call.messages) for call in model.calls] == ["a", "ab", "cb", "c"]


async def test_a_growing_history_is_recorded_in_linear_space():
    model = ScriptedModel(lambda _: "ok")
    history = []
    tracemalloc.start()
    try:
        for _ in range(1000):
            history = [*history, await model.invoke(history)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1_500_000  # a copy for each call would be 4 MB
