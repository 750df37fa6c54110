"""Runs that change workers: by a drain, by a death, or because a worker does not fit them."""

import asyncio
import json
import time
from collections.abc import AsyncIterator

import pytest

from plait import Context, Resume
from plait.agents import Agent
from plait.callbacks import Absent
from plait.errors import DispatchError, RunCancelledError
from plait.events import Chunk, Discarded, NodeEnd, NodeStart
from plait.journal import records
from plait.journal.ledger import ledger
from plait.messages import ToolCall
from plait.stores import PostgresStore
from plait.temporal.driving import MAX_ATTEMPTS
from plait.testing import ScriptedModel
from tests.support.postgres import connect
from tests.temporal.graphs import Gate, confirm, line, listed, pause_of, shout, until, until_status


async def sign(text: str, ctx: Context) -> str:
    return f"{text} by {ctx.deps}"


async def test_a_drain_lets_the_running_node_finish_and_hands_over_the_rest(cluster, caplog):
    gate = Gate()
    app = line(gate.node, sign).compile(store=cluster.store)
    first = await cluster.worker(app.bind(deps="first"), grace=60)
    call = asyncio.create_task(cluster.remote(app).invoke("a"))
    await gate.reached.wait()
    await cluster.worker(app.bind(deps="second"))
    with caplog.at_level("INFO", "plait"):
        draining = asyncio.create_task(first.aclose())
        while "handing over" not in caplog.text:
            await asyncio.sleep(0.01)
    gate.opened.set()
    assert (await call, gate.entries) == ("a by second", 1)
    await draining


@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize("second", [["a", "b", "c"], ["ab", "c"], ["x", "y"]], ids=["same", "recut", "other"])
async def test_a_stream_that_changes_workers_repeats_nothing_and_mixes_nothing(cluster, second, placed):
    async def draft(text: str, ctx: Context) -> AsyncIterator[str]:
        for chunk in ctx.deps:
            yield chunk
        if ctx.deps == ["a"]:
            await asyncio.Event().wait()

    queue = cluster.other if placed else cluster.queue
    app = line(draft, draft={"queue": queue} if placed else {}).compile(store=cluster.store)
    if placed:
        await cluster.worker(app)
    first = await cluster.worker(app.bind(deps=["a"]), queues=queue, grace=0.01)
    async with cluster.remote(app).stream("", run_id="r") as chunks:
        assert await anext(chunks) == "a"
        await first.aclose()
        await cluster.worker(app.bind(deps=second), queues=queue)
        if second[0] == "x":
            with pytest.raises(DispatchError, match="discard what was streamed"):
                await anext(chunks)
        else:
            assert "".join(await listed(chunks)) == "bc"
    assert await cluster.remote(app).invoke(Resume("r")) == "".join(second)


async def test_an_agent_that_changes_workers_between_replies_streams_on(cluster):
    gate = Gate()

    async def look_up(topic: str) -> str:
        """Find out."""
        await gate.wait()
        return "rain"

    call = ToolCall(id="1", name="look_up", arguments='{"topic": "weather"}')
    agent = Agent(ScriptedModel([["Let me ", "see. ", call], "It will rain"]), tools=[look_up], store=cluster.store)
    await cluster.worker(agent)
    reading = asyncio.create_task(listed(cluster.remote(agent).stream("Weather?", run_id="r")))
    await gate.reached.wait()
    await agent.runs.pause("r", requeue=True)
    gate.opened.set()
    assert "".join(chunk.text for chunk in await reading) == "Let me see. It will rain"


async def test_events_say_what_a_lost_worker_has_left_unfinished(cluster):
    gate = Gate()

    async def draft(text: str) -> AsyncIterator[str]:
        yield "a"
        await gate.wait()

    app = line(shout, draft).compile(store=cluster.store)
    await cluster.worker(app)
    async with cluster.remote(app).events("", run_id="r", only=(NodeStart, NodeEnd, Chunk, Discarded)) as stream:
        while not isinstance(await anext(stream), Chunk):
            pass
        await app.runs.pause("r", grace=0, requeue=True)
        await gate.left.wait()
        gate.opened.set()
        events = await listed(stream)
    assert [event.type for event in events if event.path == ("draft",)][-4:] == ["discarded", "start", "chunk", "end"]
    assert not any(event.path == ("shout",) for event in events)
    assert events[-1].output is not Absent.DISCARDED


