"""What is missing or wrong in a deployment gives an error that names it, and no run is lost or doubled."""

import asyncio

import pytest

from plait import Resume
from plait.errors import DispatchError, RunExistsError, UsageError
from plait.stores import MemoryStore, SQLiteStore
from plait.temporal import TemporalRunnable, Worker
from plait.temporal.connection import Connection
from tests.support.postgres import free_port
from tests.temporal.graphs import Gate, line, shout, until_status


async def test_no_server(cluster):
    app, address = line(shout).compile(store=cluster.store), f"127.0.0.1:{free_port()}"
    with pytest.raises(DispatchError, match=f"Temporal at '{address}' cannot be used"):
        await TemporalRunnable(app, address).invoke("a")
    with pytest.raises(DispatchError, match="cannot be used"):
        await Worker(app, address).__aenter__()
    assert await app.runs.list() == []


async def test_a_server_that_does_not_answer(cluster, monkeypatch):
    monkeypatch.setattr("plait.temporal.connection._PATIENCE_S", 0.2)
    held = []
    async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(DispatchError, match="no answer within"):
            await TemporalRunnable(line(shout).compile(store=cluster.store), address).invoke("a")
        for writer in held:
            writer.close()


async def test_no_worker_on_the_queue_and_then_another_queue(cluster):
    app = line(shout).compile(store=cluster.store)
    with pytest.raises(DispatchError, match=r"no worker serves the queue 'mistyped'.*The run is kept") as caught:
        await cluster.remote(app, queue="mistyped", patience=0.2).invoke("a")
    assert (await app.runs.info(caught.value.run_id)).status == "queued"
    await cluster.worker(app)
    assert await cluster.remote(app).invoke(Resume(caught.value.run_id)) == "A"


async def test_busy_workers_are_waited_for(cluster):
    gate = Gate()
    app = line(gate.node).compile(store=cluster.store)
    await cluster.worker(app, concurrency=1)
    await cluster.remote(app).start("a")
    await gate.reached.wait()
    call = asyncio.create_task(cluster.remote(app, patience=0.1).invoke("b"))
    assert not (await asyncio.wait([call], timeout=0.6))[0]
    gate.opened.set()
    assert await call == "b"


async def test_an_unknown_graph(cluster):
    await cluster.worker(line(shout, name="support").compile(store=cluster.store))
    with pytest.raises(DispatchError, match=r"has not been given 'suport': did you mean 'support'\?"):
        await cluster.remote(line(shout, name="suport").compile(store=cluster.store), patience=0.2).invoke("a")


async def test_a_store_that_the_workers_do_not_share(cluster, tmp_path):
    app = line(shout).compile(store=cluster.store)
    with SQLiteStore(tmp_path / "own.db") as own:
        stray = await cluster.worker(app.bind(store=own))
        with pytest.raises(DispatchError, match="callers and workers must share one store"):
            await cluster.remote(app, patience=0.2).invoke("a", run_id="r")
        assert [chunk async for chunk in cluster.remote(app.bind(store=own)).stream("b")] == ["B"]
        await stray.aclose()
    await cluster.worker(app)
    await until_status(app, "r", "done")


async def test_a_second_start_under_one_run_id_makes_no_second_run(cluster):
    gate = Gate()
    app, run_id = await cluster.serve(line(gate.node)), "🧵" * 256
    outcomes = await asyncio.gather(*(app.start(text, run_id=run_id) for text in "abcd"), return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["RunExistsError"] * 3 + ["str"]
    gate.opened.set()
    assert await app.result(run_id) == "abcd"[outcomes.index(run_id)]
    with pytest.raises(RunExistsError):
        await app.invoke("e", run_id=run_id)
    assert gate.entries == 1

    await app.runs.delete(run_id)
    assert await app.invoke("f", run_id=run_id) == "f"


async def test_a_start_that_was_stored_but_never_reached_the_server_is_found_by_a_worker(cluster, monkeypatch):
    async def fail(*_):
        raise DispatchError("the server has gone")

    app = line(shout).compile(store=cluster.store)
    await app.submit("b", run_id="only stored")
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "wake", fail)
        with pytest.raises(DispatchError, match=r"has gone\. The run is kept"):
            await cluster.remote(app).start("a", run_id="r")
    await cluster.worker(app)
    await until_status(app, "r", "done")
    assert (await app.runs.info("only stored")).status == "queued"


@pytest.mark.parametrize("make", [TemporalRunnable, Worker])
def test_what_cannot_work_is_refused_at_once(make, tmp_path):
    graph = line(shout)
    for store in (None, MemoryStore()):
        with pytest.raises(UsageError, match="needs a store that its callers and workers share"):
            make(graph.compile(store=store))
    with pytest.raises(UsageError, match="compiled graph"):
        make(graph)
    app = graph.compile(store=SQLiteStore(tmp_path / "runs.db"))
    with pytest.raises(UsageError, match="host:port"):
        make(app, 7233)
    with pytest.raises(UsageError, match="patience must be a number above 0"):
        make(app, patience=0)
    with pytest.raises(UsageError, match="needs a name"):
        make(app, **{"queue" if make is TemporalRunnable else "queues": ""})


def test_a_worker_refuses_two_graphs_of_one_name(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    with pytest.raises(UsageError, match="two things called 'line'"):
        Worker([line(shout).compile(store=store), line(shout).compile(store=store)])
