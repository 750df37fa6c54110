"""The batch example, killed in the middle and started again at once."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from examples.batch import AT_ONCE, draw_up, report

CUSTOMERS = 1500


def test_a_killed_job_sends_again_only_what_was_in_flight_and_under_the_same_key(tmp_path):
    command = [sys.executable, "-m", "examples.batch", "january", str(CUSTOMERS)]
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}}
    (sent := tmp_path / "sent.txt").touch()
    with subprocess.Popen(command, **where) as first:
        while first.poll() is None and sent.read_text().count("\n") < 200:
            time.sleep(0.005)
        first.kill()
    assert first.returncode == -signal.SIGKILL

    total = report([invoice.cents for invoice in draw_up(CUSTOMERS)])
    assert subprocess.check_output(command, text=True, **where).strip() == total
    lines = sent.read_text().splitlines()
    assert sorted(int(line.split()[0]) for line in set(lines)) == list(range(CUSTOMERS))
    assert len(lines) <= CUSTOMERS + AT_ONCE

    assert subprocess.check_output(command, text=True, **where).strip() == total
    assert sent.read_text().splitlines() == lines
