"""What `Runnable.events` yields. Match on the classes, or send them on with `to_json`."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, ClassVar

from plait.callbacks import Absent
from plait.errors import Interrupt, Path

__all__ = [
    "Answered",
    "Chunk",
    "Discarded",
    "Emitted",
    "Event",
    "NodeEnd",
    "NodeError",
    "NodeStart",
    "Pause",
    "Result",
    "jsonable",
]

_OPENED_DEPTH = 16


@dataclass(slots=True)
class Event:
    """Something that happened at `path`, in a node of this `kind`."""

    type: ClassVar[str]
    run_id: str
    path: Path
    kind: str
    visit: int
    """Tells apart the nodes that run under one path: in several laps, or side by side in a `ctx.map`."""

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON-able data, with its class under `"type"`."""
        return {"type": self.type} | {field.name: jsonable(getattr(self, field.name)) for field in fields(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())


@dataclass(slots=True)
class NodeStart(Event):
    """An attempt at a node, or a call of a graph, has begun."""

    type = "start"
    attempt: int
    input: Any


@dataclass(slots=True)
class NodeEnd(Event):
    """It has finished, its stream included, or has paused or been set aside: then `output` is an `Absent`."""

    type = "end"
    attempt: int
    output: Any


@dataclass(slots=True)
class NodeError(Event):
    """It has failed or been cancelled."""

    type = "error"
    attempt: int
    error: BaseException


@dataclass(slots=True)
class Answered(Event):
    """Middleware gave the output in the node's place."""

    type = "answered"
    output: Any


@dataclass(slots=True)
class Chunk(Event):
    """A piece of a node's streamed output, as its middleware leaves it."""

    type = "chunk"
    chunk: Any


@dataclass(slots=True)
class Discarded(Event):
    """The chunks of this visit so far, and of all that it called, are void, and another attempt follows."""

    type = "discarded"
    attempt: int


@dataclass(slots=True)
class Emitted(Event):
    """A node called `ctx.emit`."""

    type = "emitted"
    value: Any


@dataclass(slots=True)
class Pause(Event):
    """The last event of a run that pauses. The stream then raises `Paused`."""

    type = "pause"
    interrupts: tuple[Interrupt, ...]


@dataclass(slots=True)
class Result(Event):
    """The last event of a run that finishes. The output is `Absent.PRIVATE` if it is a private node's."""

    type = "result"
    output: Any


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