async def test_a_worker_whose_graph_does_not_fit_leaves_the_run_unharmed_and_says_why(cluster, caplog):
    app = line(shout, confirm).compile(store=cluster.store)
    pause = await pause_of(app.invoke("a", run_id="r"))
    misfit = await cluster.worker(line(sign).compile(store=cluster.store))
    await cluster.remote(app).start(Resume("r", {pause.interrupts[0].id: True}))
    before = await app.runs.info("r")
    with pytest.raises(DispatchError, match=r"refused it, since the graph has changed .*shout"):
        await cluster.remote(app, patience=0.2).result("r")
    assert "cannot take run 'r': the graph has changed" in caplog.text
    assert await app.runs.info("r") == before
    await misfit.aclose()
    await cluster.worker(app)
    await until_status(app, "r", "done")
    assert await cluster.remote(app).result("r") == "A:True"


async def test_a_node_that_outlasts_its_heartbeat_keeps_its_run(cluster, postgres_url):
    gate = Gate()

    async def block(text: str) -> str:
        time.sleep(3)  # and with it the heartbeats
        await gate.wait()
        return text

    with PostgresStore(postgres_url, lease=1.5) as store:
        app = line(block).compile(store=store)
        worker, remote = await cluster.worker(app), cluster.remote(app)
        workflow = await cluster.workflow(remote, await remote.start("a", run_id="r"))

        async def is_retried():
            pending = (await workflow.describe()).raw_description.pending_activities
            return any(each.attempt > 1 and each.HasField("last_heartbeat_time") for each in pending)

        await until(is_retried)
        gate.opened.set()
        assert (await remote.result("r"), gate.entries) == ("a", 1)
        await worker.aclose()


async def test_through_a_pooler_and_old_messages_are_deleted(cluster, postgres_url, pgbouncer_url):
    def messages():
        with connect(postgres_url) as db:
            return {run_id for (run_id,) in db.execute("SELECT run_id FROM plait_messages")}

    with PostgresStore(pgbouncer_url) as store:
        app = line(shout).compile(store=store)
        worker = await cluster.worker(app)
        for run_id in ("old", "deleted", "recent"):
            assert await listed(cluster.remote(app).stream("a", run_id=run_id)) == ["A"]
        await worker.aclose()
        await app.runs.delete("deleted")
    with connect(postgres_url) as db:
        db.execute("UPDATE plait_runs SET updated = updated - 3600 WHERE run_id = 'old'")
    await cluster.worker(app.bind(store=cluster.store))
    assert await until(lambda: asyncio.to_thread(lambda: "old" not in messages())) and messages() == {"recent"}


async def test_a_terminated_workflow_leaves_its_run_to_be_resumed(cluster):
    gate = Gate()
    app = await cluster.serve(line(gate.node, shout))
    await app.start("a", run_id="r")
    await gate.reached.wait()
    await (await cluster.workflow(app, "r")).terminate()
    with pytest.raises(DispatchError, match="its workflow is terminated"):
        await cluster.remote(app, patience=0.2).result("r")
    gate.opened.set()
    assert await app.invoke(Resume("r")) == "A"


async def test_a_run_that_is_deleted_while_it_waits_ends_its_workflow(cluster):
    app = line(shout).compile(store=cluster.store)
    remote = cluster.remote(app)
    workflow = await cluster.workflow(remote, await remote.start("a"))
    await app.runs.delete((await app.runs.list())[0].run_id)
    await cluster.worker(app)
    assert await workflow.result() is None


async def die_in(cluster, url, run_id, signal=None):
    """Leave a run as a worker does that takes it up and is killed."""
    book = ledger(cluster.store)
    saved = await book.read(run_id)
    resumed = records.Resumed(0.0, records.decode(saved.records, run_id)[0].shape, {}, False)
    lease = await book.claim(saved.info, records=[records.encode([resumed])])
    await lease.release("running")
    if signal:
        with connect(url) as db:
            db.execute("UPDATE plait_runs SET signals = %s", [f"0:{json.dumps(signal).encode().hex()} "])


async def test_a_cancel_that_a_dead_worker_never_heard_holds_for_the_next(cluster, postgres_url):
    gate = Gate()
    app = line(gate.node).compile(store=cluster.store)
    await cluster.remote(app).start("a", run_id="r")
    await die_in(cluster, postgres_url, "r", {"cancel": True, "grace": 0})
    await cluster.worker(app)
    with pytest.raises(RunCancelledError):
        await cluster.remote(app).result("r")
    assert gate.entries == 0


async def test_a_run_that_kills_its_workers_is_given_up(cluster, postgres_url):
    app = line(shout).compile(store=cluster.store)
    await cluster.remote(app).start("a", run_id="r")
    for _ in range(MAX_ATTEMPTS):
        await die_in(cluster, postgres_url, "r")
    await cluster.worker(app)
    with pytest.raises(DispatchError, match=f"has lost {MAX_ATTEMPTS} workers in one step"):
        await cluster.remote(app).result("r")
    assert await cluster.remote(app).invoke(Resume("r")) == "A"
