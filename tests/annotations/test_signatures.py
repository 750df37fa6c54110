import functools
import gc
import inspect
import operator
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Generic, NamedTuple, TypeVar
from unittest import mock

import msgspec
import pydantic
import pytest

from plait.annotations import Parameter, read_signature

T = TypeVar("T")


class Ctx(Generic[T]):
    __plait_context__ = True


class Flow(Generic[T]):
    __plait_stream__ = True


def annotated(x=Any, returns=Any):
    def fn(x): ...

    fn.__annotations__ = {"x": x, "return": returns}
    return fn


def summary(fn):
    signature = read_signature(fn)
    return {each.name: each.type for each in signature.parameters}, signature.returns, signature.style


def plain(text: str) -> int: ...
async def coroutine(text: str) -> int: ...
def generator(text: str) -> Iterable[int]:
    yield 1


async def async_generator(text: str) -> AsyncIterator[int]:
    yield 1


def sync_wrapper(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))


def async_wrapper(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs): ...

    return wrapper


class Decorator:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)

    def __call__(self, *args, **kwargs): ...


class Service:
    __hash__ = None

    async def __call__(self, text: str) -> int: ...
    def method(self, text: str) -> int: ...
    @classmethod
    def of_class(cls, text: str) -> int: ...
    @staticmethod
    def static(text: str) -> int: ...
    @sync_wrapper
    async def decorated(self, text: str) -> int: ...


@pytest.mark.parametrize(
    ("fn", "style"),
    [
        (plain, "function"),
        (coroutine, "coroutine"),
        (generator, "generator"),
        (async_generator, "async_generator"),
        (sync_wrapper(coroutine), "coroutine"),
        (async_wrapper(plain), "coroutine"),
        (sync_wrapper(async_wrapper(plain)), "coroutine"),
        (sync_wrapper(async_generator), "async_generator"),
        (functools.cache(plain), "function"),
        (Decorator(coroutine), "coroutine"),
        (functools.partial(coroutine), "coroutine"),
        (Service(), "coroutine"),
        (Service().method, "function"),
        (Service.of_class, "function"),
        (Service().static, "function"),
        (Service().decorated, "coroutine"),
        (mock.create_autospec(plain), "function"),
        (mock.create_autospec(coroutine), "coroutine"),
    ],
)
def test_every_kind_of_callable_shows_its_types_and_style(fn, style):
    assert summary(fn) == ({"text": str}, int, style)
    assert read_signature(fn).streams == style.endswith("generator")


@pytest.mark.parametrize(
    "fn",
    [str.upper, sum, len, int, ", ".join, operator.itemgetter(0), functools.partial(max, 0), lambda *args: 1,
     mock.Mock(), mock.MagicMock(), mock.Mock(spec=plain), mock.AsyncMock()],
)  # fmt: skip
def test_a_callable_that_does_not_tell_takes_one_value(fn):
    signature = read_signature(fn)
    assert [each[1:4] for each in signature.parameters] == [(Any, True, True)]
    assert signature.style == ("coroutine" if isinstance(fn, mock.AsyncMock) else "function")


def test_parameters_say_how_they_can_be_passed():
    def fn(a, /, b: int, c=1, *rest, d, e: str = "", **more): ...

    signature = read_signature(fn)
    assert signature.parameters == (
        Parameter("a", Any, True, True, False, False),
        Parameter("b", int, True, True, True, False),
        Parameter("c", Any, False, True, True, False),
        Parameter("d", Any, True, False, True, False),
        Parameter("e", str, False, False, True, False),
    )
    assert signature.var_keyword
    assert read_signature(lambda: 1).parameters == ()


@pytest.mark.parametrize(
    ("annotation", "expected", "streams"),
    [
        (AsyncIterator[str], str, True),
        (AsyncIterable[str], str, True),
        (AsyncGenerator[str, None], str, True),
        (Annotated[AsyncIterator[str], "doc"], str, True),
        (AsyncIterator, Any, True),
        (Flow[str], str, True),
        (Flow, Any, True),
        (Iterator[str], Iterator[str], False),
        (None, NoneType, False),
    ],
)
def test_a_stream_parameter_has_the_type_of_its_chunks(annotation, expected, streams):
    (parameter,) = read_signature(annotated(annotation)).parameters
    assert (parameter.type, parameter.streams) == (expected, streams)


