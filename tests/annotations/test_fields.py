import traceback
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from datetime import date
from functools import cached_property
from types import MappingProxyType, SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from plait.annotations import FieldError, Fit, builder, field_type, getter, is_dict_like, required_fields, updated


@dataclass(frozen=True, slots=True, kw_only=True)
class Data:
    name: str
    size: int = 3


class Model(pydantic.BaseModel, frozen=True):
    name: str
    size: int = 3


class Aliased(pydantic.BaseModel):
    name: str = pydantic.Field(alias="size")
    size: int = pydantic.Field(3, alias="name")


class Pathed(pydantic.BaseModel):
    name: str = pydantic.Field(validation_alias=pydantic.AliasPath("names", 0))
    size: int = pydantic.Field(3, frozen=True)


class Row(NamedTuple):
    name: str
    size: int = 3


class Struct(msgspec.Struct, frozen=True, kw_only=True):
    size: int = 3
    name: str


@attrs.frozen
class Attrs:
    name: str = attrs.field(alias="title")
    size: int = 3


class Keys(TypedDict):
    name: str
    size: NotRequired[int]


@dataclass
class Outer:
    data: Data | None
    extra: dict[str, Model] = field(default_factory=dict)
    anything: Any = None


@dataclass
class Seeded:
    seed: InitVar[int]
    double: int = field(init=False)

    def __post_init__(self, seed):
        self.double = seed * 2
        self.undeclared = seed


class Plain:
    name: str

    def __init__(self):
        self.name, self.undeclared = "a", 1

    @property
    def size(self) -> int: ...

    @cached_property
    def loud(self) -> str:
        return self.name.upper()


class Special(Plain):
    rare: int


class Open(pydantic.BaseModel, extra="allow"): ...


RECORDS = [Data, Model, Aliased, Pathed, Row, Struct, Attrs]


@pytest.mark.parametrize("cls", [*RECORDS, Keys])
def test_a_record_tells_its_fields(cls):
    assert required_fields(cls) == required_fields(cls | None) == {"name"}
    for writing in (False, True):
        assert field_type(cls, ("size",), writing=writing) is int
        with pytest.raises(FieldError) as caught:
            field_type(cls | None, ("nmae",), writing=writing)
        assert caught.value.message == f"{cls.__name__} has no field 'nmae'"
        assert caught.value.remedy == "did you mean 'name'?"


@pytest.mark.parametrize(
    ("t", "path", "expected"),
    [
        (int, "", int),
        (Any, "a.b", Any),
        (dict, "a.b", Any),
        (Outer, "data.name", str),
        (Outer, "extra.key.size", int),
        (Annotated[Mapping[str, int], 1], "a", int),
        (dict[Literal["a"], int], "a", int),
        (Data | dict[str, bytes] | int, "name", str | bytes),
        (Plain, "name", str),
        (Plain, "size", int),
        (Plain, "loud", str),
        (Plain, "undeclared", Any),
        (Plain, "rare", Any),
        (Seeded, "undeclared", Any),
        (Open, "a", Any),
        (SimpleNamespace, "a", Any),
        (date, "year", Any),
    ],
)
def test_the_type_at_a_path(t, path, expected):
    assert field_type(t, tuple(filter(None, path.split(".")))) == expected


@pytest.mark.parametrize(
    ("t", "path", "writing", "message"),
    [
        (int, "real", False, "int has no fields"),
        (list[Data], "name", False, r"list\[Data\] has no fields"),
        (Outer, "data.name.first", False, "str has no fields"),
        (dict[int, str], "a", False, "cannot have the key 'a'"),
        (dict[Literal["a"], int], "b", True, "cannot have the key 'b'"),
        (Plain, "sise", False, "did you mean 'size'"),
        (Plain, "name", True, "cannot be made from fields"),
        (Seeded, "seed", False, "no field 'seed'"),
    ],
)
def test_a_path_that_cannot_exist_is_refused(t, path, writing, message):
    with pytest.raises(FieldError, match=message):
        field_type(t, tuple(path.split(".")), writing=writing)


def test_required_fields_of_other_types():
    assert [required_fields(t) for t in (dict, Mapping[str, int], Data | dict)] == [frozenset()] * 3
    assert [required_fields(t) for t in (Any, int, list[str], Plain)] == [None] * 4
    assert required_fields(Seeded) == {"seed"}


@pytest.mark.parametrize(
    ("types", "result"),
    [
        ([dict, Mapping[str, int], Keys, Keys | dict, OrderedDict], Fit.YES),
        ([Any, object, dict | None], Fit.MAYBE),
        ([int, str, Data, Model, list[dict], None], Fit.NO),
    ],
)
def test_is_dict_like(types, result):
    assert [is_dict_like(t) for t in types] == [result] * len(types)


def test_a_getter_reads_keys_and_attributes():
    assert getter(("items", "data", "name"))(MappingProxyType({"items": Outer(Data(name="a"))})) == "a"
    assert getter(())(1) == 1


