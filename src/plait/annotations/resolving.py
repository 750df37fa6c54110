"""Turns annotations as users write them into plain types.

A resolved type holds no text, alias, `Annotated` or qualifier. A part that cannot be understood is `Any`, and the rest
of the annotation keeps its meaning.
"""

import ast
import builtins
import sys
import typing
from annotationlib import Format, get_annotations
from collections import abc
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, GenericAlias, NoneType
from typing import Annotated, Any, ForwardRef, Literal, Never, NewType, TypeVar, Union

from plait.annotations.forms import CACHE_SIZE, map_arguments, split, substitute, union


class Context:
    """Stands in for `plait.Context` where that is imported only for type checkers."""

    __plait_context__ = True
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]


_QUALIFIERS = ("Annotated", "ClassVar", "Final", "Required", "NotRequired", "ReadOnly")
_FLOWS = ("AsyncIterator", "AsyncIterable", "AsyncGenerator", "Iterator", "Iterable", "Generator", "Awaitable")
_ASSUMED: dict[str, Any] = {
    "Context": Context,
    **{name: getattr(abc, name) for name in (*_FLOWS, "Coroutine", "Callable", "Mapping", "Sequence")},
    **{name: getattr(typing, name, Any) for name in (*_QUALIFIERS, "Optional", "Union", "Literal")},
}
"""What these names are taken to mean when they do not exist at run time."""

_SPECIAL: dict[str, Any] = {"LiteralString": str, "TypeGuard": bool, "TypeIs": bool, "Never": Never, "NoReturn": Never}
_PRETENDERS = ("typing", "pydantic.types", "pydantic.networks")


def resolve(annotation: Any, owner: Any = None) -> Any:
    """The type that `annotation` means where `owner`, a function or a class, was defined."""
    return _plain(annotation) if type(annotation) is type else Scope(owner).read(annotation)


def _plain(cls: Any) -> Any:
    """A class, unless no value is ever an instance of it, as with `TextIO` and `EmailStr`."""
    return Any if cls.__module__ in _PRETENDERS and cls.__init__ is object.__init__ and type(cls) is type else cls


def written_annotations(owner: Any) -> abc.Mapping[str, Any]:
    """The annotations that a function or a class has itself, not yet resolved."""
    try:
        return getattr(owner, "__annotations__", {})
    except Exception:  # They are evaluated now, and one name that is missing fails them all.
        return get_annotations(owner, format=Format.STRING)


