"""Values come back exactly, or are refused when saved."""

import io
import json
import os
import struct
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, IntEnum, IntFlag, StrEnum
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PureWindowsPath
from types import MappingProxyType
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import CodecError, UsageError
from plait.journal.codec import Classes, Values, fingerprint, register, require_storable

T = TypeVar("T")


class Colour(StrEnum):
    RED = "red"


class Rights(IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclass
class Box(Generic[T]):
    class Size(IntEnum):
        SMALL = 1

    item: T


@dataclass(frozen=True, slots=True)
class Pair:
    left: Any
    right: Any


@dataclass
class Doubled:
    n: int
    later: int = field(init=False, repr=False, compare=False)

    def __post_init__(self):
        self.n *= 2
        self.note = "not a field"

    @cached_property
    def stream(self):
        return io.StringIO()


class Packed(msgspec.Struct, frozen=True, cache_hash=True):
    n: int
    tags: tuple = msgspec.field(default_factory=tuple)


class Roomy(msgspec.Struct, dict=True, gc=True, kw_only=True):
    items: Any


class Model(pydantic.BaseModel, extra="allow"):
    n: int = 0
    data: Any = None
    _token: str = "unset"

    @pydantic.field_validator("n")
    @classmethod
    def double(cls, n):
        return n * 2


class SubModel(Model):
    when: datetime | None = pydantic.Field(None, alias="When")
    link: pydantic.HttpUrl | None = None


class Page(pydantic.BaseModel, Generic[T], frozen=True):
    items: list[T]


class Names(pydantic.RootModel[list[str]]):
    pass


@pydantic.dataclasses.dataclass
class Checked:
    n: int


Old = namedtuple("Old", "a b")
CLASSES = Classes(
    [Colour, Rights, Point, Box, Box.Size, Pair, Doubled, Packed, Roomy, Model, Page[int], Names, Checked, Old]
)


def exact(value):
    """A description that differs wherever a type, a bit or an order does."""
    if isinstance(value, float):
        inside = struct.pack("d", value)
    elif isinstance(value, Enum | str | bytes | int):
        inside = value
    elif isinstance(value, pydantic.BaseModel):
        inside = exact([vars(value), value.model_fields_set, value.model_extra, value.__pydantic_private__])
    elif isinstance(value, msgspec.Struct):
        inside = exact(msgspec.structs.astuple(value))
    elif is_dataclass(value):
        inside = exact([getattr(value, each.name, "unset") for each in fields(value)])
    elif isinstance(value, dict | MappingProxyType):
        inside = exact(list(value.items())), getattr(value, "default_factory", None)
    elif isinstance(value, set | frozenset):
        inside = frozenset(Counter(map(exact, value)).items())
    elif isinstance(value, list | tuple | deque):
        inside = tuple(map(exact, value)), getattr(value, "maxlen", None)
    else:
        inside = repr(value)
    return type(value), inside


def round_trip(value, classes=CLASSES):
    values = Values()
    ref = values.save(value, classes)
    reopened = Values(values.take_new())
    reopened.check([ref], classes)
    loaded = reopened.load(ref, classes)
    assert exact(loaded) == exact(value)
    assert reopened.save(loaded, classes) == values.save(value, classes) == ref
    assert reopened.take_new() == values.take_new() == []
    assert fingerprint(loaded) == fingerprint(value)
    json.dumps(reopened.plain(ref), allow_nan=False, ensure_ascii=False).encode()
    return loaded


PARIS = ZoneInfo("Europe/Paris")
SAMPLES = [
    *(None, True, 1, 1.0, -0.0, float("nan"), float("inf"), 2**63, 2**64, -(2**63) - 1, [10**4000]),
    *("", "a\0b", "\ud800", "é" * 5000, "x" * 4095 + "\ud83d\ude00", b"\0", b"x" * 9000, bytearray(b"ab")),
    *((), (1, (2,)), {1, "a"}, frozenset({(1, 2)}), {1: 2, (3,): 4, None: 5, "\0": 6}, {"b": 1, "a": 2}),
    *([1, True, 1.0] * 9, [2**70, *range(20)], ["\udc00", *"abcdefghij"], set(range(99)), [Colour.RED] * 9),
    *(deque([1], 5), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), Counter("aab"), MappingProxyType({"a": 1})),
    *(Decimal("1.10"), Decimal("-0"), Decimal("sNaN"), Fraction(1, 3), 1 - 2j, range(1, 9, 2), UUID(int=7)),
    *(date(1, 1, 1), time(1, 2, 3, 4, UTC), timedelta(-1, 2, 3), datetime(2026, 1, 2, 3, 4, 5, 6)),
    datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, microseconds=1), "Here")),
    *(Path("/a/b"), PureWindowsPath("C:/a"), Colour.RED, Box.Size.SMALL, Rights(3), Rights(0), Rights(9)),
    *(Point(1), Old(1, [2]), Box[int](1), Pair([1], Pair(2, 3)), Doubled(1), Packed(1), Roomy(items=[1]), Checked(1)),
    *(Model(), Model(n=1, other=(1,)), Model.model_construct(), Page[int](items=[1]), Page(items=["a"]), Names(["a"])),
    SubModel(When="2026-01-01T00:00:00+02:00", link="https://example.com/a", data=SubModel()),
]


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_exactly(value):
    round_trip(value)
    round_trip([value] * 10)


ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.binary(), st.text(st.characters())),
    *(st.text(max_size=3).map(lambda text: text * 100), st.decimals(allow_nan=False), st.fractions(), st.uuids()),
    *(st.dates(), st.timedeltas(), st.datetimes(timezones=st.sampled_from([None, UTC, PARIS]))),
)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(ATOMS, max_size=3)
VALUES = st.recursive(
    ATOMS | st.integers(0, len(SAMPLES) - 1).map(lambda index: SAMPLES[index]),
    lambda inner: st.one_of(
        *(st.lists(inner), st.lists(inner).map(tuple), st.lists(inner).map(deque), st.dictionaries(KEYS, inner)),
        *(st.sets(KEYS), st.builds(Box, inner), st.builds(Pair, inner, inner), st.builds(Point, inner, inner)),
        inner.map(lambda data: Model(data=data)),
    ),
    max_leaves=30,
)


