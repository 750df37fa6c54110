"""What the operator can do."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

import pytest

from plait import Chain
from plait.serve import Limits, create_app
from plait.stores import MemoryStore
from tests.serve.graphs import counter, support

REFUND = {"input": {"customer": "Ada", "message": "broken", "amount": 500}}


@pytest.fixture
async def paused(store, served):
    http = await served(support(store=store), operator=True)
    return http, "/operator/runs/" + (await http.post("/invoke", json=REFUND)).json()["run_id"]


async def test_every_operation_asks_authorize_first(listen):
    async def authorize(request):
        return request.headers.get("x-role") == "admin"

    http = await listen(create_app(support(store=MemoryStore()), authorize=authorize))
    paths = (await http.get("/openapi.json")).json()["paths"]
    operations = [(method, path) for path in paths if path.startswith("/operator") for method in paths[path]]
    assert len(operations) == 10
    for method, path in operations:
        assert (await http.request(method, re.sub(r"{\w+}", "1", path), json={})).status_code == 403
    assert (await http.get("/operator/runs", headers={"x-role": "admin"})).status_code == 200


async def test_the_operator_approves_a_refund(paused):
    http, run = paused
    (question,) = (await http.get(run)).json()["interrupts"]
    assert (await http.post(f"{run}/resume", json={"answers": {question["id"]: "yes"}})).status_code == 422
    assert (await http.post(f"{run}/resume", json={"answers": {question["id"]: True}})).json()["status"] == "done"
    assert (await http.post(f"{run}/resume", json={"answers": {question["id"]: True}})).status_code == 409
    assert (await http.get(run)).json()["output"].endswith("We will refund $500.00.")


async def test_a_fork_waits_and_goes_on_with_an_edited_state(paused):
    http, run = paused
    assert (await http.post(f"{run}/fork", json={"step": 99})).status_code == 422
    forked = (await http.post(f"{run}/fork", json={"step": 4})).json()
    fork = f"/operator/runs/{forked['run_id']}"
    assert forked["status"] == "queued"
    for edit, field in [({"limit": "high"}, "state.limit"), ({"limt": 1}, "state")]:
        assert (await http.post(f"{fork}/resume", json={"state": edit})).json()["field"] == field
    assert (await http.post(f"{fork}/resume", json={"state": {"limit": 1000}})).json()["status"] == "done"
    assert [each["status"] for each in (await http.get("/operator/runs")).json()["runs"]] == ["done", "paused"]


async def test_a_run_is_paused_from_outside_and_only_the_operator_resumes_it(store, served, words):
    http = await served(words.compile(store=store), operator=True)
    run_id = (await http.post("/runs", json={"input": "wait"})).json()["run_id"]
    assert (await http.post(f"/operator/runs/{run_id}/resume", json={})).status_code == 409
    await http.post(f"/operator/runs/{run_id}/pause", json={"grace": 0})
    assert await http.outcome(run_id) == {"run_id": run_id, "status": "paused", "interrupts": []}
    words.gate.set()
    await http.post(f"/operator/runs/{run_id}/resume", json={"mode": "background"})
    assert (await http.outcome(run_id))["output"] == "wait"


async def test_private_values_are_in_no_event_step_or_detail(store, served):
    async def secret(name: str) -> str:
        return "card 4111"

    for app, given in [(support(), REFUND), (Chain[str, str]().then(secret, private=True).compile(), {"input": ""})]:
        http = await served(app.bind(store=store), operator=True)
        seen = [data async for _, data in http.events("/operator/runs", given)]
        run = f"/operator/runs/{seen[0]['run_id']}"
        steps = (await http.get(f"{run}/steps")).json()["steps"]
        seen += [steps, (await http.get(run)).json()]
        seen += [(await http.get(f"{run}/steps/{step['number']}")).json() for step in steps]
        assert '{"absent": "private"}' in json.dumps(seen)
        assert "card 4111" not in json.dumps(seen)


@pytest.mark.parametrize("private", [False, True])
async def test_a_running_nodes_text_is_shown_unless_it_is_private(served, private):
    said, never = asyncio.Event(), asyncio.Event()

    async def tell(name: str) -> AsyncIterator[str]:
        yield "card 4111"
        said.set()
        await never.wait()

    app = Chain[str, str]().then(tell, private=private).compile(store=MemoryStore())
    http = await served(app, operator=True, limits=Limits(grace=0))
    await http.get("/operator/runs")
    run_id = (await http.post("/runs", json={"input": ""})).json()["run_id"]
    await said.wait()
    running = (await http.get(f"/operator/runs/{run_id}")).json()["running"]
    assert running == [{"path": ["tell"], "text": "" if private else "card 4111"}]


async def test_runs_and_steps_come_in_pages_whatever_their_ids(served):
    app = counter(store=MemoryStore())
    for number in range(101):
        await app.invoke(150 if number == 0 else 1, run_id=f"a/b {number}?")
    http = await served(app, operator=True)
    first = (await http.get("/operator/runs")).json()
    rest = (await http.get("/operator/runs", params={"after": first["runs"][-1]["run_id"]})).json()
    assert (first["more"], rest["more"], [run["run_id"] for run in rest["runs"]]) == (True, False, ["a/b 0?"])
    steps = (await http.get("/operator/runs/a%2Fb%200%3F/steps?start=100")).json()["steps"]
    assert [step["preview"] for step in steps] == [str(left) for left in range(49, -1, -1)]
    assert (await http.get("/operator/runs?status=bad")).json()["field"] == "status"
