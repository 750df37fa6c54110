import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, NotRequired, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from plait import wire
from plait.errors import Paused
from plait.messages import Media, Message, ToolCall
from plait.stores import MemoryStore
from plait.wire import InputError, Parser, TooLargeError
from tests.serve.graphs import Ticket, support


class Line(TypedDict):
    price: Decimal
    tags: NotRequired[tuple[str, ...]]


@dataclass
class Order:
    day: date
    lines: list[Line]


class Page(BaseModel):
    size: int = Field(gt=0)


def test_json_becomes_the_declared_types():
    order = Parser(Order).parse('{"day": "2026-03-01", "lines": [{"price": "9.90", "tags": ["a"]}]}')
    assert order == Order(date(2026, 3, 1), [{"price": Decimal("9.90"), "tags": ("a",)}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_an_editor_saved_it(encoding):
    assert Parser(str).parse('"Zoë"\r\n'.encode(encoding)) == "Zoë"


def test_messages_come_back_as_they_went_out():
    messages = [
        Message.user(["look", Media("image/png", b"\xff\xfe\x00")]),
        Message.assistant("", [ToolCall("1", "add", "{}")], finish_reason="tool_calls"),
        Message.tool("1", "3"),
    ]
    parser = Parser(str | list[Message])
    assert parser.convert(wire.jsonable(messages)) == messages
    assert parser.convert("hello") == "hello"


@pytest.mark.parametrize(
    ("annotation", "text", "line"),
    [
        (int, '"5"', "input: should be a valid integer, not text"),
        (int, "true", "input: should be a valid integer, not true"),
        (int, "{", "input: invalid JSON: EOF while parsing an object at line 1 column 1"),
        (Order, '{"day": "2026-03-01", "lines": [{}]}', "input.lines[0].price: field required"),
        (Order, '{"day": "2026-03-01", "lines": [], "a\\nb": 1}', "input['a\\nb']: there is no such field"),
        (Page, '{"size": 0}', "input.size: should be greater than 0"),
        (str | list[Message], "5", "input: should be a valid string, or should be a valid array, not 5"),
        (str | list[Message], '[{"role": "user", "txt": "hi"}]', "input[0].txt: there is no such field"),
    ],
)
def test_a_fault_is_one_line_that_names_its_field(annotation, text, line):
    with pytest.raises(InputError) as caught:
        Parser(annotation).parse(text)
    assert str(caught.value) == line
    assert caught.value.field == line.partition(": ")[0]


def test_size_and_depth_have_their_stated_limits():
    def nested(depth):
        return "[" * depth + "0" + "]" * depth

    assert json.dumps(Parser(Any).parse(nested(wire.MAX_DEPTH))) == nested(wire.MAX_DEPTH)
    for text in (nested(wire.MAX_DEPTH + 1), nested(1_000_000), b" " * (wire.MAX_BYTES + 1)):
        with pytest.raises(TooLargeError):
            Parser(Any).parse(text)


KEYS = st.sampled_from(["role", "parts", "content", "media_type", "data", "text", "arguments", "usage"])
LEAVES = st.none() | st.integers() | st.text(max_size=3) | st.sampled_from(["user", "a/b"])
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.binary(max_size=12) | JSON.map(json.dumps))
def test_any_input_is_read_or_refused_in_one_line(text):
    try:
        assert isinstance(MESSAGES.parse(text), str | list)
    except InputError as error:
        assert "\n" not in str(error)


MESSAGES = Parser(str | list[Message])


async def test_a_run_is_json_data_with_its_private_values_hidden():
    app = support(store=MemoryStore())
    with pytest.raises(Paused):
        await app.invoke(Ticket("Ada", "broken", 500), run_id="r")
    data = wire.details_data(await app.runs.inspect("r"))
    steps = {step["name"]: step for step in data["steps"]}
    assert "4111" not in json.dumps(data)
    assert steps["account"]["output"] == steps["draft"]["inputs"]["account"] == {"absent": "private"}
    assert steps["draft"]["output"]["parts"] == ["Hello Ada, we are sorry to hear it. We will refund $500.00."]
    assert (data["status"], data["interrupts"][0]["info"]) == ("paused", "Refund $500.00 to Ada?")


def test_a_result_is_written_whole_or_not_at_all():
    class Box(BaseModel):
        content: Any

    assert wire.to_json(Box(content=(float("nan"), "é\n", b"a"))) == '{"content":["NaN","\\u00e9\\n","YQ=="]}'
    cycle = []
    cycle.append(cycle)
    for value in (Box(content=[object()]), {(1, 2): 3}, iter([1]), cycle):
        with pytest.raises(wire.OutputError):
            wire.to_json({"output": value})
