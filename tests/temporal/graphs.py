"""What the tests of this folder build their graphs from."""

import asyncio
from collections.abc import AsyncIterator
from itertools import pairwise

import pytest

from plait import END, START, Context, Graph, Paused


def line(*functions, name="line", state=None, **options):
    """The functions in a row, each a node of its own name. `options` has further arguments by a node's name."""
    graph = Graph(name=name, state=state)
    names = [getattr(each, "__name__", None) or each.describe().name for each in functions]
    for key, function in zip(names, functions, strict=True):
        graph.add_node(key, function, **options.get(key, {}))
    for source, target in pairwise([START, *names, END]):
        graph.add_edge(source, target)
    return graph


async def shout(text: str) -> str:
    return text.upper()


async def spell(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


async def confirm(text: str, ctx: Context) -> str:
    return f"{text}:{ctx.interrupt(f'{text}?', expects=bool)}"


class Gate:
    """Holds the nodes that come to it until it is opened, and counts them."""

    def __init__(self):
        self.reached, self.opened, self.left = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.entries = 0

    async def wait(self):
        self.entries += 1
        self.reached.set()
        try:
            await self.opened.wait()
        finally:
            self.left.set()

    @property
    def node(self):
        async def held(text: str) -> str:
            await self.wait()
            return text

        return held


async def pause_of(call):
    with pytest.raises(Paused) as caught:
        await call
    return caught.value


async def listed(stream):
    return [each async for each in stream]


async def until(test):
    """Wait for what another process does, of which there is no event here."""
    while not (found := await test()):
        await asyncio.sleep(0.02)
    return found


async def until_status(app, run_id, status):
    async def has_it():
        return (await app.runs.info(run_id)).status == status

    await until(has_it)
