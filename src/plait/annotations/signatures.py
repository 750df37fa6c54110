"""Reads what a callable takes, what it gives, and how it must be called."""

import functools
import inspect
import weakref
from annotationlib import Format
from collections import abc
from contextlib import suppress
from types import FunctionType, MethodType, NoneType
from typing import Any, Literal, NamedTuple

from plait.annotations.forms import CACHE_SIZE, members, split
from plait.annotations.resolving import Scope, resolve, written_annotations

Style = Literal["coroutine", "async_generator", "function", "generator"]


class Parameter(NamedTuple):
    """One parameter. If it `streams`, its `type` is that of a chunk."""

    name: str
    type: Any
    required: bool
    positional: bool
    keyword: bool
    streams: bool


class Signature(NamedTuple):
    """What a callable takes and gives. If it `streams`, `returns` is the type of a chunk."""

    parameters: tuple[Parameter, ...]
    """All but the context, `*args` and `**kwargs`."""
    context: Parameter | None
    context_position: int
    """The context's index among the positional parameters, or -1."""
    returns: Any
    style: Style
    streams: bool
    var_keyword: bool


class _Shape(NamedTuple):
    """A signature before Plait's meanings are read into it, which wrappers and partials can still change."""

    parameters: list[Parameter]
    returns: Any
    style: Style
    var_positional: bool
    var_keyword: bool


_INPUT = Parameter("input", Any, True, True, False, False)
_OPAQUE = _Shape([], Any, "function", True, False)
_STREAMS_IN = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)
_STREAMS_OUT = (*_STREAMS_IN, abc.Iterator, abc.Generator)
_YIELDED = (*_STREAMS_OUT, abc.Iterable)
_STYLES: dict[int, Style] = {
    inspect.CO_COROUTINE: "coroutine",
    inspect.CO_ASYNC_GENERATOR: "async_generator",
    inspect.CO_GENERATOR: "generator",
}
_STYLE_FLAGS = sum(_STYLES)

_seen: dict[int, tuple[Signature, object]] = {}
"""By the callable's id, with what keeps that id from being reused unnoticed."""


def read_signature(fn: Any) -> Signature:
    """The signature of any callable. One that does not tell its own takes one value of any type."""
    # A bound method is a new object at each access, so it goes by its function, apart from the function itself.
    key = -id(fn.__func__) if type(fn) is MethodType else id(fn)
    if entry := _seen.get(key):
        return entry[0]
    signature = _interpret(_shape(fn))
    if len(_seen) >= CACHE_SIZE:
        _seen.clear()
    try:
        _seen[key] = signature, weakref.ref(fn.__func__ if key < 0 else fn, functools.partial(_seen.pop, key))
    except TypeError:
        if inspect.ismethoddescriptor(fn):  # Such as `str.upper`, which lives as long as its class anyway.
            _seen[key] = signature, fn
    return signature


def _interpret(shape: _Shape) -> Signature:
    parameters, context, position = [], None, -1
    for index, each in enumerate(shape.parameters):
        if context is None and _is_context(each.type):
            context, position = each, index if each.positional else -1
        elif (chunk := _chunk_type(each.type, _STREAMS_IN)) is not None:
            parameters.append(Parameter(each.name, chunk, each.required, each.positional, each.keyword, True))
        else:
            parameters.append(each)
    if shape.var_positional and not any(each.positional or each.required for each in parameters):
        parameters.insert(0, _INPUT)
    returns, style = shape.returns, shape.style
    origin, args = split(returns)
    if origin is abc.Awaitable or origin is abc.Coroutine:
        returns = args[-1] if args else Any
    yields = style == "generator" or style == "async_generator"
    chunk = _chunk_type(returns, _YIELDED if yields else _STREAMS_OUT)
    streams = yields or chunk is not None
    if streams:
        returns = Any if chunk is None else chunk
    return Signature(tuple(parameters), context, position, returns, style, streams, shape.var_keyword)


def _is_context(t: Any) -> bool:
    if t is Any or type(t) is type:
        return getattr(t, "__plait_context__", False) is True
    return all(getattr(split(m)[0], "__plait_context__", False) is True for m in members(t) if m is not NoneType)


def _chunk_type(t: Any, streams: tuple[type, ...]) -> Any:
    """The type of a stream's chunks, or None if `t` is not a stream."""
    if t is Any:
        return None
    origin, args = split(t)
    if origin in streams or getattr(origin, "__plait_stream__", False) is True:
        return args[0] if args else Any
    return None


