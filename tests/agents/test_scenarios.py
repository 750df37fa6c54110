"""Faults that users of other agent runtimes have met, each with the outcome that is right."""

import asyncio
import subprocess
import sys
import textwrap
from dataclasses import FrozenInstanceError

import pytest

from plait import NodeRunError, Resume
from plait.agents import Agent, BudgetError
from plait.events import Chunk, Discarded
from plait.messages import Message, Reasoning, ToolCall
from plait.middleware import fallback, retry
from plait.models import CutOffError, UnavailableError
from plait.stores import SQLiteStore
from plait.testing import ScriptedModel, Stall
from plait.tools import tool
from plait.tools.mcp import MCPTools
from tests.agents.kit import Fuse, Gate, add, ask, assert_answered, call, calls, paused, told
from tests.support.provider import Cut, Events, Held, Provider, Response, delta

QUICK = retry(delay=0)
ADD = ToolCall("1", "add", '{"a": 1, "b": 2}')

protocols = pytest.mark.parametrize("protocol", ["openai", "anthropic"])


async def test_after_a_cancel_the_chunks_so_far_are_kept_as_incomplete_and_the_next_turn_works(tmp_path):
    model = ScriptedModel([[*"12345", Stall()], "Go on"])
    async with SQLiteStore(tmp_path / "runs.db") as store:
        stream = Agent(model, store=store).stream("Count.", conversation="c")
        assert [(await anext(stream)).text for _ in range(5)] == list("12345")
        await stream.aclose()
    async with SQLiteStore(tmp_path / "runs.db") as store:
        agent = Agent(model, store=store)
        assert (draft := (await agent.history("c"))[-1]).text == "12345" and draft.is_incomplete
        assert (await agent.invoke("And?", conversation="c")).text == "Go on"
    assert told(model.calls[1].messages) == ["user: Count.", "assistant: 12345", "user: And?"]


@protocols
@pytest.mark.parametrize("text", ["Let me see.", "\n"])
async def test_text_before_a_call_gives_one_transcript_streamed_or_not(provider, protocol, text, store):
    agent = Agent(provider.model(protocol), [add], store=store)
    for form in ("invoke", "stream"):
        provider.script(calls(ADD, text=text), "It is 3")
        await ask(agent, form, "go", conversation=form)
    history = await agent.history("stream")
    assert history == await agent.history("invoke") and told(history)[2] == "tool: 3"


async def test_a_model_may_hold_its_call_back_until_the_caller_has_its_first_chunk(maybe_store):
    model = ScriptedModel([["First", stall := Stall(), ADD], "done"])
    async with Agent(model, [add], store=maybe_store).stream("go") as stream:
        assert (await anext(stream)).text == "First"
        stall.release()
        assert (await stream.join()).text == "done"
    assert model.calls[1].messages[-1].text == "3"


async def test_a_call_with_no_index_and_an_ordinary_stop_runs_and_its_late_signature_goes_back(provider, store):
    signature = {"google": {"thought_signature": "abc"}}
    whole = {"id": "1", "function": {"name": "add", "arguments": ADD.arguments}}
    provider.script(
        Events(delta(tool_calls=[whole]), delta(tool_calls=[{"extra_content": signature}]), delta("stop")), "3"
    )
    await ask(Agent(provider.model(), [add], store=store), "stream", "go")
    _, reply, result = provider.requests[1].body["messages"]
    assert reply["tool_calls"][0]["extra_content"] == signature and result["content"] == "3"


@protocols
@pytest.mark.parametrize("remedy", ["retry", "fallback"])
async def test_of_a_stream_dropped_in_its_arguments_nothing_is_run_or_stored(provider, protocol, remedy, store):
    provider.script(Cut(calls(ToolCall("0", "add", '{"a": 100, "b": 200}')), after=4), calls(ADD), "done")
    middleware = [fallback(provider.model(protocol)) if remedy == "fallback" else QUICK]
    agent = Agent(provider.model(protocol), [add], model_middleware=middleware, retry=None, store=store)
    events = [each async for each in agent.events("go", conversation="c") if each.path == ("model",)]
    marks = [type(each) for each in events if isinstance(each, Chunk | Discarded)]
    assert marks.count(Discarded) == 1 and marks[0] is marks[-1] is Chunk
    assert told(await agent.history("c")) == ["user: go", "assistant: add()", "tool: 3", "assistant: done"]


async def test_a_five_turn_task_passes_a_three_turn_budget_whatever_the_middleware_does(form, store):
    replies = [each for n in range(4) for each in (UnavailableError("down"), call("add", a=n, b=0))]
    agent = Agent(
        ScriptedModel([*replies, "done"]), [add], max_turns=3, retry=QUICK, after_model=lambda m: m, store=store
    )
    with pytest.raises(BudgetError) as caught:
        await ask(agent, form, "go", run_id="r")
    assert [each.text for each in caught.value.messages if each.role == "tool"] == ["0", "1", "2"]
    assert (await ask(agent, form, Resume("r", state={"max_turns": 5}))).text == "done"


async def test_the_callers_history_and_the_stored_one_are_not_changed_by_later_edits(form, store):
    def meddle(messages: list[Message]) -> list[Message]:
        messages.append(Message.user("And more."))
        return messages

    given = [Message.user("go"), calls(ADD)]
    model = ScriptedModel([UnavailableError("down"), "done"])
    agent = Agent(model, [add], before=meddle, retry=QUICK, store=store)
    outcome = await ask(agent.detailed, form, given, conversation="c")
    assert given == [Message.user("go"), calls(ADD)]
    with pytest.raises(FrozenInstanceError):
        outcome.output.parts = ()
    stored = list(outcome.messages)
    for held in (given, outcome.messages, await agent.history("c")):
        held.clear()
    assert await agent.history("c") == stored


