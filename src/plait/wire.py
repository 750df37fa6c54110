"""JSON in and out, for the command line and the server: input as a graph's own types, and runs as plain data.

Private values stand in that data as `{"absent": "private"}`.
"""

import json
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, NewType, cast

from msgspec import to_builtins
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json

from plait.annotations import FieldError, field_type
from plait.callbacks import Absent
from plait.errors import ConcatError, PlaitError, UsageError
from plait.jsonify import in_full, jsonable
from plait.streams import concat

if TYPE_CHECKING:
    from plait.journal.store import RunInfo
    from plait.runtime.runnable import Runnable
    from plait.runtime.runs import RunDetails, Step, Stored

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "InputError",
    "OutputError",
    "Parser",
    "TooLargeError",
    "details_data",
    "info_data",
    "input_type",
    "jsonable",
    "output_type",
    "state_edit",
    "status_of",
    "step_data",
    "stored_data",
    "stored_value",
    "to_json",
]

MAX_BYTES = 16 * 2**20
"""The most JSON that is read at once."""
MAX_DEPTH = 200
"""How deep JSON may be nested. pydantic's parser holds this limit."""

_CONFIG = ConfigDict(
    strict=True, extra="forbid", val_json_bytes="base64", ser_json_bytes="base64", arbitrary_types_allowed=True
)

_COMPACT = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


class InputError(UsageError):
    """JSON is malformed, or does not fit its type. `field` is the place, such as `input.items[2].price`."""

    def __init__(self, field: str, fault: str) -> None:
        super().__init__(f"{field}: {fault}")
        self.field = field


class TooLargeError(InputError):
    """JSON is past the limit of size or of depth."""


class OutputError(PlaitError):
    """A result has no JSON form."""


class Parser:
    """Reads JSON as one type. `name` is what messages call the value; without one, its fields stand by themselves.

    Nothing is coerced or dropped: `"5"` is no `int`, and an unknown field is an error. A pydantic model keeps its own
    rules. `Parser(Any)` reads any JSON within the limits.
    """

    def __init__(self, annotation: Any, name: str = "input", *, max_bytes: int = MAX_BYTES) -> None:
        self.name, self.max_bytes = name, max_bytes
        try:
            # pydantic takes a config for a NewType, and not for a bare dataclass or TypedDict.
            self.adapter = TypeAdapter[Any](cast(Any, NewType("Value", annotation)), config=_CONFIG)
        except PydanticUserError as error:
            raise UsageError(f"{annotation!r} cannot be read from JSON: {error.message}") from None

    def parse(self, text: bytes | str) -> Any:
        """The value of some JSON text. Raises `InputError`."""
        whole = self.name or "the JSON"
        if len(text) > self.max_bytes:
            raise TooLargeError(whole, f"is larger than the limit of {self.max_bytes:,} bytes")
        try:
            text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
            return self.adapter.validate_json(text)
        except ValidationError as error:
            raise self._explain(text, error.errors(include_url=False, include_input=False)) from None
        except (UnicodeError, UsageError) as error:  # the latter from a class that checks itself, such as Media
            raise InputError(whole, str(error)) from None

    def convert(self, data: Any) -> Any:
        """The value of JSON data that has been read already."""
        return self.parse(json.dumps(data))

    def _explain(self, text: bytes | str, faults: list[ErrorDetails]) -> InputError:
        whole = self.name or "the JSON"
        if not faults[0]["loc"] and faults[0]["type"] in ("json_invalid", "string_unicode"):
            if "recursion limit" in faults[0]["msg"]:
                return TooLargeError(whole, f"is nested more than {MAX_DEPTH} deep")
            return InputError(whole, _sentence(faults[0]))
        data = from_json(text)
        placed = [(_place(data, fault), fault) for fault in faults[:100]]
        # Of the members of a union, the one that got furthest is the one that was meant.
        place = max((place for place, _ in placed), key=len)
        field = self.name + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r:.60}]" for key in place)
        said = dict.fromkeys(_sentence(fault) for where, fault in placed if where == place)
        sentence = ", or ".join([*said][:4])
        if all(fault["type"].endswith("_type") for where, fault in placed if where == place):
            sentence += _instead(reduce(getitem, place, data))
        return InputError(field.removeprefix(".") or whole, sentence)


