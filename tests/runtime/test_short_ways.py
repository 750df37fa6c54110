"""A run with no store takes short ways. They give what the long way gives, which a store forces."""

import asyncio
import random
import threading
from dataclasses import dataclass, field
from typing import TypedDict

import pytest

from plait import END, START, Chain, Context, Graph, PlaitError
from plait.runtime import threads
from plait.stores import MemoryStore


class Fields(TypedDict):
    number: int


@dataclass
class Log:
    seen: list[int] = field(default_factory=list)


def plain(fields: Fields) -> Fields:
    return {"number": fields["number"] * 3 % 1009}


def untyped(fields):
    return {"number": fields["number"] + 1}


def updating(fields: Fields) -> dict:
    return {"number": fields["number"] + 7}


def logging(fields: Fields, ctx: Context[Log]) -> Fields:
    ctx.state(lambda log: log.seen.append(fields["number"]))
    return {"number": fields["number"] + len(ctx.path)}


def hook(fields: Fields, log: Log) -> Fields:
    return {"number": fields["number"] + len(log.seen)}


async def waiting(fields: Fields) -> Fields:
    await asyncio.sleep(0)
    return plain(fields)


def mapping(fields: Fields, ctx: Context) -> Fields:
    return ctx.sync.map(waiting, [fields])[0]


def picky(fields: Fields) -> Fields:
    return {"number": 1 // (fields["number"] % 5)}


def unreliable(fields):
    return fields if fields["number"] % 5 else "a string"


DEFS = [(plain, {}), (untyped, {}), (updating, {"update": True}), (logging, {}), (plain, {"pre": hook, "post": hook})]
OTHERS = [
    (plain, {"inline": True}),
    (waiting, {"post": hook}),
    (lambda fields: waiting(fields), {}),
    (lambda fields: waiting(fields), {"update": True}),
    (mapping, {}),
    (picky, {}),
    (unreliable, {}),
    (Chain().then(logging).then(waiting), {}),
]


def looping(steps, laps):
    """The steps in a row, which is run until the state has seen enough."""
    graph, names = Graph(state=Log), [str(index) for index in range(len(steps) + 1)]
    for name, (node, options) in zip(names, [*steps, (logging, {})], strict=True):
        graph.add_node(name, node, **options)
    for index, (source, target) in enumerate(zip([START, *names], names, strict=False)):
        graph.add_edge(source, target, **({"fields": {"number": "number"}} if index % 4 == 3 else {}))

    def again(_, ctx: Context[Log]):
        return "0" if ctx.state(lambda log: len(log.seen)) < laps else END

    graph.add_branch(names[-1], again, ["0", END])
    return graph.compile()


async def outcome(call):
    try:
        return await call
    except PlaitError as error:
        return type(error), error.path, str(error)


@pytest.mark.parametrize("seed", range(60))
async def test_the_short_ways_give_what_the_long_way_gives(seed):
    rng = random.Random(seed)
    app, given = looping(rng.choices([*DEFS, *DEFS, *OTHERS], k=6), laps=8), {"number": seed}
    expected = await outcome(app.bind(store=MemoryStore()).invoke(given))
    assert await outcome(app.invoke(given)) == expected
    assert await outcome(app.stream(given).join()) == expected
    assert await outcome(asyncio.to_thread(app.sync.invoke, given)) == expected


@pytest.mark.parametrize("node", [plain, waiting])
@pytest.mark.parametrize("max_steps", range(1, 7))
async def test_the_short_way_round_a_loop_meets_the_step_limit_where_the_long_way_does(node, max_steps):
    calls = []
    app = looping([(node, {}), (lambda fields: calls.append(fields) or fields, {})], laps=4)
    expected = await outcome(app.bind(store=MemoryStore()).invoke({"number": 1}, max_steps=max_steps))
    assert len(calls) == min(max_steps, 4)
    assert await outcome(app.invoke({"number": 1}, max_steps=max_steps)) == expected
    assert len(calls) == 2 * min(max_steps, 4)


async def test_def_nodes_in_a_row_or_a_loop_share_one_trip_to_a_thread(monkeypatch):
    trips, submit = [], threads.submit
    monkeypatch.setattr(threads, "submit", lambda work: trips.append(work) or submit(work))
    await looping(DEFS, laps=10).invoke({"number": 1})
    assert len(trips) == 1


@pytest.mark.parametrize("store", [None, MemoryStore()], ids=["short", "long"])
async def test_an_inline_node_runs_on_the_event_loop(store):
    def is_on_loop(found):
        return [*found, threading.current_thread() is threading.main_thread()]

    app = Chain().then(is_on_loop).then(is_on_loop, inline=True).then(is_on_loop).compile(store=store)
    assert await app.invoke([]) == [False, True, False]


async def test_a_cancel_stops_an_endless_loop_of_def_nodes():
    started, returned, submit = threading.Event(), [], threads.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "submit", lambda work: returned.append(submit(work)) or returned[-1])
        app = looping([(lambda fields: started.set() or fields, {})], laps=float("inf"))
        task = asyncio.create_task(app.invoke({"number": 1}, max_steps=10**12))
        await asyncio.to_thread(started.wait)
    task.cancel()
    await asyncio.wait([task, asyncio.wrap_future(returned[0])])
    assert task.cancelled()


@pytest.mark.parametrize("node", [plain, waiting])
@pytest.mark.parametrize("store", [None, MemoryStore()], ids=["short", "long"])
async def test_a_condition_may_be_a_lambda_around_a_coroutine(node, store):
    arms = {3: lambda _: "three", 6: lambda _: "six"}
    app = Chain().then(node).branch(lambda fields: asyncio.sleep(0, fields["number"]), arms).compile(store=store)
    assert await app.invoke({"number": 2}) == "six"
