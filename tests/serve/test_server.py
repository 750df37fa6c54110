"""`serve` in real processes: its guards, its end, and what the next server makes of it."""

import asyncio
import socket
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from plait.errors import UsageError
from plait.serve import serve
from plait.stores import PostgresStore

TOKEN = "0123456789abcdef"


@pytest.fixture
async def launch(caller, tmp_path):
    processes = []

    async def start(store=tmp_path / "runs.db", *token):
        command = [sys.executable, "-m", "tests.serve.process", store, tmp_path, *token]
        process = await asyncio.create_subprocess_exec(*command, stdout=-1, cwd=Path(__file__).parents[2])
        processes.append(process)
        while not (line := await process.stdout.readline()).startswith(b"http"):
            assert line, "the server did not start"
        return process, await caller(line.decode().strip())

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def said(process):
    """What a server prints from now to its end."""
    return (await process.communicate())[0].decode().split()


async def test_on_loopback_no_web_page_or_proxy_becomes_the_operator(launch):
    _, http = await launch()
    here = f"localhost:{http.base_url.port}"

    async def status(path="/operator/runs", **headers):
        return (
            await http.get(path, headers={key.replace("_", "-"): value for key, value in headers.items()})
        ).status_code

    assert await status() == await status(host=here, origin=f"http://{here}") == await status(host="[::1]:1") == 200
    for origin in ("https://evil.example", "null", "http://127.0.0.1:1"):
        assert await status(origin=origin) == 403
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80"):
        assert await status(host=host, origin=f"http://{host}") == await status("/health", host=host) == 403
    assert await status(x_forwarded_for="203.0.113.7") == 403


async def test_with_a_token_only_health_and_the_empty_page_are_open(launch, tmp_path):
    _, http = await launch(tmp_path / "runs.db", TOKEN)
    for headers in ({}, {"authorization": "Bearer " + TOKEN[:-1]}, {"authorization": "Bearer é".encode()}):
        assert (await http.post("/runs", json={"input": ""}, headers=headers)).status_code == 401
        assert (await http.get("/operator/runs", headers=headers)).status_code == 401
    assert (await http.get("/inspector/%2e%2e/operator/runs")).status_code == 404
    assert (await http.get("/operator/runs", headers={"authorization": f"Bearer {TOKEN}"})).status_code == 200
    assert [(await http.get(path)).status_code for path in ("/health", "/inspector/")] == [200, 200]


def test_unsafe_or_impossible_settings_are_refused(words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]  # so that no server could start, even if a check were missing
        for options, cause in [
            ({"host": "0.0.0.0"}, "needs a token"),
            ({"host": ""}, "needs a token"),
            ({"token": "short"}, "16 or more"),
            ({}, "cannot listen"),
        ]:
            with pytest.raises(UsageError, match=cause):
                serve(words.compile(), port=port, **options)


async def test_a_run_whose_server_was_killed_is_finished_by_the_next(launch, tmp_path):
    process, http = await launch()
    run_id = (await http.post("/runs", json={"input": "x"})).json()["run_id"]
    await process.stdout.readuntil(b"second\n")
    process.kill()
    (tmp_path / "go").touch()
    process, http = await launch()
    assert (await http.outcome(run_id))["output"] == "x123"
    process.terminate()
    assert await said(process) == ["second", "third"]


async def test_on_sigterm_a_run_stops_at_a_safe_point_and_another_server_goes_on(launch, tmp_path, postgres_url):
    (one, first), (other, second) = await asyncio.gather(launch(postgres_url), launch(postgres_url))
    key = {"Idempotency-Key": str(uuid4())}
    events = first.events("/stream", {"input": "x"}, headers=key)
    _, run = await anext(events)
    await one.stdout.readuntil(b"second\n")
    assert (await second.post("/runs", json={"input": "x"}, headers=key)).json() == run
    one.terminate()
    while (await first.get("/health")).status_code != 503:
        pass
    async with PostgresStore(postgres_url) as store:
        while not store.heads([run["run_id"]])[0].signals:  # the request to pause goes through the store
            await asyncio.sleep(0.001)
    await first.get("/health")
    (tmp_path / "go").touch()
    assert [data["status"] async for _, data in events] == ["queued"]
    assert (await second.outcome(run["run_id"]))["output"] == "x123"
    other.terminate()
    assert (await said(one), await said(other)) == ([], ["third"])


async def test_a_node_that_outlasts_the_grace_runs_again_and_an_operators_pause_stays(launch, tmp_path):
    process, http = await launch()
    held, going = [(await http.post("/runs", json={"input": text})).json()["run_id"] for text in "xy"]
    await http.post(f"/operator/runs/{held}/pause", json={})
    process.terminate()
    await process.wait()
    (tmp_path / "go").touch()
    _, http = await launch()
    assert (await http.outcome(going))["output"] == "y123"
    assert (await http.outcome(held))["status"] == "paused"
