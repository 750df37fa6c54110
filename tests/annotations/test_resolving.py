from __future__ import annotations

import datetime
import subprocess
import sys
import typing
from collections import abc
from dataclasses import InitVar, dataclass
from types import ModuleType, NoneType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest
import typing_extensions

from plait.annotations import class_hints, read_signature, required_fields, resolve, show_type

if TYPE_CHECKING:
    from collections.abc import AsyncIterator
    from decimal import Decimal

    from plait import Context

T = TypeVar("T")
UserId = NewType("UserId", int)
Tree = dict[str, "Tree"]
Pair = typing_extensions.TypeAliasType("Pair", tuple[T, T], type_params=(T,))
date = datetime.date


class Document: ...


def here(): ...


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("None", NoneType),
        ("list[Document]", list[Document]),
        ("list['Document']", list[Document]),
        ("'Document' | None", Document | None),
        ("typing.Optional['Document']", Document | None),
        ("typing.List", list),
        ("Annotated[list[Annotated[int, 1]], 2]", list[int]),
        ("Annotated[int, missing(1)]", int),
        ("typing.Final[int]", int),
        ("Literal['Document']", Literal["Document"]),
        ("Literal[Missing.A, 1]", Any),
        ("UserId", UserId),
        ("Tree", dict[str, Any]),
        ("Pair[int]", tuple[int, int]),
        ("Pair", tuple[Any, Any]),
        ("Missing", Any),
        ("Missing[int]", Any),
        ("Missing | None", Any),
        ("dict[str, missing.Thing]", dict[str, Any]),
        ("abc.Callable[[Missing], int]", abc.Callable[[Any], int]),
        ("Document[int]", Document),
        ("tuple[int, *Missing]", tuple),
        ("tuple[int, *tuple[str, ...]]", tuple),
        ("typing.LiteralString", str),
        ("typing.Self", Any),
        ("typing.Union", Any),
        ("typing.TextIO", Any),
        ("typing.IO[str]", Any),
        ("typing.SupportsInt", typing.SupportsInt),
        ("pydantic.AwareDatetime", Any),
        ("pydantic.SecretStr", pydantic.SecretStr),
        ("the user's question", Any),
        ("callable", Any),
        ("", Any),
    ],
)
def test_an_annotation_keeps_as_much_meaning_as_can_be_found(text, expected):
    assert resolve(text, here) == expected


def test_streams_and_contexts_are_known_though_imported_only_for_type_checkers():
    async def fn(chunks: AsyncIterator[Decimal], ctx: Context[Document, Decimal] | None) -> AsyncIterator[str]: ...

    signature = read_signature(fn)
    assert [(each.type, each.streams) for each in signature.parameters] == [(Any, True)]
    assert show_type(signature.context.type) == "Context[Document, Any] | None"
    assert (signature.returns, signature.streams) == (str, True)


def test_a_local_class_hides_the_modules():
    class Document: ...

    @dataclass
    class Folder:
        documents: list[Document]
        parent: Folder | None

    def fn(document: Document) -> Folder: ...

    assert read_signature(fn).parameters[0].type is Document
    assert class_hints(Folder) == {"documents": list[Document], "parent": Folder | None}


def make_nodes():
    class Document: ...

    class Used: ...

    def fn(document: Document) -> Used:
        return Used()

    return fn, Used


def test_after_its_maker_returned_a_local_class_is_found_in_the_closure_or_is_unknown():
    fn, used = make_nodes()
    assert read_signature(fn).returns is used
    assert read_signature(fn).parameters[0].type is Any


def test_an_unrelated_callers_names_are_not_used():
    Document = int
    assert resolve("Document", here) is not Document


class Outer:
    class Inner: ...

    date: date = None
    inner: Inner
    count: ClassVar[int] = 0

    def method(self, inner: Inner) -> Outer: ...


def test_a_class_lends_its_inner_classes_and_not_its_defaults():
    assert class_hints(Outer) == {"date": datetime.date, "inner": Outer.Inner}
    assert read_signature(Outer().method).parameters[0].type is Outer.Inner


@dataclass
class Data(Generic[T]):
    items: list[T]
    price: Decimal


@attrs.define
class Attrs(Generic[T]):
    items: list[T]
    price: Decimal


