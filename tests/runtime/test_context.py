"""State, deps, options, `map`, and context variables."""

import asyncio
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import pytest

from plait import END, START, Chain, Component, Context, Graph, NodeRunError, Paused
from plait.errors import UsageError
from plait.stores import MemoryStore
from tests.support.programs import CALL_FORMS, call

forms = pytest.mark.parametrize("form", CALL_FORMS)


@dataclass
class Ledger:
    entries: list[str] = field(default_factory=list)
    total: int = 0


def entries(_, ctx: Context[Ledger]) -> list[str]:
    return ctx.state(lambda ledger: ledger.entries)


async def test_each_run_has_its_own_state():
    async def note(text: str, ctx: Context[Ledger]) -> None:
        await asyncio.sleep(0)
        ctx.state(lambda ledger: ledger.entries.append(text))

    app = Chain(state=Ledger).then(note).then(entries).compile()
    assert await asyncio.gather(app.invoke("a"), app.invoke("b")) == [["a"], ["b"]]


async def test_state_is_locked_between_threads():
    def add(ledger):
        total = ledger.total
        sum(range(2000))
        ledger.total = total + 1

    def work(_, ctx: Context[Ledger]) -> None:
        for _ in range(200):
            ctx.state(add)

    chain = Chain(state=Ledger).parallel(**dict.fromkeys("abcdef", work))
    assert await chain.then(lambda _: 0, post=lambda _, ledger: ledger.total).compile().invoke(0) == 1200


async def test_a_nested_graph_finds_the_nearest_state_of_its_type():
    async def both(_, ctx: Context[Ledger]) -> None:
        ctx.state(lambda ledger: ledger.entries.append("/".join(ctx.path)))

    async def calls(value) -> None:
        await inner.invoke(value)

    inner = Chain(state=dict).then(both).compile()
    shadowing = Chain(state=Ledger).then(both).compile()
    app = Chain(state=Ledger).then(inner, name="inner").then(shadowing).then(calls).then(entries).compile()
    assert await app.invoke(0) == ["inner/both", "calls/both"]
    with pytest.raises(NodeRunError, match="asks for a state of type Ledger"):
        await inner.invoke(0)


@forms
async def test_hooks_replace_values_and_streams(form):
    async def letters(text: str) -> AsyncIterator[str]:
        for letter in text:
            yield letter

    def before(text: str, ledger: Ledger) -> str:
        ledger.entries.append(text)
        return text + "!"

    async def tally(chunks: AsyncIterator[str], ledger: Ledger) -> AsyncIterator[str]:
        async for chunk in chunks:
            ledger.total += 1
            yield chunk.upper()

    async def after(text: str, ledger: Ledger) -> str:
        return f"{text} {ledger.entries} {ledger.total}"

    chain = Chain(state=Ledger).then(letters, pre=before, post=tally).then(letters, pre=tally, post=after)
    assert await call(chain.compile(), form, "ab") == "AB! ['ab'] 6"


async def test_a_hook_may_not_wait_while_it_holds_the_lock():
    async def waits(value, state):
        await asyncio.sleep(0)

    with pytest.raises(NodeRunError, match="holds the state's lock"):
        await Chain(state=dict).then(repr, pre=waits).compile().invoke(0)


async def test_a_branch_can_read_the_state():
    def spent(_, ctx: Context[Ledger]) -> str:
        return END if ctx.state(lambda ledger: ledger.total) == 3 else "spend"

    def spend(value, ledger):
        ledger.total += 1
        return ledger.total

    graph = Graph(state=Ledger)
    graph.add_edge(START, graph.add_node("spend", lambda n: n, post=spend))
    graph.add_branch("spend", spent, ["spend", END])
    assert await graph.compile().invoke(0) == 3


async def test_deps_and_the_run_id_reach_every_depth():
    async def facts(_, ctx: Context[None, str]) -> tuple[str, str]:
        return ctx.deps, ctx.run_id

    inner = Chain().then(facts).compile()
    app = Chain().then(lambda value: inner.invoke(value)).compile().bind(deps="bound")
    assert await app.invoke(0, run_id="r") == ("bound", "r")
    assert (await app.invoke(0, deps="given"))[0] == "given"
    assert await app.invoke(0) != await app.invoke(0)


class Probe(Component):
    kind = "probe"

    async def run(self, value, ctx):
        return dict(ctx.options)


async def test_options_go_to_a_kind_a_name_or_a_path_and_the_most_specific_wins():
    inner = Chain().then(Probe(), name="deep").compile()
    app = Chain().parallel(a=Probe(), b=Probe(), inner=inner).compile()
    options = {"a": {"n": 2}, ("inner", "deep"): {"m": 3}, "probe": {"n": 1}}
    assert await app.invoke(0, options=options) == {"a": {"n": 2}, "b": {"n": 1}, "inner": {"n": 1, "m": 3}}
    assert await Probe().invoke(0, options={"n": 4}) == {"n": 4}
    with pytest.raises(UsageError, match="did you mean 'probe'"):
        await app.invoke(0, options={"porbe": {}})


