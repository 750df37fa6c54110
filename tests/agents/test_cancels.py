"""A run that is stopped can go on, and whenever it is stopped, its history can be sent."""

import asyncio

import pytest

from plait import Paused, Resume
from plait.agents import Agent
from plait.errors import RunCancelledError, RunTimeoutError
from plait.testing import ScriptedModel, Stall
from tests.agents.kit import Gate, add, ask, assert_answered, call, calls, cancel, paused, told

WHOLE = ["user: go", "assistant: add() slow()", "tool: 3", "tool: at last", "assistant: done"]


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def stall():
    return Stall()


@pytest.fixture
def agent(gate, stall, store):
    """It waits at `stall` in its first reply, and then at `gate` in a tool."""

    def reply(messages):
        return "done" if len(messages) > 1 else [stall, calls(call("add", a=1, b=2), call("slow"))]

    return Agent(ScriptedModel(reply), [add, gate.slow], in_order=True, store=store)


def start(agent, form):
    return asyncio.create_task(ask(agent, form, "go", run_id="r", conversation="c"))


async def assert_goes_on(agent, form, gate, stall):
    assert_answered(await agent.history("c"))
    stall.release()
    gate.opened.set()
    assert (await ask(agent, form, Resume("r"))).text == "done"
    assert told(await agent.history("c")) == WHOLE


@pytest.mark.parametrize("how", ["task", "runs"])
@pytest.mark.parametrize("where", ["model", "tool"])
async def test_a_cancel_stops_it_at_once(agent, form, gate, stall, where, how):
    task = start(agent, form)
    await stall.reached()
    if where == "tool":
        stall.release()
        await gate.reached.wait()
    if how == "task":
        await cancel(task)
    else:
        await agent.runs.cancel("r")
        with pytest.raises(RunCancelledError):
            await task
    assert told(await agent.history("c"))[:3] == WHOLE[: 3 if where == "tool" else 1]
    await assert_goes_on(agent, form, gate, stall)


async def test_a_pause_after_the_model_runs_no_tool(agent, form, gate, stall):
    task = start(agent, form)
    await stall.reached()
    await agent.runs.pause("r", after=["model"])
    stall.release()
    await paused(task)
    assert gate.entries == 0 and told(await agent.history("c"))[:2] == WHOLE[:2]
    await assert_goes_on(agent, form, gate, stall)


async def test_a_pause_after_the_tools_waits_for_their_results(agent, form, gate, stall):
    task = start(agent, form)
    await stall.reached()
    await agent.runs.pause("r", after=["tools"])
    stall.release()
    gate.opened.set()
    await paused(task)
    assert told(await agent.history("c")) == WHOLE[:-1]
    await assert_goes_on(agent, form, gate, stall)
    assert gate.entries == 1


async def test_a_pause_that_finds_no_safe_point_in_time_cuts_the_tool_off(agent, form, gate, stall):
    stall.release()
    task = start(agent, form)
    await gate.reached.wait()
    await agent.runs.pause("r", after=["tools"], grace=0.01)
    with pytest.raises(Paused):
        await task
    assert "unknown" in (await agent.history("c"))[-1].text
    await assert_goes_on(agent, form, gate, stall)


async def test_a_run_that_times_out_can_go_on(agent, form, gate, stall):
    with pytest.raises(RunTimeoutError):
        await ask(agent, form, "go", run_id="r", conversation="c", timeout=0.2)
    await assert_goes_on(agent, form, gate, stall)


async def test_a_final_answer_is_not_held_back_by_a_pause(form, stall, store):
    agent = Agent(ScriptedModel([[stall, "done"]]), store=store)
    task = start(agent, form)
    await stall.reached()
    await agent.runs.pause("r", after=["model"])
    stall.release()
    assert (await task).text == "done"


async def test_each_cancel_keeps_its_own_draft_and_the_answer_replaces_it(store):
    agent = Agent(ScriptedModel([["One", Stall()], ["Two", Stall()], "Three"]), store=store)
    for given, settings, draft in [("go", {"run_id": "r", "conversation": "c"}, "One"), (Resume("r"), {}, "Two")]:
        async with agent.stream(given, **settings) as stream:
            await anext(stream)
        assert told(await agent.history("c")) == ["user: go", f"assistant: {draft}"]
    await agent.invoke(Resume("r"))
    assert told(await agent.history("c")) == ["user: go", "assistant: Three"]
