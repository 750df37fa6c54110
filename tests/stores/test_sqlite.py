"""What is particular to a SQLite file: its mode, its size, its damage and a full disk."""

import asyncio
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from plait.errors import DamagedStoreError, StoreError, UsageError
from plait.journal.ledger import ledger
from plait.stores import SQLiteStore, open_store, sqlite


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def edit(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def secrets_in(folder):
    # Read by another process, since closing the file here would drop this one's locks.
    return set(map(int, set(re.findall(rb"<secret (\d+)>", subprocess.check_output(["cat", *folder.iterdir()])))))


async def fill(path):
    async with SQLiteStore(path) as store:
        lease = await ledger(store).begin("a", graph="g", records=[b"0", b"1", b"2"], values=[(4, b"v")])
        await lease.release("done")


async def test_the_file_and_its_log_are_for_the_owner_alone(path):
    async with open_store(path) as store:
        await ledger(store).begin("a", graph="g")
        modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == {"runs.db": 0o600, "runs.db-wal": 0o600, "runs.db-shm": 0o600}


@pytest.mark.parametrize("content", ["text", "one byte", "another database", "a newer format"])
async def test_a_file_that_is_not_ours_is_refused_and_left_as_it_is(path, content):
    if content == "another database":
        edit(path, "CREATE TABLE orders (id)")
    elif content == "a newer format":
        await fill(path)
        edit(path, "UPDATE plait_format SET version = 2")
    else:
        path.write_text("\n" if content == "one byte" else "notes\n" * 500)
    before = path.read_bytes()
    async with SQLiteStore(path) as store:
        with pytest.raises(DamagedStoreError, match="format 2" if "format" in content else "no Plait store"):
            await ledger(store).begin("b", graph="g")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("DELETE FROM plait_records WHERE id % 8 = 1", "record 1 of run 'a' is missing"),
        ("DELETE FROM plait_records WHERE id % 8 = 2", "record 2 of run 'a' is missing"),
        ("UPDATE plait_records SET data = x'0011223344' WHERE id % 8 = 1", "record 1 of run 'a' fails"),
        ("UPDATE plait_records SET data = (SELECT data FROM plait_records LIMIT 1)", "record 1 of run 'a' fails"),
        ("UPDATE plait_values SET data = 'text'", "value 4 of run 'a' fails"),
    ],
)
async def test_damage_is_named(path, damage, named):
    await fill(path)
    edit(path, damage)
    async with SQLiteStore(path) as store:
        with pytest.raises(DamagedStoreError, match=named):
            await ledger(store).read("a")


@pytest.mark.parametrize("seed", range(5))
async def test_deleted_data_leaves_the_file_and_its_log(path, seed):
    chance = random.Random(seed)
    async with SQLiteStore(path) as store:
        leases = [await ledger(store).begin(f"r{n}", graph="g") for n in range(20)]
        for ref in range(2000):
            n = chance.randrange(20)
            data = b"<secret %d>" % n * chance.choice([1, 1, 3, 10, 50, 500])
            leases[n].write([data], [(ref, data)])
        for lease in leases:
            await lease.release("done")
    doomed = chance.sample(range(20), 20)
    while doomed:
        async with SQLiteStore(path) as store:
            for turn in range(4):
                lease = await ledger(store).claim(await ledger(store).info(f"r{doomed.pop()}"))
                await lease.rewrite("done", None, None)
                if turn == 0:
                    assert secrets_in(path.parent) == set(doomed)
        assert secrets_in(path.parent) == set(doomed)


async def test_a_step_costs_little_more_than_its_bytes(path):
    async with SQLiteStore(path) as store:
        lease = await ledger(store).begin("a", graph="g")
        for n in range(2000):
            lease.write([bytes(15), bytes(15)], [(2 * n, bytes(550)), (2 * n + 1, bytes(20))])
        await lease.release("done")
    assert sum(file.stat().st_size for file in path.parent.iterdir()) < 800 * 2000


FULL_DISK = """
import asyncio, resource, sys
from plait.errors import StoreError
from plait.journal.ledger import ledger
from plait.stores import SQLiteStore

async def main():
    lease = await ledger(SQLiteStore(sys.argv[1])).begin("a", graph="g", records=[b"kept"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
    lease.write([bytes(1_000_000)], [])
    try:
        await lease.release("done", [b"after"])
    except StoreError as error:
        print(type(error.__cause__).__name__, error)

asyncio.run(main())
"""


async def test_a_full_disk_fails_the_run_with_the_cause_and_it_can_go_on(path):
    said = subprocess.check_output([sys.executable, "-c", FULL_DISK, path], text=True)
    assert re.match(r"OperationalError SQLiteStore.* could not be written: .*disk", said)
    async with SQLiteStore(path) as store:
        info, records, _ = await ledger(store).read("a")
        assert (info.status, records) == ("failed", [b"kept"])
        await (await ledger(store).claim(info)).release("done")


async def test_a_path_that_cannot_be_opened_is_named(tmp_path):
    for path in tmp_path, tmp_path / "missing" / "runs.db":
        async with SQLiteStore(path) as store:
            with pytest.raises(StoreError, match=re.escape(str(path))):
                await ledger(store).runs()


@pytest.mark.parametrize(
    "target", ["", ":memory:", "mysql://u:hunter2@h/d", "postgresql+psycopg://u:hunter2@h/d", "host=h password=hunter2"]
)
def test_what_is_no_path_is_refused_without_its_password(target):
    with pytest.raises(UsageError) as caught:
        open_store(target)
    assert "hunter2" not in str(caught.value)


async def test_a_lock_that_is_never_given_up_is_named_and_the_store_works_afterwards(path, monkeypatch):
    monkeypatch.setattr(sqlite, "_PATIENCE", 0.05)
    async with SQLiteStore(path) as store:
        await ledger(store).runs()
        with closing(sqlite3.connect(path)) as frozen:
            frozen.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked by another process"):
                await ledger(store).begin("a", graph="g")
        await asyncio.sleep(0.01)
        await (await ledger(store).begin("a", graph="g")).release("done")
