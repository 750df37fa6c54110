"""A few rounds of scripts/crashes.py: real processes that are killed, raced and frozen."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.postgres import find_program

SCRIPT = Path(__file__).parents[2] / "scripts" / "crashes.py"


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_killed_raced_and_frozen_owners_break_no_promise(store):
    if store == "postgres":
        find_program("initdb", "postgresql")
    done = subprocess.run([sys.executable, SCRIPT, "--rounds", "5", "--store", store], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[1:3] for line in done.stdout.splitlines()] == [
        ["5", "kills;"],
        ["5", "races,"],
        ["1", "frozen"],
    ]
