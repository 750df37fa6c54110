import os
import select
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "plait"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working folder, but for the targets."""
    here = Path(__file__).parent
    for file in (here / "graphs.py", here / "bots.py", here.parents[1] / "examples/refund.py"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("PLAIT_")]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def plait():
    """Run the command, and check its exit code."""

    def run(*arguments, code=0, stdin=b"", **environment):
        done = subprocess.run([*COMMAND, *arguments], input=stdin, capture_output=True, env=os.environ | environment)
        done.stdout, done.stderr = done.stdout.decode(errors="surrogateescape"), done.stderr.decode()
        assert done.returncode == code, done.stderr
        assert "--traceback" in arguments or "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def start():
    """Start the command, and wait for a line on one of its streams. That line is the process's `line`."""
    started = []

    def start(*arguments, until, on="stdout"):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(process := subprocess.Popen([*COMMAND, *arguments], encoding="utf-8", **pipes))
        process.line = next((line for line in getattr(process, on) if until in line), None)
        assert process.line, process.communicate()
        return process

    yield start
    for process in started:
        with process:
            process.kill()


class Terminal:
    """A command in a terminal, whose screen is kept by an emulator."""

    def __init__(self, command, height):
        pyte = pytest.importorskip("pyte", reason="needs: pip install pyte")
        self.screen = pyte.Screen(120, height)
        self._emulator = pyte.ByteStream(self.screen)
        self._keys, device = os.openpty()
        termios.tcsetwinsize(device, (height, 120))
        environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "LC_ALL": "C.UTF-8"}
        self.process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device, env=environment)
        os.close(device)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def wait_for(self, text):
        while text not in self.text:
            assert self._read(), self.text

    def finish(self):
        while self._read():
            pass
        return self.process.wait()

    def close(self):
        with self.process:
            self.process.kill()
        os.close(self._keys)

    def _read(self):
        assert select.select([self._keys], [], [], 60)[0], self.text
        try:
            self._emulator.feed(data := os.read(self._keys, 65536))
        except OSError:  # how Linux says that the other end has closed
            return False
        return bool(data)


@pytest.fixture
def terminal():
    opened = []

    def start(*arguments, height=40):
        opened.append(Terminal([*COMMAND, *arguments], height))
        return opened[-1]

    yield start
    for each in opened:
        each.close()
