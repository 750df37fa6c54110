import json
import re
import signal
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest


def test_draw_writes_the_format_that_is_asked_for(plait):
    assert plait("draw", "refund:app").stdout.startswith("flowchart TD")
    assert plait("draw", "refund:app", "--format", "dot").stdout.startswith("digraph")
    assert json.loads(plait("draw", "refund:app", "--json").stdout)["name"] == "refund"
    assert "--format" in plait("draw", "refund:app", "-o", "refund.py", code=2).stderr


def test_draw_takes_the_format_from_the_files_name(plait):
    pytest.importorskip("pygraphviz", reason='needs: pip install ".[draw]"')
    plait("draw", "refund:app", "-o", "refund.SVG")
    assert ">decline</text>" in Path("refund.SVG").read_text()


def test_a_clients_text_stays_text_in_the_servers_log(start):
    pytest.importorskip("uvicorn", reason='needs: pip install ".[serve]"')
    server = start("serve", "graphs:flaky", "--port", "0", "--no-store", until="Serving on", on="stderr")
    url = re.search(r"http://[\d.:]+", server.line)[0]
    request = Request(f"{url}/invoke", rb'{"input": "\u001b[1A"}', {"content-type": "application/json"})
    with pytest.raises(HTTPError, match="500") as failed:
        build_opener(ProxyHandler({})).open(request)
    failed.value.close()
    server.terminate()
    log = server.communicate()[1]
    assert r"no luck with \u001b[1A" in log and "\x1b" not in log


def test_serve_answers_with_the_token_from_the_environment_and_keeps_the_run(plait, start, monkeypatch):
    pytest.importorskip("uvicorn", reason='needs: pip install ".[serve]"')
    monkeypatch.setenv("PLAIT_TOKEN", token := "0123456789abcdef")
    server = start(
        "serve", "graphs:echo", "--port", "0", "--max-runs", "5", "--grace", "1", until="Serving on", on="stderr"
    )
    url, opener = re.search(r"http://[\d.:]+", server.line)[0], build_opener(ProxyHandler({}))
    request = Request(f"{url}/invoke", b'{"input": "hi"}', {"content-type": "application/json"})
    with pytest.raises(HTTPError, match="401") as refused:
        opener.open(request)
    refused.value.close()
    request.add_header("authorization", f"Bearer {token}")
    with opener.open(request) as reply:
        assert json.load(reply)["output"] == "hi"
    server.send_signal(signal.SIGINT)
    assert "Traceback" not in server.communicate()[1]
    assert [run["status"] for run in json.loads(plait("runs", "--json").stdout)] == ["done"]
