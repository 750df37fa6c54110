import re
import signal
from pathlib import Path

import pytest

SPELT = r"[bold]<b>\u001b[2J\u001b]0;title\u0007\u009b31m"


@pytest.fixture(params=["rich", "no rich"])
def with_and_without_rich(request):
    if request.param == "no rich":
        Path("rich.py").write_text("raise ModuleNotFoundError(name='rich')")


def test_a_pause_is_asked_until_the_answer_fits_and_no_text_is_repeated(terminal, with_and_without_rich):
    run = terminal("run", "graphs:sizes", "tea")
    run.wait_for('Answer ("small" or "large"):')
    run.type("huge\n")
    run.wait_for("'huge' is not one of")
    run.type("large\n")
    assert run.finish() == 0
    lines = run.text.splitlines()
    assert lines.count("Thinking.") == 1 and "large tea" in lines
    assert f"Which size? {SPELT}" in run.text and run.screen.title == ""


def test_leaving_a_question_leaves_the_run_paused(terminal, plait):
    run = terminal("run", "graphs:gated", "x", "--run-id", "r")
    run.wait_for("Go on (yes or no)?")
    run.process.send_signal(signal.SIGINT)
    assert run.finish() == 3
    assert run.text.endswith("plait resume graphs:gated r")
    assert plait("resume", "graphs:gated", "r").stdout == "01 January\n"


def test_resume_asks_what_is_open(terminal, plait):
    plait("run", "refund:app", '{"id": "a", "amount": 250}', "--run-id", "r", code=3)
    assert terminal("resume", "refund:app", "r", "--no-input").finish() == 3
    run = terminal("resume", "refund:app", "r")
    run.wait_for("Answer (yes or no):")
    run.type("n\n")
    assert run.finish() == 0
    assert "declined the refund for a" in run.text


def test_the_tree_shows_a_node_and_its_text_while_it_runs(terminal):
    run = terminal("run", "graphs:slow", "done")
    run.wait_for("  waiting")
    assert re.search(r"✓ count +\d.*\n.* [^✓] wait +\d.* waiting", run.text)
    Path("go").touch()
    assert run.finish() == 0
    assert re.search(r"WAITING\nDONE\n\n✓ demo .*\n├── ✓ count .*\n├── ✓ wait .*\n└── ✓ upper .*$", run.text)
    assert not run.screen.cursor.hidden


def test_output_and_names_stay_text_on_a_terminal(terminal, with_and_without_rich):
    run = terminal("run", "graphs:odd", "[red]a\x1b]0;title\x07\x1b[2J")
    assert run.finish() == 0
    assert r"[red]a\u001b]0;title\u0007\u001b[2J" in run.text.splitlines()
    assert f"✓ {SPELT}" in run.text and run.screen.title == ""


def test_a_chat_remembers_asks_for_approval_and_outlives_ctrl_c(terminal):
    chat = terminal("chat", "bots:agent")
    chat.wait_for("\n>")
    chat.type("hello\n")
    chat.wait_for("You have said hello.\n\n>")
    chat.type("refund\n")
    chat.wait_for("Answer (")
    assert '"refund"' in chat.text and "5" in chat.text
    chat.type("yes\n")
    chat.wait_for("paid 5\n\n>")
    chat.type("stall\n")
    chat.wait_for("Hmm")
    chat.process.send_signal(signal.SIGINT)
    chat.wait_for("Stopped.\n\n>")
    chat.type("bye\n")
    chat.wait_for("and bye.\n\n>")
    chat.type("\x04")
    assert chat.finish() == 0
    assert chat.text.count("One moment.") == 1 and "✓ refund" in chat.text


def test_a_chat_is_piped_in_and_taken_up_again(plait):
    first = plait("chat", "bots:agent", stdin=b"\xef\xbb\xbfa\r\n\r\nb\r\n")
    assert first.stdout == "You have said a.\nYou have said a and b.\n"
    conversation = re.search(r"--conversation (\w+)", first.stderr)[1]
    again = plait("run", "bots:agent", "7", "--conversation", conversation)
    assert again.stdout == "You have said a and b and 7.\n"
    assert "plait resume" in plait("chat", "bots:agent", stdin=b"refund\nnever sent\n", code=3).stderr
    assert "not text" in plait("chat", "refund:app", code=2).stderr
