"""What a model is told about a call: a tool's value or its failure, as a tool message."""

from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from plait.errors import NodeRunError, PlaitError
from plait.messages import Media, Message, ToolCall


class ToolError(PlaitError):
    """Raise it in a tool to tell the model what went wrong. Of any other exception, the model sees only the name."""


class ToolTimeoutError(ToolError, TimeoutError):
    """The tool did not finish within its `timeout`."""


def result(call: ToolCall, value: Any, end: str = "") -> Message:
    """Text and media stay as they are. Anything else becomes JSON, followed by `end`."""
    if type(value) is str or type(value) is int:
        return Message.tool(call.id, value if type(value) is str else f"{value}{end}", name=call.name)
    if isinstance(value, Message):
        parts = tuple(part for part in value.parts if isinstance(part, str | Media))
        return Message("tool", parts, None, value.usage, None, call.id, call.name, value.is_error)
    if isinstance(value, (list, tuple)) and any(isinstance(each, Media) for each in value):
        return Message.tool(call.id, [_part(each, "\n") for each in value], name=call.name)
    return Message.tool(call.id, _part(value, end), name=call.name)


def _part(value: Any, end: str) -> str | Media:
    if isinstance(value, (str, Media)):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # The tool has done its work by now, so an odd value must not turn that into a failure.
    return to_json(value, bytes_mode="base64", fallback=str).decode() + end


def refusal(call: ToolCall, text: str) -> Message:
    return Message.tool(call.id, text, True, name=call.name)


def failure(call: ToolCall, error: BaseException) -> Message:
    """An exception's text may hold a secret, so only a `ToolError`'s is passed on."""
    while isinstance(error, NodeRunError) and error.__cause__ is not None:
        error = error.__cause__
    text = str(error) if isinstance(error, ToolError) else ""
    return refusal(call, text or f"{call.name} failed with {type(error).__name__}.")


def cut(message: Message, limit: int) -> Message:
    """The message with its first `limit` characters of text, and all of its media."""
    text = message.text
    kept = f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
    return replace(message, parts=(kept, *(part for part in message.parts if not isinstance(part, str))))
