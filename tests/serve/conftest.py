import asyncio
import json
import socket
from contextlib import AsyncExitStack

import httpx
import pytest
import uvicorn

from plait.serve import create_app
from plait.stores import SQLiteStore
from tests.serve.graphs import Words


class Caller(httpx.AsyncClient):
    async def events(self, path, body=None, **options):
        """The server-sent events of a request, as they come."""
        async with self.stream("GET" if body is None else "POST", path, json=body, **options) as response:
            assert response.headers["content-type"] == "text/event-stream", await response.aread()
            async for line in response.aiter_lines():
                if line.startswith("event: "):
                    name = line.removeprefix("event: ")
                elif line.startswith("data: "):
                    yield name, json.loads(line.removeprefix("data: "))

    async def outcome(self, run_id):
        return [data async for _, data in self.events(f"/runs/{run_id}/stream")][-1]


@pytest.fixture
async def caller():
    """Makes a client for a URL."""
    async with AsyncExitStack() as stack:
        yield lambda url: stack.enter_async_context(Caller(base_url=url, timeout=30, trust_env=False))


@pytest.fixture
async def listen(caller):
    """Runs an ASGI app on uvicorn in the test's own loop, and gives a client of it."""

    async def start(app):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=2048))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=2)
        server = uvicorn.Server(config)
        task = asyncio.create_task(server._serve([listener]))  # serve() would take over the signals

        async def stop():
            server.should_exit = True
            await task

        stack.push_async_callback(stop)
        return await caller(f"http://127.0.0.1:{listener.getsockname()[1]}")

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
def served(listen):
    """Serves a runnable. With `operator=True`, every request is the operator's."""

    async def start(runnable, operator=False, **options):
        return await listen(
            create_app(runnable, **({"authorize": lambda request: True} if operator else {}), **options)
        )

    return start


@pytest.fixture
def words():
    return Words()


@pytest.fixture
async def store(tmp_path):
    """Name it before `served`, so that it is closed after the server."""
    async with SQLiteStore(tmp_path / "runs.db") as store:
        yield store
