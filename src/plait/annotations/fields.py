"""Fields by their paths: what type one has, how to read it, and how to make a value from some."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from functools import cached_property, lru_cache
from types import MemberDescriptorType, NoneType
from typing import Any, Literal

from plait.annotations.fitting import Fit, fit, subclass_has
from plait.annotations.forms import CACHE_SIZE, cached, members, show_type, split, substitute, union
from plait.annotations.records import arguments_as, class_hints, fields_of, kind_of, may_gain, widen
from plait.annotations.resolving import resolve
from plait.annotations.signatures import read_signature
from plait.errors import suggest

FieldPath = tuple[str, ...]

_RECORDS = "use a dataclass, a pydantic model, a TypedDict or a dict"


class FieldError(Exception):
    """A field is unknown, missing or invalid. The caller knows the edge, and turns this into a PlaitError."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}"


def _unknown(t: Any, name: str, known: Any) -> FieldError:
    names = [each for each in known if isinstance(each, str) and not each.startswith("__")]
    return FieldError(f"{show_type(t)} has no field {name!r}", suggest(str(name), names))


def _alternatives(t: Any) -> list[Any]:
    """The types that a value with fields can have, if it is declared as `t`."""
    found = [each for member in members(resolve(t)) for each in members(widen(member)) if each is not NoneType]
    return found or [NoneType]


def _is_unknown(t: Any) -> bool:
    return t is Any or t is object


def _is_mapping(t: Any) -> bool:
    origin = split(t)[0]
    return isinstance(origin, type) and issubclass(origin, Mapping)


def field_type(t: Any, path: FieldPath, *, writing: bool = False) -> Any:
    """The type at `path` in a `t`, or `Any` where it cannot be known. In a union, one member with the field is enough."""
    for name in path:
        types, errors = [], []
        for each in _alternatives(t):
            try:
                types.append(_field_type(each, name, writing))
            except FieldError as error:
                errors.append(error)
        if not types:
            raise next((error for error in errors if error.remedy != _RECORDS), errors[0])
        t = union(types)
    return t


def _field_type(t: Any, name: str, writing: bool) -> Any:
    if _is_unknown(t):
        return Any
    cls, fields = split(t)[0], fields_of(t)
    if fields is not None:
        fields = {key: field for key, field in fields.items() if writing or field.stored}
        if name in fields:
            return fields[name].type
        if _allows_extras(cls):
            return Any
        if writing or kind_of(cls) == "typeddict":
            raise _unknown(t, name, fields)
    elif _is_mapping(t):
        key, value, *_ = *arguments_as(t, Mapping), Any, Any
        if fit(Literal[name], key) or (fit(key, str) is Fit.YES and split(key)[0] is not Literal):
            return value
        raise FieldError(f"{show_type(t)} cannot have the key {name!r}", f"its keys are {show_type(key)}")
    elif not isinstance(cls, type) or cls.__module__ in ("builtins", "collections.abc"):
        raise FieldError(f"{show_type(t)} has no fields, so it has no {name!r}", _RECORDS)
    elif writing:
        raise FieldError(f"{show_type(t)} cannot be made from fields such as {name!r}", _RECORDS)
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
    if name in attributes or is_open or may_gain(cls, name) or subclass_has(cls, name):
        return Any
    raise _unknown(t, name, [*declared, *(key for key in properties if not key.startswith("model_"))])


def _allows_extras(cls: Any) -> bool:
    return kind_of(cls) == "pydantic" and cls.model_config.get("extra") == "allow"


def required_fields(t: Any) -> frozenset[str] | None:
    """The fields that a `t` cannot be made without. None if it is not made from fields, or is not known."""
    found = []
    for each in _alternatives(t):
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
            if type(value) is dict or _is_mapping_class(type(value)):
                if name not in value:  # Asked first, because a defaultdict would invent it.
                    raise FieldError(f"{show_type(type(value))} has no key {name!r}", _GIVE_IT)
                value = value[name]
            else:
                try:
                    value = getattr(value, name)
                except AttributeError as error:
                    raise _unknown(type(value), name, class_hints(type(value))) from error
        return value

    return get


