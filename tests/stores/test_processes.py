"""Several processes on one store: races, a frozen owner, a fork and an exit."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from plait.journal.ledger import ledger
from plait.stores import open_store

PRELUDE = """
import asyncio, os, signal, sys
from plait.errors import *
from plait.journal.ledger import ledger
from plait.stores import open_store

store = open_store(sys.argv[1])
runs = ledger(store)
"""


@pytest.fixture(params=["sqlite", "postgres"])
def target(request, tmp_path):
    return str(tmp_path / "db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@contextmanager
def process(script, target):
    command = [sys.executable, "-u", "-W", "error::ResourceWarning", "-c", PRELUDE + script, target]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, bufsize=1) as child:
        try:
            yield child
        finally:
            child.kill()


TAKE_TURNS = """
async def main():
    turns = 0
    while turns < 5:
        newest = await runs.runs(conversation="c", limit=1)
        follows, _, values = await runs.read(newest[0].run_id) if newest else (None, [], [])
        try:
            lease = await runs.begin(f"{os.getpid()}-{turns}", graph="g", conversation="c", follows=follows)
        except RunBusyError:
            continue
        await lease.release("done", [], [(len(values), lease.run_id.encode())])
        turns += 1

print("ready")
input()
asyncio.run(main())
"""


async def test_processes_that_make_the_store_at_once_take_turns_in_a_conversation(target):
    with ExitStack() as stack:
        children = [stack.enter_context(process(TAKE_TURNS, target)) for _ in range(4)]
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 4
        for child in children:
            print(file=child.stdin)
        assert [child.stdout.read() for child in children] == [""] * 4
    async with open_store(target) as store:
        ids = [info.run_id for info in await ledger(store).runs()][::-1]
        assert len(ids) == 20
        assert [data.decode() for _, data in (await ledger(store).read(ids[0])).values] == ids


STALL = """
async def main():
    store.lease = 1
    lease = await runs.begin("a", graph="g", records=[b"first"])
    print("begun")
    os.kill(os.getpid(), signal.SIGSTOP)
    try:
        await lease.release("done", [b"late"])
    except LeaseLostError:
        print("refused")

asyncio.run(main())
"""


@pytest.mark.usefixtures("exact_stderr")
async def test_an_owner_that_was_frozen_and_replaced_cannot_write(target):
    with process(STALL, target) as child, open_store(target) as store:
        assert child.stdout.readline() == "begun\n"
        while (info := await ledger(store).info("a")).owned:
            await asyncio.sleep(0.02)
        lease = await ledger(store).claim(info)
        child.send_signal(signal.SIGCONT)
        assert child.stdout.read() == "refused\n"
        await lease.release("done", [b"second"])
        assert (await ledger(store).read("a")).records == [b"first", b"second"]


FORK = """
async def child():
    lease = await runs.begin("child", graph="g")
    os.write(begun, b".")
    os.read(closed, 1)
    await lease.release("done", [b"after the parent closed"])

async def parent():
    lease = await runs.begin("parent", graph="g")
    for _ in range(50):
        lease.write([b"r"], [])
    if (pid := os.fork()) == 0:
        asyncio.run(child())
        os._exit(0)
    os.read(has_begun, 1)
    await lease.release("done")
    store.close()
    os.write(has_closed, b".")
    sys.exit(os.waitpid(pid, 0)[1])

(has_begun, begun), (closed, has_closed) = os.pipe(), os.pipe()
asyncio.run(parent())
"""


async def test_a_forked_child_and_its_parent_both_go_on(target):
    with process(FORK, target) as child:
        assert child.wait() == 0, child.stdout.read()
    async with open_store(target) as store:
        assert (await ledger(store).read("parent")).records == [b"r"] * 50
        assert (await ledger(store).read("child")).records == [b"after the parent closed"]


EXIT = """
async def main():
    lease = await runs.begin("a", graph="g")
    for _ in range(200):
        lease.write([b"r"], [])

asyncio.run(main())
"""


async def test_a_process_that_never_closes_its_store_exits_quietly_with_its_writes_made(target):
    with process(EXIT, target) as child:
        assert (child.stdout.read(), child.wait()) == ("", 0)
    async with open_store(target) as store:
        assert len((await ledger(store).read("a")).records) == 200


def test_the_stores_load_no_postgres_driver_and_name_the_extra(tmp_path):
    script = "assert 'psycopg' not in sys.modules; sys.modules['psycopg'] = None; open_store('postgres://127.0.0.1/d')"
    with process(script, str(tmp_path / "db")) as child:
        assert "[postgres]" in child.stdout.read().splitlines()[-1]
