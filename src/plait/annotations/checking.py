"""Checks a value against a type as it passes an edge, at a cost that does not grow with the value's length."""

from collections import abc, deque
from itertools import islice
from typing import Any, Literal, Union

from plait.annotations.fitting import PROMOTIONS
from plait.annotations.forms import cached, members, show_type, split
from plait.annotations.records import defines, fields_of, kind_of, protocol_members, widen
from plait.annotations.resolving import resolve

Check = abc.Callable[[Any], str | None]

_ENDS = 3
"""How many items are checked at each end of a container."""

_DEPTH = 4
"""How many TypedDicts inside each other are looked into, so that a recursive type or a circular value has an end."""

_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
"""Only these are looked into: reading anything else may use it up, or run the user's code."""


def checker(t: Any, *, partial: bool = False) -> Check | None:
    """A function that gives None for a value that fits `t`, and otherwise says what it is, without its content.

    There is no function if everything fits. With `partial`, which is for chunks, a TypedDict may lack required keys.
    """
    return _checker(t, partial, 0)


@cached
def _checker(t: Any, partial: bool, depth: int) -> Check | None:
    t = widen(resolve(t))
    origin, args = split(t)
    if origin is Literal:
        return _one_of(args)
    if origin is Union:
        checks = [_checker(each, partial, depth) for each in args]
        return None if None in checks else _any_of(t, [check for check in checks if check])
    if t is Any or t is object or not isinstance(origin, type):
        return None
    if kind_of(origin) == "typeddict":
        return _instance(dict) if depth == _DEPTH else _keys(t, partial, depth + 1)
    if (names := protocol_members(origin)) is not None:
        return _attributes(sorted(names))
    if origin is type and args:
        return _subclass(args[0])
    if origin is tuple and t is not tuple and ... not in args:
        return _fixed_tuple([_checker(each, partial, depth) for each in args])
    if (
        args
        and origin.__module__ in ("builtins", "collections", "collections.abc")
        and issubclass(origin, abc.Iterable)
    ):
        item = _checker(args[0], partial, depth)
        entry = _checker(args[1], partial, depth) if issubclass(origin, abc.Mapping) and args[1:] else None
        if item or entry:
            return _items(origin, item, entry)
    return _instance(PROMOTIONS.get(origin, origin))


def _name(value: Any) -> str:
    return show_type(type(value))


def _instance(classes: type | tuple[type, ...]) -> Check:
    return lambda value: None if isinstance(value, classes) else _name(value)


def _subclass(t: Any) -> Check:
    bases = tuple(split(each)[0] for each in members(widen(t)))
    if not all(type(base) is type for base in bases):  # Other metaclasses may refuse the question.
        return _instance(type)
    bases += tuple(cls for base in bases for cls in PROMOTIONS.get(base, ()))

    def check(value: Any) -> str | None:
        if not isinstance(value, type):
            return _name(value)
        return None if issubclass(value, bases) else f"type[{value.__name__}]"

    return check


def _one_of(options: tuple[Any, ...]) -> Check:
    def check(value: Any) -> str | None:
        alike = [o for o in options if isinstance(value, type(o)) and (type(o) is bool) == (type(value) is bool)]
        if not alike:
            return _name(value)
        return None if value in alike else f"another {_name(value)}"

    return check


def _any_of(t: Any, checks: list[Check]) -> Check:
    if all(type(each) is type for each in members(t)):
        return _instance(tuple(cls for each in members(t) for cls in PROMOTIONS.get(each, (each,))))

    def check(value: Any) -> str | None:
        closest = ""
        for each in checks:
            if (found := each(value)) is None:
                return None
            closest = max(closest, found, key=len)
        return closest

    return check


def _attributes(names: list[str]) -> Check:
    def check(value: Any) -> str | None:
        for name in names:
            if not (defines(type(value), name) or hasattr(value, name)):
                return f"{_name(value)} without the attribute {name!r}"
        return None

    return check


def _keys(t: Any, partial: bool, depth: int) -> Check:
    fields = (fields_of(t) or {}).items()
    keys = [(name, field.required and not partial, _checker(field.type, partial, depth)) for name, field in fields]

    def check(value: Any) -> str | None:
        if not isinstance(value, dict):
            return _name(value)
        for name, required, inner in keys:
            if name in value:
                if inner and (found := inner(value[name])):
                    return f"dict whose {name!r} is {found}"
            elif required:
                return f"dict without the key {name!r}"
        return None

    return check


def _fixed_tuple(checks: list[Check | None]) -> Check:
    def check(value: Any) -> str | None:
        if not isinstance(value, tuple):
            return _name(value)
        if len(value) != len(checks):
            return f"tuple of length {len(value)}"
        for index, inner in enumerate(checks):
            if inner and (found := inner(value[index])):
                return f"tuple whose item {index} is {found}"
        return None

    return check


def _items(origin: type, item: Check | None, entry: Check | None) -> Check:
    def check(value: Any) -> str | None:
        if not isinstance(value, origin):
            return _name(value)
        if isinstance(value, _CONTAINERS):
            mapping = value if entry and isinstance(value, dict) else None
            for each in value if len(value) <= 2 * _ENDS else _ends(value):
                if item and (found := item(each)):
                    return f"{_name(value)}[{found}{', ...' if isinstance(value, dict | tuple) else ''}]"
                if mapping and entry and (found := entry(mapping[each])):
                    return f"{_name(value)}[{_name(each)}, {found}]"
        return None

    return check


def _ends(value: Any) -> abc.Iterable[Any]:
    if type(value) is list:
        return value[:_ENDS] + value[-_ENDS:]
    if isinstance(value, set | frozenset):
        return islice(value, 2 * _ENDS)
    return *islice(value, _ENDS), *islice(reversed(value), _ENDS)
