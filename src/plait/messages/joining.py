"""Joining chunks into a message, in time that is linear in their size."""

from dataclasses import replace

from plait.errors import ConcatError
from plait.messages.message import Message
from plait.messages.parts import Part, Reasoning, ToolCall


def join_chunks(chunks: list[Message]) -> Message:
    """The message that the chunks make up. If they are of several messages, as an agent's are, the last one."""
    chunks = _of_last_message(chunks)
    first = chunks[0]
    parts = _Parts()
    id = usage = finish_reason = name = None
    is_error = False
    for chunk in chunks:
        if chunk.role != first.role:
            raise ConcatError(
                f"cannot join a {first.role} message and a {chunk.role} message into one: yield lists of messages"
            )
        for part in chunk.parts:
            parts.add(part)
        if chunk.usage is not None:
            usage = chunk.usage + usage
        id = chunk.id or id
        finish_reason = chunk.finish_reason or finish_reason
        name = chunk.name or name
        is_error = chunk.is_error or is_error
    return Message(first.role, parts.joined(id), id, usage, finish_reason, first.call_id, name, is_error)


def _of_last_message(chunks: list[Message]) -> list[Message]:
    """A chunk with no id belongs with the one before it, so that a node can add to a model's reply."""
    messages: dict[tuple[str | None, str | None], list[Message]] = {}
    id = next((chunk.id for chunk in chunks if chunk.id), None)
    for chunk in chunks:
        id = chunk.id or id
        last = messages.setdefault((id, chunk.call_id), [])
        last.append(chunk)
    return last


class _Thought:
    """Reasoning that is being written. Its signature ends it."""

    def __init__(self, first: Reasoning) -> None:
        self.first = first
        self.texts = [first.text]
        self.signature = first.signature

    def joined(self) -> Reasoning:
        return replace(self.first, text="".join(self.texts), signature=self.signature)


class _Call:
    """A tool call that is being written."""

    def __init__(self, index: int | None) -> None:
        self.index = index
        self.id = self.name = self.provider = self.signature = ""
        self.arguments: list[str] = []

    def add(self, fragment: ToolCall) -> None:
        self.id = self.id or fragment.id
        if fragment.name != self.name:
            self.name += fragment.name
        if fragment.arguments:
            self.arguments.append(fragment.arguments)
        if fragment.signature:
            self.provider, self.signature = fragment.provider, fragment.signature

    def is_continued_by(self, fragment: ToolCall) -> bool:
        """Servers repeat or omit indexes, ids and names as they please, so no one of them settles this."""
        if fragment.id and self.id and fragment.id != self.id:
            return not fragment.name and bool(self.name)
        if not fragment.name or not self.name:
            return True
        if fragment.name != self.name:
            return not self.arguments and not fragment.id and fragment.index is not None  # the name comes in pieces
        opens = fragment.arguments.lstrip().startswith("{") if fragment.arguments else not fragment.id
        return not (opens and self._has_whole_arguments())

    def _has_whole_arguments(self) -> bool:
        import json

        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        try:
            json.loads("".join(self.arguments))
        except ValueError, RecursionError:
            return False
        return True


class _Parts:
    """The parts of one message so far, in the order in which they began."""

    def __init__(self) -> None:
        self._parts: list[list[str] | _Thought | _Call | Part] = []
        self._thought: _Thought | None = None
        self._latest_call: dict[int | None, _Call] = {}
        """By index; under `None`, the latest of all."""
        self._calls_by_id: dict[str, _Call] = {}

    def add(self, part: Part) -> None:
        if isinstance(part, str):
            if self._parts and isinstance(texts := self._parts[-1], list):
                texts.append(part)
            elif part:
                self._parts.append([part])
        elif isinstance(part, ToolCall):
            self._add_fragment(part)
        elif isinstance(part, Reasoning):
            self._add_reasoning(part)
        else:
            self._parts.append(part)

    def _add_reasoning(self, part: Reasoning) -> None:
        thought = self._thought
        if (
            thought is not None
            and not thought.signature
            and thought.first.provider == part.provider
            and (thought is self._parts[-1] or not part.text)  # a signature may come after the answer has begun
        ):
            thought.texts.append(part.text)
            thought.signature = part.signature
        else:
            self._thought = _Thought(part)
            self._parts.append(self._thought)

    def _add_fragment(self, fragment: ToolCall) -> None:
        call = self._calls_by_id.get(fragment.id)
        if call is None or (fragment.name and fragment.index not in (None, call.index)):
            call = self._latest_call.get(fragment.index)
        elif fragment.index is not None and (indexed := self._latest_call.get(fragment.index)):
            call = indexed if indexed.id == fragment.id else call
        if call is None or not call.is_continued_by(fragment):
            call = _Call(fragment.index)
            self._parts.append(call)
        call.add(fragment)
        self._latest_call[fragment.index] = self._latest_call[None] = call
        if call.id:
            self._calls_by_id[call.id] = call

    def joined(self, message_id: str | None) -> tuple[Part, ...]:
        parts: list[Part] = []
        ids: set[str] = set()
        for part in self._parts:
            if isinstance(part, _Call):
                # A result finds its call by id, so each call needs one of its own even if the server gave none.
                id = part.id if part.id and part.id not in ids else f"call_{message_id or ''}_{len(ids)}"
                ids.add(id)
                parts.append(
                    ToolCall(id, part.name, "".join(part.arguments), part.index, part.provider, part.signature)
                )
            elif isinstance(part, _Thought):
                parts.append(part.joined())
            else:
                parts.append("".join(part) if isinstance(part, list) else part)
        return tuple(parts)
