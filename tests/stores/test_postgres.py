"""What is particular to PostgreSQL: lost connections, a pooler, a frozen client and passwords."""

import asyncio
import socket
import threading
import traceback
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from plait.errors import DamagedStoreError, StoreError, UsageError
from plait.journal.ledger import ledger
from plait.stores import Change, PostgresStore, open_store, postgres
from tests.support.postgres import at_port, connect

pytest.importorskip("psycopg", reason='needs: pip install ".[postgres]"')


class Wire:
    """A relay to the server that can lose the next COMMIT or its answer, or stop passing anything on."""

    def __init__(self, port):
        self.port, self.lose, self.losses, self.silent, self.tasks = port, None, 0, False, set()

    async def relay(self, client_in, client_out):
        self.tasks.add(asyncio.current_task())
        server_in, server_out = await asyncio.open_connection("127.0.0.1", self.port)

        async def pump(source, sink, carries):
            try:
                while data := await source.read(65536):
                    if self.lose == carries and b"COMMIT\0" in data and wrote:
                        self.lose, self.losses = None, self.losses + 1
                        break
                    if b"BEGIN ISOLATION" in data:
                        wrote[:] = [True] * (b"READ ONLY" not in data)
                    if not self.silent:
                        sink.write(data)
            finally:
                client_out.close()
                server_out.close()

        wrote = []
        pumps = pump(client_in, server_out, "request"), pump(server_in, client_out, "answer")
        await asyncio.gather(*pumps, return_exceptions=True)


@asynccontextmanager
async def wired(url):
    wire = Wire(urlsplit(url).port)
    async with await asyncio.start_server(wire.relay, "127.0.0.1", 0) as wire.server:
        async with PostgresStore(at_port(url, wire.server.sockets[0].getsockname()[1])) as store:
            yield wire, ledger(store)
        await asyncio.gather(*wire.tasks)


async def test_connections_dropped_between_saves_are_made_again(postgres_url):
    async with open_store(postgres_url) as store:
        lease = await ledger(store).begin("a", graph="g")
        with connect(postgres_url) as admin:
            for n in range(3):
                ours = "application_name = 'plait' AND datname = current_database()"
                killed = admin.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {ours}")
                assert killed.fetchall()
                await lease.write([b"%d" % n], [(n, b"v")])
        assert (await ledger(store).read("a")).records == [b"0", b"1", b"2"]


@pytest.mark.parametrize("lost", ["request", "answer"])
async def test_a_connection_dropped_at_a_commit_writes_each_record_once(postgres_url, lost):
    async with wired(postgres_url) as (wire, runs):

        async def cut(call):
            wire.lose = lost
            return await call()

        await runs.runs()
        lease, heard = await cut(lambda: runs.begin("a", graph="g", conversation="c", records=[b"0"])), []
        lease.on_signal = heard.append
        await cut(lambda: asyncio.gather(lease.write([b"1"], [(0, b"v")]), lease.write([b"2"], [])))
        assert await cut(lambda: runs.signal("a", b"once"))
        await cut(lambda: lease.release("paused", [b"3"]))
        info = await runs.info("a")
        lease = await cut(lambda: runs.claim(info, records=[b"4"]))
        assert (await runs.read("a"))[1:] == ([b"0", b"1", b"2", b"3", b"4"], [(0, b"v")])
        await cut(lambda: lease.rewrite("done", None, None))
        assert (await runs.runs(), heard, wire.losses) == ([], [b"once"], 6)


async def test_a_server_that_falls_silent_and_goes_away_fails_the_write(postgres_url, monkeypatch):
    async with wired(postgres_url) as (wire, runs):
        lease = await runs.begin("a", graph="g")
        monkeypatch.setattr(postgres, "_SILENCE", 0.3)
        monkeypatch.setattr(postgres, "_PATIENCE", 0.3)
        wire.silent = True
        wire.server.close()
        with pytest.raises(StoreError, match="refused"):
            await lease.release("done")


async def test_concurrent_runs_work_through_pgbouncer(pgbouncer_url):
    async def drive(runs, run_id):
        lease = await runs.begin(run_id, graph="g")
        for n in range(12):  # past the count at which psycopg would prepare a statement
            await lease.write([b"r"], [(n, b"v")])
            assert len((await runs.read(run_id)).records) == n + 1
        await lease.release("done")

    async with PostgresStore(pgbouncer_url) as one, PostgresStore(pgbouncer_url) as other:
        await asyncio.gather(*(drive(ledger([one, other][n % 2]), f"r{n}") for n in range(16)))
        assert len(await ledger(one).runs(status="done")) == 16


async def test_an_owner_frozen_inside_a_commit_does_not_keep_its_successor_out(postgres_url):
    frozen, thaw = threading.Event(), threading.Event()

    class Freezing(list):
        def __iter__(self):
            frozen.set()
            thaw.wait()
            return super().__iter__()

    async with PostgresStore(postgres_url, lease=0.1) as old, PostgresStore(postgres_url) as new:
        await (await ledger(new).begin("a", graph="g")).release("paused")
        (head,) = new.heads(["a"])
        late = Change("a", (head.owner, head.info.version), "old", 1, 1, Freezing([(0, b"late")]))
        commit = asyncio.create_task(asyncio.to_thread(old.commit, [late]))
        await asyncio.to_thread(frozen.wait)
        try:
            await (await ledger(new).claim(head.info)).release("done", [b"mine"])
        finally:
            thaw.set()
        assert await commit is False
        assert (await ledger(new).read("a")).records == [b"mine"]


@pytest.mark.parametrize(
    ("table", "named"), [("plait_format AS SELECT 2 AS version", "format 2"), ("plait_runs ()", "no Plait store")]
)
async def test_tables_that_are_not_ours_are_refused(postgres_url, table, named):
    with connect(postgres_url) as admin, PostgresStore(postgres_url) as store:
        admin.execute(f"CREATE TABLE {table}")
        with pytest.raises(DamagedStoreError, match=named):
            await ledger(store).runs()


@pytest.mark.parametrize("url", ["postgresql://u:hunter2@{}/d", "postgresql://u@{}/d?password=hunter2"])
async def test_a_server_that_is_down_is_an_error_without_the_password(url, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with open_store(url.format(f"127.0.0.1:{deaf.getsockname()[1]}")) as store:
            with pytest.raises(StoreError, match="refused") as caught:
                await ledger(store).runs()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(store)


@pytest.mark.parametrize("password", ["hunter2%zz", "a@hunter2", "a?b@hunter2", "1/hunter2", "a/hunter2"])
def test_a_password_that_is_not_escaped_is_refused_and_not_shown(password):
    with pytest.raises(UsageError, match="%40") as caught:
        PostgresStore(f"postgresql://u:{password}@127.0.0.1/d")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
