"""Decides whether values of one type can go where another is expected, and solves type variables."""

from collections import abc
from enum import IntEnum
from itertools import islice, zip_longest
from typing import Any, Literal, Never, NewType, TypeVar, Union

from plait.annotations.forms import cached, has_type_vars, members, split, substitute, union, variables
from plait.annotations.records import (
    arguments_as,
    class_hints,
    defines,
    fields_of,
    is_subclass,
    kind_of,
    may_have,
    protocol_members,
    tuple_items,
    widen,
)
from plait.annotations.resolving import resolve


class Fit(IntEnum):
    """Whether no, some or all values of a type fit another."""

    NO = 0
    MAYBE = 1
    YES = 2


NO, MAYBE, YES = Fit.NO, Fit.MAYBE, Fit.YES

PROMOTIONS: dict[Any, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}
"""The classes that an annotation admits although they are not its subclasses."""

_Known = dict[tuple[Any, Any], Fit]
"""The structural comparisons made so far, which recursive types meet again."""


def fit(actual: Any, expected: Any) -> Fit:
    """Whether a value of type `actual` can be given where `expected` is asked for.

    A wider type into a narrower one is `MAYBE`, as is all that cannot be known. Containers are taken as covariant.
    """
    return YES if actual is expected else _resolved_fit(actual, expected)


@cached
def _resolved_fit(actual: Any, expected: Any) -> Fit:
    return _fit(resolve(actual), resolve(expected), {})


def _fit(actual: Any, expected: Any, known: _Known) -> Fit:
    if expected is Any or expected is object or actual is Never or actual == expected:
        return YES
    if isinstance(expected, TypeVar):
        return _fit(actual, widen(expected), known)
    if actual is Any or actual is object:
        return YES if object in members(expected) else MAYBE
    (origin, args), (wanted, wanted_args) = split(actual), split(expected)
    if origin is Union or (origin is Literal and len(args) > 1):
        fits = {_fit(each if origin is Union else Literal[each], expected, known) for each in args}
        return fits.pop() if len(fits) == 1 else MAYBE
    if wanted is Union and actual in wanted_args:
        return YES
    if isinstance(actual, TypeVar):
        return _fit(widen(actual), expected, known)
    if wanted is Union:
        return max(_fit(actual, each, known) for each in wanted_args)
    if isinstance(expected, NewType):
        return _fit_new_type(actual, expected, known)
    if isinstance(actual, NewType):
        return _fit(widen(actual), expected, known)
    if wanted is Literal:
        if origin is Literal:
            return YES if any(type(v) is type(args[0]) and v == args[0] for v in wanted_args) else NO
        return min(MAYBE, max(_fit(type(value), actual, known) for value in wanted_args))
    if origin is Literal:
        return _fit(type(args[0]), expected, known)
    if isinstance(origin, type) and isinstance(wanted, type):
        return _fit_classes(actual, expected, known)
    return MAYBE


def _fit_new_type(actual: Any, expected: NewType, known: _Known) -> Fit:
    def lineage(t: Any) -> list[Any]:
        return [t, *lineage(t.__supertype__)] if isinstance(t, NewType) else []

    if isinstance(actual, NewType):
        return YES if expected in lineage(actual) else MAYBE if actual in lineage(expected) else NO
    return min(MAYBE, _fit(actual, widen(expected), known))


def _fit_classes(actual: Any, expected: Any, known: _Known) -> Fit:
    origin, wanted = split(actual)[0], split(expected)[0]
    if kind_of(wanted) == "typeddict":
        if kind_of(origin) == "typeddict":
            return _once(_fit_keys, actual, expected, known)
        return min(MAYBE, _fit(dict[str, Any], actual, known) or _fit(actual, dict[str, Any], known))
    if kind_of(origin) == "typeddict":
        return _fit(dict[str, Any], expected, known)
    if is_subclass(origin, wanted):
        return _fit_arguments(actual, expected, known)
    if issubclass(origin, PROMOTIONS.get(wanted, ())):
        return YES
    if protocol_members(wanted) is not None:
        return _once(_fit_protocol, actual, expected, known)
    if is_subclass(wanted, origin) or protocol_members(origin) is not None:
        return min(MAYBE, _fit(expected, actual, known))
    # One class can be both `Sized` and `Iterable`, though neither is the other.
    traits = ["__subclasshook__" in vars(cls) for cls in (origin, wanted) if getattr(cls, "__abstractmethods__", None)]
    return MAYBE if (len(traits) == 2 and any(traits)) or Any in origin.__mro__ else NO


