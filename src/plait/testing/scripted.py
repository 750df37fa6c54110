"""A model that says what it is told to, and fails or stalls when it is told to."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

from plait.errors import UsageError
from plait.messages import Message, Part, ToolCall
from plait.models import ChatModel, ModelOptions
from plait.streams import concat


class Stall:
    """A place in a script where the model waits until it is released or cancelled. It works across threads."""

    def __init__(self) -> None:
        self._reached: Future[None] = Future()
        self._released: Future[None] = Future()
        # Once running they cannot be cancelled, as a waiter's cancellation would otherwise do.
        self._reached.set_running_or_notify_cancel()
        self._released.set_running_or_notify_cancel()

    async def reached(self) -> None:
        """Wait until a call has come to this place."""
        await asyncio.wrap_future(self._reached)

    def release(self) -> None:
        """Let every call go past, now and later."""
        with suppress(InvalidStateError):
            self._released.set_result(None)

    async def _wait(self) -> None:
        with suppress(InvalidStateError):
            self._reached.set_result(None)
        await asyncio.wrap_future(self._released)


type Step = Message | Part | BaseException | Stall
type Reply = Step | Sequence[Step]


class ModelCall(NamedTuple):
    """What a `ScriptedModel` was called with."""

    messages: list[Message]
    options: ModelOptions


class ScriptedModel(ChatModel):
    """A model that gives its `replies` in turn, or what a function of the messages, plain or async, returns.

    A reply is a str or a `Message`, which is streamed word by word; a `ToolCall`; an exception to raise; or a list of
    chunks, among which may be exceptions and `Stall`s. As with any model, an empty or cut-off reply is an error.
    Copies made by `with_options` share the script and the record of `calls`.
    """

    def __init__(self, replies: Iterable[Reply] | Callable[[list[Message]], Reply | Awaitable[Reply]]) -> None:
        if isinstance(replies, (str, Message)):
            raise UsageError("a ScriptedModel takes a list of replies or a function: put this reply in a list")
        self._reply_to = replies if callable(replies) else _in_turn(replies)
        self._calls: list[tuple[list[Message], int, ModelOptions]] = []

    @property
    def calls(self) -> list[ModelCall]:
        """Every call so far, with its messages as they were then."""
        return [ModelCall(history[:length], options) for history, length, options in self._calls]

    async def generate(self, messages: list[Message], options: ModelOptions) -> Message:
        reply = self._next_reply(messages, options)
        if isinstance(reply, Message):
            return reply
        if isinstance(reply, str):
            return Message.assistant(reply)
        return concat([chunk.with_id("") async for chunk in _play(reply)] or [Message.assistant()])

    def generate_stream(self, messages: list[Message], options: ModelOptions) -> AsyncGenerator[Message]:
        return _play(self._next_reply(messages, options))

    def _next_reply(self, messages: list[Message], options: ModelOptions) -> Reply | Awaitable[Reply]:
        # Calls whose history only grows share one list, so a long conversation is not recorded in quadratic space.
        history = self._calls[-1][0] if self._calls else []
        history += messages[len(history) :]
        self._calls.append((history if history == messages else list(messages), len(messages), options))
        return self._reply_to(messages)


def _in_turn(replies: Iterable[Reply]) -> Callable[[list[Message]], Reply]:
    remaining = iter(replies)
    return lambda _: next(remaining, UsageError("the ScriptedModel was called more often than its script has replies"))


async def _play(reply: Any) -> AsyncGenerator[Message]:
    if hasattr(reply, "__await__"):
        reply = await reply
    if isinstance(reply, str):
        reply = Message.assistant(reply)
    if isinstance(reply, Message):
        reply = _in_words(reply)
    for step in reply if isinstance(reply, (list, tuple)) else [reply]:
        if isinstance(step, Message):
            yield step
        elif isinstance(step, Stall):
            await step._wait()
        elif isinstance(step, BaseException):
            raise step
        else:
            yield Message.assistant(step)


def _in_words(reply: Message) -> list[Message]:
    """Its text in words, up to the first tool call. The rest stays together, since those calls are not fragments."""
    chunks: list[Part] = []
    rest = list(reply.parts)
    while rest and not isinstance(rest[0], ToolCall):
        part = rest.pop(0)
        chunks += re.findall(r"\s*\S+|\s+", part) if isinstance(part, str) else [part]
    if len(chunks) + bool(rest) <= 1:
        return [reply]
    last = Message.assistant(rest or chunks.pop(), usage=reply.usage, finish_reason=reply.finish_reason)
    return [*map(Message.assistant, chunks), last]
