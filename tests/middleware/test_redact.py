import random
import re
import traceback
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import pytest
from pydantic import BaseModel

from plait import Chain, Context, NodeRunError, concat
from plait.callbacks import Absent, loggable
from plait.errors import UsageError
from plait.events import Chunk
from plait.messages import Message, Reasoning, ToolCall, Usage
from plait.middleware import redact
from plait.models import UnavailableError
from plait.streams import register_concat
from plait.testing import ScriptedModel
from tests.support.programs import CALL_FORMS, call
from tests.support.watching import Log, cause_of, listed, wrapped

PIN = r"pin-\d+"


async def each(chunks: list) -> AsyncIterator:
    for chunk in chunks:
        yield chunk


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def random_pattern(rng, depth=3):
    if not depth or rng.random() < 0.25:
        atom = rng.choice(["a", "b", "1", " ", r"\d", r"\w", r"\s", ".", "[ab$]", "[^a]", r"\n"])
        return atom + rng.choice(["", "", "", "+", "*", "?", "{2}", "+?", "*?", "{1,3}"])
    one, two = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    before, after = rng.choice([r"\b", r"\B", "^", "(?<=a)", "(?<!b)"]), rng.choice([r"\b", r"\B", "$", r"\Z"])
    shapes = [f"(?:{one}|{two})", f"(?:{one}|{two})+", before + one, one + after, f"{one}(?={two})", f"{one}(?!{two})"]
    return rng.choice([one + two] * 3 + shapes)


@pytest.mark.parametrize("seed", range(10))
async def test_wherever_text_is_cut_it_is_redacted_as_re_would_do_it_whole(seed):
    rng = random.Random(seed)
    for _ in range(40):
        pattern = re.compile(random_pattern(rng), rng.choice([0, re.IGNORECASE, re.MULTILINE, re.DOTALL, re.ASCII]))
        try:
            app = wrapped(each, redact(pattern, replacement="#"))
        except UsageError:
            continue
        for _ in range(8):
            text = "".join(rng.choices("aabb1 \nA", k=rng.randrange(1, 14)))
            expected = pattern.sub(lambda match: "#" if match[0] else "", text)
            assert await app.invoke(cut(text, rng)) == expected, (pattern, text)


async def test_text_is_held_back_only_while_it_may_be_part_of_a_match():
    app = wrapped(each, redact(PIN, r"(?s)<key>.*?</key>"))
    chunks = ["My p", "in-1", "2 is", " <key>a", "b</key> p", "ie"]
    assert await listed(app.stream(chunks)) == ["My ", "[redacted] is", " ", "[redacted] ", "pie"]


async def test_a_match_may_be_of_any_length():
    assert await wrapped(each, redact(PIN)).invoke(["pin-", *["7"] * 100_000, "."]) == "[redacted]."


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("seed", range(5))
async def test_a_reply_is_redacted_in_its_text_reasoning_and_calls(form, seed):
    rng = random.Random(seed)
    script = [
        *(Reasoning(piece, "p") for piece in cut("so pin-1 then pin-22", rng)),
        Reasoning("", "p", "signed"),
        *cut("It is pin-333, or pin-4", rng),
        ToolCall("1", "send", index=0),
        *(ToolCall(arguments=piece, index=0) for piece in cut('{"to": "\\u0070in-55"}', rng)),
        Message.assistant(usage=Usage(1, 2), finish_reason="tool_calls"),
    ]
    assert await call(wrapped(ScriptedModel([script]), redact(PIN, replacement="#")), form) == Message.assistant(
        [Reasoning("so # then #", "p"), "It is #, or #", ToolCall("1", "send", '{"to": "#"}')],
        usage=Usage(1, 2),
        finish_reason="tool_calls",
    )


async def test_reasoning_with_no_match_keeps_its_signature():
    script = [Reasoning("a pi", "p"), "pie", Reasoning("", "p", "signed")]
    reply = await wrapped(ScriptedModel([script]), redact(PIN)).stream("hi").join()
    assert reply.parts == (Reasoning("a pi", "p", "signed"), "pie")


async def test_interleaved_messages_are_redacted_each_by_itself():
    chunks = [Message.assistant(text, id=id) for id, text in [("a", "pin"), ("b", "pin-"), ("a", "-1"), ("b", "2 p")]]
    seen = await listed(wrapped(each, redact(PIN, replacement="#")).stream(chunks))
    assert concat([chunk for chunk in seen if chunk.id == "a"]).text == "#"
    assert concat(seen).text == "# p"


@dataclass(frozen=True, slots=True)
class Note:
    text: str


class Pair(NamedTuple):
    left: object
    right: object


class Form(BaseModel):
    notes: list[Note]


