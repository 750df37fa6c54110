"""A graph of one wrapped node, a callback that keeps all it is told, and ways to read what a call did."""

import asyncio

import pytest

from plait import Callback, Chain, NodeRunError


def wrapped(node, *middleware, **compile_options):
    """A graph whose only node is named "node"."""
    return Chain().then(node, name="node", middleware=middleware).compile(**compile_options)


class Log(Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, node, input):
        self.calls.append(("start", node, input))

    def on_end(self, node, output):
        self.calls.append(("end", node, output))

    def on_error(self, node, error):
        self.calls.append(("error", node, error))

    def on_answered(self, node, output):
        self.calls.append(("answered", node, output))

    def at(self, *path):
        """What it was told of one path: the method and the value."""
        return [(method, value) for method, node, value in self.calls if node.path == path]


async def listed(stream):
    async with stream:
        return [each async for each in stream]


async def cause_of(call):
    """What a node raised to fail the call."""
    with pytest.raises(NodeRunError) as caught:
        await call
    return caught.value.__cause__


async def settle():
    """Let every task that can go on do so, until all of them wait."""
    for _ in range(200):
        await asyncio.sleep(0)


async def forever():
    await asyncio.Event().wait()


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each `asyncio.sleep`, none of which takes any time. The middleware's clock moves by them."""
    asked, sleep = [], asyncio.sleep

    async def at_once(seconds):
        await sleep(0)
        if seconds:
            asked.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", at_once)
    for module in ("limits", "caching", "breaking"):
        monkeypatch.setattr(f"plait.middleware.{module}.monotonic", lambda: sum(asked))
    return asked


class Traces:
    """A real tracer provider that keeps its spans, and counts those that are open."""

    def __init__(self):
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        self.spans, self.started = [], []
        processor = SpanProcessor()
        processor.on_start = lambda span, parent_context=None: self.started.append(span)
        processor.on_end = self.spans.append
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(processor)

    @property
    def open(self):
        return len(self.started) - len(self.spans)


@pytest.fixture
def traces():
    return Traces()
