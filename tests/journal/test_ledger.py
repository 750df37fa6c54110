"""The ledger's threads, leases and failures. What it promises of every store is in the store contract."""

import asyncio
import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.errors import LeaseLostError, RunBusyError, StoreError, UsageError
from plait.journal.ledger import ledger
from plait.stores import Change, MemoryStore, SQLiteStore


class Staged(MemoryStore):
    """A blocking store whose commits a test can count, hold back and break."""

    blocking = True

    def __init__(self, **settings):
        super().__init__(**settings)
        self.commits = 0
        self.entered, self.open = threading.Event(), threading.Event()
        self.open.set()
        self.before = self.after = lambda changes: None

    def commit(self, changes):
        self.commits += 1
        self.entered.set()
        self.open.wait()
        self.before(changes)
        landed = super().commit(changes)
        self.after(changes)
        return landed


def unplug(changes):
    raise OSError("unplugged")


@pytest.fixture
def store():
    with Staged() as store:
        yield store


async def until_free(runs, run_id):
    while (info := await runs.info(run_id)).owned:
        await asyncio.sleep(0.01)
    return info


async def test_concurrent_runs_share_commits(store):
    leases = [await ledger(store).begin(f"r{n}", graph="g") for n in range(100)]
    store.open.clear()
    store.commits = 0
    writes = [lease.write([b"r"], []) for lease in leases]
    store.open.set()
    await asyncio.gather(*writes)
    assert store.commits <= 2


async def test_a_write_whose_future_is_cancelled_or_dropped_still_lands_or_fails_quietly(store, caplog):
    lease = await ledger(store).begin("a", graph="g", values=[(0, b"v")])
    lease.write([b"1"], []).cancel()
    lease.write([b"2"], [])
    lease.write([b"3"], [(0, b"again")])
    with pytest.raises(StoreError):
        await lease.release("done")
    gc.collect()
    assert (await ledger(store).read("a")).records == [b"1", b"2"]
    assert not caplog.records


async def test_a_ref_out_of_range_fails_the_lease_like_any_other_write(store):
    lease = await ledger(store).begin("a", graph="g")
    lease.write([b"1"], [(-1, b"v")])
    with pytest.raises(StoreError, match="-1"):
        await lease.release("done", [b"2"])
    info, records, _ = await ledger(store).read("a")
    assert (info.status, info.owned, records) == ("failed", False, [])


async def test_a_store_that_is_down_fails_all_runs_without_trying_each(store):
    leases = [await ledger(store).begin(f"r{n}", graph="g") for n in range(50)]
    store.open.clear()
    store.before, store.commits = unplug, 0
    writes = [lease.write([b"r"], []) for lease in leases]
    store.open.set()
    errors = await asyncio.gather(*writes, return_exceptions=True)
    assert {(type(error), type(error.__cause__)) for error in errors} == {(StoreError, OSError)}
    assert store.commits <= 4


@pytest.mark.parametrize("seed", range(10))
async def test_whatever_fails_a_journal_has_no_gap_and_all_that_was_acknowledged(store, seed):
    chance = random.Random(seed)
    leases = [await ledger(store).begin(f"r{n}", graph="g") for n in range(8)]
    store.before = store.after = lambda changes: chance.random() < 0.1 and unplug(changes)
    records = [b"%d" % n for n in range(20)]

    async def drive(lease):
        writes = []
        for record in records:
            writes.append(lease.write([record], []))
            if chance.random() < 0.5:
                await asyncio.wait(writes)
        return await asyncio.gather(*writes, return_exceptions=True)

    for lease, outcomes in zip(leases, await asyncio.gather(*map(drive, leases)), strict=True):
        saved, good = (await ledger(store).read(lease.run_id)).records, outcomes.count(None)
        assert outcomes[:good] == [None] * good
        assert saved == records[: len(saved)]
        assert len(saved) >= good


@pytest.mark.parametrize("claiming", [False, True])
async def test_a_caller_cancelled_while_taking_a_lease_leaves_the_run_free(store, claiming):
    runs = ledger(store)
    if claiming:
        await (await runs.begin("a", graph="g")).release("paused")
    store.open.clear()
    store.entered.clear()
    task = asyncio.create_task(runs.claim(await runs.info("a")) if claiming else runs.begin("a", graph="g"))
    await asyncio.to_thread(store.entered.wait)
    while task.cancel():
        await asyncio.sleep(0)
    store.open.set()
    await runs.begin("later", graph="g")
    info = await runs.info("a")
    assert (info.status, info.owned) == ("cancelled", False)


