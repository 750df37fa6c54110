"""`plait worker`, and `--temporal` for `run`, `resume` and `serve`, each in a process of its own."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE

import httpx
import pytest

from tests.support.postgres import free_port
from tests.support.temporal import ROOT, processes, without_temporal_settings

FILE = Path(__file__).with_name("targets.py")


class Shell:
    def __init__(self, start, address, url, queue):
        self._start, self.remotely = start, ["--temporal", address, "--queue", queue]
        self.environment = without_temporal_settings() | {"PLAIT_STORE": url, "QUEUE": queue}

    def start(self, *arguments, **environment):
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "text": True}
        return self._start("-m", "plait", *arguments, env=self.environment | environment, **options)

    def worker(self, name):
        targets = [f"{FILE}:{each}" for each in ("asking", "holding", "leaving", "mark")]
        return self.start("worker", *targets, *self.remotely, NAME=name)

    def run(self, *arguments, code=0):
        out, errors = (process := self.start(*arguments)).communicate()
        assert process.returncode == code and "Traceback" not in errors, errors
        return out, errors


def read_until(process, text):
    seen = []
    for line in process.stderr:
        seen.append(line)
        if text in line:
            return line
    raise AssertionError("".join(seen))


@pytest.fixture
def shell(temporal_address, postgres_url, task_queue):
    with processes() as start:
        yield Shell(start, temporal_address, postgres_url, task_queue)


def test_run_pauses_and_resume_goes_on(shell):
    shell.worker("!")
    _, errors = shell.run("run", f"{FILE}:asking", "ab", *shell.remotely, code=3)
    assert "✓ fan" in errors and "a!b!?" in errors
    command = shlex.split(errors.splitlines()[-1].replace("ANSWER", "yes"))
    assert command[:2] == ["plait", "resume"] and command[4:8] == shell.remotely
    assert shell.run(*command[1:])[0] == "a!b! is fine\n"


def test_a_worker_drains_on_sigterm(shell, tmp_path):
    first = shell.worker("first")
    caller = shell.start("run", f"{FILE}:holding", tmp_path / "go", "--json", *shell.remotely)
    read_until(first, "holding\n")
    second = shell.worker("second")
    first.send_signal(signal.SIGTERM)
    read_until(first, "handing over")
    (tmp_path / "go").touch()
    assert first.wait() == 0
    assert json.loads(caller.communicate()[0])["output"] == "held by second"
    second.send_signal(signal.SIGINT)
    assert "holding\n" not in second.communicate()[1] and second.returncode == 0


def test_a_node_that_calls_exit_fails_only_its_own_run(shell, tmp_path):
    first = shell.worker("first")
    caller = shell.start("run", f"{FILE}:holding", tmp_path / "go", *shell.remotely)
    read_until(first, "holding\n")
    assert "bye" in shell.run("run", f"{FILE}:leaving", "bye", *shell.remotely, code=1)[1]
    (tmp_path / "go").touch()
    assert caller.communicate()[0] == "held by first\n"


def test_a_server_leaves_its_runs_to_the_workers(shell, tmp_path):
    worker = shell.worker("the worker")
    server = shell.start("serve", f"{FILE}:holding", "--port", "0", *shell.remotely)
    url = re.search(r"http://[\d.:]+", read_until(server, "Serving on"))[0]
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        assert http.post("/invoke", json={"input": str(tmp_path)}).json()["output"] == "held by the worker"
        body = {"input": str(tmp_path / "go")}
        started = http.post("/runs", json=body)
        assert (started.status_code, started.json()["status"]) == (202, "queued")
        with http.stream("POST", "/stream", json=body) as response:
            for _ in range(3):
                read_until(worker, "holding\n")
            server.send_signal(signal.SIGTERM)
            streamed = json.loads(response.read().splitlines()[-2].removeprefix(b"data: "))
    assert streamed["status"] == "queued"
    server.wait()
    (tmp_path / "go").touch()
    done = {started.json()["run_id"], streamed["run_id"]}
    while not done <= {each["run_id"] for each in json.loads(shell.run("runs", "--status", "done", "--json")[0])}:
        pass


def test_what_is_missing_is_named(shell):
    nowhere = f"127.0.0.1:{free_port()}"
    failures = [
        (["worker", f"{FILE}:asking", "--temporal", nowhere], 1, f"Temporal at '{nowhere}' cannot be used"),
        (["worker", f"{FILE}:mark", *shell.remotely], 2, "a worker needs a graph"),
        (["run", f"{FILE}:asking", "a", "--queue", "gpu"], 2, "needs --temporal"),
        (["run", f"{FILE}:asking", "a", "--no-store", *shell.remotely], 2, "either --temporal or --no-store"),
    ]
    for process, code, message in [(shell.start(*arguments), *rest) for arguments, *rest in failures]:
        assert message in process.communicate()[1] and process.returncode == code


def test_help_does_not_load_temporal():
    command = [sys.executable, "-X", "importtime", "-m", "plait", "worker", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--queue" in done.stdout and "temporal" not in done.stderr


@pytest.mark.usefixtures("temporal_server", "postgres_server_url")  # to be skipped without their programs
def test_killed_and_frozen_workers_lose_nothing():
    command = [sys.executable, ROOT / "scripts/chaos.py", "--runs", "12", "--kills", "1", "--lease", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "12 of 12 runs right" in done.stdout, done.stdout + done.stderr
