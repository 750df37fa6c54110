import json

import pytest

from plait import Paused
from plait.messages import Message, ToolCall


@pytest.fixture
def reply():
    """Makes a model's reply from pairs of a tool's name and its arguments, as data or as the very text."""

    def make(*calls):
        texts = [(name, given if isinstance(given, str) else json.dumps(given)) for name, given in calls]
        return Message.assistant("", [ToolCall(f"c{n}", name, text) for n, (name, text) in enumerate(texts)])

    return make


@pytest.fixture
def paused():
    """Gives the interrupts of a call that must pause."""

    async def interrupts(call):
        with pytest.raises(Paused) as caught:
            await call
        return caught.value.interrupts

    return interrupts
