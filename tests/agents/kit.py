"""What the tests of agents share."""

import asyncio
import json
from itertools import count

import pytest

from plait import Paused
from plait.messages import Message, ToolCall
from plait.stores import MemoryStore

FORMS = ("invoke", "stream", "events")

_ids = count()


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def call(name, **arguments):
    return ToolCall(f"call-{next(_ids)}", name, json.dumps(arguments))


def calls(*each, text="", usage=None):
    return Message.assistant(text, each, usage=usage)


def told(messages):
    """A history in short: for each message its role, its text and the tools that it calls."""
    return [" ".join(filter(None, [f"{m.role}:", m.text, *(f"{c.name}()" for c in m.tool_calls)])) for m in messages]


def assert_answered(messages):
    """Every call has one result, straight after it and in call order, and there is no other result."""
    waiting = []
    for message in messages:
        if message.role == "tool":
            assert waiting and message.call_id == waiting.pop(0), told(messages)
        else:
            assert not waiting, told(messages)
            waiting = [each.id for each in message.tool_calls]
    assert not waiting, told(messages)


async def ask(app, form, given, **settings):
    """The output, through one of the `FORMS`."""
    if form == "invoke":
        return await app.invoke(given, **settings)
    if form == "stream":
        return await app.stream(given, **settings).join()
    return [event async for event in app.events(given, **settings)][-1].output


async def paused(work):
    with pytest.raises(Paused) as caught:
        await work
    return caught.value


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


class Gate:
    """A tool, `slow`, that waits until the gate is opened."""

    def __init__(self):
        self.reached, self.opened, self.entries = asyncio.Event(), asyncio.Event(), 0

    async def slow(self) -> str:
        self.entries += 1
        self.reached.set()
        await self.opened.wait()
        return "at last"


class Fuse(MemoryStore):
    """Takes `commits` commits, and then none: to the store, that is a crash."""

    commits = None

    def commit(self, changes):
        if self.commits is not None:
            if not self.commits:
                raise OSError("the fuse has blown")
            self.commits -= 1
        return super().commit(changes)
