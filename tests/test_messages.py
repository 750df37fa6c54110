import copy
import dataclasses
import json
import os
import pickle
import random
import subprocess
import sys
from itertools import pairwise

import pytest

from plait.errors import ConcatError, UsageError
from plait.messages import Media, Message, ProviderPart, Reasoning, ToolCall, Usage, new_message_id
from plait.streams import concat

ADD = ToolCall("1", "add", '{"a": 1}')
MUL = ToolCall("2", "mul", '{"b": 2}')
FULL = Message.assistant(
    [Reasoning("hm", "p", "sig"), ProviderPart("p", "{}"), "see", Media("image/png", b"\x89")],
    [ADD],
    id="m",
    usage=Usage(3, 4),
    finish_reason="tool_calls",
)


def joined(*parts):
    return concat([Message.assistant(part, id="m") for part in parts])


def test_a_message_gives_its_text_reasoning_and_calls():
    assert (FULL.role, FULL.text, FULL.reasoning, FULL.tool_calls) == ("assistant", "see", "hm", (ADD,))
    result = Message.tool("1", "no", is_error=True, name="add")
    assert (result.role, result.call_id, result.name, result.is_error, result.text) == ("tool", "1", "add", True, "no")


def test_a_message_is_frozen_all_the_way_down():
    parts = ["a"]
    messages = [Message.user(parts), Message("user", parts)]
    parts.append("b")
    assert [message.text for message in messages] == ["a", "a"]
    assert len({FULL, copy.deepcopy(FULL), pickle.loads(pickle.dumps(FULL)), dataclasses.replace(FULL)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        Message.user("hi").role = "system"


def test_stored_names_and_fields_do_not_change():
    stored = {
        cls.__plait_stored__: " ".join(field.name for field in dataclasses.fields(cls))
        for cls in (Message, Usage, Media, ToolCall, Reasoning, ProviderPart)
    }
    assert stored == {
        "plait.Message": "role parts id usage finish_reason call_id name is_error",
        "plait.Usage": "input_tokens output_tokens cached_tokens cache_write_tokens reasoning_tokens",
        "plait.Media": "media_type data url name",
        "plait.ToolCall": "id name arguments index provider signature",
        "plait.Reasoning": "text provider signature format",
        "plait.ProviderPart": "provider json",
    }


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Message.user({"text": "hi"}), "not dict"),
        (lambda: Message.user(None), "not NoneType"),
        (lambda: Message.tool("1", [3]), "not int"),
        (lambda: Message("usr", "hi"), "did you mean 'user'"),
        (lambda: ToolCall("1", "add", {"a": 1}), "json.dumps"),
        (lambda: Media("png", b""), "image/png"),
        (lambda: Media("image/png", "aGk="), "bytes"),
        (lambda: Media.read("no-extension"), "media_type="),
    ],
)
def test_what_a_message_cannot_hold_is_refused(make, says):
    with pytest.raises(UsageError, match=says):
        make()


def test_a_file_is_typed_by_its_extension(tmp_path):
    (tmp_path / "Chart.PNG").write_bytes(b"\x89PNG")
    assert Media.read(tmp_path / "Chart.PNG") == Media("image/png", b"\x89PNG", name="Chart.PNG")


def test_usages_add_up():
    total = sum([Usage(1, 2, 1, 0, 1), None, Usage(10, 20, 5, 3, 0)], Usage())
    assert (total, total.total_tokens) == (Usage(11, 22, 6, 3, 1), 33)


def test_an_incomplete_message_keeps_its_text_and_loses_its_calls():
    cut = FULL.as_incomplete()
    assert (cut.text, cut.tool_calls, cut.finish_reason, cut.id) == ("see", (), "cancelled", "m")
    assert cut.is_incomplete and not FULL.is_incomplete


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_makes_other_ids():
    code = "import os; from plait.messages import new_message_id; os.fork() and os.wait(); print(new_message_id())"
    ids = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert len({*ids, new_message_id(), new_message_id()}) == 4


def test_chunks_join_with_their_usage_and_finish_reason():
    chunks = [
        Message.assistant("Hel", id="m"),
        Message.assistant("lo", id="m", finish_reason="stop"),
        Message.assistant(usage=Usage(1, 2)),
        Message.assistant("!"),
    ]
    whole = concat(chunks)
    assert (whole, whole.id) == (Message.assistant("Hello!", usage=Usage(1, 2), finish_reason="stop"), "m")