@given(VALUES)
@settings(derandomize=True, deadline=None, max_examples=300, database=None)
def test_any_nesting_comes_back_exactly(value):
    round_trip(value)


def test_attributes_outside_the_fields_come_back_and_nothing_is_validated_twice():
    doubled, model, roomy = Doubled(1), Model(n=1), Roomy(items=1)
    doubled.stream.close()
    model._token = roomy.token = "secret"
    doubled, model, roomy = round_trip([doubled, model, roomy])
    assert vars(doubled) == {"n": 2, "note": "not a field"}
    assert (model.n, model._token, roomy.token) == (2, "secret", "secret")
    assert model.model_dump(exclude_unset=True) == {"n": 2}
    assert round_trip({Packed(1)}) == {Packed(1)}


def test_values_that_are_equal_but_not_the_same_get_different_refs():
    values = Values()
    alike = [1, True, 1.0, Box.Size.SMALL, Decimal(1), Decimal("1.0"), Fraction(1)]
    wrapped = [wrap(one) for one in alike for wrap in (lambda x: x, lambda x: [*range(99), Pair(x, x)])]
    refs = [values.save(value, CLASSES) for value in wrapped]
    assert [exact(values.load(ref, CLASSES)) for ref in refs] == list(map(exact, wrapped))


class Text(str):
    pass


class Zone(tzinfo):
    def utcoffset(self, _):
        return timedelta(0)


@dataclass
class Failure(Exception):
    code: int


@dataclass
class Stranger:
    n: int


def ring():
    value = {"next": []}
    value["next"].append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Box([0, 1, 2, Pair(0, object())]), r"at \.item\[3\]\.right: builtins\.object cannot be stored; .*register"),
        ({"a": [*range(20), Text("x")]}, r"at \['a'\]\[20\]: .*Text cannot be stored"),
        ({Text("x"): 1}, "at <key>"),
        ({len}, "at <member>"),
        (Failure(1), "Failure cannot be stored"),
        (datetime(2026, 1, 1, tzinfo=Zone()), "Zone cannot be stored"),
        (defaultdict(lambda: 1), "factory"),
        (pydantic.SecretStr("x"), "SecretStr cannot be stored"),
        ([Stranger(1)], r"at \[0\]: no annotation names the class .*Stranger.*register\(Stranger\)"),
        (ring(), r"at \['next'\]\[0\]: the value contains itself"),
    ],
)
def test_a_refusal_names_the_place_and_the_remedy(value, message):
    with pytest.raises(CodecError, match=message):
        Values().save(value, CLASSES)


