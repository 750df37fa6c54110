"""A caller's stream, whatever the attempts behind it have said."""

import re

import pytest

from plait.streams import Stream
from plait.streams.feed import Cursor, Flow
from plait.temporal.relaying import Chunks

# In what the attempts say, a letter is a chunk, brackets join some into one, "." ends a part and "|" an attempt.
CASES = {
    "one attempt": ("abc", "abc", "abc"),
    "again from the start": ("ab|abc", "abc", "abc"),
    "cut differently": ("a|[ab]c", "abc", "abc"),
    "the last messages are lost": ("a|", "abc", "abc"),
    "another output": ("ab|xy", "xy", None),
    "a shorter output": ("ab|a", "a", None),
    "laps": ("ab.cd.", "cd", "abcd"),
    "on between laps": ("ab.|cd.", "cd", "abcd"),
    "on within a lap": ("ab.c|cd.", "cd", "abcd"),
    "a lap that begins like the last": ("ab.|ac.", "ac", "abac"),
    "a lap that is the start of the last": ("ab.|a.", "a", "aba"),
    "a lap like the last, and another": ("ab.|ab.c.", "c", "ababc"),
    "the last lap again as the output": ("ab.cd.|cd.", "cd", "abcd"),
    "the same, joined": ("ab.cd.|[cd].", "cd", "abcd"),
    "the last lap is lost": ("ab.|", "cd", "abcd"),
    "the end is lost": ("ab.cd.|", "cd", "abcd"),
    "another lap": ("ab.c|xy.", "xy", None),
}


@pytest.mark.parametrize(("said", "stored", "expected"), CASES.values(), ids=CASES)
async def test_no_chunk_comes_twice_and_no_two_outputs_are_mixed(said, stored, expected):
    chunks = Chunks(str)
    received = Stream(Cursor(Flow(chunks.feed)))
    for token in re.findall(r"\[\w+\]|.", said):
        if token == "|":
            chunks.restart()
        elif token == ".":
            chunks.end_part()
        else:
            await chunks.take([token.strip("[]")])
    is_sound = await chunks.finish([stored], has_ended=not said.endswith("|"))
    chunks.feed.end()
    text = "".join([chunk async for chunk in received])
    assert (text if is_sound else None) == expected
