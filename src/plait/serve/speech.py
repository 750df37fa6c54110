"""Which parts of a conversation with a model are a client's to write and to read."""

from dataclasses import replace
from typing import Any

from plait.messages import Message, ProviderPart, Reasoning, ToolCall
from plait.wire import InputError

NOTHING: Any = object()


def check_said(given: Any, *, to_agent: bool) -> None:
    """A model trusts instructions and tools' results, so a client must not be able to write them."""
    said = given if isinstance(given, list) else [given]
    if to_agent and not any(each.strip() if isinstance(each, str) else each.parts for each in said):
        raise InputError("input", "should not be empty")
    for index, each in enumerate(said):
        if isinstance(each, Message) and (each.role in ("system", "tool") or each.tool_calls):
            field = "input" if each is given else f"input[{index}]"
            raise InputError(field, "should be no system message, tool call or tool result")


def heard(output: Any) -> Any:
    """An output without a model's reasoning, which may quote its instructions or what its tools found."""
    return _without(output, (Reasoning, ProviderPart)) if isinstance(output, Message) else output


def heard_chunk(chunk: Any) -> Any:
    """The same for a chunk, which also loses the tool calls on the way to an answer. It may leave `NOTHING`."""
    if not isinstance(chunk, Message):
        return chunk
    rest = _without(chunk, (Reasoning, ProviderPart, ToolCall))
    return NOTHING if chunk.parts and not rest.parts else rest


def _without(message: Message, kinds: tuple[type, ...]) -> Message:
    parts = tuple(part for part in message.parts if not isinstance(part, kinds))
    return message if len(parts) == len(message.parts) else replace(message, parts=parts)
