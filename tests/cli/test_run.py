import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ORDER = '{"id": "order-7", "amount": 250}'
TRIP = '{\n  "city": "Zürich",\n  "day": "2030-01-02",\n  "seats": [1, 2]\n}\n'
PLANNED = {"to": "Zürich", "weekday": 3, "seats": 3}


def advice(stderr):
    """The arguments of the command that it says will resume the run."""
    return shlex.split(stderr.splitlines()[-1])[1:]


def test_the_refund_pauses_is_listed_and_shown_and_is_finished_by_the_advised_command(plait, folder):
    paused = plait("run", "refund.py:app", ORDER, code=3)
    assert paused.stdout == ""
    assert f"Store: {folder / 'plait.db'}" in paused.stderr and "Refund 245 for order-7?" in paused.stderr
    run_id, graph, status, *_ = plait("runs").stdout.splitlines()[1].split()
    assert (graph, status) == ("refund", "paused")
    assert "Refund 245 for order-7?" in plait("show", run_id).stdout
    resume = [each.replace("ANSWER", "yes") for each in advice(paused.stderr)]
    assert plait(*resume).stdout == "refunded 245 for order-7\n"
    assert "no open question" in plait(*resume, code=2).stderr
    assert plait("resume", "refund:app", run_id).stdout == "refunded 245 for order-7\n"


def test_results_go_to_stdout_and_all_else_to_stderr(plait):
    done = plait("run", "graphs:echo", '"42"')
    assert done.stdout == '"42"\n'
    assert "✓ spell" in done.stderr and "a node's own print" in done.stderr
    assert "✓" not in plait("run", "graphs:echo", "hi", "--quiet").stderr


def test_a_pipe_gets_the_output_exactly_whatever_the_locale(plait):
    text = "é\x1b[1m\r\t日本"
    assert plait("run", "graphs:echo", text, PYTHONIOENCODING="ascii").stdout == text + "\n"


def test_json_is_one_object_for_each_way_to_end(plait):
    done = json.loads(plait("run", "graphs:trips", TRIP, "--json", "--run-id", "a").stdout)
    assert done == {"run_id": "a", "status": "done", "output": PLANNED}
    paused = json.loads(plait("run", "refund:app", ORDER, "--json", code=3).stdout)
    assert (paused["status"], paused["interrupts"][0]["expects"]) == ("paused", {"type": "boolean"})
    failed = json.loads(plait("run", "graphs:flaky", "x", "--json", code=1).stdout)
    assert (failed["status"], failed["error"]["type"], failed["error"]["path"]) == ("failed", "NodeRunError", ["fail"])


def test_events_are_lines_of_json(plait):
    events = [json.loads(line) for line in plait("run", "graphs:echo", "hi", "--events").stdout.splitlines()]
    assert [event["chunk"] for event in events if event["type"] == "chunk"] == ["h", "i"]
    assert (events[-1]["type"], events[-1]["output"]) == ("result", "hi")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_is_read_as_windows_saves_it(plait, encoding):
    Path("trip.json").write_bytes(TRIP.replace("\n", "\r\n").encode(encoding))
    assert json.loads(plait("run", "graphs:trips", "--file", "trip.json").stdout) == PLANNED
    assert plait("run", "graphs:echo", stdin="Zürich\r\nBern\r\n".encode(encoding)).stdout == "Zürich\nBern\n"


