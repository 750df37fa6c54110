"""The package as users get it: its names, its imports, its wheel, and what it does with no extra installed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

import plait
from tests.test_docs import EXAMPLE

ROOT = Path(__file__).parent.parent


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_top_level_names():
    assert " ".join(sorted(plait.__all__)) == (
        "BranchError Callback Chain CompileError Component Context END Graph GraphRunError Interrupt MappingError "
        "MaxStepsError MergeError Migration NoOutputError Node NodeRunError Paused PlaitError Resume ResumeError "
        "RunBusyError Runnable START Stream Workflow concat"
    )
    assert all(hasattr(plait, name) for name in plait.__all__)


def test_importing_and_running_a_graph_loads_only_the_standard_library():
    script = (
        "import sys, traceback; before = set(sys.modules); "  # traceback loads a module that the list leaves out
        "import plait; plait.Chain().then(len).compile().sync.invoke('a'); "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert run(sys.executable, "-c", script).split() == ["plait"]


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The Python of a new environment that has Plait, with no extra."""
    folder, program = tmp_path_factory.mktemp(request.param), uv.find_uv_bin()
    if request.param == "wheel":
        run(program, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT)
        (source,) = folder.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout: apt-get install git")
    run(program, "venv", "--quiet", "--python", sys.executable, folder / "venv")
    python = folder / "venv" / "bin" / "python"
    run(program, "pip", "install", "--quiet", "--python", python, "--constraint", ROOT / "constraints.txt", source)
    return python


def test_the_readmes_first_graph_runs_outside_the_checkout(installed, tmp_path):
    source, printed = EXAMPLE.search((ROOT / "README.md").read_text()).groups()
    assert run(installed, "-c", source, cwd=tmp_path) == printed
    assert "resume" in run(installed.with_name("plait"), "--help", cwd=tmp_path)


@pytest.mark.parametrize(
    ("use", "extra"),
    [
        (
            "from plait.models import OpenAIChat; OpenAIChat('m', base_url='http://127.0.0.1:9').sync.invoke('')",
            "openai",
        ),
        (
            "from plait.models import AnthropicChat; AnthropicChat('m', base_url='http://127.0.0.1:9').sync.invoke('')",
            "anthropic",
        ),
        ("from plait.stores import PostgresStore; PostgresStore('postgresql://127.0.0.1:9')", "postgres"),
        ("from plait.retrieval import TextSplitter; TextSplitter()", "retrieval"),
        ("from plait.tools.mcp import MCPTools", "mcp"),
        ("from plait.serve import create_app", "serve"),
        ("from plait.temporal import TemporalRunnable", "temporal"),
        ("import plait.otel", "otel"),
    ],
)
def test_a_missing_extra_names_its_install_command(installed, use, extra, tmp_path):
    done = subprocess.run([installed, "-c", use], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(rf'MissingExtraError: .*pip install "\.\[{extra}\]"', done.stderr.splitlines()[-1])
