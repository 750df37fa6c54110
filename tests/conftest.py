"""Loads the shared fixtures in `tests/support`, and keeps the environment's keys away from every test."""

import os
from pathlib import Path

import pytest

pytest_plugins = [f"tests.support.{file.stem}" for file in sorted(Path(__file__).with_name("support").glob("[!_]*.py"))]


@pytest.fixture(autouse=True)
def no_provider_keys(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