@pytest.mark.parametrize(
    ("settings", "fault"), [({"timeuot": 1}, "did you mean 'timeout'"), ({"conversation": "c"}, "needs a store")]
)
async def test_a_wrong_setting_is_named(settings, fault):
    with pytest.raises(UsageError, match=fault):
        await Probe().invoke(0, **settings)


def mapping(fn, **options):
    async def node(items, ctx: Context):
        return await ctx.map(fn, items, **options)

    return Chain().then(node).compile()


@pytest.mark.parametrize("limit", [1, 3, None])
async def test_map_keeps_order_and_its_limit(limit):
    running, most = 0, 0

    async def item(n: int) -> int:
        nonlocal running, most
        running += 1
        most = max(most, running)
        for _ in range(1 + n % 4):
            await asyncio.sleep(0)
        running -= 1
        return n * n

    assert await mapping(item, limit=limit).invoke(range(40)) == [n * n for n in range(40)]
    assert most == (limit or 40)
    assert await mapping(item, limit=limit).invoke([]) == []


@pytest.mark.parametrize("failing", [0, 1, 4])
async def test_an_item_that_fails_cancels_the_others_and_can_be_caught(failing):
    cleaned = []

    async def item(n: int) -> None:
        try:
            await (asyncio.sleep(0) if n == failing else asyncio.Future())
            await asyncio.sleep(0)
            raise KeyError(n)
        finally:
            cleaned.append(n)

    async def node(_, ctx: Context) -> str:
        with pytest.raises(KeyError):
            await ctx.map(item, range(5))
        await asyncio.sleep(0)
        return "caught"

    assert await Chain().then(node).compile().invoke(0) == "caught"
    assert sorted(cleaned) == [0, 1, 2, 3, 4]


async def test_each_item_has_its_own_idempotency_key():
    async def item(_, ctx: Context) -> str:
        assert ctx.idempotency_key == ctx.idempotency_key
        return ctx.idempotency_key

    app = mapping(item)
    assert len({*await app.invoke([1, 1]), *await app.invoke([1, 1])}) == 4


VARIABLE = ContextVar("variable", default="unset")


async def sets(seen):
    found = VARIABLE.get()
    VARIABLE.set("leaked")
    return [*seen, found]


async def sets_later(seen, ctx: Context):
    await asyncio.sleep(0)
    (found,) = await ctx.map(sets, [seen])
    return await sets(found)


def sets_in_thread(seen):
    found = VARIABLE.get()
    VARIABLE.set("leaked")
    return [*seen, found]


async def sets_streaming(seen):
    yield await sets(seen)


@forms
async def test_a_context_variable_comes_from_the_caller_and_goes_nowhere(form):
    chain = Chain().then(lambda _: [])
    for node in (sets, sets_later, sets_in_thread, sets_streaming):
        chain.then(node).then(node).parallel(a=node, b=node).then(lambda arms: arms["a"])
    VARIABLE.set("caller")
    assert set(await call(chain.then(sets).compile(), form)) == {"caller"}
    assert VARIABLE.get() == "caller"


async def invert(number: int) -> float:
    await asyncio.sleep(0)
    return 1 / number


@pytest.mark.parametrize("fn", [invert, Chain().then(invert).compile()], ids=["function", "graph"])
async def test_a_failed_map_names_the_item(fn):
    async def all_of(numbers, ctx: Context):
        return await ctx.map(fn, numbers, limit=4)

    app = Chain().then(all_of).compile(store=MemoryStore())
    with pytest.raises(NodeRunError, match="in item 30 of a map of 50"):
        await app.invoke(list(range(-30, 20)), run_id="r")
    assert "in item 30 of" in (await app.runs.inspect("r")).failure.message


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ctx: ctx.map([1, 2], invert), "map first takes a function"),
        (lambda ctx: ctx.once("size", len("ab")), "do not call it"),
    ],
)
async def test_what_is_no_function_is_refused(misuse, message):
    async def node(_, ctx: Context):
        return await misuse(ctx)

    with pytest.raises(NodeRunError, match=message):
        await Chain().then(node).compile().invoke(None)


async def test_a_pause_says_whether_it_needs_an_answer():
    async def ask(_, ctx: Context):
        return ctx.interrupt("Sure?")

    chain = Chain().then(ask)
    with pytest.raises(Paused, match=r"Resume\('r', {interrupt.id: answer}\)"):
        await chain.compile(store=MemoryStore()).invoke(None, run_id="r")
    with pytest.raises(Paused, match=r"Resume\('r'\)"):
        await chain.compile(store=MemoryStore(), interrupt_before=["ask"]).invoke(None, run_id="r")
