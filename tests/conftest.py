"""Loads the fixtures in `tests/support`, keeps keys away from every test, and reads the PLAIT_TEST_* switches."""

import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest_plugins = [f"tests.support.{file.stem}" for file in sorted(Path(__file__).with_name("support").glob("[!_]*.py"))]

# A shell's background job ignores Ctrl-C, and so would the programs that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_provider_keys(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def local_embedder():
    if find_spec("fastembed") is None:
        pytest.skip('needs: pip install ".[fastembed]", on Python 3.14')


@pytest.fixture
def exact_stderr(monkeypatch):
    """For a test that compares a program's stderr, to which asyncio's debug mode adds a line for each slow import."""
    monkeypatch.delenv("PYTHONASYNCIODEBUG", raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _unskipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _unskipped((yield))


def _unskipped(report):
    """With PLAIT_TEST_ALL set, a test that lacks a program fails, where it would be skipped."""
    if report.skipped and os.environ.get("PLAIT_TEST_ALL"):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


if os.environ.get("PLAIT_TEST_UVLOOP"):

    def pytest_asyncio_loop_factories():
        import uvloop

        return {"uvloop": uvloop.new_event_loop}