def _shape(fn: Any) -> _Shape:
    kind = type(fn)  # Not isinstance, which a mock deceives.
    if kind is FunctionType and not fn.__dict__:
        return _of_function(fn, written_annotations(fn))
    if kind is MethodType:
        return _bound(_shape(fn.__func__), (fn.__self__,), {})
    if issubclass(kind, functools.partial):
        return _bound(_shape(fn.func), fn.args, fn.keywords)
    if issubclass(kind, type) or issubclass(type(cls := split(fn)[0]), type):
        return _of_class(fn if issubclass(kind, type) else cls)
    attributes = getattr(fn, "__dict__", {})
    if kind is FunctionType:
        shape = _of_function(fn, {} if "__wrapped__" in attributes else written_annotations(fn))
    else:
        shape = _shape(fn.__call__) if callable(fn) and type(fn.__call__) in (MethodType, FunctionType) else _OPAQUE
    # A proxy answers to every name, so it is not enough that getattr() finds one.
    if "__wrapped__" in attributes or hasattr(kind, "__wrapped__"):
        shape = _wrapping(shape, _shape(fn.__wrapped__))
    if isinstance(signature := getattr(fn, "__signature__", None), inspect.Signature):
        shape = _of_signature(signature, inspect.unwrap(fn))._replace(style=shape.style)
    with suppress(TypeError):  # The code object of a mock with a spec is a mock too.
        if shape.style == "function" and ("_is_coroutine" in attributes or inspect.iscoroutinefunction(fn)):
            shape = shape._replace(style="coroutine")  # Marked as one, as an AsyncMock is.
    return shape


def _of_function(fn: Any, written: abc.Mapping[str, Any]) -> _Shape:
    """Read from the code object, since `inspect.signature` takes several times as long."""
    code = fn.__code__
    count, flags = code.co_argcount, code.co_flags
    first_default, defaults = count - len(fn.__defaults__ or ()), fn.__kwdefaults__ or ()
    scope = Scope(fn)
    parameters = [
        Parameter(
            name,
            scope.read(written[name]) if name in written else Any,
            index < first_default if index < count else name not in defaults,
            index < count,
            index >= code.co_posonlyargcount,
            False,
        )
        for index, name in enumerate(code.co_varnames[: count + code.co_kwonlyargcount])
    ]
    returns = scope.read(written["return"]) if "return" in written else Any
    style = _STYLES.get(flags & _STYLE_FLAGS, "function")
    return _Shape(parameters, returns, style, bool(flags & inspect.CO_VARARGS), bool(flags & inspect.CO_VARKEYWORDS))


def _of_class(cls: Any) -> _Shape:
    if cls.__module__ == "builtins":  # `reversed(x)`, for one, is not always a `reversed`.
        return _OPAQUE._replace(returns=Any if issubclass(cls, abc.Iterator) else cls)
    try:
        signature = inspect.signature(cls, annotation_format=Format.FORWARDREF)
    except ValueError, TypeError:
        return _OPAQUE._replace(returns=cls)
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base) or "__new__" in vars(base))
    return _of_signature(signature, cls if hasattr(cls, "__signature__") else owner)._replace(returns=cls)


def _of_signature(signature: inspect.Signature, owner: Any) -> _Shape:
    def read(annotation: Any) -> Any:
        return Any if annotation is signature.empty else resolve(annotation, owner)

    kinds = {p.kind.name for p in signature.parameters.values()}
    parameters = [
        Parameter(p.name, read(p.annotation), p.default is p.empty, p.kind < p.KEYWORD_ONLY, p.kind > 0, False)
        for p in signature.parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    returns = read(signature.return_annotation)
    return _Shape(parameters, returns, "function", "VAR_POSITIONAL" in kinds, "VAR_KEYWORD" in kinds)


def _bound(shape: _Shape, args: tuple[Any, ...], keywords: abc.Mapping[str, Any]) -> _Shape:
    """What is left to give when these arguments are fixed."""
    placeholder = getattr(functools, "Placeholder", _bound)
    parameters, by_position = [], True
    for index, each in enumerate(shape.parameters):
        if each.positional and index < len(args):
            if args[index] is placeholder:
                parameters.append(each._replace(keyword=False, required=True))
            continue
        if each.keyword and each.name in keywords:
            each, by_position = each._replace(required=False), False
        parameters.append(each if by_position else each._replace(positional=False))
    return shape._replace(parameters=parameters, var_positional=shape.var_positional and by_position)


def _wrapping(outer: _Shape, inner: _Shape) -> _Shape:
    """A decorator's wrapper, whose annotations are those of the function inside."""
    style = inner.style if outer.style == "function" else outer.style
    if outer is _OPAQUE or (outer.var_positional and outer.var_keyword):
        return inner._replace(style=style)
    if outer.var_positional:
        return inner._replace(parameters=[each._replace(keyword=False) for each in inner.parameters], style=style)
    # It names its own parameters, and so may supply some of the inner ones itself.
    types = {each.name: each.type for each in inner.parameters}
    if len(outer.parameters) == len(inner.parameters):
        types = {o.name: i.type for o, i in zip(outer.parameters, inner.parameters, strict=True)} | types
    parameters = [each._replace(type=types.get(each.name, Any)) for each in outer.parameters]
    if outer.var_keyword:
        passed_on = inner.parameters[len(parameters) :]
        named = {each.name for each in parameters}
        parameters += [each._replace(positional=False) for each in passed_on if each.name not in named]
    return _Shape(parameters, inner.returns, style, False, outer.var_keyword and inner.var_keyword)
