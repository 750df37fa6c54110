from dataclasses import dataclass
from typing import Annotated, NewType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait import concat
from plait.errors import ConcatError
from plait.streams import register_concat


@pytest.mark.parametrize(
    ("chunks", "whole"),
    [
        (["a", "b"], "ab"),
        ([b"a", b"b"], b"ab"),
        ([[1], [2, 3]], [1, 2, 3]),
        ([{"a": "x", "n": 1}, {"a": "y", "b": {"c": [1]}}, {"b": {"c": [2]}}], {"a": "xy", "n": 1, "b": {"c": [1, 2]}}),
        ([7], 7),
    ],
)
def test_chunks_join(chunks, whole):
    assert concat(chunks) == whole


@pytest.mark.parametrize("chunks", [[1, 2], [None, None], ["a", b"b"], [{"n": 1}, {"n": 1}]])
def test_chunks_with_no_rule_are_an_error_and_the_last_never_wins(chunks):
    with pytest.raises(ConcatError, match="cannot join 2 chunks"):
        concat(chunks)


def test_no_chunks_give_the_empty_value_of_the_type():
    types = (str, list[int], dict[str, str], Annotated[bytes, ""], NewType("Text", str))
    assert [concat([], each) for each in types] == ["", [], {}, b"", ""]
    with pytest.raises(ConcatError, match="no empty value"):
        concat([], int)


def test_a_registered_type_joins_inside_dicts_too():
    @dataclass
    class Total:
        n: int

    register_concat(Total, lambda parts: Total(sum(part.n for part in parts)), empty=lambda: Total(0))
    assert concat([{"t": Total(1)}, {"t": Total(2)}]) == {"t": Total(3)}
    assert concat([], Total) == Total(0)


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.text(max_size=3)), min_size=2), st.data())
def test_it_does_not_matter_where_a_stream_is_cut(chunks, data):
    cut = data.draw(st.integers(1, len(chunks) - 1))
    assert concat([concat(chunks[:cut]), concat(chunks[cut:])]) == concat(chunks)
