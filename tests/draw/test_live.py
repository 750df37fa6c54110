import asyncio
import io
import re
from collections.abc import AsyncIterator

import pytest

from plait import Chain, Context, NodeRunError, Paused
from plait.middleware import retry
from plait.stores import MemoryStore
from plait.testing import ScriptedModel

rich_console = pytest.importorskip("rich.console", reason='needs: pip install ".[cli]"')


def new_tree(**console):
    from plait.draw import LiveTree

    screen = io.StringIO()
    return LiveTree(output=io.StringIO(), console=rich_console.Console(file=screen, width=70, **console)), screen


def without_times(screen):
    return [re.sub(r" +[\d.]+ m?s,? *", " ", line).rstrip() for line in screen.getvalue().strip().splitlines()]


async def final_tree(app, raises=()):
    tree, screen = new_tree()
    with tree:
        try:
            async for _ in app.stream("x", callbacks=[tree]):
                pass
        except raises:
            pass
    return without_times(screen)


async def same(text: str) -> str:
    return text


async def test_nested_graphs_and_the_models_that_a_node_calls_stand_under_it():
    model, helper = ScriptedModel(lambda _: "Good day"), Chain[str, str]().then(same).compile()

    async def greet(text: str, ctx: Context) -> str:
        await ctx.map(helper.invoke, ["a", "b", "c"])
        return (await model.invoke(text)).text

    app = Chain[str, str]("top").then(Chain[str, str]().then(same), name="inner").then(greet).compile()
    assert await final_tree(app) == [
        "✓ top",
        "├── ✓ inner x",
        "│   └── ✓ same x",
        "└── ✓ greet Good day",
        "    ├── ✓ same 3 times  c",
        "    └── ✓ ScriptedModel Good day",
    ]


async def test_a_failure_is_told_once_and_its_sibling_is_cancelled():
    async def forever(text: str) -> str:
        await asyncio.Event().wait()

    async def fail(text: str) -> str:
        raise ValueError("[red]no\x1b[2J\nluck")

    app = Chain[str, dict]("top").parallel(a=forever, b=fail).compile()
    assert await final_tree(app, NodeRunError) == [
        "✗ top failed",
        "├── - a cancelled",
        r"└── ✗ b failed  ValueError: [red]no\u001b[2J luck",
    ]


async def test_a_retry_and_a_pause_are_shown():
    faults = [ConnectionError()]

    async def flaky(text: str) -> str:
        if faults:
            raise faults.pop()
        return text

    async def ask(text: str, ctx: Context) -> str:
        return ctx.interrupt("Well?")

    app = Chain[str, str]("top").then(flaky, middleware=[retry()]).then(ask).compile(store=MemoryStore())
    assert await final_tree(app, Paused) == ["‖ top paused", "├── ✓ flaky attempt 2  x", "└── ‖ ask paused"]


async def test_a_private_node_shows_no_text():
    async def whisper(text: str) -> AsyncIterator[str]:
        yield "hunter2"

    app = Chain[str, int]("top").then(whisper, private=True).then(len).compile()
    assert await final_tree(app) == ["✓ top", "├── ✓ whisper", "└── ✓ len"]


async def test_a_tree_taller_than_the_terminal_keeps_what_is_running():
    reached, chain = asyncio.Event(), Chain[str, str]()
    for _ in range(500):
        chain.then(same)

    async def last(text: str) -> str:
        reached.set()
        await asyncio.Event().wait()

    tree, screen = new_tree(height=10, force_interactive=True)
    run = asyncio.create_task(chain.then(last).compile().invoke("x", callbacks=[tree]))
    await reached.wait()
    rich_console.Console(file=screen, width=70, height=10, force_interactive=True).print(tree)
    run.cancel()
    await asyncio.wait([run])
    *lines, running, more = without_times(screen)
    assert len(lines) < 8 and lines[-1].endswith("✓ same_500 x") and running.endswith(" last")
    assert more == f"and {502 - len(lines) - 1} more"
