"""The message itself. Stores keep it field by field, so a field is never renamed or removed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, get_args

from plait.errors import UsageError, suggest
from plait.messages.parts import Media, Part, ProviderPart, Reasoning, ToolCall

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "tool_calls", "length", "filtered", "cancelled", "error"]
"""Why a reply ended. After any but the first two, it is incomplete."""
Content = Part | Sequence[Part]


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens spent. `input_tokens` includes those read from and written to a cache, and `output_tokens` reasoning.

    Add them with `+`, or with `sum(usages, Usage())`.
    """

    __plait_stored__ = "plait.Usage"

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage | None) -> Usage:
        if other is None:
            return self
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


@dataclass(frozen=True, slots=True, repr=False)
class Message:
    """A whole message, or a chunk of one. Make one with `Message.user`, `.system`, `.assistant` or `.tool`.

    `parts` holds its text, media, reasoning and tool calls in order. A model's reply has an `id`, which all of its
    chunks carry and which `==` ignores. `call_id`, `name` and `is_error` describe a tool's result.
    """

    __plait_stored__ = "plait.Message"
    __pydantic_config__ = {"extra": "forbid", "val_json_bytes": "base64", "ser_json_bytes": "base64"}  # noqa: RUF012

    role: Role
    parts: tuple[Part, ...] = ()
    id: str | None = field(default=None, compare=False)
    usage: Usage | None = None
    finish_reason: FinishReason | None = None
    call_id: str | None = None
    name: str | None = None
    is_error: bool = False

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise UsageError(f"{self.role!r} is not a role; {suggest(str(self.role), _ROLES)}")
        object.__setattr__(self, "parts", _parts(self.parts))

    @staticmethod
    def system(content: Content) -> Message:
        """Instructions for the model."""
        return _make("system", _parts(content))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """In JSON, `parts` may be called `content`, and may be plain text."""
        schema = handler(source)
        parts = handler.resolve_ref_schema(schema)["schema"]["fields"][1]
        if "validation_alias" not in parts:
            parts["validation_alias"] = [["parts"], ["content"]]
            parts["schema"]["schema"] = {"type": "union", "choices": [parts["schema"]["schema"], {"type": "str"}]}
        return schema

    @staticmethod
    def user(content: Content) -> Message:
        """What a person says: text, or text and `Media` in a list."""
        return _make("user", _parts(content))

    @staticmethod
    def assistant(
        content: Content = "",
        tool_calls: Sequence[ToolCall] = (),
        *,
        id: str | None = None,
        usage: Usage | None = None,
        finish_reason: FinishReason | None = None,
    ) -> Message:
        """A model's reply, or a chunk of it."""
        parts = _parts(content) + _parts(tool_calls) if tool_calls else _parts(content)
        return _make("assistant", parts, id, usage, finish_reason)

    @staticmethod
    def tool(
        call_id: str, content: Content, is_error: bool = False, *, name: str | None = None, id: str | None = None
    ) -> Message:
        """The result of the call `call_id` to the tool `name`: text, or text and `Media` in a list."""
        return _make("tool", _parts(content), id, None, None, call_id, name, is_error)

    @property
    def text(self) -> str:
        """All of its text, without the reasoning."""
        parts = self.parts
        if len(parts) == 1 and isinstance(only := parts[0], str):
            return only
        return "".join([part for part in parts if isinstance(part, str)])

    @property
    def reasoning(self) -> str:
        """The text of its reasoning."""
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    @property
    def is_incomplete(self) -> bool:
        """Whether a limit, a filter, a failure or a cancel cut it off."""
        return self.finish_reason not in (None, "stop", "tool_calls")

    def as_incomplete(self, reason: Literal["length", "filtered", "cancelled", "error"] = "cancelled") -> Message:
        """A copy that is marked as cut off and is safe to keep in a history: it has no tool calls to run or answer."""
        parts = tuple([part for part in self.parts if not isinstance(part, ToolCall)])
        return _make(self.role, parts, self.id, self.usage, reason, self.call_id, self.name, self.is_error)

    def with_id(self, id: str) -> Message:
        """A copy that has this id."""
        return _make(self.role, self.parts, id, self.usage, self.finish_reason, self.call_id, self.name, self.is_error)

    def __repr__(self) -> str:
        shown = [repr(self.parts[0] if len(self.parts) == 1 else list(self.parts))]
        if self.role == "tool":
            shown.insert(0, repr(self.call_id))
        for name in ("name", "is_error", "usage", "finish_reason"):
            if value := getattr(self, name):
                shown.append(f"{name}={value!r}")
        return f"Message.{self.role}({', '.join(shown)})"


_ROLES = get_args(Role)
_PART_TYPES = (str, ToolCall, Reasoning, Media, ProviderPart)


def _parts(content: Any) -> tuple[Part, ...]:
    if type(content) is str:
        return (content,) if content else ()
    parts = tuple(content) if isinstance(content, (list, tuple)) else (content,)
    for part in parts:
        if not isinstance(part, _PART_TYPES):
            raise UsageError(
                f"a message holds text, Media, Reasoning and ToolCall, not {type(part).__name__}: convert it to text"
            )
    return parts


class _Draft:
    """A `Message`'s layout without its frozenness."""

    __slots__ = Message.__slots__


def _make(
    role: Role,
    parts: tuple[Part, ...],
    id: str | None = None,
    usage: Usage | None = None,
    finish_reason: FinishReason | None = None,
    call_id: str | None = None,
    name: str | None = None,
    is_error: bool = False,
) -> Message:
    # Every token of every stream is a message. Filling a draft and then freezing it costs a quarter of what a frozen
    # dataclass's __init__ does, which makes a call for each field.
    draft: Any = _Draft()
    draft.role = role
    draft.parts = parts
    draft.id = id
    draft.usage = usage
    draft.finish_reason = finish_reason
    draft.call_id = call_id
    draft.name = name
    draft.is_error = is_error
    draft.__class__ = Message
    return draft  # type: ignore[no-any-return]


def new_message_id() -> str:
    """An id that no other message has, in this process or another."""
    return f"{_id_prefix}{next(_id_counter):x}"


def _draw_id_prefix() -> None:
    global _id_prefix
    _id_prefix = os.urandom(9).hex()


_id_prefix = ""
_id_counter = count()
_draw_id_prefix()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_draw_id_prefix)