_GIVE_IT = "have the source give it, or correct the path"
_is_mapping_class = lru_cache(CACHE_SIZE)(_is_mapping)


def builder(t: Any) -> Callable[[dict[FieldPath, Any]], Any]:
    """A function that makes a `t` from `{path: value}`. Fields that are left out take their defaults."""
    return _builder(t)


@cached
def _builder(t: Any) -> Callable[[dict[FieldPath, Any]], Any]:
    make = _maker(t)

    def build(values: dict[FieldPath, Any]) -> Any:
        try:
            flat = {name: value for (name,), value in values.items()}
        except ValueError:
            pass
        else:
            return make(flat)
        return _build_nested(t, make, values)

    return build


def _build_nested(t: Any, make: Callable[[dict[str, Any]], Any], values: dict[FieldPath, Any]) -> Any:
    if () in values:
        return _overlaid(values[()], t, values)
    return make({name: _build_field(t, name, inner) for name, inner in _by_field(values).items()})


def _by_field(values: dict[FieldPath, Any]) -> dict[str, dict[FieldPath, Any]]:
    groups: dict[str, dict[FieldPath, Any]] = {}
    for path, value in values.items():
        if path:
            groups.setdefault(path[0], {})[path[1:]] = value
    return groups


def _build_field(t: Any, name: str, values: dict[FieldPath, Any]) -> Any:
    if len(values) == 1 and () in values:
        return values[()]
    return _builder(field_type(t, (name,), writing=True))(values)


def _overlaid(whole: Any, t: Any, values: dict[FieldPath, Any]) -> Any:
    """A value that was given whole, with the fields that were given beside it."""
    changes = {}
    for name, inner in _by_field(values).items():
        old = whole.get(name) if isinstance(whole, Mapping) else getattr(whole, name, None)
        changes[name] = _build_field(t, name, inner if old is None or () in inner else {(): old, **inner})
    return updated(whole, changes) if changes else whole


def _maker(t: Any) -> Callable[[dict[str, Any]], Any]:
    """A function that makes a `t` from a dict of its fields, which it may keep."""
    options = [each for each in _alternatives(t) if _is_unknown(each) or required_fields(each) is not None]
    if len(options) == 1:
        return _single_maker(options[0])
    # Of several, the first record that the fields suit is made, or else a mapping.
    makers = [_single_maker(each) for each in sorted(options, key=lambda each: fields_of(each) is None)]
    shapes = [
        (required_fields(each) or set(), fields_of(each))
        for each in sorted(options, key=lambda each: fields_of(each) is None)
    ]

    def make(values: dict[str, Any]) -> Any:
        errors = []
        for each, (required, fields) in zip(makers, shapes, strict=True):
            if fields is None or required <= values.keys() <= fields.keys():
                try:
                    return each(values)
                except FieldError as error:
                    errors.append(error)
        remedy = "give the fields of one of its members" if options else _RECORDS
        raise errors[0] if errors else FieldError(f"{show_type(t)} cannot be made from {list(values)}", remedy)

    return make


