"""Values as data for JSON: leniently for those who watch a run, and strictly for those who are owed its result."""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from plait.callbacks import Absent
from plait.errors import Interrupt

_OPENED_DEPTH = 16


def jsonable(value: Any) -> Any:
    """Any value as data for JSON. Bytes become base64, and what has no such form becomes its type's name."""
    match value:
        case Absent():
            return {"absent": value.value}
        case str() | int() | None if not isinstance(value, Enum):
            return value
        case Interrupt():
            return {name: jsonable(field) for name, field in value._asdict().items()}
        case (Interrupt(), *_):
            return list(map(jsonable, value))
    return _converted(value, {}, _OPENED_DEPTH)


def in_full(value: Any) -> Any:
    """An `enc_hook` for msgspec that raises where `jsonable` would put a type's name in place of a value."""
    simpler = _simpler(value)
    if type(simpler) is str and simpler == _type_name(value):
        raise TypeError(f"it holds a value of type {type(value).__name__}; give plain data, a dataclass or a model")
    return simpler


def _converted(value: Any, opened: dict[int, Any], depth: int) -> Any:
    """What cannot be converted whole is opened, once, so that only the part at fault is lost."""
    from msgspec import to_builtins

    if id(value) in opened:
        return _type_name(value)
    with suppress(Exception):  # such as a cycle, a tuple as a key, or a serializer that raises
        return json.loads(json.dumps(to_builtins(value, str_keys=True, enc_hook=_simpler)), parse_constant=str)
    if depth:
        opened[id(value)] = value
        if isinstance(value, list | tuple | set | frozenset | deque):
            return [_converted(each, opened, depth - 1) for each in value]
        if (parts := _parts(value)) is not None:
            keys = [_converted(key, opened, 0) for key in parts]
            return {
                key if isinstance(key, str) else json.dumps(key): _converted(each, opened, depth - 1)
                for key, each in zip(keys, parts.values(), strict=True)
            }
    return _type_name(value)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return value if isinstance(value, Mapping) else None


def _simpler(value: Any) -> Any:
    """An iterator is only named, since to read it would take its items from the run."""
    match value:
        case BaseException():
            return {"type": type(value).__name__, "message": str(value)}
        case str():
            return str.__str__(value)
        case Mapping():
            return dict(value)
        case deque():
            return list(value)
    if hasattr(type(value), "model_dump"):
        return value.model_dump(by_alias=True)
    if isinstance(value, Iterable):
        return _type_name(value)
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=_type_name)


def _type_name(value: object) -> str:
    return f"<{type(value).__name__}>"
