"""The support agent, with each start in a process of its own."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from plait.messages import Message, ToolCall

QUESTION = 'Allow refund_order {"number": 7}? [y/N]\n'


@pytest.fixture
def support(tmp_path, pytestconfig):
    @contextmanager
    def start(url, *messages):
        command = [sys.executable, "-m", "examples.support_agent", "--model", "local", "--base-url", url, *messages]
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def until_asked(process):
    said = ""
    while not said.endswith("[y/N]\n"):
        line = process.stdout.readline()
        assert line, said + process.stderr.read()
        said += line
    return said


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_on_the_real_model_it_looks_up_asks_is_killed_and_finishes_in_another_process(support, tool_model_url):
    with support(tool_model_url, "Look up order 7, and refund it.") as first:
        said = until_asked(first)
    assert said == f"[looked up order 7]\n{QUESTION}" and first.returncode == -signal.SIGKILL

    with support(tool_model_url) as second:
        said, errors = second.communicate("y\n")
    assert second.returncode == 0, errors
    assert said.startswith(QUESTION) and said.count("[paid 40 euros") == 1 and "[looked up" not in said
    assert "refund" in said.partition("Agent:")[2].lower()


@pytest.mark.usefixtures("exact_stderr")
def test_ctrl_c_decides_nothing_and_a_refusal_pays_nothing(support, provider):
    provider.script(Message.assistant("", [ToolCall("1", "refund_order", '{"number": 7}')]), "Sorry.")
    with support(provider.url, "Refund order 7.") as first:
        until_asked(first)
        while first.poll() is None:  # Python overlooks a signal that comes just as it begins to read
            first.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                first.wait(10)
        assert first.stderr.read() == "Stopped. Run it again to go on.\n"
    with support(provider.url) as second:
        assert second.communicate("n\n") == (f"{QUESTION}Customer: Refund order 7.\nAgent: Sorry.\n", "")
    assert "declined" in provider.requests[1].body["messages"][-1]["content"]
