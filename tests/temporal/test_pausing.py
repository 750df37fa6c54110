"""Pauses, their deadlines, and what they cost Temporal."""

import asyncio
from dataclasses import dataclass

import pytest
from temporalio.client import WorkflowExecutionStatus

from plait import Context, Resume
from plait.errors import Paused, ResumeError
from plait.events import Pause
from tests.temporal.graphs import Gate, confirm, line, listed, pause_of, shout, spell, until, until_status


@dataclass
class Tally:
    count: int = 0


async def test_a_paused_run_holds_nothing_and_another_worker_goes_on(cluster):
    local = line(shout, confirm, spell).compile(store=cluster.store)
    first, app = await cluster.worker(local), cluster.remote(local)
    pause = await pause_of(app.invoke("a"))
    (question,) = pause.interrupts
    assert (question.path, question.info, question.expects) == (("confirm",), "A?", {"type": "boolean"})
    await (await cluster.workflow(app, pause.run_id)).result()
    assert not (await app.runs.info(pause.run_id)).owned
    await first.aclose()

    await cluster.worker(local)
    for answers in ({question.id: "perhaps"}, {"other": True}):
        with pytest.raises(ResumeError):
            await app.invoke(Resume(pause.run_id, answers))
    assert (await pause_of(app.invoke(Resume(pause.run_id)))).interrupts == (question,)
    assert (await pause_of(app.result(pause.run_id))).interrupts == (question,)
    assert await listed(app.stream(Resume(pause.run_id, {question.id: True}))) == list("A:True")


async def test_gates_a_pause_from_outside_and_an_edit_of_the_state(cluster):
    gate, events = Gate(), []

    async def count(text: str, ctx: Context[Tally]) -> str:
        return text * ctx.state(lambda tally: tally.count)

    app = await cluster.serve(line(shout, gate.node, count, state=Tally), interrupt_after=["shout"])
    with pytest.raises(Paused):
        async for event in app.events("a", run_id="r"):
            events.append(event)
    assert isinstance(events[-1], Pause) and events[-1].interrupts[0].kind == "after"

    call = asyncio.create_task(app.invoke(Resume("r")))
    await gate.reached.wait()
    await app.runs.pause("r")
    gate.opened.set()
    assert [each.kind for each in (await pause_of(call)).interrupts] == ["external"]
    assert await app.invoke(Resume("r", state={"count": 3})) == "AAA"


async def test_a_run_goes_between_a_process_and_the_workers(cluster):
    async def again(text: str, ctx: Context) -> str:
        return await confirm(text, ctx)

    local = line(confirm, again).compile(store=cluster.store)
    await cluster.worker(local)
    pause = await pause_of(local.invoke("a", run_id="r"))
    pause = await pause_of(cluster.remote(local).invoke(Resume("r", {pause.interrupts[0].id: True})))
    assert await local.invoke(Resume("r", {pause.interrupts[0].id: False})) == "a:True:False"


@pytest.mark.parametrize("placed", [False, True])
async def test_a_deadline_gives_the_default_unaided_unless_an_answer_is_quicker(cluster, placed):
    async def ask(seconds: float, ctx: Context) -> str:
        return ctx.interrupt("Which?", expects=str, deadline=seconds, default="the default")

    app = await cluster.spread(line(ask, ask={"queue": cluster.other} if placed else {}))
    await app.start(0.3, run_id="late")
    pause = await pause_of(app.invoke(3600.0, run_id="early"))
    assert pause.interrupts[0].default == "the default"
    assert await app.invoke(Resume("early", {pause.interrupts[0].id: "mine"})) == "mine"
    await (await cluster.workflow(app, "early")).result()
    await until_status(app, "late", "done")
    assert await app.result("late") == "the default"


async def test_a_long_history_continues_as_new_and_keeps_its_timer(cluster):
    async def ask(text: str, ctx: Context) -> str:
        return ctx.interrupt(text, deadline=3600, default="late")

    app = await cluster.serve(line(ask))
    pause = await pause_of(app.invoke("a", run_id="r"))
    workflow = await cluster.workflow(app, "r")
    first = (await workflow.describe()).run_id

    async def has_moved_on():
        await workflow.signal("wake")
        return (await workflow.describe()).run_id != first

    async def has_timer():
        events = (await workflow.fetch_history()).events
        return any(event.HasField("timer_started_event_attributes") for event in events)

    await until(has_moved_on)
    await until(has_timer)
    found = await workflow.describe()
    assert found.status is WorkflowExecutionStatus.RUNNING and found.history_length < 100
    assert await app.invoke(Resume("r", {pause.interrupts[0].id: "now"})) == "now"
