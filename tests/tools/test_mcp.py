import asyncio
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from base64 import b64encode
from pathlib import Path

import pytest

from plait import Resume
from plait.errors import UsageError
from plait.messages import Media, Message, ToolCall
from plait.stores import MemoryStore
from plait.tools import ToolsNode
from plait.tools.mcp import MCPConnectionError, MCPTools

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
KEY = {"Authorization": "Bearer key"}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class StdioServer:
    def __init__(self, era):
        self.era = era

    def tools(self, **options):
        return MCPTools([*COMMAND, self.era], **options)

    async def restart(self, pid):
        """Its client starts it again."""
        await until(lambda: not is_running(pid))

    def stop(self):
        pass


class HttpServer:
    """The test holds the listening socket, so a restarted server has the same port, and early callers wait."""

    def __init__(self, era):
        self.era, self.socket = era, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [*COMMAND, self.era, str(self.socket.fileno())], pass_fds=[self.socket.fileno()]
        )

    def tools(self, **options):
        return MCPTools(self.url, headers=KEY, **options)

    async def restart(self, pid):
        self.process.wait()
        self.start()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.socket.close()


@pytest.fixture(
    scope="module",
    params=[(kind, era) for kind in (StdioServer, HttpServer) for era in ("stateless", "handshake")],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def server(request):
    kind, era = request.param
    yield (made := kind(era))
    made.stop()


@pytest.fixture(scope="module")
def node(server):
    """One session for all the tests of a transport, each of which has an event loop of its own."""
    with server.tools() as tools:
        yield ToolsNode([tools])


@pytest.fixture(scope="module")
def http():
    yield (made := HttpServer("stateless"))
    made.stop()


def calling(name, **arguments):
    return Message.assistant("", [ToolCall("1", name, json.dumps(arguments))])


async def call(node, name, **arguments):
    (result,) = await node.invoke(calling(name, **arguments))
    return result


async def facts(node):
    return json.loads((await call(node, "facts")).text)


async def test_runs_that_start_together_share_one_paged_listing_and_one_counter(node):
    counts = await asyncio.gather(*[call(node, "count") for _ in range(5)])
    assert sorted(each.text for each in counts) == ["1", "2", "3", "4", "5"]
    assert (await facts(node))["listings"] == 1
    specs = await node.specs()
    assert (len(specs), specs[0].name, specs[0].description) == (11, "count", "Count one up.")


def test_sync_and_async_calls_share_the_session(node):
    counts = [node.sync.invoke(calling("count"))[0] for _ in range(2)] + [asyncio.run(call(node, "count"))]
    assert [int(each.text) - int(counts[0].text) for each in counts] == [0, 1, 2]


async def test_the_servers_error_and_bad_arguments_are_error_results(node):
    failed, mistyped = await call(node, "fail"), await call(node, "pay", amount="1000")
    assert failed.is_error and "No such order." in failed.text
    assert mistyped.is_error and "amount: '1000' is not of type 'integer'" in mistyped.text


async def test_every_kind_of_content_reaches_the_model(node):
    (echo,) = [spec.name for spec in await node.specs() if spec.name.startswith("content_echo_")]
    data = b64encode(b"bytes").decode()
    content = [
        {"type": "text", "text": "one"},
        {"type": "image", "data": data, "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "two"}},
        {"type": "resource", "resource": {"uri": "file:///b.pdf", "blob": data, "mimeType": "application/pdf"}},
        {"type": "resource_link", "uri": "file:///c.txt", "name": "c"},
    ]
    result = await call(node, echo, result={"content": content, "structuredContent": {"repeats": "the text"}})
    one, two, link = result.text.split("\n")
    assert (one, two, json.loads(link)["uri"]) == ("one", "two", "file:///c.txt")
    assert result.parts[1:] == (Media("image/png", b"bytes"), Media("application/pdf", b"bytes", name="b.pdf"))
    assert (await call(node, echo, result={"content": [], "structuredContent": {"n": 1}})).text == '{"n":1}'
    large = await call(node, echo, result={"content": [{"type": "text", "text": "x" * 99_999}]}, times=20)
    assert large.text.endswith("of 1,999,999 characters.]")


async def test_a_cancel_reaches_the_server_and_spares_the_session(node, tmp_path):
    before = await facts(node)
    hanging = asyncio.create_task(call(node, "hang", started=str(tmp_path / "started")))
    await until((tmp_path / "started").exists)
    hanging.cancel()
    assert (await call(node, "await_cancel")).text == "cancelled"
    assert await facts(node) == before


async def test_after_a_restart_between_calls_the_next_calls_reconnect(server, node):
    pid = (await facts(node))["pid"]
    os.kill(pid, signal.SIGKILL)
    await server.restart(pid)
    counts = await asyncio.gather(*[call(node, "count") for _ in range(3)])
    assert sorted(each.text for each in counts) == ["1", "2", "3"]
    assert (await facts(node))["listings"] == 0


async def test_a_call_in_flight_fails_when_the_server_dies_and_is_not_sent_again(server, node, tmp_path):
    pid = (await facts(node))["pid"]
    result = await call(node, "crash", log=str(tmp_path / "log"))
    assert result.is_error and "outcome is unknown" in result.text
    await server.restart(pid)
    assert (await call(node, "count")).text == "1"
    assert (tmp_path / "log").read_text() == "called\n"


async def test_the_session_outlives_the_run_that_opened_it_and_shuts_down_clean(server, tmp_path):
    threads = set(threading.enumerate())
    async with server.tools() as tools:
        node = ToolsNode([tools])
        opener, other = asyncio.create_task(facts(node)), asyncio.create_task(facts(node))
        await until(lambda: set(threading.enumerate()) - threads)
        opener.cancel()
        pid = (await other)["pid"]
        hanging = asyncio.create_task(call(node, "hang", started=str(tmp_path / "started")))
        await until((tmp_path / "started").exists)
    assert "outcome is unknown" in (await hanging).text
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "plait-mcp"]
    assert is_running(pid) is isinstance(server, HttpServer)


async def test_a_child_gets_only_the_variables_given_and_ends_when_it_is_dropped(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    seen = await facts(ToolsNode([StdioServer("stateless").tools(env={"GIVEN": "yes"})]))
    assert (seen["given"], seen["secret"]) == ("yes", None)
    await until(lambda: gc.collect() >= 0 and not is_running(seen["pid"]))


@pytest.mark.usefixtures("exact_stderr")
def test_a_program_that_never_closes_the_server_leaves_no_child():
    program = f"""
from plait.messages import ToolCall, Message
from plait.tools import ToolsNode
from plait.tools.mcp import MCPTools
node = ToolsNode([MCPTools({[*COMMAND, "stateless"]})])
print(node.sync.invoke(Message.assistant("", [ToolCall("1", "facts")]))[0].text)
"""
    ended = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, check=True)
    assert not is_running(json.loads(ended.stdout)["pid"])
    assert not ended.stderr


async def test_tools_are_filtered_prefixed_and_put_under_approval(http, reply, paused):
    approval = {"pay": lambda given: given["amount"] > 100}
    async with http.tools(
        include=["pay", "count", "files.read"], exclude=["count"], prefix="shop_", approval=approval
    ) as tools:
        node = ToolsNode([tools]).bind(store=MemoryStore())
        assert [spec.name for spec in await node.specs()] == ["shop_pay", "shop_files_read"]
        calls = reply(("shop_pay", {"amount": 5}), ("shop_pay", {}), ("count", {}))
        (question,) = await paused(node.invoke(calls, run_id="r"))
        assert question.info["arguments"] == {"amount": 1000}
        small, large, hidden = await node.invoke(Resume("r", {question.id: True}))
    assert (small.text, large.text, hidden.is_error) == ("paid 5", "paid 1000", True)


async def test_a_call_that_takes_too_long_is_an_error_result(http, tmp_path):
    async with http.tools(timeout=0.05) as tools:
        assert "timed out" in (await call(ToolsNode([tools]), "hang", started=str(tmp_path / "started"))).text


@pytest.mark.parametrize("option", ["include", "exclude", "approval"])
async def test_a_misspelt_name_is_an_error(http, option):
    async with http.tools(**{option: ["pai"]}) as tools:
        with pytest.raises(UsageError, match="no tool 'pai': did you mean 'pay'"):
            await tools.tools()


async def test_a_server_that_cannot_be_reached_is_named_with_the_reason_and_no_secret(http, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for tools, reason in [
            (MCPTools(f"{http.url}?key=hunter2"), "HTTP 401"),
            (MCPTools(f"{http.url}/hunter2", headers=KEY), "HTTP 404"),
            (MCPTools(f"http://ann:hunter2@127.0.0.1:{deaf.getsockname()[1]}/mcp"), "ConnectError"),
            (MCPTools([tmp_path / "missing", "hunter2"]), "missing: No such file"),
            (MCPTools([sys.executable, "-c", "'hunter2'"]), "stderr"),
            (MCPTools([sys.executable, "-c", "import sys; sys.stdin.read()"], connect_timeout=0.1), "in time"),
        ]:
            async with tools:
                with pytest.raises(MCPConnectionError, match=reason) as caught:
                    await tools.tools()
            assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("python server.py", {}, "a command as a list"),
        ([], {}, "a command as a list"),
        (COMMAND, {"headers": KEY}, "go with a URL"),
        (COMMAND, {"approval": "pay"}, "a list of tools' names"),
        (COMMAND, {"approval": lambda given: True}, "a list of tools' names"),
        (COMMAND, {"prefix": "my."}, "providers refuse"),
    ],
)
def test_a_mistake_fails_when_it_is_declared(target, options, message):
    with pytest.raises(UsageError, match=message):
        MCPTools(target, **options)