def _single_maker(t: Any) -> Callable[[dict[str, Any]], Any]:
    cls, fields = split(t)[0], fields_of(t)
    if fields is None or kind_of(cls) == "typeddict":
        if _is_unknown(t) or kind_of(cls) or issubclass(dict, cls):
            return lambda values: values
        return lambda values: updated(cls(), values) if issubclass(cls, MutableMapping) else cls(values)
    required = frozenset(name for name, field in fields.items() if field.required)
    arguments = {name: field.argument for name, field in fields.items()}
    is_plain, is_model = all(name == each for name, each in arguments.items()), kind_of(cls) == "pydantic"
    known, is_open = frozenset(fields), _allows_extras(cls)

    def make(values: dict[str, Any]) -> Any:
        if not (is_open or known.issuperset(values)):
            raise _unknown(t, next(name for name in values if name not in known), fields)
        if not values.keys() >= required:
            missing = " or ".join(repr(name) for name in fields if name in required and name not in values)
            raise FieldError(f"{show_type(t)} got no value for {missing}", "send one, or give the field a default")
        given = values if is_plain else {key: v for name, v in values.items() if (key := arguments.get(name, name))}
        if is_model:
            return _validated(t, t.model_validate, given, **names)
        made = cls(**given)
        if not is_plain:
            for name in values.keys() & {name for name, each in arguments.items() if each is None}:
                object.__setattr__(made, name, values[name])
        return made

    # A field whose alias is a path or a choice can only be given by its name.
    by_name = is_model and any(not isinstance(f.validation_alias, str | None) for f in cls.model_fields.values())
    names = {"by_alias": True, "by_name": True} if by_name else {} if is_plain else {"by_alias": True}
    return make


def _validated(model: Any, validate: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return validate(*args, **options)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        # Only the field and the kind of fault: pydantic's own messages, and deeper places, can quote the value.
        faults = dict.fromkeys(
            f"{repr(each['loc'][0]) if each['loc'] else 'the whole'} ({each['type']})" for each in error.errors()
        )
    raise FieldError(f"{show_type(model)} refused {', '.join(faults)}", "send values that the model accepts")


def updated(value: Any, changes: Mapping[str, Any]) -> Any:
    """A shallow copy of `value`, of the same class, with these fields replaced. Only a mapping can gain fields."""
    cls: Any = type(value)
    if cls is dict:
        return {**value, **changes}
    if isinstance(value, dict):
        result = copy(value)
        for name, new in changes.items():  # Not update(), which a Counter takes as adding.
            result[name] = new
        return result
    if _is_mapping_class(cls):  # A copy would share the dict inside it.
        return cls({**value, **changes})
    kind, known = kind_of(cls), _stored_fields(cls)
    for name in changes:
        if name not in known and not _allows_extras(cls) and (kind or name not in getattr(value, "__dict__", ())):
            raise _unknown(cls, name, known or getattr(value, "__dict__", ()))
    if kind == "pydantic":
        return _updated_model(value, changes)
    if kind == "namedtuple":
        return value._replace(**changes)
    if kind == "struct":
        return value.__replace__(**changes)
    result = copy(value)
    _forget_cached(result)
    for name, new in changes.items():
        object.__setattr__(result, name, new)
    return result


@cached
def _stored_fields(cls: type) -> list[str]:
    if (fields := fields_of(cls)) is not None:
        return [name for name, field in fields.items() if field.stored]
    slots = [key for base in cls.__mro__ for key, each in vars(base).items() if type(each) is MemberDescriptorType]
    return [*class_hints(cls), *slots]


@cached
def _cached_properties(cls: type) -> list[str]:
    return [key for base in cls.__mro__ for key, each in vars(base).items() if isinstance(each, cached_property)]


def _forget_cached(value: Any) -> None:
    """What was worked out from the old fields is wrong for the new ones."""
    for name in _cached_properties(type(value)):
        vars(value).pop(name, None)


def _updated_model(value: Any, changes: Mapping[str, Any]) -> Any:
    # All changes are in place before any is validated, so that a rule across fields never sees half of them.
    cls, result = type(value), value.model_copy(update=changes)
    _forget_cached(result)
    for name, new in changes.items():
        if getattr(cls.__pydantic_fields__.get(name), "frozen", False):  # It can be validated only in a new model.
            vars(result)[name] = getattr(builder(cls)({(key,): each for key, each in result}), name)
        else:
            _validated(cls, cls.__pydantic_validator__.validate_assignment, result, name, new)
    return result
