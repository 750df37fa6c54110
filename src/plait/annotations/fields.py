"""Fields by their paths: what type one has, and how to read it."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any, Literal

from plait.annotations.fitting import Fit, fit
from plait.annotations.forms import CACHE_SIZE, members, show_type, split, substitute, union
from plait.annotations.records import allows_extras, arguments_as, class_hints, fields_of, kind_of, may_have, widen
from plait.annotations.resolving import resolve
from plait.annotations.signatures import read_signature
from plait.errors import suggest

FieldPath = tuple[str, ...]

USE_A_RECORD = "use a dataclass, a pydantic model, a TypedDict or a dict"


class FieldError(Exception):
    """A field is unknown, missing or invalid. The caller knows the edge, and turns this into a PlaitError."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}"


def no_such_field(t: Any, name: str, known: Iterable[Any]) -> FieldError:
    """The error for a misspelt field, with the nearest of the `known` names."""
    names = [each for each in known if isinstance(each, str) and not each.startswith("__")]
    return FieldError(f"{show_type(t)} has no field {name!r}", suggest(str(name), names))


def alternatives(t: Any) -> list[Any]:
    """The types that a value with fields can have, if it is declared as `t`."""
    found = [each for member in members(resolve(t)) for each in members(widen(member)) if each is not NoneType]
    return found or [NoneType]


def is_unknown(t: Any) -> bool:
    """Whether `t` says nothing about its values."""
    return t is Any or t is object


def _is_mapping(t: Any) -> bool:
    origin = split(t)[0]
    return isinstance(origin, type) and issubclass(origin, Mapping)


is_mapping_class: Callable[[Any], bool] = lru_cache(CACHE_SIZE)(_is_mapping)


def field_type(t: Any, path: FieldPath, *, writing: bool = False) -> Any:
    """The type at `path` in a `t`, or `Any` if it cannot be known. Of a union, one member must have the field."""
    for name in path:
        types, errors = [], []
        for each in alternatives(t):
            try:
                types.append(_field_type(each, name, writing))
            except FieldError as error:
                errors.append(error)
        if not types:
            raise next((error for error in errors if error.remedy != USE_A_RECORD), errors[0])
        t = union(types)
    return t


def _field_type(t: Any, name: str, writing: bool) -> Any:
    if is_unknown(t):
        return Any
    cls, fields = split(t)[0], fields_of(t)
    if fields is not None:
        fields = {key: field for key, field in fields.items() if writing or field.stored}
        if name in fields:
            return fields[name].type
        if allows_extras(cls):
            return Any
        if writing or kind_of(cls) == "typeddict":
            raise no_such_field(t, name, fields)
    elif _is_mapping(t):
        key, value, *_ = *arguments_as(t, Mapping), Any, Any
        if fit(Literal[name], key) or (isinstance(key, type) and issubclass(key, str)):
            return value
        raise FieldError(f"{show_type(t)} cannot have the key {name!r}", f"its keys are {show_type(key)}")
    elif not isinstance(cls, type) or cls.__module__ in ("builtins", "collections.abc"):
        raise FieldError(f"{show_type(t)} has no fields, so it has no {name!r}", USE_A_RECORD)
    elif writing:
        raise FieldError(f"{show_type(t)} cannot be made from fields such as {name!r}", USE_A_RECORD)
    hints = class_hints(t)
    if fields is None and name in hints:
        return hints[name]
    return _attribute_type(t, name, list(hints if fields is None else fields))


def _attribute_type(t: Any, name: str, declared: list[str]) -> Any:
    cls = split(t)[0]
    attributes = {key: value for base in reversed(cls.__mro__) for key, value in vars(base).items()}
    properties = {key: value for key, value in attributes.items() if isinstance(value, property | cached_property)}
    if found := properties.get(name):
        signature = read_signature(found.fget if isinstance(found, property) else found.func)
        return Any if signature.streams or signature.style != "function" else substitute(signature.returns, {})
    is_open = not declared and not kind_of(cls) and cls.__dictoffset__
    if name in attributes or is_open or may_have(cls, name):
        return Any
    raise no_such_field(t, name, [*declared, *(key for key in properties if not key.startswith("model_"))])


def required_fields(t: Any) -> frozenset[str] | None:
    """The fields that a `t` cannot be made without. None if it is not made from fields, or is not known."""
    found = []
    for each in alternatives(t):
        if (fields := fields_of(each)) is not None:
            found.append(frozenset(name for name, field in fields.items() if field.required))
        elif _is_mapping(each):
            found.append(frozenset())
    return frozenset.intersection(*found) if found else None


def is_dict_like(t: Any) -> Fit:
    """Whether the values of `t` are mappings."""
    return fit(t, Mapping)


def getter(path: FieldPath) -> Callable[[Any], Any]:
    """A function that reads `path`: by key from a mapping, and by attribute from anything else."""

    def get(value: Any) -> Any:
        for name in path:
            if type(value) is dict or is_mapping_class(type(value)):
                if name not in value:  # Asked first, because a defaultdict would invent it.
                    raise FieldError(f"{show_type(type(value))} has no key {name!r}", "send it, or correct the path")
                value = value[name]
            else:
                try:
                    value = getattr(value, name)
                except AttributeError as error:
                    raise no_such_field(type(value), name, class_hints(type(value))) from error
        return value

    return get
