"""Nodes, nested graphs and `map` items on the workers of another queue."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from decimal import Decimal

import pytest

from plait import END, START, Context, Graph, Resume
from plait.errors import CompileError, DispatchError, NodeRunError
from plait.events import Chunk, Emitted, NodeEnd
from plait.middleware import redact, retry
from tests.temporal.graphs import Gate, confirm, line, listed, pause_of, shout, spell, until


@dataclass
class Tally:
    count: int = 0


@dataclass(frozen=True)
class Item:
    price: Decimal


async def here(text: str, ctx: Context) -> str:
    return f"{text} {'/'.join(ctx.path)}@{ctx.deps}"


async def there(text: str, ctx: Context) -> str:
    return await here(text, ctx)


def priced(item: Item, ctx: Context) -> tuple[Item, str]:
    return Item(item.price * 2), ctx.deps


async def test_a_node_and_a_nested_graph_run_on_their_queue_and_locally_in_place(cluster):
    placed = {"queue": cluster.other}
    inner = line(here, there, name="inner", there={"queue": cluster.queue}).compile()
    graph = line(there, here, inner, there=placed, inner=placed)
    app = await cluster.spread(graph)
    assert await app.invoke("", run_id="r") == " there@other here@main inner/here@other inner/there@main"
    assert await graph.compile().invoke("", deps="me") == " there@me here@me inner/here@me inner/there@me"

    async def is_tidy():
        return [info.run_id for info in await app.runs.list()] == ["r"]

    await until(is_tidy)


async def test_map_items_keep_their_order_and_types(cluster):
    inner = line(there, name="inner").compile()

    async def fan(count: int, ctx: Context) -> list:
        prices = await ctx.map(priced, [Item(Decimal(n)) for n in range(count)], queue=cluster.other)
        assert prices == [(Item(Decimal(2 * n)), "other") for n in range(count)]
        return await ctx.map(inner, ["a", "b"], queue=cluster.other)

    app = await cluster.spread(line(fan), priced, inner)
    assert await app.invoke(12) == ["a fan/there@other", "b fan/there@other"]


async def test_items_on_the_runs_own_queue_spread_and_need_no_slot_of_a_run(cluster):
    both = asyncio.Barrier(2)

    async def meet(text: str, ctx: Context) -> str:
        await both.wait()
        return ctx.deps

    async def fan(text: str, ctx: Context) -> list[str]:
        return await ctx.map(meet, "ab", queue=cluster.queue)

    app = line(fan).compile(store=cluster.store)
    for name in ("one", "two"):
        await cluster.worker(app.bind(deps=name), meet, concurrency=1)
    assert sorted(await cluster.remote(app).invoke("")) == ["one", "two"]


async def test_placed_work_streams_emits_and_has_the_runs_id_and_options(cluster):
    gate = Gate()

    async def relay(chunks: AsyncIterator[str], ctx: Context) -> AsyncIterator[str]:
        await ctx.emit((ctx.run_id, ctx.options["mark"]))
        async for chunk in chunks:
            yield chunk
            await gate.wait()

    app = await cluster.spread(line(spell, relay, relay={"queue": cluster.other}))
    options = {"relay": {"mark": "!"}}
    async with app.stream("ab", options=options) as chunks:
        assert await anext(chunks) == "a"
        gate.opened.set()
        assert await listed(chunks) == ["b"]
    events = [each for each in await listed(app.events("ab", run_id="r", options=options)) if each.path == ("relay",)]
    assert len({event.visit for event in events}) == 1
    assert [event.value for event in events if isinstance(event, Emitted)] == [("r", "!")]
    assert [event.chunk for event in events if isinstance(event, Chunk)] == ["a", "b"]
    assert sum(isinstance(event, NodeEnd) for event in events) == 1


async def test_placed_items_ask_and_are_answered_one_by_one(cluster):
    async def fan(text: str, ctx: Context) -> list[str]:
        return await ctx.map(confirm, text, queue=cluster.other)

    app, run_id = await cluster.spread(line(fan), confirm), "r" * 256
    pause = await pause_of(app.invoke("ab", run_id=run_id))
    first, second = sorted(pause.interrupts, key=lambda each: each.info)
    assert [(each.path, each.info) for each in (first, second)] == [(("fan",), "a?"), (("fan",), "b?")]
    assert await app._fleet.channel.spent() == []
    assert (await pause_of(app.invoke(Resume(run_id, {second.id: False})))).interrupts == (first,)
    assert await app.invoke(Resume(run_id, {first.id: True})) == ["a:True", "b:False"]


async def test_a_placed_graph_stops_at_its_gates_and_has_its_own_state(cluster):
    async def count(text: str, ctx: Context[Tally]) -> str:
        ctx.state(lambda tally: setattr(tally, "count", tally.count + 1))
        return text

    async def total(text: str, ctx: Context[Tally]) -> str:
        return f"{text}{ctx.state(lambda tally: tally.count)}"

    inner = line(count, total, name="inner", state=Tally).compile(interrupt_before=["total"])
    app = await cluster.spread(line(inner, inner={"queue": cluster.other}))
    pause = await pause_of(app.invoke("a", run_id="r"))
    assert [(each.path, each.kind) for each in pause.interrupts] == [(("inner", "total"), "before")]
    assert await app.invoke(Resume("r")) == "a1"


async def test_a_placed_failure_is_the_nodes_own_and_middleware_retries_it(cluster):
    entries = []

    async def flaky(text: str, ctx: Context) -> str:
        entries.append((ctx.deps, ctx.idempotency_key))
        if len(entries) < 4:
            raise ConnectionError("busy")
        return text

    options = {"queue": cluster.other, "middleware": [retry(2, delay=0)]}
    app = await cluster.spread(line(flaky, flaky=options))
    with pytest.raises(NodeRunError, match="'flaky' raised ConnectionError: busy") as caught:
        await app.invoke("a", run_id="r")
    assert (caught.value.path, type(caught.value.__cause__), len(entries)) == (("flaky",), ConnectionError, 2)
    assert await app.invoke(Resume("r")) == "a"
    assert len(set(entries)) == 1 and entries[0][0] == "other"


@pytest.mark.parametrize("how", [{"private": True}, {"middleware": [redact("secret")]}], ids=["private", "redacted"])
async def test_events_from_placed_work_keep_its_secrets(cluster, how):
    async def leak(text: str) -> AsyncIterator[str]:
        yield "secret"

    async def measure(text: str) -> int:
        return len(text)

    graph = line(line(leak, name="inner").compile(), measure, inner={"queue": cluster.other, **how})
    app = await cluster.spread(graph)

    async def shown(app):
        events = await listed(app.events(""))
        assert ("inner", "leak") in {event.path for event in events}
        return {(event.type, event.path) for event in events if "'secret'" in repr(event)}

    assert await shown(app) == await shown(graph.compile(store=cluster.store)) == set()


async def test_a_cancel_reaches_placed_work(cluster):
    gate = Gate()
    app = await cluster.spread(line(gate.node, held={"queue": cluster.other}))
    call = asyncio.create_task(app.invoke("a"))
    await gate.reached.wait()
    call.cancel()
    await asyncio.wait([call])
    assert gate.left.is_set()


async def test_placed_work_goes_on_while_its_run_changes_workers(cluster):
    gate = Gate()
    app = line(gate.node, shout, held={"queue": cluster.other}).compile(store=cluster.store)
    first = await cluster.worker(app, grace=0.01)
    await cluster.worker(app, queues=cluster.other)
    call = asyncio.create_task(cluster.remote(app).invoke("a"))
    await gate.reached.wait()
    await first.aclose()
    await cluster.worker(app)
    gate.opened.set()
    assert (await call, gate.entries) == ("A", 1)


async def test_placed_work_that_cannot_be_done_fails_its_node_and_says_why(cluster):
    async def work(how: str, ctx: Context) -> list[str]:
        return await ctx.map(shout if how == "unknown" else there, "a", queue=cluster.other)

    app = line(work).compile(store=cluster.store)
    await cluster.worker(app, there, patience=0.2)
    with pytest.raises(NodeRunError, match="give its function to the workers too, and 'shout' was not"):
        await cluster.remote(app).invoke("unknown")
    with pytest.raises(NodeRunError, match=f"no worker serves the queue '{cluster.other}'") as caught:
        await cluster.remote(app).invoke("unserved", run_id="r")
    assert isinstance(caught.value.__cause__, DispatchError)
    await cluster.worker(app, there, queues=cluster.other)
    assert await cluster.remote(app).invoke(Resume("r")) == ["a work@None"]


async def test_a_placed_node_that_reaches_for_the_state_unannounced_is_told(cluster):
    async def count(text: str, ctx: Context) -> int:
        return ctx.state(lambda tally: tally.count)

    app = await cluster.spread(line(count, state=Tally, count={"queue": cluster.other}))
    with pytest.raises(NodeRunError, match="asks for state"):
        await app.invoke("a")


def test_compile_refuses_what_cannot_travel():
    async def count(text: str, ctx: Context[Tally]) -> str:
        return text

    async def both(left: AsyncIterator[str], right: str) -> str:
        return right

    with pytest.raises(CompileError, match="'count' is placed on a queue, where it cannot reach the run's state"):
        line(count, state=Tally, count={"queue": "gpu"}).compile()
    with pytest.raises(CompileError, match="'inner' is placed on a queue, where it cannot reach"):
        line(line(count, name="inner").compile(), state=Tally, inner={"queue": "gpu"}).compile()
    with pytest.raises(CompileError, match="must be a name"):
        line(shout, shout={"queue": " "}).compile()

    graph = Graph[str, str]()
    graph.add_node("both", both, queue="gpu")
    graph.add_node("spell", spell)
    graph.add_edge(START, "spell")
    graph.add_edge("spell", "both", into="left")
    graph.add_edge(START, "both", into="right")
    graph.add_edge("both", END)
    with pytest.raises(CompileError, match="a stream cannot be one of several parameters"):
        graph.compile()

    hooks = {"queue": "gpu", "pre": lambda text, tally: text * (tally.count + 2)}
    assert line(shout, state=Tally, shout=hooks).compile().sync.invoke("a") == "AA"
