"""The shell examples of the guides, run outside the checkout with the command that the wheel installs."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

uv = pytest.importorskip("uv", reason="needs: pip install uv")

ROOT = Path(__file__).parents[2]
VARYING = {
    r"\b[\d.]+ m?s\b": "SECONDS",
    r"/\S+/plait\.db": "STORE",
    r"[0-9a-f]{32}": "ID",
    r"\d{4}-\d\d-\d\d [\d:]{8}": "TIME",
    r":\d{4,5}\b": ":PORT",
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of a new environment that has the wheel."""
    folder = tmp_path_factory.mktemp("wheel")

    def run(*arguments):
        subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], check=True)

    run("build", "--wheel", "--out-dir", folder, ROOT)
    run("venv", "--python", sys.executable, folder / "venv")
    (wheel,) = folder.glob("*.whl")
    run("pip", "install", "--python", folder / "venv", "--constraint", ROOT / "constraints.txt", f"{wheel}[serve]")
    return folder / "venv" / "bin"


@pytest.fixture
def shell(programs, folder):
    """Start a command line, with both of its streams in one."""
    (folder / "examples").mkdir()
    shutil.move("refund.py", "examples")
    environment = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "LC_ALL": "C.UTF-8"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return lambda line: subprocess.Popen(f"exec {line}", shell=True, env=environment, encoding="utf-8", **pipes)


def examples(page):
    """Each command, with what the page says that it prints."""
    blocks = re.findall(r"^```console\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    return [each.partition("\n")[::2] for block in blocks for each in re.split(r"(?m)^\$ ", block)[1:]]


def steady(text):
    for pattern, name in VARYING.items():
        text = re.sub(pattern, name, text)
    return re.sub(" +", " ", text.strip())


def test_the_command_lines_guide(shell):
    commands = examples("cli.md")
    assert len(commands) >= 4
    for command, printed in commands:
        assert steady(shell(command).communicate()[0]) == steady(printed)


def test_the_serving_guide(shell):
    if not shutil.which("curl"):
        pytest.skip("needs: apt-get install curl")
    (command, announced), *requests = examples("serving.md")
    with shell(command.replace("&", "--port 0")) as server:
        try:
            said = server.stdout.readline() + server.stdout.readline()
            assert steady(said) == steady(announced)
            address = re.search(r"127\.0\.0\.1:\d+", said)[0]
            for command, printed in requests:
                assert steady(shell(command.replace("127.0.0.1:8000", address)).communicate()[0]) == steady(printed)
            for file in ("", "main.js", "vendor/dagre.js"):
                assert shell(f"curl -sf {address}/inspector/{file}").communicate()[0]
        finally:
            server.send_signal(signal.SIGTERM)
