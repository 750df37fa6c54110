"""A remote graph takes the calls that a local one takes, and ends them in the same ways."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from decimal import Decimal

import pytest

from plait import END, START, Context, Graph, Resume
from plait.agents import Agent
from plait.callbacks import Absent, Callback
from plait.errors import (
    NodeRunError,
    Paused,
    PlaitError,
    RunBusyError,
    RunCancelledError,
    RunTimeoutError,
    UnknownRunError,
    UsageError,
)
from plait.events import Emitted
from plait.messages import ToolCall
from plait.testing import ScriptedModel
from plait.tools import tool
from tests.temporal.graphs import Gate, line, listed, pause_of, shout, spell


@dataclass(frozen=True)
class Price:
    amount: Decimal
    tags: tuple[str, ...]


@dataclass
class Log:
    lines: list[str] = field(default_factory=list)


class OutOfStock(LookupError):
    def __init__(self, item, *, left):
        super().__init__(f"no {item}")
        self.left = left


class Recorder(Callback):
    def __init__(self):
        self.seen = []

    def on_start(self, node, input):
        self.seen.append(("start", node.path, node.parent and node.parent.path, input))

    def on_end(self, node, output):
        self.seen.append(("end", node.path, output))

    def on_error(self, node, error):
        self.seen.append(("error", node.path, type(error)))


async def test_every_call_form(cluster):
    app = await cluster.serve(line(shout, spell))
    assert await app.invoke("ab") == "AB"
    assert await listed(app.stream("ab")) == ["A", "B"]
    assert await app.collect(["a", "b"]) == "AB"
    assert await listed(app.transform(spell("ab"))) == ["A", "B"]
    assert await asyncio.to_thread(app.sync.invoke, "ab") == "AB"
    assert await asyncio.to_thread(lambda: list(app.sync.stream("ab"))) == ["A", "B"]


async def test_chunks_arrive_while_the_node_runs_and_keep_their_types(cluster):
    gate = Gate()

    async def prices(text: str) -> AsyncIterator[list[Price]]:
        yield [Price(Decimal("1.10"), (text,))]
        await gate.wait()
        for number in range(3000):
            yield [Price(Decimal(number), ())]

    async with (await cluster.serve(line(prices))).stream("a") as chunks:
        assert await anext(chunks) == [Price(Decimal("1.10"), ("a",))]
        gate.opened.set()
        assert [chunk[0].amount async for chunk in chunks] == list(range(3000))


async def test_events_and_callbacks_are_those_of_a_local_call(cluster):
    async def note(text: str, ctx: Context) -> str:
        await ctx.emit(Price(Decimal(1), ()).amount)
        return text

    local = line(note, line(shout, name="inner").compile(), spell).compile(store=cluster.store)
    await cluster.worker(local)

    async def observe(app):
        recorder = Recorder()
        events = [event.to_dict() | {"run_id": ""} for event in await listed(app.events("ab", callbacks=[recorder]))]
        return events, recorder.seen, [event.value for event in await listed(app.events("ab", only=Emitted))]

    assert await observe(cluster.remote(local)) == await observe(local)


async def test_a_private_value_is_in_no_event(cluster):
    app = await cluster.serve(line(shout, spell, shout={"private": True}, spell={"private": True}))
    events = await listed(app.events("secret"))
    assert events[-1].output is Absent.PRIVATE
    assert "secret" not in repr(events).lower()


async def test_errors_are_those_of_a_local_call(cluster):
    entries = []

    async def work(how: str) -> str:
        entries.append(how)
        if how == "raise":
            raise OutOfStock("tea", left=0) from KeyError("tea")
        return object() if how == "unstorable" else how

    graph = Graph[str, str](name="failing")
    graph.add_node("work", line(work, name="inner").compile())
    graph.add_edge(START, "work")
    graph.add_branch("work", lambda how: {"loop": "work"}.get(how, "nowhere"), ["work", END])
    local = graph.compile(store=cluster.store)
    await cluster.worker(local)

    async def failure(app, form, given):
        with pytest.raises(PlaitError) as caught:
            await (app.invoke(given, max_steps=3) if form == "invoke" else listed(app.stream(given, max_steps=3)))
        return caught.value

    for given, form in [("loop", "invoke"), ("astray", "stream"), ("unstorable", "invoke"), (1, "invoke")]:
        remote, expected = await failure(cluster.remote(local), form, given), await failure(local, form, given)
        assert (type(remote), str(remote), remote.path) == (type(expected), str(expected), expected.path)

    error = await failure(cluster.remote(local), "stream", "raise")
    assert (type(error), error.path) == (NodeRunError, ("work", "work"))
    cause = error.__cause__
    assert (type(cause), str(cause), cause.left, repr(cause.__cause__)) == (OutOfStock, "no tea", 0, "KeyError('tea')")
    assert 'raise OutOfStock("tea"' in "".join(cause.__notes__)

    await (await cluster.workflow(cluster.remote(local), error.run_id)).result()
    assert entries.count("raise") == 1
    assert (await local.runs.info(error.run_id)).status == "failed"


async def test_a_failed_run_is_resumed_where_it_failed(cluster):
    entries = []

    async def first(text: str) -> str:
        entries.append("first")
        return text

    async def flaky(text: str) -> AsyncIterator[str]:
        entries.append("flaky")
        yield text
        if entries.count("flaky") == 1:
            raise OSError("later")

    app, chunks = await cluster.serve(line(first, flaky)), []
    with pytest.raises(NodeRunError, match="later"):
        async for chunk in app.stream("a", run_id="r"):
            chunks.append(chunk)
    assert chunks == ["a"]
    with pytest.raises(NodeRunError, match="later"):
        await app.result("r")
    assert await app.invoke(Resume("r")) == "a"
    assert await listed(app.stream(Resume("r"))) == ["a"]
    assert entries == ["first", "flaky", "flaky"]


async def test_start_does_not_wait_and_anybody_gets_the_result(cluster):
    gate = Gate()
    app = await cluster.serve(line(gate.node, shout))
    run_id = await app.start("a")
    await gate.reached.wait()
    with pytest.raises(RunBusyError):
        await app.invoke(Resume(run_id))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(app.result(run_id), 0.05)
    gate.opened.set()
    assert await cluster.remote(app).result(run_id) == "A"
    assert gate.entries == 1
    with pytest.raises(UnknownRunError):
        await app.result("nobody")


async def test_a_detached_call_leaves_its_run_going(cluster):
    gate, recorder = Gate(), Recorder()
    app = await cluster.serve(line(gate.node, shout))
    call = asyncio.create_task(app.invoke("a", run_id="r", callbacks=[recorder]))
    while len(recorder.seen) < 2:
        await asyncio.sleep(0.01)
    assert app.detach("r")
    assert (await pause_of(call)).interrupts == ()
    assert [each[0] for each in recorder.seen] == ["start", "start", "end", "end"]
    assert not app.detach("r")
    gate.opened.set()
    assert await app.result("r") == "A"


@pytest.mark.parametrize("how", ["task", "stream", "timeout", "runs", "temporal"])
async def test_a_cancel_reaches_the_node_and_the_run_can_be_resumed(cluster, how):
    gate = Gate()

    async def slow(text: str) -> AsyncIterator[str]:
        yield text
        await gate.wait()

    app = await cluster.serve(line(slow))
    if how == "stream":
        async with app.stream("a", run_id="r") as chunks:
            await anext(chunks)
    elif how == "timeout":
        with pytest.raises(RunTimeoutError):
            await app.invoke("a", run_id="r", timeout=1)
    else:
        call = asyncio.create_task(app.invoke("a", run_id="r"))
        await gate.reached.wait()
        if how == "task":
            call.cancel()
        else:
            await (app.runs.cancel("r") if how == "runs" else (await cluster.workflow(app, "r")).cancel())
        with pytest.raises(asyncio.CancelledError if how == "task" else RunCancelledError):
            await call
    assert gate.left.is_set() == gate.reached.is_set()
    assert (await app.runs.info("r")).status == "cancelled"
    gate.opened.set()
    assert await app.invoke(Resume("r")) == "a"


async def test_deps_and_bound_callbacks_are_the_workers_and_options_are_the_callers(cluster):
    async def greet(text: str, ctx: Context) -> str:
        return f"{ctx.deps} {text}{ctx.options.get('mark', '')}"

    app, recorder = line(greet).compile(store=cluster.store), Recorder()
    await cluster.worker(app.bind(deps="hello", callbacks=[recorder]))
    remote = cluster.remote(app.bind(deps="the caller's", callbacks=[recorder]))
    assert await remote.invoke("you", options={"greet": {"mark": "!"}}) == "hello you!"
    assert len(recorder.seen) == 4
    with pytest.raises(UsageError, match="deps= cannot travel"):
        await remote.invoke("you", deps=1)
    with pytest.raises(UsageError, match="callbacks= cannot travel"):
        remote.bind(callbacks=[recorder])
    with pytest.raises(UsageError, match="start"):
        await remote.start("you", timeout=1)


async def test_a_conversation_goes_on(cluster):
    async def remember(text: str, ctx: Context[Log]) -> str:
        return ctx.state(lambda log: log.lines.append(text) or " ".join(log.lines))

    local = line(remember, state=Log).compile(store=cluster.store)
    await cluster.worker(local)
    assert await cluster.remote(local).invoke("a", conversation="c") == "a"
    assert await local.invoke("b", conversation="c") == "a b"
    assert await cluster.remote(local).invoke("c", conversation="c") == "a b c"


async def test_a_fork_does_not_hear_the_chunks_of_its_original(cluster):
    takes = iter(["first", "second"])

    async def draft(text: str) -> AsyncIterator[str]:
        yield next(takes)

    app = await cluster.serve(line(shout, draft))
    assert await listed(app.stream("a", run_id="r")) == ["first"]
    assert await listed(app.stream(Resume(await app.runs.fork("r", 1)))) == ["second"]


async def test_an_agent_streams_and_waits_for_approval(cluster):
    def refund(amount: int) -> str:
        """Pay money back."""
        return f"paid {amount}"

    model = ScriptedModel([ToolCall(id="1", name="refund", arguments='{"amount": 5}'), "It is paid back"])
    agent = Agent(model, tools=[tool(refund, approval=True)], store=cluster.store)
    await cluster.worker(agent)
    remote = cluster.remote(agent)
    with pytest.raises(Paused) as caught:
        await remote.invoke("Refund me")
    chunks = await listed(remote.stream(Resume(caught.value.run_id, {caught.value.interrupts[0].id: True})))
    assert len(chunks) > 2 and "".join(chunk.text for chunk in chunks) == "It is paid back"
    assert model.calls[-1].messages[-1].text == "paid 5"


async def test_a_50_mb_value_passes_and_no_value_enters_the_history(cluster):
    async def turn(text: str) -> AsyncIterator[str]:
        yield text[::-1]

    app = await cluster.spread(line(turn, turn={"queue": cluster.other}))
    given = "needle" + "x" * 50_000_000
    assert await listed(app.stream(given, run_id="r")) == [given[::-1]]
    workflow = await cluster.workflow(app, "r")
    await workflow.result()
    assert sum(event.ByteSize() for event in (await workflow.fetch_history()).events) < 5000