def test_a_refused_save_leaves_no_trace():
    def rows(refuse):
        values, history = Values(), [Pair(n, str(n) * 200) for n in range(20)]
        values.save(history, CLASSES)
        history.append(Pair(Point("y" * 300), 0))
        if refuse:
            for bad in ([history, object()], [*history, object()]):
                with pytest.raises(CodecError):
                    values.save(bad, CLASSES)
        values.save(history, CLASSES)
        return values.take_new()

    assert rows(refuse=True) == rows(refuse=False)


def test_the_depth_limit_holds_for_a_value_that_was_saved_piece_by_piece():
    values, chain = Values(), "x" * 5000
    for _ in range(100):
        chain = Pair(chain, None)
        ref = values.save(chain, CLASSES)
    assert values.load(ref, CLASSES) == chain
    with pytest.raises(CodecError, match="more than 100 levels"):
        values.save(Pair(chain, None), CLASSES)


@pytest.mark.parametrize("container", [list, tuple])
def test_a_value_that_doubles_at_each_level_is_refused_for_its_size(container):
    value = container()
    for _ in range(60):
        value = container([value, value])
    with pytest.raises(CodecError, match="larger than 256 MiB"):
        Values().save(value, CLASSES)
    with pytest.raises(CodecError, match="larger than 256 MiB"):
        fingerprint(value)


def test_millions_of_containers_are_refused_before_they_are_walked():
    with pytest.raises(CodecError, match="cannot save the value: the value is larger"):
        Values().save([{"a": 1}] * 5_000_000, CLASSES)


def test_fifty_megabytes_pass():
    values, value = Values(), {"text": "x" * 50_000_000, "data": bytes(50_000_000)}
    assert values.load(values.save(value, CLASSES), CLASSES) == value


def test_a_registered_class_is_stored_through_its_functions():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    with pytest.raises(UsageError, match="to="):
        register(Money)
    with pytest.raises(UsageError, match="both"):
        register(Money, to=int)
    register(Money, to=lambda money: money.cents, back=Money)
    values, purse = Values(), [Money(n) for n in range(1000, 1030)]
    before = values.save(purse, Classes())
    purse[4].cents = 0
    assert values.load(values.save(purse, Classes()), Classes())[4].cents == 0
    assert values.load(before, Classes())[4].cents == 1004


class Sized(Protocol):
    def size(self) -> int: ...


class Report(TypedDict):
    source: io.StringIO


def test_require_storable_refuses_only_what_can_never_be_stored():
    fine = [Any, object, None, int | None, Sequence[Pair], Literal["a", Colour.RED], Sized, Path, tzinfo, Enum, T]
    for annotation in [*fine, SubModel, pydantic.BaseModel, pydantic.AwareDatetime, dict[str, Box[Decimal]]]:
        require_storable(annotation)
    for annotation in [Text, list[Failure], Callable[[], int], Iterator[int], type[int], pydantic.SecretStr]:
        with pytest.raises(CodecError, match="cannot be stored"):
            require_storable(annotation)
    with pytest.raises(CodecError, match=r"Report\.source, _io\.StringIO"):
        require_storable(Report | None)


def test_plain_needs_no_classes():
    values = Values()
    ref = values.save(Box({1: (Colour.RED, date(2026, 1, 2), b"ab", float("nan"), Model(more={2}))}), CLASSES)
    shown = [{"name": "RED"}, "2026-01-02", "YWI=", "nan", {"n": 0, "data": None, "more": [2]}]
    assert values.plain(ref) == {"item": {"1": shown}}


def test_a_fingerprint_follows_the_content():
    assert fingerprint({"a": 1, "b": Stranger(2)}) == fingerprint({"b": Stranger(2), "a": 1})
    different = [1, True, "1", [1], (1,), {1}, {"a": "b"}, {"b": "a"}, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)]
    assert len(set(map(fingerprint, different))) == len(different)
    with pytest.raises(CodecError, match=r"fingerprint the value at \[0\]"):
        fingerprint([object()])


def test_rows_and_fingerprints_are_the_same_in_every_process_and_need_no_pydantic():
    script = """
import sys
from plait.journal.codec import Classes, Values, fingerprint
value, values = {"tags": {str(n) for n in range(50)}, "few": frozenset("abc")}, Values()
values.save(value, Classes())
print(fingerprint(value), values.take_new(), "pydantic" in sys.modules)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    )
    assert first == second
    assert first.endswith("False\n")
