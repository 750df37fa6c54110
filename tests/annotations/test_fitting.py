import enum
import random
import typing
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import NoneType
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    Never,
    NewType,
    NotRequired,
    Protocol,
    TypedDict,
    TypeVar,
)

import pydantic
import pytest

from plait.annotations import Fit, bind, checker, fit, has_type_vars, show_type, union

NO, MAYBE, YES = Fit
T, U = TypeVar("T"), TypeVar("U")
Text = TypeVar("Text", str, bytes)
In = TypeVar("In", contravariant=True)
UserId, OrderId = NewType("UserId", int), NewType("OrderId", int)
AdminId = NewType("AdminId", UserId)


@dataclass
class Animal:
    name: str = ""


class Dog(Animal):
    def bark(self): ...


class Cat(Animal): ...


Pet = TypeVar("Pet", bound="Animal")


class Named(Protocol):
    name: str


class Barks(Protocol):
    def bark(self): ...


class Numbered:
    name: int


class Undeclared:
    def __init__(self):
        self.name = ""


class Color(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


class Query(TypedDict):
    text: str


class Search(TypedDict):
    text: str
    limit: NotRequired[int]


class Draft(TypedDict, total=False):
    text: str


class Count(TypedDict):
    text: int


class Tree(TypedDict):
    children: list["Tree"]


class Bush(TypedDict):
    children: Sequence["Bush"]


class Box(Generic[T]): ...


class Crate(Box[list[U]]): ...


class Sink(Generic[In]): ...


class Names(list[str]): ...


class Page(pydantic.BaseModel, Generic[T]):
    item: T


FITS = {
    YES: [
        (int, Any), (Any, object), (Never, int), (None, NoneType), (bool, int), (int, float), (float, complex),
        (Dog, Animal), (int, int | None), (None, int | None), (Dog | Cat, Animal), (Annotated[int, []], int),
        (list[str], Sequence[str]), (list[Dog], list[Animal]), (typing.List[int], list[int]), (list[int], list),  # noqa: UP006
        (str, Sequence[str]), (Names, Iterable[str]), (dict[str, int], Iterable[str]),
        (dict[str, int], Mapping[str, float]), (Counter[str], Mapping[str, int]),
        (Generator[int, None, str], Iterator[int]), (tuple[int, bool], tuple[int, ...]), (tuple[()], tuple[int, ...]),
        (tuple[int, str], Sequence[int | str]), (Point, tuple[int, int]), (Point, Sequence[int]), (tuple[int], tuple),
        (Literal["a"], str), (Literal["a", "b"], Literal["b"] | Literal["a"]), (Literal[None], None), (Color, str),
        (UserId, int), (AdminId, UserId), (UserId, UserId | None), (int, T), (Dog, Pet), (Pet, Animal), (str, Text),
        (Animal, Named), (Dog, Barks), (int, typing.SupportsInt), (list[int], Sized),
        (Query, dict), (Query, Mapping[str, Any]), (Search, Query), (Query, Search), (Query, Draft), (Tree, Bush),
        (Callable[[Animal], Dog], Callable[[Dog], Animal]), (Callable[[int], int], Callable[..., int]),
        (type[Dog], type[Animal]), (type[Dog], Callable), (Crate[int], Box[list[int]]), (Sink[Animal], Sink[Dog]),
        (Page[Dog | None], Page), (Page[bool], Page[int]),
    ],
    MAYBE: [
        (Any, int), (object, int), (Animal, Dog), (int | None, int), (int | str, str | bytes), (list, list[int]),
        (list[Any], list[int]), (Sequence[str], list[str]), (Iterable[str], str), (tuple[int, ...], tuple[int, int]),
        (tuple, tuple[()]), (tuple[int, int], Point), (str, Literal["a"]), (Literal["a", "b"], Literal["a"]),
        (int, UserId), (UserId, AdminId), (T, int), (Pet, Dog), (Undeclared, Named), (Animal, Barks), (Named, Dog),
        (Named, Barks), (Iterable[int], Sized), (dict, Query), (Mapping[str, Any], Query), (dict[str, str], Query),
        (Query, dict[str, str]), (Draft, Query), (Callable[..., int], Callable[[int], int]), (Box, Box[int]),
        (Page, Page[int]), (enumerate[str], Iterable[tuple[int, str]]),
    ],
    NO: [
        (int, str), (float, int), (None, int), (Dog, Cat), (int | str, bytes), (str, int | None), (str, list[str]),
        (list[int], list[str]), (list[int], set[int]), (Sequence[int], list[str]), (Names, Sequence[int]),
        (dict[str, int], dict[str, str]), (Sequence[int], Mapping), (tuple[int], tuple[int, int]),
        (tuple[int, str], tuple[int, ...]), (Point, tuple[int, str]), (Literal["a"], Literal["b"]),
        (Literal[1], Literal[True]), (int, Literal["a"]), (UserId, OrderId), (str, UserId), (int, Pet), (int, Text),
        (Cat, Barks), (int, Named), (Numbered, Named), (Count, Query), (Tree, Query), (Query, Animal), (list, Query),
        (dict[int, str], Query), (Callable[[int], int], Callable[[str], int]),
        (Callable[[], int], Callable[[int], int]),
        (int, Callable), (Crate[int], Box[int]), (Page[int], Page[str]),
    ],
}  # fmt: skip


@pytest.mark.parametrize(("actual", "expected", "result"), [(*p, r) for r in FITS for p in FITS[r]], ids=show_type)
def test_fit(actual, expected, result):
    assert fit(actual, expected) is result


def test_any_two_types_can_be_compared_and_bound():
    types = [t for pairs in FITS.values() for pair in pairs for t in pair]
    rng = random.Random(0)
    for _ in range(3000):
        actual, expected = rng.choices(types, k=2)
        assert fit(actual, expected) in Fit
        assert not has_type_vars(bind(expected, actual, list[U])) or has_type_vars(actual)


@pytest.mark.parametrize(
    ("declared", "actual", "result", "expected"),
    [
        (T, int, list[T], list[int]),
        (T, int, U, Any),
        (T, Any, T | None, Any),
        (list[T], list[int], T | None, int | None),
        (list[T], Any, T, Any),
        (list[T], list[int] | list[str], T, int | str),
        (Sequence[T], Names, T, str),
        (Iterable[T], tuple[int, str], T, int | str),
        (Mapping[T, U], dict[str, int], dict[U, T], dict[int, str]),
        (Mapping[str, T], Query, T, Any),
        (T | None, int | None, T, int),
        (list[T] | T, list[int], T, int),
        (tuple[T, U], Point, U, int),
        (tuple[T, ...], tuple[int, str], T, int | str),
        (tuple[T, T], tuple[int, str], T, int | str),
        (Callable[[int], T], Callable[[int], str], T, str),
        (Text, Color, Text, str),
        (Box[T], Crate[int], T, list[int]),
        (Page[U], Page[int], Page[list[U]], Page[list[int]]),
    ],
    ids=show_type,
)
def test_type_variables_are_solved_from_the_input(declared, actual, result, expected):
    assert bind(declared, actual, result) == expected


def test_has_type_vars():
    assert all(map(has_type_vars, [T, list[T], T | None, Callable[[T], int], Page[U]]))
    assert not any(map(has_type_vars, [int, Any, list[int], Box, Page, Literal["T"], None]))


def test_union():
    assert [union(each) for each in ([int], [int, str, int], [int, Any], [])] == [int, int | str, Any, Never]


@pytest.mark.parametrize(
    ("t", "good", "bad", "description"),
    [
        (int, True, "secret", "str"),
        (float | None, 1, "secret", "str"),
        (None, None, 0, "int"),
        (UserId, 1, None, "None"),
        (Pet, Dog(), 1, "int"),
        (Literal["red"], Color.RED, "secret", "another str"),
        (Literal[1], 1, True, "bool"),
        (list[str], [], [1], "list[int]"),
        (list[str] | None, ["a"], ["a"] * 100 + [1], "list[int]"),
        (Sequence[str], ("a",), deque([1] * 100), "deque[int]"),
        (set[str], {"a"}, set(range(100)), "set[int]"),
        (dict[str, int], OrderedDict(a=1), {"secret": "secret"}, "dict[str, str]"),
        (Mapping[str, Any], {}, {1: 1}, "dict[int, ...]"),
        (tuple[int, str], (1, "a"), (1, 2), "tuple whose item 1 is int"),
        (tuple[()], (), (1,), "tuple of length 1"),
        (Search, {"text": "", "more": 1}, {"limit": 1}, "dict without the key 'text'"),
        (Search, {"text": ""}, {"text": "", "limit": "secret"}, "dict whose 'limit' is str"),
        (Named, Undeclared(), 1, "int without the attribute 'name'"),
        (type[Animal], Dog, int, "type[int]"),
        (Callable[[int], int], abs, 1, "int"),
        (Page[int], Page(item=1), Dog(), "Dog"),
    ],
)
def test_a_checker_says_what_a_wrong_value_is(t, good, bad, description):
    assert checker(t)(good) is None
    assert checker(t)(bad) == description


@pytest.mark.parametrize("t", [Any, object, T, int | Any, Annotated[Any, 1]])
def test_there_is_no_checker_where_everything_fits(t):
    assert checker(t) is None


def test_a_chunk_may_lack_keys():
    assert checker(Query, partial=True)({}) is None
    assert checker(Query, partial=True)({"text": 1}) == "dict whose 'text' is int"


def test_checking_reads_no_iterator_and_few_items():
    looked_at = []

    class Spy:
        def __getattr__(self, name):
            looked_at.append(name)

    assert checker(list[Named])([Spy()] * 20_000) is None
    assert 0 < len(looked_at) < 10
    items = iter([1, 2])
    assert checker(Iterable[int])(items) is None
    assert list(items) == [1, 2]


def test_a_circular_value_can_be_checked():
    tree = {"children": []}
    tree["children"].append(tree)
    assert checker(Tree)(tree) is None


LEAVES = [
    (int, [0, True]), (bool, [False]), (float, [0.5, 1]), (str, ["", "a"]), (None, [None]), (Any, [b"", 1]),
    (object, [b""]), (Animal, [Animal(), Cat()]), (Dog, [Dog()]), (Named, [Dog(), Undeclared()]), (UserId, [1]),
    (Literal["a", 1], ["a", 1]), (Point, [Point(1, 2)]), (Query, [{"text": ""}]), (Draft, [{}, {"text": ""}]),
    (Search, [{"text": "", "limit": 1}]), (Pet, [Cat()]), (Names, [Names("ab")]),
]  # fmt: skip


def random_type(rng, depth):
    """A type, and some of its values."""
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(LEAVES)
    (a, some), (b, others) = random_type(rng, depth - 1), random_type(rng, depth - 1)
    many = rng.choices(some, k=rng.randrange(10))
    return rng.choice(
        [
            (list[a], [many]),
            (Sequence[a], [many, tuple(many)]),
            (Iterable[a], [many, deque(many)]),
            (tuple[a, ...], [tuple(many)]),
            (tuple[a, b], [(rng.choice(some), rng.choice(others))]),
            (dict[str, a], [{str(i): each for i, each in enumerate(many)}]),
            (Mapping[str, a], [OrderedDict(key=rng.choice(some))]),
            (union([a, b]), some + others),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_what_surely_fits_passes_the_check(seed):
    rng = random.Random(seed)
    samples = [random_type(rng, 2) for _ in range(90)]
    sure = 0
    for actual, values in samples:
        assert fit(list[actual], Sequence[actual]) is fit(actual, actual) is YES
        for expected, _ in samples:
            if fit(actual, expected) is YES and (check := checker(expected)):
                sure += 1
                assert [check(value) for value in values] == [None] * len(values), (actual, expected)
    assert sure > 200


def family(leaf):
    """Twenty TypedDicts, each of which can hold any of them."""
    kinds = [TypedDict("Kind", {"tag": int, "child": Any, "leaf": leaf}) for _ in range(20)]
    for index, kind in enumerate(kinds):
        kind.__annotations__.update(tag=Literal[index], child=union([*kinds, None]))
    return union(kinds)


def test_types_that_all_refer_to_each_other_are_handled_in_time():
    ints, floats, texts = family(int), family(float), family(str)
    assert (fit(ints, floats), fit(ints, texts)) == (YES, NO)
    leaf = {"tag": 19, "child": None, "leaf": 1}
    assert checker(ints)({**leaf, "child": leaf}) is None
    assert checker(texts)(leaf) is not None
