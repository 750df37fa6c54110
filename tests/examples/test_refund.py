"""The refund example, with each command in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def refund(tmp_path, exact_stderr):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-m", "examples.refund", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, (done.stdout + done.stderr).strip()

    return run


def test_a_refund_is_approved_from_a_second_process_and_cannot_then_be_declined(refund):
    assert refund("request", "order-7", "250") == (0, "waiting for an answer: Refund 245 for order-7?")
    assert refund("approve", "order-7") == (0, "refunded 245 for order-7")
    assert refund("decline", "order-7") == (0, "refunded 245 for order-7")


def test_a_refund_is_declined(refund):
    refund("request", "order-8", "500")
    assert refund("decline", "order-8") == (0, "declined the refund for order-8")


def test_a_small_refund_needs_no_approval_and_is_not_paid_twice(refund):
    assert refund("request", "order-9", "20") == (0, "refunded 15 for order-9")
    code, message = refund("request", "order-9", "20")
    assert code == 1 and "'order-9' is in use" in message
