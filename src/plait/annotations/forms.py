"""Takes types apart and puts them together again, whichever way they were spelt."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, wraps
from types import GenericAlias, NoneType
from typing import Any, Literal, Never, TypeVar, Union, cast, get_args, get_origin

CACHE_SIZE = 4096
"""Every cache has a bound, so that a program which keeps making classes and functions does not grow."""


def cached[F: Callable[..., Any]](function: F) -> F:
    """Remember the results of a function of types, some of which cannot be hashed."""
    remembered = lru_cache(CACHE_SIZE)(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        try:
            return remembered(*args)
        except TypeError:
            return function(*args)

    return cast(F, call)


def split(t: Any) -> tuple[Any, tuple[Any, ...]]:
    """`list[int]` as `(list, (int,))`, and `int` as `(int, ())`. Every union's origin is `Union`."""
    if type(t) is type or t is Any:
        return t, ()
    if origin := get_origin(t):
        return origin, get_args(t)
    generic = getattr(t, "__pydantic_generic_metadata__", None)  # To pydantic, `Page[int]` is a subclass of `Page`.
    return (generic["origin"], generic["args"]) if isinstance(t, type) and generic and generic["origin"] else (t, ())


def members(t: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or else the type alone."""
    origin, args = split(t)
    return args if origin is Union else (t,)


def union(types: Iterable[Any]) -> Any:
    """The union of `types`. It is `Any` if one of them is, and `Never` if there are none."""
    found = tuple(types)
    if Any in found:
        return Any
    found = tuple(t for t in found if t is not Never)
    return Union[found] if found else Never  # noqa: UP007


def map_arguments(t: Any, change: Callable[[Any], Any]) -> Any:
    """`t` with `change` applied to each type between its brackets."""
    origin, args = split(t)
    if origin is Literal:
        return t
    changed = tuple([*map(change, arg)] if type(arg) is list else arg if arg is ... else change(arg) for arg in args)
    if changed == args:
        return t
    if origin is Union:
        return union(changed)
    try:
        return origin[changed]
    except TypeError:
        return GenericAlias(origin, changed)


def has_type_vars(t: Any) -> bool:
    """Whether a type variable stands anywhere in `t`. A bare generic class has none: its arguments are `Any`."""
    if type(t) is type or t is Any:
        return False
    return isinstance(t, TypeVar) or any(map(has_type_vars, t if type(t) is list else split(t)[1]))


def substitute(t: Any, solved: Mapping[Any, Any]) -> Any:
    """`t` with its type variables replaced. Those that are not in `solved` become `Any`."""
    if isinstance(t, TypeVar):
        return solved.get(t, Any)
    return map_arguments(t, lambda arg: substitute(arg, solved))


def variables(cls: Any) -> tuple[Any, ...]:
    """The type variables that a class is generic in, in the order of its arguments."""
    own = vars(cls)
    found = own.get("__parameters__") or own.get("__pydantic_generic_metadata__", {}).get("parameters")
    if isinstance(found, tuple) and found:
        return found
    # `class Stack(list[T])` does not list its own.
    return tuple(
        dict.fromkeys(v for base in own.get("__orig_bases__", ()) for v in getattr(base, "__parameters__", ()))
    )


def show_type(t: Any) -> str:
    """A type as users write it, without modules: `list[Document]`, `int | None`."""
    if t is None or t is NoneType:
        return "None"
    if t is ...:
        return "..."
    if type(t) is list:
        return f"[{', '.join(map(show_type, t))}]"
    origin, args = split(t)
    if origin is Union:
        return " | ".join(map(show_type, args))
    if origin is Literal:
        return f"Literal[{', '.join(repr(v) if isinstance(v, str | bytes) else str(v) for v in args)}]"
    name = str(getattr(origin, "__name__", None) or getattr(origin, "__forward_arg__", origin))
    if args:
        return f"{name}[{', '.join(map(show_type, args))}]"
    return "tuple[()]" if origin is tuple and hasattr(t, "__args__") else name
