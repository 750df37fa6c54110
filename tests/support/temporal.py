"""A throwaway Temporal server, and workers in processes of their own."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.postgres import free_port

ROOT = Path(__file__).parents[2]
INSTALL = "micromamba create -y -p ./tools -c conda-forge temporalio-cli, with ./tools/bin on PATH"


class TemporalServer:
    """Temporal's development server on a free port of 127.0.0.1. With a `database`, it remembers across restarts."""

    def __init__(self, database=None):
        pytest.importorskip("temporalio", reason='needs: pip install ".[temporal]"')
        self.program = shutil.which("temporal") or pytest.skip(f"needs: {INSTALL}")
        self.port, self.database = free_port(), database
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        command = [self.program, "server", "start-dev", "--ip", "127.0.0.1", "--port", str(self.port), "--headless"]
        command += ["--log-level", "never", "--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        command += ["--db-filename", str(self.database)] if self.database else []
        environment = without_temporal_settings() | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        ask = [self.program, "operator", "namespace", "describe", "-n", "default", "--address", self.address]
        deadline = time.monotonic() + 60
        while subprocess.run(ask, env=environment, capture_output=True).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError("the Temporal server did not start")
            time.sleep(0.1)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def without_temporal_settings():
    """The environment, without a developer's own server, namespace or key."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    return kept | {"TEMPORAL_CONFIG_FILE": os.devnull}


def start_worker(module, *arguments, **options):
    """Run a module of this repository, which is to call `run_worker`."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=without_temporal_settings(), **options)


@contextmanager
def worker_processes():
    """A list for processes, all of which are killed at the end."""
    processes = []
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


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
