import json
import re
from pathlib import Path

import pytest


def statuses(plait, *options):
    return {run["run_id"]: run["status"] for run in json.loads(plait("runs", "--json", *options).stdout)}


def test_runs_are_listed_newest_first_by_the_page_and_by_status(plait):
    plait("run", "graphs:echo", "x", "--run-id", "old")
    plait("run", "graphs:flaky", "x", "--run-id", "new", code=1)
    assert [*statuses(plait).items()] == [("new", "failed"), ("old", "done")]
    assert statuses(plait, "--status", "done") == statuses(plait, "--after", "new") == {"old": "done"}
    page = plait("runs", "-n", "1")
    assert "old" not in page.stdout and "--after new" in page.stderr


def test_looking_makes_no_store(plait):
    assert statuses(plait) == {}
    assert "no store at" in plait("runs", "--store", "typo.db", code=2).stderr
    assert "'nobody'" in plait("show", "nobody", code=2).stderr
    assert "'nobody'" in plait("resume", "graphs:echo", "nobody", code=2).stderr
    assert not [*Path().glob("*.db")]


def test_a_file_that_is_no_store_is_left_alone(plait):
    before = Path("graphs.py").read_bytes()
    assert len(plait("runs", "--store", "graphs.py", code=1).stderr.splitlines()) == 1
    assert Path("graphs.py").read_bytes() == before


def test_show_gives_the_steps_and_the_failure(plait):
    plait("run", "graphs:flaky", "tea", "--run-id", "r", code=1)
    shown = plait("show", "graphs:flaky", "r").stdout
    assert re.search(r"^1 +count +\d.* tea$", shown, re.M) and "no luck with tea" in shown
    assert json.loads(plait("show", "r", "--json").stdout)["failure"]["path"] == ["fail"]
    assert "From START:\n    tea" in plait("show", "r", "--step", "1").stdout
    assert "it has 1" in plait("show", "r", "--step", "2", code=2).stderr


def test_private_values_are_not_shown(plait):
    assert plait("run", "graphs:secret", "hunter2", "--run-id", "r").stdout == "7\n"
    for options in ([], ["--json"], ["--step", "2"]):
        shown = plait("show", "r", *options).stdout
        assert "private" in shown and "hunter2" not in shown.lower()


def test_names_and_values_stay_text(plait):
    done = plait("run", "graphs:odd", "a\x1b[2J\nb", "--run-id", "r")
    for text in (done.stderr, plait("runs").stdout, plait("show", "r").stdout, plait("draw", "graphs:odd").stdout):
        assert "u001b" in text and not re.search("[\x1b\x07\x9b\r]", text)


@pytest.mark.parametrize(
    ("verb", "code", "status"), [(["pause", "--grace", "0"], 3, "paused"), (["cancel"], 1, "cancelled")]
)
def test_a_run_is_stopped_from_another_process_and_resumed(plait, start, verb, code, status):
    running = start("run", "graphs:slow_stream", "done", "--run-id", "r", until="waiting")
    assert "being driven" in plait("resume", "graphs:slow_stream", "r", code=2).stderr
    plait(*verb, "r")
    assert running.wait() == code
    assert statuses(plait) == {"r": status}
    Path("go").touch()
    assert plait("resume", "graphs:slow_stream", "r").stdout == "waiting\ndone\n"
    assert "its status is done" in plait(*verb, "r", code=2).stderr


def test_a_run_is_forked_pruned_and_deleted(plait):
    Path("go").touch()
    plait("run", "graphs:flaky", "tea", "--run-id", "r")
    fork = plait("fork", "r", "--step", "1").stdout.strip()
    assert plait("resume", "graphs:flaky", fork).stdout == "tea\n"
    assert Path("calls").read_text() == "x"
    plait("prune", "r")
    pruned = json.loads(plait("show", "r", "--json").stdout)
    assert (pruned["output"], pruned["steps"]) == ("tea", [])
    plait("delete", "r")
    assert statuses(plait) == {fork: "done"}


def test_show_lists_the_ends_of_a_long_run_unless_asked_for_all(plait):
    def numbers(shown):
        return [*map(int, re.findall(r"^(\d+) +double_all", shown, re.M))]

    plait("run", "graphs:batch", "99", "--run-id", "r")
    shown = plait("show", "r").stdout
    assert numbers(shown) == [*range(1, 16), *range(86, 101)] and "70 more steps" in shown
    assert numbers(plait("show", "r", "--all").stdout) == [*range(1, 101)]
