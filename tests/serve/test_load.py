"""Many streams at once, and a reader that does not read."""

import asyncio
import gc
import json
import re
import resource
import sys
from collections.abc import AsyncIterator

import pytest

from plait import Chain
from plait.stores import MemoryStore

STREAMS, CHUNKS = 1000, 20


@pytest.fixture(autouse=True)
def enough_sockets():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3 * STREAMS), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def open_stream(url, value):
    """By hand, since an HTTP client would take most of the time."""
    reader, writer = await asyncio.open_connection(url.host, url.port)
    body = json.dumps({"input": value})
    head = f"POST /stream HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    return reader, writer


async def settle(tasks):
    while len(asyncio.all_tasks()) > tasks:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("stored", [False, True])
async def test_a_thousand_streams_lose_and_mix_nothing_and_leave_nothing_behind(served, stored):
    everyone, finish = asyncio.Barrier(STREAMS), asyncio.Event()

    async def numbered(who: int) -> AsyncIterator[str]:
        await everyone.wait()
        for number in range(CHUNKS):
            yield f"{who}:{number}"
            await asyncio.sleep(0)
        await finish.wait()

    app = Chain[int, str]().then(numbered).compile(store=MemoryStore() if stored else None)
    http = await served(app)
    await http.get("/health")
    tasks = len(asyncio.all_tasks())

    async def read_and_leave(who):
        reader, writer = await open_stream(http.base_url, who)
        text = await reader.readuntil(f'"{who}:{CHUNKS - 1}"'.encode())
        writer.close()
        await writer.wait_closed()
        assert re.findall(r'data: "(.*)"', text.decode()) == [f"{who}:{number}" for number in range(CHUNKS)]

    async def blocks_after_a_wave():
        finish.clear()
        await asyncio.gather(*map(read_and_leave, range(STREAMS)))
        if stored:  # such runs outlive their clients
            finish.set()
        await settle(tasks)
        await http.get("/health")  # by its end, the callbacks of the last tasks have run
        for run in await app.runs.list(limit=STREAMS) if stored else []:
            assert run.status == "done"
            await app.runs.delete(run.run_id)
        gc.collect()
        return sys.getallocatedblocks()

    warm = await blocks_after_a_wave()
    assert await blocks_after_a_wave() - warm < STREAMS  # a leak would take at least one block for each stream


async def test_a_client_that_does_not_read_holds_its_run_back(served):
    made = 0

    async def endless(size: int) -> AsyncIterator[str]:
        nonlocal made
        while True:
            made += size
            yield "x" * size

    http = await served(Chain[int, str]().then(endless).compile())
    reader, writer = await open_stream(http.base_url, 10_000)
    await reader.readuntil(b"chunk")
    before = -1
    while made != before and made < 10**8:
        before = made
        for _ in range(5):
            await http.get("/health")
    writer.close()
    assert made < 10**8
