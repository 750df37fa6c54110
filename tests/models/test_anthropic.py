from dataclasses import dataclass

import pytest

from plait.errors import UsageError
from plait.messages import Media, Message, ProviderPart, Reasoning, ToolCall
from plait.models import CutOffError, ToolSpec
from plait.streams import concat
from tests.support.provider import Held

HI = Message.user("hi")
REDACTED = '{"type": "redacted_thinking", "data": "xyz"}'


def text(content):
    return {"type": "text", "text": content}


async def sent(provider, messages, **settings):
    provider.script("ok")
    await provider.model("anthropic", **settings).invoke(messages)
    return provider.requests[-1].body


async def test_options_and_tools_are_written_as_the_protocol_has_them(provider):
    tool = ToolSpec("add", "Add.", {"type": "object"})
    options = {"tool_choice": "required", "parallel_tool_calls": False, "stop": ["END"], "reasoning_effort": "low"}
    body = await sent(provider, [Message.system("Be brief."), HI], tools=[tool], **options)
    assert (provider.requests[0].path, "anthropic-version" in provider.requests[0].headers) == ("/v1/messages", True)
    assert body == {
        "model": "scripted",
        "system": [text("Be brief.")],
        "messages": [{"role": "user", "content": [text("hi")]}],
        "tools": [{"name": "add", "description": "Add.", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "max_tokens": 8192,
        "stop_sequences": ["END"],
        "output_config": {"effort": "low"},
    }


async def test_a_long_reply_is_streamed_even_for_a_plain_call(provider):
    assert (await sent(provider, "hi", max_tokens=64_000))["stream"] is True


async def test_results_share_one_turn_and_keep_their_images_and_errors(provider):
    calls = Message.assistant("\n", [ToolCall("1", "draw"), ToolCall("2", "draw")])
    results = [Message.tool("1", Media("image/png", b"png")), Message.tool("2", "no ink", is_error=True)]
    _, reply, turn = (await sent(provider, [HI, calls, *results, HI]))["messages"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"}}
    assert reply["content"] == [{"type": "tool_use", "id": id, "name": "draw", "input": {}} for id in "12"]
    assert turn["content"] == [
        {"type": "tool_result", "tool_use_id": "1", "is_error": False, "content": [image]},
        {"type": "tool_result", "tool_use_id": "2", "is_error": True, "content": [text("no ink")]},
        text("hi"),
    ]


async def test_files_are_documents(provider):
    files = [Media("application/pdf", url="https://example.com/a.pdf"), Media("text/csv", b"a,b", name="a.csv")]
    assert (await sent(provider, [Message.user(files)]))["messages"][0]["content"] == [
        {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a,b"}, "title": "a.csv"},
    ]


async def test_another_providers_call_ids_are_made_valid_and_unique(provider):
    turn = [Message.assistant("", [ToolCall("functions.f:0", "f")]), Message.tool("functions.f:0", "done")]
    blocks = [each["content"][0] for each in (await sent(provider, [HI, *turn, *turn]))["messages"][1:]]
    ids = [block.get("id") or block["tool_use_id"] for block in blocks]
    assert ids[0] == ids[1] == "functions_f_0" and ids[2] == ids[3] != ids[0]


async def test_text_after_a_call_is_moved_before_it(provider):
    body = await sent(provider, [HI, Message.assistant([ToolCall("1", "f"), "Wait."]), Message.tool("1", "done")])
    assert [block["type"] for block in body["messages"][1]["content"]] == ["text", "tool_use"]


async def test_thinking_returns_unchanged_and_in_order_to_its_origin_alone(provider, ask):
    parts = [Reasoning("Let me think", "", "s1"), Reasoning("", "", "s2"), ProviderPart("", REDACTED), "So"]
    provider.script(Message.assistant(parts, [ToolCall("1", "now", "")]))
    reply = await ask(provider.model("anthropic"))
    history = [HI, reply, Message.tool("1", "noon")]
    assert (await sent(provider, history))["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Let me think", "signature": "s1"},
        {"type": "thinking", "thinking": "", "signature": "s2"},
        {"type": "redacted_thinking", "data": "xyz"},
        text("So"),
        {"type": "tool_use", "id": "1", "name": "now", "input": {}},
    ]
    provider.script("ok")
    await provider.model("openai").invoke(history)
    assert provider.requests[-1].body["messages"][1].keys() == {"role", "content", "tool_calls"}


async def test_after_a_cancel_in_mid_thought_only_signed_thinking_is_sent(provider):
    provider.script(Held(Message.assistant([Reasoning("First", "", "s1"), Reasoning("Second one", "", "s2")]), after=7))
    async with provider.model("anthropic").stream("hi") as stream:
        cut = concat([await anext(stream) for _ in range(3)]).as_incomplete()
    assert cut.reasoning == "FirstSecond"
    signed = {"type": "thinking", "thinking": "First", "signature": "s1"}
    assert (await sent(provider, [HI, cut, HI]))["messages"][1]["content"] == [signed, text("(cut off)")]


async def test_a_reply_with_nothing_to_send_is_left_out(provider):
    cut = Message.assistant(Reasoning("foreign", "openai elsewhere", "s")).as_incomplete()
    assert (await sent(provider, [HI, cut, HI]))["messages"] == [{"role": "user", "content": [text("hi")] * 2}]


@pytest.mark.parametrize("reason", ["pause_turn", "model_context_window_exceeded", "schema_enforcement_failed"])
async def test_the_rarer_stop_reasons_are_not_whole_replies(provider, ask, reason):
    provider.script(Message.assistant("So", [ToolCall("1", "f", "{}")], finish_reason=reason))
    with pytest.raises(CutOffError):
        await ask(provider.model("anthropic"))


async def test_an_output_is_asked_for_by_schema_unless_that_would_lose_fields(provider):
    @dataclass
    class City:
        name: str

    @dataclass
    class Tally:
        counts: dict[str, int]

    provider.script('{"name": "Oslo"}')
    assert await provider.model("anthropic").structured(City).invoke("hi") == City("Oslo")
    assert provider.requests[0].body["output_config"]["format"]["schema"]["additionalProperties"] is False
    with pytest.raises(UsageError, match="dict"):
        await provider.model("anthropic").structured(Tally).invoke("hi")
