"""What `Runnable.events` yields. Match on the classes, or send them on with `to_json`."""

import json
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from plait.errors import Interrupt, Path
from plait.jsonify import jsonable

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