async def test_a_released_lease_cannot_write(store):
    lease = await ledger(store).begin("a", graph="g")
    await lease.release("done")
    with pytest.raises(LeaseLostError, match="released"):
        await lease.write([b"late"], [])


@pytest.mark.parametrize("kind", [MemoryStore, Staged])
async def test_a_lease_is_renewed_while_the_event_loop_is_blocked(kind):
    with kind(lease=0.6) as store:
        await ledger(store).begin("a", graph="g")
        before = await ledger(store).info("a")
        time.sleep(1)
        assert await ledger(store).info("a") == before
        with pytest.raises(RunBusyError):
            await ledger(store).claim(before)


def test_a_lease_whose_loop_was_closed_runs_out():
    with MemoryStore(lease=0.1) as store:
        asyncio.run(ledger(store).begin("a", graph="g"))
        assert asyncio.run(until_free(ledger(store), "a")).status == "running"


async def test_an_owner_that_cannot_renew_is_told():
    with Staged(lease=0.1) as store:
        lease, lost = await ledger(store).begin("a", graph="g"), asyncio.Queue()
        lease.on_lost = lost.put_nowait
        store.before = unplug
        assert "unplugged" in str(await lost.get())


async def test_a_signal_and_a_takeover_are_noticed_through_another_connection(tmp_path):
    with SQLiteStore(tmp_path / "db") as mine, SQLiteStore(tmp_path / "db") as theirs:
        lease, heard = await ledger(mine).begin("a", graph="g"), asyncio.Queue()
        lease.on_signal = lease.on_lost = heard.put_nowait
        assert await ledger(theirs).signal("a", b"pause")
        assert await heard.get() == b"pause"
        (head,) = theirs.heads(["a"])
        same = (head.owner, head.info.version)
        theirs.commit([Change("a", same, "successor", head.info.version + 1, 0, status="running")])
        assert isinstance(await heard.get(), LeaseLostError)


@pytest.mark.parametrize("kind", [MemoryStore, Staged])
def test_many_loops_and_threads_share_one_ledger(kind):
    async def drive(run_id):
        lease = await ledger(store).begin(run_id, graph="g")
        for n in range(50):
            await lease.write([b"%d" % n], [])
        await lease.release("done")
        return len((await ledger(store).read(run_id)).records)

    with kind() as store, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: asyncio.run(drive(f"r{n}")), range(12))) == [50] * 12


def test_a_store_that_is_never_closed_leaves_nothing(tmp_path):
    async def use(store):
        await (await ledger(store).begin("a", graph="g")).release("done")
        await ledger(store).read("a")

    before, store = set(threading.enumerate()), SQLiteStore(tmp_path / "db")
    asyncio.run(use(store))
    gone = weakref.ref(store)
    del store
    for thread in set(threading.enumerate()) - before:
        thread.join()
    gc.collect()
    assert gone() is None
    assert [file.name for file in tmp_path.iterdir()] == ["db"]


async def test_closing_writes_what_is_queued_and_ends_the_threads(tmp_path):
    before = set(threading.enumerate())
    with SQLiteStore(tmp_path / "db") as store:
        lease = await ledger(store).begin("a", graph="g")
        await ledger(store).info("a")
        for _ in range(100):
            lease.write([b"r"], [])
    assert set(threading.enumerate()) <= before
    with pytest.raises(StoreError, match="closed"):
        await ledger(store).info("a")
    async with SQLiteStore(tmp_path / "db") as store:
        assert len((await ledger(store).read("a")).records) == 100


@pytest.mark.parametrize(
    "call",
    [
        lambda runs: runs.runs(status="finished"),
        lambda runs: runs.runs(limit=-1),
        lambda runs: runs.info(7),
        lambda runs: runs.begin("", graph="g"),
        lambda runs: runs.signal("a", bytes(5000)),
    ],
)
async def test_a_wrong_argument_is_refused(store, call):
    with pytest.raises(UsageError):
        await call(ledger(store))
