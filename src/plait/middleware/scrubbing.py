"""Redacting the text in a value of any shape: whole, or chunk by chunk along the seams where `concat` would join it."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from inspect import ismemberdescriptor
from itertools import zip_longest
from types import FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import Struct, structs

from plait.errors import ConcatError, UsageError
from plait.messages import Message, Part, Reasoning, ToolCall
from plait.middleware.scanning import Rule, Scanner
from plait.streams import concat

_NOTHING = object()


class Scrubber:
    """Gives a whole value without its matches. It changes nothing in place, and copies only what has a match."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules

    def __call__(self, value: Any) -> Any:
        try:
            return self._clean(value)
        except RecursionError:
            raise UsageError("redact cannot read a value that contains itself, or is nested so deeply") from None

    def _clean(self, value: Any) -> Any:
        match value:
            case None | int() | float() | bytes() | Enum():
                return value
            case str():
                clean = value
                for rule in self.rules:
                    clean = rule.replace(clean)
                return value if clean == value else clean
            case Message():
                parts = self._parts(value)
                return value if parts == value.parts else replace(value, parts=parts)
            case Mapping():
                keys, values = self._each(value.keys()), self._each(value.values())
                return dict(zip(keys or value, values or value.values(), strict=True)) if keys or values else value
            case list() | tuple() | set() | frozenset() | deque():
                items = self._each(value)
                return value if items is None else getattr(value, "_make", type(value))(items)
        return self._record(value)

    def _each(self, values: Any) -> list[Any] | None:
        """None if nothing has changed."""
        clean = [self._clean(each) for each in values]
        return clean if any(new is not old for new, old in zip(clean, values, strict=True)) else None

    def _record(self, value: Any) -> Any:
        is_model = hasattr(type(value), "model_copy")
        old = dict(value) if is_model else _attributes(value)
        changes = {name: new for name, field in old.items() if (new := self._clean(field)) is not field}
        if not changes:
            return value
        if is_model:
            return value.model_copy(update=changes)
        if isinstance(value, Struct):
            return structs.replace(value, **changes)
        value = copy(value)
        for name, new in changes.items():
            object.__setattr__(value, name, new)
        return value

    def _parts(self, message: Message) -> tuple[Part, ...]:
        parts = [self.part(part) for part in message.parts]
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) > 1 and (whole := self(message.text)) != "".join(texts):  # a match spans several parts
            first = parts.index(texts[0])
            parts = [*parts[:first], whole, *(part for part in parts[first:] if not isinstance(part, str))]
        return tuple(parts)

    def part(self, part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, arguments=self(self._in_json(part.arguments)))
        if isinstance(part, Reasoning) and (text := self(part.text)) is not part.text:
            return replace(part, text=text, signature="")  # its provider would refuse it under the old signature
        return self(part) if isinstance(part, str) else part

    def _in_json(self, text: str) -> str:
        """An escape in the JSON text must not hide a match."""
        with suppress(ValueError):
            data = json.loads(text)
            if (clean := self(data)) is not data:
                return json.dumps(clean, ensure_ascii=False)
        return text


def _attributes(value: Any) -> dict[str, Any]:
    """The fields of a record, or the public attributes of any other object but a class, a function or a module."""
    if isinstance(value, type | FunctionType | MethodType | ModuleType):
        return {}
    if (declared := getattr(type(value), "__struct_fields__", None)) is None and is_dataclass(value):
        declared = [field.name for field in fields(value)]
    if declared is None:
        slots = [name for cls in type(value).__mro__ for name, each in vars(cls).items() if ismemberdescriptor(each)]
        declared = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("_")]
    return {name: getattr(value, name, None) for name in declared}