def _fit_arguments(actual: Any, expected: Any, known: _Known) -> Fit:
    """Compare what is in the brackets, for classes that fit."""
    wanted, wanted_args = split(expected)
    if wanted is tuple:
        return _fit_tuples(tuple_items(actual), tuple_items(expected), known)
    if not wanted_args:
        return YES
    if wanted is abc.Callable:
        origin, args = split(actual)
        takes, gives = args if origin is wanted and args else (..., Any)
        result = _fit(gives, wanted_args[1], known)
        if wanted_args[0] is ... or takes is ...:
            return result if wanted_args[0] is ... else min(result, MAYBE)
        return min(result, _fit_tuples(tuple(wanted_args[0]), tuple(takes), known))
    args = arguments_as(actual, wanted)[: len(wanted_args)]
    if wanted is abc.Generator or wanted is abc.AsyncGenerator:
        args, wanted_args = args[:1], wanted_args[:1]
    result = YES
    for given, asked, variable in zip_longest(args, wanted_args, variables(wanted)[: len(args)], fillvalue=Any):
        if type(given) is list or type(asked) is list or given is ... or asked is ...:  # A ParamSpec's.
            result = min(result, YES if given == asked else MAYBE)
        elif getattr(variable, "__contravariant__", False):
            result = min(result, YES if asked is Any else _fit(asked, given, known))
        else:
            result = min(result, _fit(given, asked, known))
    return result


def _fit_tuples(given: tuple[Any, ...], asked: tuple[Any, ...], known: _Known) -> Fit:
    if ... in asked:
        return min((_fit(item, asked[0], known) for item in given if item is not ...), default=YES)
    if ... in given:
        return min([MAYBE, *(_fit(given[0], item, known) for item in asked)])
    if len(given) != len(asked):
        return NO
    return min((_fit(a, b, known) for a, b in zip(given, asked, strict=True)), default=YES)


def _once(compare: abc.Callable[[Any, Any, _Known], Fit], actual: Any, expected: Any, known: _Known) -> Fit:
    """Compare two structures, taking them to fit if they meet again on the way."""
    pair = actual, expected
    if pair not in known:
        known[pair] = YES
        start = len(known)
        known[pair] = compare(actual, expected, known)
        if known[pair] is not YES:  # What fitted meanwhile may have done so only because this was taken to.
            for later in [each for each in islice(known, start, None) if known[each] is YES]:
                del known[later]
    return known[pair]


def _fit_keys(actual: Any, expected: Any, known: _Known) -> Fit:
    given, result = fields_of(actual) or {}, YES
    for name, asked in (fields_of(expected) or {}).items():
        if name in given:
            present = MAYBE if asked.required and not given[name].required else YES
            result = min(result, present, _fit(given[name].type, asked.type, known))
        if result is NO or (asked.required and name not in given):
            return NO
    return result


def _fit_protocol(actual: Any, expected: Any, known: _Known) -> Fit:
    """Every member must be there, and attributes must fit. The signatures of methods are not compared."""
    origin, (protocol, args) = split(actual)[0], split(expected)
    given, asked = class_hints(actual), class_hints(expected)
    result = MAYBE if any(arg is not Any for arg in args) else YES
    for name in protocol_members(protocol) or ():
        if name in given:
            result = min(result, _fit(given[name], asked.get(name, Any), known))
        elif not defines(origin, name):
            is_open = vars(origin).get("_is_protocol") or getattr(origin, "__abstractmethods__", None)
            if not (is_open or may_have(origin, name)):
                return NO
            result = min(result, MAYBE)
    return result


def bind(declared: Any, actual: Any, result: Any) -> Any:
    """`result`, with the type variables that `actual` gives to `declared`. The others become `Any`.

    For `def first(items: list[T]) -> T`, `bind(list[T], list[int], T)` is `int`.
    """
    found: dict[Any, list[Any]] = {}
    _solve(resolve(declared), resolve(actual), found)
    return substitute(resolve(result), {variable: union(types) for variable, types in found.items()})


def _solve(declared: Any, actual: Any, found: dict[Any, list[Any]]) -> None:
    if not has_type_vars(declared) or type(declared) is list:
        return
    if isinstance(declared, TypeVar):
        constraint = next((each for each in declared.__constraints__ if fit(actual, each) is YES), actual)
        found.setdefault(declared, []).append(resolve(constraint))
        return
    wanted, wanted_args = split(declared)
    for each in members(actual):
        if wanted is Union:
            # A bare variable takes only what no other alternative does: None is not the T of `T | None`.
            shaped = [arg for arg in wanted_args if not isinstance(arg, TypeVar) and fit(each, arg)]
            bare = [arg for arg in wanted_args if isinstance(arg, TypeVar)]
            for arg in shaped if any(fit(each, arg) is YES for arg in shaped) else shaped + bare:
                _solve(arg, each, found)
        elif fit(each, declared):
            for inner, given in _paired(declared, widen(each)):
                _solve(inner, given, found)


def _paired(declared: Any, actual: Any) -> abc.Iterable[tuple[Any, Any]]:
    """Each argument of `declared`, with what `actual` has in its place."""
    wanted, wanted_args = split(declared)
    origin, args = split(actual)[0], tuple[Any, ...]()
    if isinstance(origin, type) and is_subclass(origin, wanted):
        args = tuple_items(actual) if wanted is tuple else arguments_as(actual, wanted)
        if wanted is tuple and (... in args or ... in wanted_args):
            args = (union(arg for arg in args if arg is not ...),) * len(wanted_args)
        elif wanted is abc.Callable and origin is not wanted:  # type: ignore[comparison-overlap]
            args = ()
    return zip_longest(wanted_args, args[: len(wanted_args)], fillvalue=Any)