@pytest.mark.parametrize(("text", "value"), [("7", 7), ("seven", "seven"), ('{"a": null}', {"a": None})])
def test_a_graph_with_no_types_takes_json_or_else_text(plait, text, value):
    assert json.loads(plait("run", "graphs:untyped", text).stdout) == [value]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["graph.py:echo", "x"], b"", "there is no file 'graph.py'"),
        (["nowhere.at_all:app", "x"], b"", "there is no module 'nowhere.at_all'"),
        (["graphs:ecko", "x"], b"", "did you mean 'echo'?"),
        (["refund.py", "x"], b"", "refund.py:NAME; use one of 'graph', 'app'"),
        (["graphs:Trip", "x"], b"", "is no graph"),
        (["graphs:trips"], b"", "there is no input, and the graph takes Trip"),
        (["graphs:trips", '{"city": '], b"", "line 1 column"),
        (["graphs:untyped", "{'a': 1}"], b"", "invalid JSON"),
        (["graphs:trips", TRIP.replace("2]", '"2"]')], b"", "input.seats[1]: should be a valid integer"),
        (["graphs:trips", "Bern"], b"", "'Bern' is not JSON of the type Trip"),
        (["graphs:trips", "-f", "none.json"], b"", "cannot read none.json"),
        (["graphs:trips"], TRIP.encode("cp1252"), "is not UTF-8"),
        (["graphs:untyped"], b"[" * 100_000, "nested more than"),
        (["graphs:echo"], b"x" * (2**24 + 1), "larger than the limit"),
        (["graphs:echo", "x", "--timeout", "soon"], b"", "--timeout"),
        (["graphs:echo", "x", "--timeout", "nan"], b"", "--timeout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_gets_one_line_and_leaves_nothing(plait, arguments, stdin, message):
    done = plait("run", *arguments, stdin=stdin, code=2)
    (line,) = done.stderr.splitlines()
    assert message in line
    assert done.stdout == "" and not Path("plait.db").exists()


def test_a_target_that_cannot_be_imported_names_its_line(plait):
    Path("broken.py").write_text("\nimport nothing_like_this\n")
    assert re.search(r"nothing_like_this.*broken\.py:2", plait("run", "broken:app", code=2).stderr)


def test_a_file_can_import_its_neighbours_and_its_package(plait):
    Path("shop/flows").mkdir(parents=True)
    Path("graphs.py").rename("shop/flows/graphs.py")
    Path("shop/flows/json.py").write_text("from graphs import echo")
    assert plait("run", "shop/flows/json.py:echo", "a").stdout == "a\n"
    Path("shop/flows/__init__.py").touch()
    Path("shop/flows/json.py").write_text("from .graphs import echo")
    assert plait("run", "shop/flows/json.py:echo", "b").stdout == "b\n"


def test_a_failure_names_its_line_and_resumes_without_repeating(plait):
    failed = plait("run", "graphs:flaky", "x", "--store", "my runs.db", code=1)
    assert re.search(r"^Error: 'fail' raised ValueError: no luck with x.*graphs\.py:\d+\)$", failed.stderr, re.M)
    assert not re.search("[\x1b\x07\x9b\r]", failed.stderr)
    assert "raise ValueError" in plait(*advice(failed.stderr), "--traceback", code=1).stderr
    Path("go").touch()
    assert plait(*advice(failed.stderr)).stdout == "x\n"
    assert Path("calls").read_text() == "x"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_says_how_it_can_be_resumed(plait, start, stop):
    running = start("run", "graphs:slow_stream", "done", until="waiting")
    running.send_signal(stop)
    _, stderr = running.communicate()
    assert running.returncode == 130
    Path("go").touch()
    assert plait(*advice(stderr)).stdout == "waiting\ndone\n"
    assert Path("calls").read_text() == "x"


def test_ctrl_c_does_not_wait_for_a_def_node_that_never_ends(start):
    running = start("run", "graphs:blocked", "x", until="waiting", on="stderr")
    running.send_signal(signal.SIGINT)
    assert "plait resume" in running.communicate()[1]
    assert running.returncode == 130


def test_a_private_nodes_error_is_quoted_only_on_request(plait):
    failed = plait("run", "graphs:secret_failure", "4111-x", "--json", code=1)
    assert "ValueError" in failed.stderr and "4111-x" not in failed.stdout + failed.stderr
    assert "4111-x" in plait("run", "graphs:secret_failure", "4111-x", "--traceback", code=1).stderr


def test_an_output_with_no_json_form_is_a_failure(plait):
    failed = plait("run", "graphs:opaque", "x", "--no-store", "--json", code=1)
    assert json.loads(failed.stdout)["error"]["type"] == "OutputError"


def test_a_timeout_is_a_failure(plait):
    assert "timed out" in plait("run", "graphs:slow", "x", "--timeout", "0.05", code=1).stderr


def test_a_reader_that_leaves_stops_the_run_quietly(start):
    running = start("run", "graphs:slow_stream", "done", "-q", until="waiting")
    running.stdout.close()
    Path("go").touch()
    assert "Error" not in running.stderr.read()


def test_several_questions_are_answered_by_id_in_any_number_of_goes(plait):
    paused = json.loads(plait("run", "graphs:both", "x", "--run-id", "r", "--json", code=3).stdout)
    ids = {each["path"][0]: each["id"] for each in paused["interrupts"]}
    assert ids["name"] in plait("resume", "graphs:both", "r", "-a", "Ann", code=2).stderr
    wrong = plait("resume", "graphs:both", "r", "-a", f"{ids['trip']}={TRIP.replace('2]', 'null]')}", code=2)
    assert "answer.seats[1]" in wrong.stderr
    plait("resume", "graphs:both", "r", "-a", f"{ids['trip']}={TRIP}", code=3)
    assert json.loads(plait("resume", "graphs:both", "r", "-a", "no").stdout) == {"name": "no", "trip": "Zürich"}


def test_no_is_not_guessed_at_when_the_question_has_no_type(plait):
    plait("run", "graphs:vague", "x", "--run-id", "r", code=3)
    assert "write true or false" in plait("resume", "graphs:vague", "r", "-a", "no", code=2).stderr
    assert plait("resume", "graphs:vague", "r", "-a", "false").stdout == "[false]\n"


def test_resume_edits_the_state_in_its_own_types(plait):
    assert "Paused before until" in plait("run", "graphs:gated", "x", "--run-id", "r", code=3).stderr
    assert "'until'" in plait("resume", "graphs:gated", "r", "--state", '{"untl": 1}', code=2).stderr
    assert plait("resume", "graphs:gated", "r", "--state", '{"until": "2031-05-04"}').stdout == "04 May\n"


def test_the_store_is_the_named_one_or_the_targets_own_or_a_file(plait):
    def stores():
        return {file.name for file in Path().glob("*.db")}

    plait("run", "graphs:own_store", "x", "--no-store")
    assert stores() == set()
    plait("run", "graphs:own_store", "x", PLAIT_STORE="named.db")
    assert stores() == {"named.db"}
    plait("run", "graphs:own_store", "x", "--run-id", "mine")
    assert stores() == {"named.db", "own.db"}
    assert "mine" in plait("runs", "graphs:own_store").stdout
    plait("run", "graphs:in_memory", "tea", "--run-id", "r", code=3)
    assert plait("resume", "graphs:in_memory", "r", "-a", "large").stdout == "Thinking. large tea\n"


def test_a_run_in_postgres_is_resumed_and_the_url_is_not_printed(plait, postgres_url):
    url = f"{postgres_url}{'&' if '?' in postgres_url else '?'}password=hunter2"
    paused = plait("run", "refund:app", ORDER, "--store", url, code=3)
    assert "hunter2" not in paused.stderr
    resume = [url if each == "URL" else each.replace("ANSWER", "no") for each in advice(paused.stderr)]
    assert plait(*resume).stdout == "declined the refund for order-7\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["runs", "postgresql://me:hunter2@127.0.0.1/db"],
        ["runs", "graphs:echo", "postgresql://me:hunter2@127.0.0.1/db"],
        ["runs", "--store", "mysql://me:hunter2@127.0.0.1/db"],
        ["runs", "--store", "postgresql://me:x@hunter2/x@127.0.0.1/db", "--traceback"],
        ["show", "postgresql://me:hunter2@127.0.0.1/db"],
        ["postgresql://127.0.0.1/db?password=hunter2"],
    ],
)
def test_a_password_is_not_printed_back(plait, arguments):
    assert "hunter2" not in plait(*arguments, code=2).stderr


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "plait", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded and "resume" in done.stdout
    assert not loaded & {"pydantic", "pydantic_core", "msgspec", "rich", "sqlite3", "starlette", "jsonschema"}