class Scope:
    """The names that the annotations of one function or class can see."""

    def __init__(self, owner: Any, module: str | None = None) -> None:
        self.owner = owner
        self.globals: dict[str, Any]
        self.namespaces: list[abc.Mapping[str, Any]] = []
        if type(owner) is FunctionType and module is None:
            self.globals, self.place = owner.__globals__, owner.__code__.co_qualname
        else:
            home = sys.modules.get(module or getattr(owner, "__module__", ""))
            self.globals, self.place = getattr(home, "__dict__", {}), getattr(owner, "__qualname__", "")

    def read(self, t: Any, inside: tuple[Any, ...] = (), qualifiers: set[str] | None = None) -> Any:
        """Resolve `t`, and add to `qualifiers` the names of those, such as `ClassVar`, that stood around it.

        `inside` holds the texts and aliases being read, so that one which contains itself ends in `Any`.
        """
        if type(t) is type:
            return _plain(t)
        if t is Any:
            return t
        if t is None:
            return NoneType
        if isinstance(t, ForwardRef):
            module = t.__forward_module__  # An inherited key of a TypedDict may come from another module.
            return (Scope(self.owner, module) if module else self).read(t.__forward_arg__, inside, qualifiers)
        if isinstance(t, str):
            return Any if t in inside else self.read(self._evaluate(t), (*inside, t), qualifiers)
        origin, args = split(t)
        kind, is_class = type(origin).__name__, isinstance(origin, type)
        if kind == "TypeAliasType":
            return Any if origin in inside else self._expand(origin, args, inside)
        name = getattr(origin, "_name", "") if kind.endswith("Form") else ""
        if origin is Annotated or name in _QUALIFIERS or kind == "InitVar":
            if qualifiers is not None:
                qualifiers.add(name or kind)
            return self.read(args[0] if args else getattr(t, "type", Any), inside, qualifiers)
        if (origin is Literal and args) or isinstance(t, TypeVar | NewType):
            return t
        if origin is Union:
            return union(self.read(arg, inside) for arg in args or (Any,))
        if not is_class or _plain(origin) is Any:
            return _SPECIAL.get(name, Any)
        if not args:
            return t if origin is tuple and hasattr(t, "__args__") else origin
        if any(getattr(arg, "__unpacked__", False) or getattr(split(arg)[0], "_name", "") == "Unpack" for arg in args):
            return origin
        if origin is abc.Callable and type(args[0]) is not list:
            t = origin[..., args[1]]
        return map_arguments(t, lambda arg: self.read(arg, inside))

    def _expand(self, alias: Any, args: tuple[Any, ...], inside: tuple[Any, ...]) -> Any:
        try:
            value = alias.__value__
        except Exception:  # It is evaluated now, and may name what does not exist.
            return Any
        value = Scope(alias).read(value, (*inside, alias))
        if not alias.__type_params__:
            return value
        return substitute(value, {v: self.read(a, inside) for v, a in zip(alias.__type_params__, args, strict=False)})

    def _evaluate(self, text: str) -> Any:
        try:
            return eval(_compiled(text), {}, self)  # type: ignore[arg-type]
        except SyntaxError:
            return Any
        except Exception:
            return self._evaluate_parts(ast.parse(f"({text})", mode="eval").body)

    def _evaluate_parts(self, node: ast.expr) -> Any:
        """Save what can be saved of an annotation that fails as a whole."""

        def part(node: ast.expr) -> Any:
            return self._evaluate(ast.unparse(node))

        with suppress(Exception):
            match node:
                case ast.Name(name) | ast.Attribute(attr=name):
                    return _ASSUMED.get(name, Any)
                case ast.BinOp(left, ast.BitOr(), right):
                    return union([part(left), part(right)])
                case ast.Subscript(value, ast.Tuple(items)) if ast.Starred in map(type, items):
                    return part(value)
                case ast.Tuple(items):
                    return tuple(map(part, items))
                case ast.List(items):
                    return list(map(part, items))
                case ast.Subscript(value, index):
                    origin, args = part(value), part(index)
                    if origin is Literal and Any in (args if type(args) is tuple else (args,)):
                        return Any
                    with suppress(TypeError):
                        return origin[args]
                    return origin  # Generic only to type checkers.
        return Any

    def __getitem__(self, name: str) -> Any:
        if not self.namespaces:
            self.namespaces = list(self._namespaces())
        for names in self.namespaces:
            if name in names:
                return names[name]
        raise KeyError(name)

    def _namespaces(self) -> abc.Iterator[abc.Mapping[str, Any]]:
        owner = self.owner
        if parameters := getattr(owner, "__type_params__", None):
            yield {each.__name__: each for each in parameters}
        if isinstance(owner, type):
            yield _types_in(owner)
        if "." in self.place:
            yield _closure(getattr(owner, "__annotate__", None))
            yield _closure(owner)
            yield from self._enclosing()
        yield self.globals
        yield vars(builtins)

    def _enclosing(self) -> abc.Iterator[abc.Mapping[str, Any]]:
        """The names of the functions and classes around the owner. Other callers' names would mean other things."""
        if "<locals>" in self.place:
            frame: FrameType | None = sys._getframe(1)
            while frame:
                if frame.f_globals is self.globals and self.place.startswith(frame.f_code.co_qualname + "."):
                    yield frame.f_locals
                frame = frame.f_back
        names: abc.Mapping[str, Any] = self.globals
        for step in self.place.split(".")[:-1]:
            outer = names.get(step)
            if isinstance(outer, type):
                yield _types_in(outer)
                names = vars(outer)
                continue
            if code := getattr(outer, "__code__", None):
                # The locals of a function that has returned are gone, but they still hide the module's names.
                yield {name: _ASSUMED.get(name, Any) for name in code.co_varnames + code.co_cellvars}
            return


@lru_cache(CACHE_SIZE)
def _compiled(text: str) -> CodeType:
    return compile(f"({text})", "<annotation>", "eval")


def _types_in(cls: type) -> dict[str, Any]:
    """A class, its type variables and its inner classes. Its other attributes must not hide types: `date: date`."""
    inner = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    for name in inner.keys() & written_annotations(cls).keys():
        del inner[name]
    return {cls.__name__: cls, **{each.__name__: each for each in getattr(cls, "__type_params__", ())}, **inner}


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    if cells := getattr(function, "__closure__", None):
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # Not assigned yet.
                found[name] = cell.cell_contents
    return found
