import json
from dataclasses import dataclass

import pytest

from plait.messages import Media, Message, Reasoning, ToolCall, Usage
from plait.models import CutOffError, FilteredError, ToolSpec
from plait.streams import concat
from tests.support.provider import Events, Provider, Response, delta

HI = Message.user("hi")
PNG = Media("image/png", b"png")
PNG_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}


async def streamed(provider, *events, **settings):
    provider.script(Events(*events, "[DONE]"))
    return concat([chunk async for chunk in provider.model(**settings).stream("hi")])


async def sent(provider, messages, **settings):
    provider.script("ok")
    await provider.model(**settings).invoke(messages)
    return provider.requests[-1].body


def piece(arguments="", name=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


async def test_options_and_tools_are_written_as_the_protocol_has_them(provider):
    tool = ToolSpec("add", "Add.", {"type": "object"})
    options = {"temperature": 0, "max_tokens": 9, "stop": "END", "extra_body": {"seed": 1, "top_p": None}, "top_p": 1}
    body = await sent(provider, [Message.system("Be brief."), HI], tools=[tool], tool_choice="add", **options)
    assert provider.requests[0].path == "/v1/chat/completions"
    assert body == {
        "model": "scripted",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "tools": [
            {"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"type": "object"}}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "temperature": 0,
        "max_tokens": 9,
        "stop": ["END"],
        "seed": 1,
    }


async def test_no_tools_means_no_tool_fields(provider):
    body = await sent(provider, "hi", tools=[], tool_choice="auto", parallel_tool_calls=False)
    assert body.keys() == {"model", "messages"}


async def test_images_and_files_keep_their_order(provider):
    files = [Media("application/pdf", b"pdf", name="a.pdf"), Media("text/csv", b"\xef\xbb\xbfa,b", name="a.csv")]
    body = await sent(provider, [Message.user([PNG, "and", *files])])
    assert body["messages"][0]["content"] == [
        PNG_PART,
        {"type": "text", "text": "and"},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"}},
        {"type": "text", "text": "a.csv:\na,b"},
    ]


async def test_a_results_image_follows_all_the_results(provider):
    calls = Message.assistant("", [ToolCall("1", "draw"), ToolCall("2", "draw")])
    body = await sent(provider, [calls, Message.tool("1", ["Drawn.", PNG]), Message.tool("2", "no ink", is_error=True)])
    _, first, second, attached = body["messages"]
    assert first == {"role": "tool", "tool_call_id": "1", "content": "Drawn."}
    assert second == {"role": "tool", "tool_call_id": "2", "content": "Error: no ink"}
    assert (attached["role"], attached["content"][1]) == ("user", PNG_PART)


@pytest.mark.parametrize(
    "events",
    [
        [piece("{", "f", id="1", index=0), piece("}", index=0), piece("{", "g", id="2", index=0), piece("}", index=0)],
        [piece("{", "f", id="1"), piece("}"), piece("{", "g", id="2"), piece("}")],
        [piece("{", "f", id="1", index=0), piece("{", "g", id="2", index=1), piece("}", index=0), piece("}", index=1)],
    ],
    ids=["repeated index", "no index", "interleaved"],
)
async def test_two_streamed_calls_arrive_intact(provider, events):
    reply = await streamed(provider, *events, delta("tool_calls"))
    assert reply.tool_calls == (ToolCall("1", "f", "{}"), ToolCall("2", "g", "{}"))


async def test_whole_calls_with_no_ids_and_arguments_as_objects_are_mended(provider):
    calls = [{"index": 0, "function": {"name": "f", "arguments": each}} for each in ["", "", {"a": 1}]]
    provider.script(Response(200, {"choices": [{"message": {"tool_calls": calls}, "finish_reason": "stop"}]}))
    reply = await provider.model().invoke("hi")
    assert [call.arguments for call in reply.tool_calls] == ["", "", '{"a": 1}']
    assert len({call.id for call in reply.tool_calls} - {""}) == 3


async def test_a_signature_in_its_own_chunk_goes_back_with_its_call(provider):
    signature = {"google": {"thought_signature": "abc"}}
    events = piece("{}", "f", id="1"), delta(tool_calls=[{"extra_content": signature}]), delta("stop")
    reply = await streamed(provider, *events)
    assert (reply.finish_reason, len(reply.tool_calls)) == ("tool_calls", 1)
    body = await sent(provider, [HI, reply, Message.tool("1", "done")])
    assert body["messages"][1]["tool_calls"][0]["extra_content"] == signature


@pytest.mark.parametrize("names", [["reasoning"], ["reasoning_content"], ["reasoning_content", "reasoning"]])
async def test_reasoning_is_one_part_and_goes_back_under_its_name(provider, names):
    thoughts = [delta(**dict.fromkeys(names, text), content="") for text in ("Let me ", "think")]
    reply = await streamed(provider, *thoughts, delta("stop", content="Yes"))
    assert [part.text for part in reply.parts if isinstance(part, Reasoning)] == ["Let me think"]
    body = await sent(provider, [HI, reply, HI])
    assert body["messages"][1] == {"role": "assistant", "content": "Yes", names[0]: "Let me think"}


async def test_reasoning_goes_to_no_other_endpoint_and_can_be_kept_from_its_own(provider):
    reply = await streamed(provider, delta(reasoning="secret", extra_content="secret"), delta("stop", content="Yes"))
    with Provider() as other:
        assert "secret" not in str(await sent(other, [HI, reply, HI]))
    assert "secret" not in str(await sent(provider, [HI, reply, HI], send_reasoning=False))
    assert str(await sent(provider, [HI, reply, HI])).count("secret") == 2


async def test_reasoning_details_go_back_whole(provider):
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 1, "data": "xyz"}
    pieces = [text | {"text": "a", "signature": ""}, text | {"text": "b"}, text | {"signature": "s"}, sealed]
    reply = await streamed(
        provider, *(delta(reasoning_details=[each]) for each in pieces), delta("stop", content="Yes")
    )
    body = await sent(provider, [HI, reply, HI])
    assert body["messages"][1]["reasoning_details"] == [text | {"text": "ab", "signature": "s"}, sealed]


async def test_no_finish_reason_is_a_whole_reply_unless_one_is_required(provider):
    assert (await streamed(provider, delta(content="Yes"))).finish_reason == "stop"
    with pytest.raises(CutOffError):
        await streamed(provider, delta(content="Yes"), require_finish_reason=True)


async def test_a_refusal_is_not_an_answer(provider):
    with pytest.raises(FilteredError) as caught:
        await streamed(provider, delta(refusal="I cannot."), delta("stop"))
    assert caught.value.partial.text == "I cannot."


async def test_a_running_total_of_usage_is_counted_once(provider):
    events = [delta(content="a") | {"usage": {"prompt_tokens": 5, "completion_tokens": n}} for n in (1, 2)]
    assert (await streamed(provider, *events)).usage == Usage(5, 2)


@dataclass
class Tree:
    children: list[Tree]
    default: int = 0


@dataclass
class Tally:
    counts: dict[str, int]


async def test_a_schema_is_strict_unless_that_would_lose_fields(provider):
    provider.script(json.dumps({"children": [{"children": [], "default": 2}], "default": 1}), '{"counts": {"a": 1}}')
    assert await provider.model().structured(Tree).invoke("hi") == Tree([Tree([], 2)], 1)
    assert await provider.model().structured(Tally).invoke("hi") == Tally({"a": 1})
    tree, tally = (request.body["response_format"]["json_schema"] for request in provider.requests)
    assert (tree["strict"], tally["strict"]) == (True, False)
    for schema in tree["schema"], tree["schema"]["$defs"]["Tree"]:
        assert (schema["required"], schema["additionalProperties"]) == (["children", "default"], False)
        assert "default" not in schema["properties"]["default"]