def test_chunks_of_several_messages_join_to_the_last():
    turn = [Message.assistant("Let me see.", [ADD], id="a"), Message.tool("1", "2")]
    assert concat([*turn, Message.assistant("It is ", id="b"), Message.assistant("2", id="b")]).parts == ("It is 2",)
    assert concat([*turn, Message.tool("1", "!")]) == Message.tool("1", "2!")


def test_messages_that_are_not_chunks_of_one_reply_do_not_join():
    with pytest.raises(ConcatError, match="user message and a"):
        concat([Message.user("hi"), Message.assistant("hello")])


def fragment(index=None, id="", name="", arguments=""):
    return ToolCall(id, name, arguments, index)


WAYS = {
    "repeated index": [(0, "1", "add", '{"a"'), (0, "", "", ": 1}"), (0, "2", "mul", '{"b"'), (0, "", "", ": 2}")],
    "no index": [
        (None, "1", "add", '{"a"'),
        (None, "", "", ": 1}"),
        (None, "2", "mul", ""),
        (None, "", "", '{"b": 2}'),
    ],
    "interleaved": [(0, "1", "add", '{"a"'), (1, "2", "mul", '{"b"'), (0, "", "", ": 1}"), (1, "", "", ": 2}")],
    "interleaved by id": [(0, "1", "add", '{"a"'), (0, "2", "mul", '{"b"'), (0, "1", "", ": 1}"), (0, "2", "", ": 2}")],
    "all repeated": [
        (0, "1", "add", '{"a"'),
        (0, "1", "add", ": 1}"),
        (0, "1", "add", ""),
        (1, "2", "mul", '{"b": 2}'),
    ],
    "a new id each time": [
        (0, "1", "add", '{"a"'),
        (0, "x", "", ": 1}"),
        (1, "2", "mul", '{"b"'),
        (1, "y", "", ": 2}"),
    ],
    "late names": [(0, "1", "a", ""), (0, "", "dd", '{"a": 1}'), (1, "2", "", ""), (1, "", "mul", '{"b": 2}')],
}


@pytest.mark.parametrize("rows", WAYS.values(), ids=WAYS)
def test_fragments_join_to_two_intact_calls(rows):
    assert joined(*(fragment(*row) for row in rows)).tool_calls == (ADD, MUL)


@pytest.mark.parametrize("id", ["", "same"])
@pytest.mark.parametrize("indexes", [(0, 1), (0, 0), (None, None)])
def test_calls_with_no_id_or_one_id_each_get_their_own(id, indexes):
    calls = joined(fragment(indexes[0], id, "add", '{"a": 1}'), fragment(indexes[1], id, "add", '{"a": 2}')).tool_calls
    assert [call.arguments for call in calls] == ['{"a": 1}', '{"a": 2}']
    assert len({call.id for call in calls} - {""}) == 2


def test_braces_in_a_string_do_not_start_another_call():
    whole = joined(fragment(0, "1", "run", '{"code": "{}'), fragment(0, "1", "run", '{}"}'))
    assert whole.tool_calls == (ToolCall("1", "run", '{"code": "{}{}"}'),)


def test_a_signature_ends_its_reasoning_even_if_it_comes_late():
    whole = joined(
        Reasoning("a", "p"),
        Reasoning("b", "p"),
        Reasoning("", "p", "1"),
        Reasoning("c", "p"),
        "x",
        Reasoning("", "p", "2"),
    )
    assert whole.parts == (Reasoning("ab", "p", "1"), Reasoning("c", "p", "2"), "x")


@pytest.mark.parametrize("seed", range(50))
def test_calls_survive_any_splitting_interleaving_and_grouping(seed):
    rng = random.Random(seed)
    calls = [
        ToolCall(f"id{n}", rng.choice("fg"), json.dumps({"x": "".join(rng.choices('{}" a', k=8))})) for n in range(4)
    ]
    queues = []
    for index, call in enumerate(calls):
        cuts = [0, *sorted(rng.sample(range(len(call.arguments)), 4)), None]
        pieces = [call.arguments[start:end] for start, end in pairwise(cuts)]
        repeated = rng.choice([("", ""), (call.id, ""), (call.id, call.name)])
        queues.append([fragment(index, *repeated, piece) for piece in pieces])
    fragments = [fragment(index, call.id, call.name) for index, call in enumerate(calls)]
    while waiting := [queue for queue in queues if queue]:
        fragments.append(rng.choice(waiting).pop(0))
    split = rng.randrange(1, len(fragments))
    assert joined(*fragments).tool_calls == tuple(calls)
    assert concat([joined(*fragments[:split]), *map(Message.assistant, fragments[split:])]).tool_calls == tuple(calls)