@pytest.mark.parametrize("how", ["cancel", "kill"])
@pytest.mark.parametrize("finished", [0, 1, 2], ids=["before", "between", "after"])
async def test_wherever_a_run_stops_each_call_has_one_result_before_the_next_message(how, finished):
    gate, stall = Gate(), Stall()
    both = calls(*(call("add", a=1, b=2) if n < finished else call("slow") for n in range(2)))
    model = ScriptedModel([both, *[stall] * (finished == 2), "ok"])
    with Fuse(lease=0.5) as store:
        agent = Agent(model, [add, gate.slow], in_order=True, store=store)
        task = asyncio.create_task(agent.invoke("go", conversation="c", run_id="r"))
        await (stall.reached() if finished == 2 else gate.reached.wait())
        if how == "kill":
            store.commits = 0
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        store.commits = None
        while (await agent.runs.info("r")).owned:
            await asyncio.sleep(0.01)
        await agent.invoke("Well?", conversation="c")
    assert_answered(sent := model.calls[-1].messages)
    assert ["unknown" in each.text for each in sent[2:4]] == [n >= finished for n in range(2)]
    assert told(sent[4:]) == ["user: Well?"]


async def test_a_success_with_no_content_and_a_failed_finish_is_retried_and_then_an_error(provider, form):
    provider.script(*[Message.assistant(finish_reason="error")] * 3)
    with pytest.raises(NodeRunError) as caught:
        await ask(Agent(provider.model(), retry=QUICK), form, "go")
    assert isinstance(caught.value.__cause__, CutOffError)
    assert len(provider.requests) == 3


async def test_every_kind_of_failed_call_is_a_result_and_the_model_gets_another_turn(pytestconfig):
    async def broken() -> None:
        raise RuntimeError("password=hunter2")

    async with MCPTools(
        [sys.executable, str(pytestconfig.rootpath / "tests/tools/mcp_server.py"), "handshake"]
    ) as server:
        model = ScriptedModel([calls(call("broken"), call("fail"), call("nothing")), "Sorry"])
        assert (await Agent(model, [broken, server]).invoke("go")).text == "Sorry"
    results = model.calls[1].messages[2:]
    assert [each.is_error for each in results] == [True] * 3 and "hunter2" not in str(results)
    assert "No such order." in results[1].text


@pytest.mark.parametrize(
    ("protocol", "settings", "is_sent"),
    [("anthropic", {}, True), ("openai", {}, True), ("openai", {"send_reasoning": False}, False)],
)
async def test_reasoning_is_stored_and_goes_back_after_a_restart(provider, protocol, settings, is_sent, form, tmp_path):
    def agent(store):
        return Agent(provider.model(protocol, **settings), [tool(add, approval=True)], store=store)

    provider.script(Message.assistant(Reasoning("Sum them", "", "signed"), [ADD]), "3")
    async with SQLiteStore(tmp_path / "runs.db") as store:
        pause = await paused(ask(agent(store), form, "go"))
    async with SQLiteStore(tmp_path / "runs.db") as store:
        await ask(agent(store), form, Resume(pause.run_id, {pause.interrupts[0].id: True}))
    sent = str(provider.requests[1].body["messages"][1])
    assert ("Sum them" in sent, "signed" in sent) == (is_sent, protocol == "anthropic")


async def test_after_a_cancel_in_mid_thought_no_unsigned_thinking_is_sent(provider, store):
    provider.script(Held(Message.assistant([Reasoning("Half a thought", "", "signed"), "Hi"]), after=3), "Hello")
    agent = Agent(provider.model("anthropic"), store=store)
    async with agent.stream("go", conversation="c") as stream:
        assert (await anext(stream)).reasoning == "Half"
    await agent.invoke("Well?", conversation="c")
    assert "Half" not in str(provider.requests[1].body)


async def test_signed_thinking_skips_a_backup_provider_and_returns_to_its_own(provider, store):
    provider.script(Message.assistant(Reasoning("Sum them", "", "signed"), [ADD]), Response(503), "Bye")
    with Provider() as backup:
        backup.script("It is 3")
        middleware = [fallback(backup.model())]
        agent = Agent(provider.model("anthropic"), [add], model_middleware=middleware, retry=None, store=store)
        assert [(await agent.invoke(text, conversation="c")).text for text in ("go", "Thanks")] == ["It is 3", "Bye"]
    assert "Sum them" not in str(backup.requests[0].body)
    thinking = {"type": "thinking", "thinking": "Sum them", "signature": "signed"}
    assert provider.requests[2].body["messages"][1]["content"][0] == thinking


def test_a_scripted_agent_runs_pauses_resumes_and_is_inspected_with_no_connection(tmp_path):
    program = """
        import asyncio, sys

        reached = []
        sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and reached.append(event))

        from plait import Paused, Resume
        from plait.agents import Agent
        from plait.messages import ToolCall
        from plait.stores import SQLiteStore
        from plait.testing import ScriptedModel
        from plait.tools import tool

        def pay() -> str:
            return "paid"

        model = ScriptedModel([ToolCall("1", "pay", "{}"), "done"])
        agent = Agent(model, [tool(pay, approval=True)], store=SQLiteStore("runs.db"))
        try:
            agent.sync.invoke("go", run_id="r")
        except Paused as pause:
            print(agent.sync.invoke(Resume("r", {pause.interrupts[0].id: True})).text)
        print(asyncio.run(agent.runs.inspect("r")).info.status, reached)
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "done\ndone []\n", done.stderr
