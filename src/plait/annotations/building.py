"""Makes a value from its fields, or a copy with some of them changed. What was given is never changed."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from functools import cached_property, partial
from types import MemberDescriptorType
from typing import Any

from plait.annotations.fields import (
    USE_A_RECORD,
    FieldError,
    FieldPath,
    alternatives,
    field_type,
    is_mapping_class,
    is_unknown,
    no_such_field,
    required_fields,
)
from plait.annotations.forms import cached, show_type, split
from plait.annotations.records import allows_extras, class_hints, fields_of, kind_of

_Maker = Callable[[dict[str, Any]], Any]
"""Makes a value from a dict of its fields, which it may keep."""


@cached
def builder(t: Any) -> Callable[[dict[FieldPath, Any]], Any]:
    """A function that makes a `t` from `{path: value}`. A field that is left out takes its default, if it has one."""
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


def _build_nested(t: Any, make: _Maker, values: dict[FieldPath, Any]) -> Any:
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
    return builder(field_type(t, (name,), writing=True))(values)


def _overlaid(whole: Any, t: Any, values: dict[FieldPath, Any]) -> Any:
    """A value that was given whole, with the fields that were given beside it."""
    changes = {}
    for name, inner in _by_field(values).items():
        old = whole.get(name) if isinstance(whole, Mapping) else getattr(whole, name, None)
        changes[name] = _build_field(t, name, inner if old is None or () in inner else {(): old, **inner})
    return updated(whole, changes) if changes else whole


def _maker(t: Any) -> _Maker:
    options = [each for each in alternatives(t) if is_unknown(each) or required_fields(each) is not None]
    if len(options) == 1:
        return _single_maker(options[0])
    # Of several, the first record that the fields suit is made, or else a mapping.
    options.sort(key=lambda each: fields_of(each) is None)
    makers = [(_single_maker(each), required_fields(each) or frozenset(), fields_of(each)) for each in options]

    def make(values: dict[str, Any]) -> Any:
        errors = []
        for each, required, fields in makers:
            if fields is None or required <= values.keys() <= fields.keys():
                try:
                    return each(values)
                except FieldError as error:
                    errors.append(error)
        remedy = "send the fields of one of its members" if options else USE_A_RECORD
        raise errors[0] if errors else FieldError(f"{show_type(t)} cannot be made from {list(values)}", remedy)

    return make


def _single_maker(t: Any) -> _Maker:
    cls, fields = split(t)[0], fields_of(t)
    if fields is None or kind_of(cls) == "typeddict":
        if is_unknown(t) or kind_of(cls) or issubclass(dict, cls):
            return lambda values: values
        return lambda values: updated(cls(), values) if issubclass(cls, MutableMapping) else cls(values)
    required = frozenset(name for name, field in fields.items() if field.required)
    known, is_open = frozenset(fields), allows_extras(cls)
    renamed = {name: field.argument for name, field in fields.items() if field.argument != name}
    late = {name for name, argument in renamed.items() if argument is None}
    construct = _model_maker(t) if kind_of(cls) == "pydantic" else None

    def make(values: dict[str, Any]) -> Any:
        if not (is_open or known.issuperset(values)):
            raise no_such_field(t, next(name for name in values if name not in known), fields)
        if not values.keys() >= required:
            missing = " or ".join(repr(name) for name in fields if name in required and name not in values)
            raise FieldError(f"{show_type(t)} got no value for {missing}", "send one, or give the field a default")
        given = {key: v for name, v in values.items() if (key := renamed.get(name, name))} if renamed else values
        made = construct(given) if construct else cls(**given)
        if late:  # The constructor does not take these.
            for name in late.intersection(values):
                object.__setattr__(made, name, values[name])
        return made

    return make


def _model_maker(model: Any) -> _Maker:
    if model.__pydantic_root_model__:
        return lambda values: _validated(model, model, **values)
    aliases = [field.validation_alias for field in model.__pydantic_fields__.values() if field.validation_alias]
    options = {"by_alias": True} if aliases else {}
    if not all(isinstance(alias, str) for alias in aliases):  # A path or a choice: such a field goes by its name.
        options["by_name"] = True
    return partial(_validated, model, model.model_validate, **options)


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
    if is_mapping_class(cls):  # A copy would share the dict inside it.
        return cls({**value, **changes})
    kind, known = kind_of(cls), _stored_fields(cls)
    for name in changes:
        if name not in known and not allows_extras(cls) and (kind or name not in getattr(value, "__dict__", ())):
            raise no_such_field(cls, name, known or getattr(value, "__dict__", ()))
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
    result = value.model_copy(update=dict(changes))
    failed = []
    for name, new in changes.items():
        try:
            _validate_field(result, name, new)
        except Exception:  # Such a rule may have met another change that was not converted yet.
            failed.append(name)
    for name in failed:
        _validate_field(result, name, changes[name])
    return result


def _validate_field(model: Any, name: str, new: Any) -> None:
    cls: Any = type(model)
    _forget_cached(model)
    if getattr(cls.__pydantic_fields__.get(name), "frozen", False):  # It can be validated only in a new model.
        vars(model)[name] = getattr(builder(cls)({(key,): each for key, each in model}), name)
    else:
        _validated(cls, cls.__pydantic_validator__.validate_assignment, model, name, new)