async def test_nested_values_are_redacted_and_the_original_is_left_alone():
    def nested(text):
        message = Message.user([text[:2], text[2:]] if text != "#" else text)
        return {text: [Pair({text}, 7), (Note(text), Form(notes=[Note(text)]))], "said": message}

    original = nested("pin-1")
    assert await wrapped(lambda value: value, redact(PIN, replacement="#")).invoke(original) == nested("#")
    assert original == nested("pin-1")


class Plain:
    def __init__(self, text):
        self.text = text


class Slotted:
    __slots__ = ("text",)
    __init__ = Plain.__init__


class Packed(msgspec.Struct, frozen=True):
    text: str


@pytest.mark.parametrize("holder", [Plain, Slotted, Packed, lambda text: SimpleNamespace(text=text)])
async def test_any_objects_attributes_are_redacted(holder):
    original = holder("pin-1")
    (clean,) = await wrapped(lambda value: deque([value]), redact(PIN)).invoke(original)
    assert (clean.text, original.text) == ("[redacted]", "pin-1")


async def test_a_value_that_contains_itself_fails_as_an_output_and_is_hidden_inside():
    cycle = ["pin-1"]
    cycle.append(cycle)
    assert "contains itself" in str(await cause_of(wrapped(lambda _: cycle, redact(PIN)).invoke("")))
    app = wrapped(Chain().then(lambda _: cycle, name="inner").then(len).compile(), redact(PIN))
    assert await app.invoke("", callbacks=(log := Log())) == 2
    assert log.at("node", "inner")[-1] == ("end", Absent.PRIVATE)


@pytest.mark.parametrize("form", CALL_FORMS)
async def test_its_error_is_not_for_the_log_even_if_nobody_watches(form):
    async def refuse(text: str) -> AsyncIterator[str]:
        yield "so far"
        raise ValueError(text)

    with pytest.raises(NodeRunError) as caught:
        await call(wrapped(refuse, redact(PIN)), form, "pin-1")
    safe = loggable(caught.value)
    assert (safe.kind, safe.path) == ("ValueError", ("node",))
    assert "pin-1" not in "".join(traceback.format_exception(safe))


async def test_dict_chunks_are_redacted_key_by_key():
    chunks = [{"a": "pi", "n": 1}, {"b": {"c": "pin-"}, "a": "n-1"}, {"b": {"c": "2"}, "d": ["pin-3"], "e": ""}]
    expected = {"a": "#", "n": 1, "b": {"c": "#"}, "d": ["#"], "e": ""}
    assert await wrapped(each, redact(PIN, replacement="#")).invoke(chunks) == expected


async def test_chunks_with_a_rule_of_the_users_are_joined_first():
    class Line(Note):
        pass

    register_concat(Line, lambda lines: Line("".join(line.text for line in lines)))
    assert await wrapped(each, redact(PIN)).invoke([Line("pin"), Line("-1")]) == Line("[redacted]")


@pytest.mark.parametrize("form", CALL_FORMS)
async def test_an_input_is_redacted_on_request(form):
    async def count(chunks: AsyncIterator[str]) -> str:
        return f"pin-{len(concat([chunk async for chunk in chunks]))}"

    assert (
        await call(wrapped(count, redact(PIN, replacement="", input=True, output=False)), form, "a pin-12") == "pin-2"
    )


@pytest.mark.parametrize("shape", ["model", "graph", "function"])
async def test_no_event_holds_a_match_from_inside_the_node(shape):
    model = ScriptedModel([["See ", "pi", "n-12", "34."]])

    async def relay(text: str, ctx: Context) -> AsyncIterator[Message]:
        await ctx.emit("pin-1234")
        async for chunk in model.stream(text):
            yield chunk

    node = {"model": model, "graph": wrapped(wrapped(model)), "function": relay}[shape]
    events = await listed(wrapped(node, redact(PIN)).events("hi", callbacks=(log := Log())))
    assert "".join(event.chunk.text for event in events if isinstance(event, Chunk)) == "See [redacted]."
    assert "n-12" not in repr(events) + repr(log.calls)


async def test_a_failure_releases_nothing_that_was_held_back():
    model, events = ScriptedModel([["See pin-12", UnavailableError("dropped")]]), []
    with pytest.raises(NodeRunError):
        async for event in wrapped(model, redact(PIN)).events("hi"):
            events.append(event)
    assert "pin-12" not in repr(events) + repr([vars(event.error) for event in events if event.type == "error"])


@pytest.mark.parametrize("patterns", [(), ("(",), ("a*",), (b"a",), (["a"],)])
def test_wrong_patterns_are_refused(patterns):
    with pytest.raises(UsageError):
        redact(*patterns)