class Keys(TypedDict, Generic[T]):
    items: list[T]
    price: Decimal


class Row(NamedTuple, Generic[T]):
    items: list[T]
    price: Decimal


class Struct(msgspec.Struct, Generic[T]):
    items: list[T]
    price: Decimal


class Model(pydantic.BaseModel, Generic[T]):
    items: list[T]
    price: Decimal


class Plain(Generic[T]):
    items: list[T]
    price: Decimal


@pytest.mark.parametrize("cls", [Data, Attrs, Keys, Row, Struct, Model, Plain])
def test_a_generic_class_has_its_variables_filled(cls):
    class Child(cls[str]): ...

    assert class_hints(cls[int]) == {"items": list[int], "price": Any}
    assert class_hints(cls)["items"] == list[Any]
    assert class_hints(Child)["items"] == list[str]


@pytest.mark.parametrize("base", [TypedDict, typing_extensions.TypedDict])
def test_postponed_qualifiers_count(base):
    class Strict(base):
        a: typing_extensions.ReadOnly[int]
        b: Annotated[typing.NotRequired[int], "doc"]

    class Loose(Strict, total=False):
        c: typing.Required[int]
        d: int

    @dataclass
    class Seeded:
        seed: InitVar[int]
        count: ClassVar[int]

    assert class_hints(Loose) == dict.fromkeys("abcd", int)
    assert required_fields(Loose) == {"a", "c"}
    assert class_hints(Seeded) == {"seed": int}


@pytest.fixture
def load(monkeypatch):
    def load(source):
        module = ModuleType("sample")
        monkeypatch.setitem(sys.modules, "sample", module)
        exec(compile(source, "sample.py", "exec", dont_inherit=True), vars(module))
        return module

    return load


def test_inherited_fields_are_read_in_their_own_module(load):
    module = load("import typing\nclass Document: ...\nclass Base(typing.TypedDict):\n    a: 'Document'")

    class Child(module.Base):
        b: Document

    assert class_hints(Child) == {"a": module.Document, "b": Document}


NEW_SYNTAX = """
type Json = int | list[Json]
type Many[T] = list[T]
type Broken = Missing
def first[T: str](items: Many[T], json: Json, broken: Broken) -> T: ...
class Box[T]:
    item: T
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_type_statements_and_parameters(load, header):
    module = load(f"{header}\n{NEW_SYNTAX}")
    signature = read_signature(module.first)
    assert [show_type(each.type) for each in signature.parameters] == ["list[T]", "int | list[Any]", "Any"]
    assert isinstance(signature.returns, TypeVar)
    assert class_hints(module.Box[int]) == {"item": int}


LAZY = """
import dataclasses, typing
def make():
    class Local: ...
    async def fn(a: Local, b: AsyncIterator[Missing], ctx: Context[Missing]) -> list[Missing]: ...
    @dataclasses.dataclass
    class Data:
        a: int
        b: list[Missing]
    class Keys(typing.TypedDict):
        a: int
        b: list[Missing]
    return Local, fn, Data, Keys
"""


@pytest.mark.parametrize("lazy", [True, False])
def test_lazy_annotations_survive_a_missing_name(load, lazy):
    local, fn, data, keys = load(LAZY if lazy else f"from __future__ import annotations{LAZY}").make()
    signature = read_signature(fn)
    assert [(each.type, each.streams) for each in signature.parameters] == [
        (local if lazy else Any, False),
        (Any, True),
    ]
    assert (signature.context_position, signature.returns) == (2, list[Any])
    assert class_hints(data) == class_hints(keys) == {"a": int, "b": list[Any]}
    assert [each.type for each in read_signature(data).parameters] == [int, list[Any]]


@pytest.mark.parametrize(
    "text",
    ["int", "None", "Any", "list[Document]", "int | None", "tuple[int, ...]", "tuple[()]", "Literal['a', 1]", "UserId",
     "dict[str, list[T]]", "abc.Callable[[int], str]", "Model[int]", "Data[int]"],
)  # fmt: skip
def test_a_type_is_shown_as_it_is_written(text):
    assert show_type(resolve(text, here)) == text.removeprefix("abc.")


def test_importing_loads_no_library_of_records():
    code = (
        "import sys, plait.annotations; print(*{'pydantic', 'msgspec', 'attr', 'typing_extensions'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