class Sieve:
    """One stream. `feed` gives the chunks that are safe so far, and `flush` the rest."""

    def __init__(self, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._text: Scanner | None = None
        self._fields: dict[Any, Sieve] = {}
        self._drafts: dict[tuple[str | None, str | None], _Draft] = {}
        """The messages that may still grow. The latest is last."""
        self._unknown: list[Any] = []
        """Chunks that a rule of the user's will join, in a way that cannot be foreseen."""

    def feed(self, chunk: Any) -> list[Any]:
        if isinstance(chunk, str) and not isinstance(chunk, Enum):
            self._text = self._text or Scanner(self._scrub.rules)
            return [text] if (text := self._text.feed(chunk)) else []
        if isinstance(chunk, Message):
            return self._feed_message(chunk)
        if isinstance(chunk, dict):
            for key in chunk.keys() - self._fields.keys():
                self._fields[key] = Sieve(self._scrub)
            return self._rows({key: self._fields[key].feed(part) for key, part in chunk.items()}) if chunk else [chunk]
        if self._unknown or (not isinstance(chunk, list | bytes) and _can_be_joined(chunk)):
            self._unknown.append(chunk)
            return []
        return [self._scrub(chunk)]

    def flush(self) -> list[Any]:
        rest: list[Any] = [self._text.feed("", last=True)] if self._text else []
        rest += [draft.finish() for draft in self._drafts.values()]
        rest += self._rows({key: sieve.flush() for key, sieve in self._fields.items()})
        return [*rest, self._scrub(concat(self._unknown))] if self._unknown else rest

    def _rows(self, columns: dict[Any, list[Any]]) -> list[dict[Any, Any]]:
        return [
            {self._scrub(key): part for key, part in zip(columns, row, strict=True) if part is not _NOTHING}
            for row in zip_longest(*columns.values(), fillvalue=_NOTHING)
        ]

    def _feed_message(self, chunk: Message) -> list[Message]:
        drafts, safe = self._drafts, []
        latest = next(reversed(drafts), (None, None))
        key = chunk.id or latest[0], chunk.call_id  # a chunk with no id belongs with the one before it
        if key != latest and latest in drafts:
            if latest == (None, chunk.call_id):
                drafts[key] = drafts.pop(latest)
            elif drafts[latest].finish_reason:
                safe.append(drafts.pop(latest).finish())
        draft = drafts[key] = drafts.pop(key) if key in drafts else _Draft(self._scrub)
        return [*safe, *draft.feed(chunk)]


class _Draft:
    """One message. Its text and reasoning go on as they are decided, and its tool calls whole, at its end."""

    finish_reason = None

    def __init__(self, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._text, self._thought = Scanner(scrub.rules), Scanner(scrub.rules)
        self._thinking: Reasoning | None = None
        self._calls: list[Part] = []

    def feed(self, chunk: Message) -> list[Message]:
        self._latest, self.finish_reason = chunk, chunk.finish_reason or self.finish_reason
        parts: list[Part] = []
        for part in chunk.parts:
            if isinstance(part, Reasoning):
                parts += self._reason(part)
                continue
            parts += self._end_thought()
            if isinstance(part, ToolCall):
                self._calls.append(part)
            elif safe := self._text.feed(part) if isinstance(part, str) else part:
                parts.append(safe)
        says_more = chunk.usage or chunk.name or chunk.is_error
        return [replace(chunk, parts=tuple(parts), finish_reason=None)] if parts or says_more else []

    def finish(self) -> Message:
        last = replace(self._latest, usage=None, finish_reason=self.finish_reason)
        calls = concat([replace(last, parts=tuple(self._calls)), replace(last, parts=())]).parts
        text = self._text.feed("", last=True)
        return replace(last, parts=(*self._end_thought(), *([text] if text else ()), *map(self._scrub.part, calls)))

    def _reason(self, part: Reasoning) -> list[Part]:
        thought, text = self._thought, self._thought.feed(part.text, last=bool(part.signature))
        self._thinking = None if part.signature else part
        if part.signature:
            self._thought = Scanner(self._scrub.rules)
        signature = "" if thought.has_replaced else part.signature
        return [replace(part, text=text, signature=signature)] if text or signature else []

    def _end_thought(self) -> list[Part]:
        thinking, self._thinking = self._thinking, None
        text = self._thought.feed("", last=True) if thinking else ""
        return [replace(thinking, text=text)] if thinking and text else []


def _can_be_joined(chunk: Any) -> bool:
    try:
        concat([chunk, chunk])
    except ConcatError:
        return False
    return True