@pytest.mark.parametrize("value", [{}, defaultdict(int), Counter(), Row("a"), None])
def test_a_getter_names_what_is_missing(value):
    with pytest.raises(FieldError, match="'absent'"):
        getter(("absent",))(value)


@pytest.mark.parametrize("cls", RECORDS)
def test_a_record_is_built_with_its_defaults_and_nothing_invented(cls):
    made = builder(cls)({("name",): "a"})
    assert (type(made), made.name, made.size) == (cls, "a", 3)
    with pytest.raises(FieldError, match="no value for 'name'"):
        builder(cls)({("size",): 1})
    with pytest.raises(FieldError, match="no field 'other'"):
        builder(cls)({("name",): "a", ("other",): 1})


@pytest.mark.parametrize(
    ("t", "values", "expected"),
    [
        (Any, {"a.b": 1, "a.c": 2, "d": 3}, {"a": {"b": 1, "c": 2}, "d": 3}),
        (Mapping[str, int], {}, {}),
        (Keys, {"size": 1}, {"size": 1}),
        (OrderedDict[str, int], {"a": 1}, OrderedDict(a=1)),
        (Outer, {"data.name": "a", "extra.k.name": "b"}, Outer(Data(name="a"), {"k": Model(name="b")})),
        (Outer, {"data": None, "anything.a": 1}, Outer(None, anything={"a": 1})),
        (Outer, {"data.size": 1, "data": Data(name="a")}, Outer(Data(name="a", size=1))),
        (dict | Outer | Row, {"name": "a"}, Row("a")),
        (dict | Outer | Row, {"other": "a"}, {"other": "a"}),
        (Open, {"a": 1}, Open(a=1)),
        (Model, {"name": "a", "size": "7"}, Model(name="a", size=7)),
        (pydantic.RootModel[dict], {"root": {"a": 1}}, pydantic.RootModel[dict]({"a": 1})),
    ],
)
def test_values_are_built_by_their_types(t, values, expected):
    made = builder(t)({tuple(path.split(".")): value for path, value in values.items()})
    assert (type(made), made) == (type(expected), expected)


def test_fields_outside_the_constructor():
    assert builder(Seeded)({("seed",): 2}).double == 4
    assert builder(Seeded)({("seed",): 2, ("double",): 5}).double == 5
    assert updated(Seeded(2), {}).double == 4


def test_what_has_no_fields_cannot_be_built():
    with pytest.raises(FieldError, match="int cannot be made"):
        builder(int)({("a",): 1})


def test_building_leaves_given_values_alone():
    given = {"b": {"c": 1}}
    assert builder(dict)({("a",): given, ("a", "b", "d"): 2}) == {"a": {"b": {"c": 1, "d": 2}}}
    assert given == {"b": {"c": 1}}


class Span(pydantic.BaseModel):
    start: int = 0
    end: int = 1
    token: str = ""

    @pydantic.field_validator("token")
    @classmethod
    def refuse(cls, token):
        raise ValueError(f"bad token {token}")

    @pydantic.model_validator(mode="after")
    def in_order(self):
        assert self.start < self.end
        return self


@pytest.mark.parametrize("name", ["start", "token"])
@pytest.mark.parametrize("make", [lambda k, v: builder(Span)({(k,): v}), lambda k, v: updated(Span(), {k: v})])
def test_a_models_refusal_names_the_field_and_not_the_value(make, name):
    value = "hunter2"
    with pytest.raises(FieldError, match=f"Span refused '{name}'") as caught:
        make(name, value)
    assert value not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_a_rule_across_fields_sees_all_changes_at_once():
    assert updated(Span(), {"start": 5, "end": 6}) == Span(start=5, end=6)
    assert updated(Span(), {"start": "5", "end": "6"}) == Span(start=5, end=6)
    with pytest.raises(FieldError, match="Span refused"):
        updated(Span(), {"start": 5})


@pytest.mark.parametrize("cls", RECORDS)
def test_an_update_is_a_copy_of_the_same_class(cls):
    class Child(cls): ...

    old = builder(Child)({("name",): "a"})
    new = updated(old, {"size": 4})
    assert (type(new), new.name, new.size, old.size) == (Child, "a", 4, 3)
    with pytest.raises(FieldError, match="did you mean 'size'"):
        updated(old, {"sise": 4})


@pytest.mark.parametrize("make", [dict, OrderedDict, Counter, UserDict, ChainMap, MappingProxyType])
def test_an_updated_mapping_may_gain_keys(make):
    old = make({"a": 1, "b": 1})
    new = updated(old, {"b": 2, "c": 3})
    assert (type(new), dict(new), dict(old)) == (type(old), {"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 1})


def test_an_update_forgets_what_was_worked_out_from_old_fields():
    old = Plain()
    assert old.loud == "A"
    assert updated(old, {"name": "b", "undeclared": 2}).loud == "B"
    with pytest.raises(FieldError, match="int has no field 'a'"):
        updated(1, {"a": 1})