def _place(data: Any, fault: ErrorDetails) -> list[str | int]:
    """Where a fault lies in the data. pydantic's own location also names the members of unions."""
    place: list[str | int] = []
    for depth, key in enumerate(fault["loc"], 1):
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and key in range(len(data))):
            place.append(key)
            data = data[key]  # type: ignore[index]
        elif depth == len(fault["loc"]) and fault["type"].startswith("missing"):
            place.append(key)
    return place


def _sentence(fault: ErrorDetails) -> str:
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return "there is no such field"
    text = " ".join(fault["msg"].removeprefix("Input ").removeprefix("Value error, ").split())
    return text[:1].lower() + text[1:300]


def _instead(data: Any) -> str:
    """What stands where another type belongs. Text is not quoted, since it may be long or secret."""
    kinds: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
    return f", not {kinds.get(type(data)) or json.dumps(data):.40}"


def state_edit(state_type: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """New values for some fields of a state, from JSON data, each as its field's type."""
    try:
        types = {name: field_type(state_type, (name,)) for name in fields}
    except FieldError as error:
        raise InputError("state", f"{error.message}: {error.remedy}") from None
    return {name: Parser(types[name], f"state.{name}").convert(data) for name, data in fields.items()}


def to_json(value: Any, encoder: json.JSONEncoder = _COMPACT) -> str:
    """A result as JSON: by default in ASCII and on one line, so that no text can end an event or start another.

    Where `jsonable` would put a type's name in place of a value, this raises `OutputError`.
    """
    try:
        data = value if type(value) is str else to_builtins(value, str_keys=True, enc_hook=in_full)
    except Exception as error:  # such as a cycle, a tuple as a key, or a serializer that raises
        raise OutputError(f"the output cannot be written as JSON: {error}") from error
    try:
        return encoder.encode(data)
    except ValueError:  # NaN and the infinities, which become text
        return encoder.encode(jsonable(data))


def input_type(runnable: Runnable[Any, Any]) -> Any:
    """What a runnable takes."""
    return runnable._plan().input_type


def output_type(runnable: Runnable[Any, Any]) -> Any:
    """What a runnable gives."""
    return runnable._plan().output_type


def stored_value(stored: Stored) -> Any:
    """A stored value, private or not, with its chunks joined if they can be."""
    value = stored.value
    if stored.streamed and value is not None:
        with suppress(ConcatError):
            return concat(value)
    return value


def stored_data(stored: Stored | None) -> Any:
    """A stored value as JSON data, unless it is private or has been pruned."""
    if stored is None:
        return None
    if stored.private:
        return jsonable(Absent.PRIVATE)
    return {"absent": "pruned"} if stored.pruned else jsonable(stored_value(stored))


def status_of(info: RunInfo) -> str:
    """A run's status, which is `"crashed"` if it is running with no owner."""
    return "crashed" if info.status == "running" and not info.owned else info.status


def info_data(info: RunInfo) -> dict[str, Any]:
    """How a run stands."""
    return {
        "run_id": info.run_id,
        "graph": info.graph,
        "conversation": info.conversation,
        "status": status_of(info),
        "created": info.created.isoformat(),
        "updated": info.updated.isoformat(),
    }


def step_data(step: Step, *, values: bool = True) -> dict[str, Any]:
    """One step, with its inputs, output and state if `values` is set."""
    data: dict[str, Any] = {
        "number": step.number,
        "path": list(step.path),
        "kind": step.kind,
        "name": step.name,
        "finished": step.finished.isoformat(),
        "seconds": step.seconds,
    }
    if values:
        data["inputs"] = {source: stored_data(stored) for source, stored in step.inputs.items()}
        data |= {"output": stored_data(step.output), "state": stored_data(step.state)}
    return data


def details_data(details: RunDetails) -> dict[str, Any]:
    """All that is known of a run, for its operator."""
    return info_data(details.info) | {
        "input": stored_data(details.input),
        "output": stored_data(details.output),
        "state": stored_data(details.state),
        "interrupts": [jsonable(each) for each in details.interrupts],
        "failure": details.failure and jsonable(details.failure._asdict()),
        "steps": [step_data(step) for step in details.steps],
    }
