"""A throwaway Temporal server, and workers in processes of their own."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.postgres import free_port, postgres_server

ROOT = Path(__file__).parents[2]
INSTALL = "micromamba create -y -p .venv-tools -c conda-forge temporalio-cli"


class TemporalServer:
    """Temporal's development server on a free port of 127.0.0.1. With a `database`, it remembers across restarts."""

    def __init__(self, database=None):
        pytest.importorskip("temporalio", reason='needs: pip install ".[temporal]"')
        path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv-tools/bin")])
        self.program = shutil.which("temporal", path=path) or pytest.skip(f"needs: {INSTALL}")
        self.port, self.database = free_port(), database
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        command = [self.program, "server", "start-dev", "--ip", "127.0.0.1", "--port", str(self.port), "--headless"]
        command += ["--log-level", "never", "--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        command += ["--namespace", "second", *(["--db-filename", str(self.database)] if self.database else [])]
        environment = without_temporal_settings() | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        ask = [self.program, "operator", "namespace", "describe", "-n", "default", "--address", self.address]
        deadline = time.monotonic() + 60
        while not self._listens() or subprocess.run(ask, env=environment, capture_output=True).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError("the Temporal server did not start")
            time.sleep(0.05)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def without_temporal_settings():
    """The environment, without a developer's own server, namespace or key."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    return kept | {"TEMPORAL_CONFIG_FILE": os.devnull}


@contextmanager
def processes():
    """A function that starts Python with some arguments in this repository. All are killed at the end."""
    started = []

    def start(*arguments, **options):
        options = {"cwd": ROOT, "env": without_temporal_settings()} | options
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            with process:
                process.kill()


@contextmanager
def servers(database=None):
    """A PostgreSQL's URL and a Temporal server, for a program that is no test."""
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    for name in os.environ.keys() - without_temporal_settings().keys():
        del os.environ[name]
    with postgres_server() as url, TemporalServer(database) as server:
        yield url, server


@pytest.fixture(scope="session")
def temporal_server():
    with TemporalServer() as server:
        yield server


@pytest.fixture
def temporal_address(temporal_server, monkeypatch):
    for name in os.environ.keys() - without_temporal_settings().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", os.devnull)
    return temporal_server.address


@pytest.fixture
def task_queue():
    """The name of a task queue that no other test uses."""
    return f"test-{uuid.uuid4().hex}"