@pytest.mark.parametrize(
    ("annotation", "expected", "streams"),
    [
        (None, NoneType, False),
        (Awaitable[int], int, False),
        (Coroutine[Any, Any, int], int, False),
        (Awaitable[AsyncIterator[int]], int, True),
        (Iterator[int], int, True),
        (Flow[int], int, True),
        (Iterable[int], Iterable[int], False),
    ],
)
def test_the_return_annotation_says_whether_a_function_streams(annotation, expected, streams):
    signature = read_signature(annotated(returns=annotation))
    assert (signature.returns, signature.streams, signature.style) == (expected, streams, "function")


@pytest.mark.parametrize("annotation", [Ctx, Ctx[int], Ctx[int] | None, Annotated[Ctx, "doc"]])
def test_the_context_is_kept_apart(annotation):
    signature = read_signature(annotated(annotation))
    assert (signature.parameters, signature.context.name, signature.context_position) == ((), "x", 0)


def test_the_position_of_the_context_counts_only_what_is_left_to_pass():
    def fn(a, b, ctx: Ctx[int]): ...
    def by_keyword(a, *, ctx: Ctx): ...

    assert read_signature(fn).context.type == Ctx[int]
    callables = [fn, functools.partial(fn, 1), functools.partial(fn, b=1), by_keyword, plain]
    assert [read_signature(each).context_position for each in callables] == [2, 1, -1, -1, -1]


def test_a_partial_hides_what_it_binds():
    def fn(a: int, b: str, c: float, d: bytes): ...

    assert read_signature(functools.partial(fn, 1, c=2.0)).parameters == (
        Parameter("b", str, True, True, True, False),
        Parameter("c", float, False, False, True, False),
        Parameter("d", bytes, True, False, True, False),
    )


def test_a_wrapper_that_names_its_parameters_is_called_by_them():
    def needs_database(database: dict, text: str) -> int: ...

    assert summary(functools.wraps(needs_database)(lambda text: 1)) == ({"text": str}, int, "function")
    assert summary(functools.wraps(plain)(lambda value: 1)) == ({"value": str}, int, "function")
    assert not read_signature(functools.wraps(plain)(lambda *args: 1)).parameters[0].keyword


def test_a_declared_signature_is_believed():
    def fn(*args, **kwargs): ...

    fn.__signature__ = inspect.signature(plain)
    assert summary(fn) == ({"text": str}, int, "function")


@dataclass
class Data:
    text: "str"


class Model(pydantic.BaseModel):
    text: str


class Struct(msgspec.Struct):
    text: str


class Row(NamedTuple):
    text: "str"


class Handmade:
    def __init__(self, text: "str") -> None: ...


@pytest.mark.parametrize("cls", [Data, Model, Struct, Row, Handmade])
def test_a_class_takes_its_fields_and_gives_itself(cls):
    assert summary(cls) == ({"text": str}, cls, "function")


def test_a_method_is_not_confused_with_its_function():
    assert list(summary(Service.method)[0]) == ["self", "text"]
    assert list(summary(Service().method)[0]) == ["text"]


def test_a_signature_is_remembered_without_keeping_its_function():
    fn = annotated(int)
    assert read_signature(fn) is read_signature(fn)
    reference = weakref.ref(fn)
    del fn
    gc.collect()
    assert reference() is None


def test_a_new_function_at_an_old_address_has_its_own_signature():
    for t in [int, str, bytes] * 20:
        assert read_signature(annotated(t)).parameters[0].type is t


def test_a_proxy_that_answers_to_every_name_is_a_plain_callable():
    class Proxy:
        def __getattr__(self, name):
            return Proxy()

        def __call__(self, text: str) -> int: ...

    assert summary(Proxy()) == ({"text": str}, int, "function")
