"""Histories: kept from run to run, repaired, and trimmed."""

import random
from dataclasses import replace

import pytest

from plait import Chain, Resume, RunBusyError
from plait.agents import Agent, repair, trim
from plait.errors import UsageError
from plait.messages import Message, ToolCall, Usage
from plait.stores import SQLiteStore
from plait.testing import ScriptedModel
from plait.tools import tool
from tests.agents.kit import add, ask, assert_answered, call, calls, paused, told


def counting(**settings):
    return Agent(ScriptedModel(lambda messages: Message.assistant(str(len(messages)), usage=Usage(5, 1))), **settings)


async def test_a_conversation_goes_on_from_its_own_stored_history(form, tmp_path):
    for text, conversation in [("a", "one"), ("b", "other"), ("c", "one")]:
        async with SQLiteStore(tmp_path / "runs.db") as store:
            await ask(agent := counting(store=store), form, text, conversation=conversation)
            history = await agent.history("one")
    assert told(history) == ["user: a", "assistant: 1", "user: c", "assistant: 3"]


async def test_budgets_usage_and_instructions_are_those_of_each_run(store):
    await counting(max_turns=1, instructions="Old.", store=store).invoke("a", conversation="c")
    model = ScriptedModel([Message.assistant("ok", usage=Usage(7, 1))])
    outcome = await Agent(model, max_turns=1, instructions="New.", store=store).detailed.invoke("b", conversation="c")
    assert told(model.calls[0].messages) == ["system: New.", "user: a", "assistant: 2", "user: b"]
    assert told(outcome.messages) == ["user: b", "assistant: ok"] and outcome.usage == Usage(7, 1)


async def test_a_refused_input_leaves_the_conversation_as_it_was(store):
    agent = counting(store=store)
    await agent.invoke("a", conversation="c")
    with pytest.raises(UsageError):
        await agent.invoke(" ", conversation="c")
    assert (await agent.invoke("b", conversation="c")).text == "3"


async def test_a_paused_run_holds_its_conversation_until_it_is_given_up(store):
    model = ScriptedModel([call("add", a=1, b=2), "Fine"])
    agent = Agent(model, [tool(add, approval=True)], store=store)
    pause = await paused(agent.invoke("Add.", conversation="c"))
    with pytest.raises(RunBusyError, match=pause.run_id):
        await agent.invoke("Never mind.", conversation="c")
    await agent.runs.cancel(pause.run_id)
    await agent.invoke("Never mind.", conversation="c")
    assert_answered(model.calls[1].messages)
    with pytest.raises(Exception, match="has gone on"):
        await agent.invoke(Resume(pause.run_id, {pause.interrupts[0].id: True}))


async def test_history_needs_a_store_and_an_agents_conversation(store):
    assert await counting(store=store).history("new") == []
    with pytest.raises(UsageError, match="store="):
        await counting().history("c")
    await Chain[str, str](state=dict).then(str.upper).compile(store=store).invoke("a", conversation="c")
    with pytest.raises(UsageError, match="no agent"):
        await counting(store=store).history("c")
    with pytest.raises(Exception, match="AgentState"):
        await counting(store=store).invoke("b", conversation="c")


async def test_twice_the_turns_store_twice_the_bytes(tmp_path):
    async def size(turns):
        async with SQLiteStore(tmp_path / f"{turns}.db") as store:
            agent = counting(store=store)
            for turn in range(turns):
                await agent.invoke(f"{turn:04} " * 100, conversation="c")
        return store.path.stat().st_size

    assert await size(200) < 2.1 * await size(100)


async def test_a_trimmed_request_leaves_the_stored_history_whole(store):
    def recent(request):
        return replace(request, messages=trim(request.messages, 4, lambda _: 1))

    agent = counting(instructions="Count.", before_model=recent, store=store)
    assert [(await agent.invoke(text, conversation="c")).text for text in "abcd"] == ["2", "4", "4", "4"]
    assert len(await agent.history("c")) == 8


def test_repair_puts_results_in_place_and_drops_the_calls_of_a_cut_off_reply():
    first, second = ToolCall("1", "a", ""), ToolCall("2", "b", "")
    cut = Message.assistant("So", [first], finish_reason="length")
    given = [calls(first, second), Message.user("Well?"), Message.tool("2", "late"), cut]
    assert told(repair(given, "none")) == [
        "assistant: a() b()",
        "tool: none",
        "tool: late",
        "user: Well?",
        "assistant: So",
    ]
    with pytest.raises(UsageError, match="message 2"):
        repair([calls(first), Message.tool("1", "x"), Message.tool("1", "y")])


def test_the_default_count_grows_with_text_and_arguments():
    long = "x" * 3000
    history = [Message.user(long), Message.assistant("a"), Message.user("b"), calls(call("add", a=long))]
    assert [len(trim(history, budget)) for budget in (0, 1500, 2500)] == [2, 2, 4]


def random_history(rng):
    history = [Message.system("rules")] * rng.randrange(3)
    for turn in range(rng.randrange(6)):
        history.append(Message.user(f"question {turn}"))
        for _ in range(rng.randrange(4)):
            history.append(reply := calls(*(call("add") for _ in range(rng.randint(1, 3)))))
            history += [Message.tool(each.id, "x" * rng.randint(1, 30)) for each in reply.tool_calls]
        history += [Message.assistant(f"answer {turn}")] * rng.randrange(2)
    return history


def test_trimming_keeps_a_history_that_can_be_sent_within_any_budget():
    def count(message):
        return 1 + len(message.text)

    for seed in range(300):
        rng = random.Random(seed)
        history = random_history(rng)
        least, last = trim(history, 0, count), []
        for budget in sorted(rng.sample(range(600), 6)):
            kept, rest = trim(history, budget, count), iter(history)
            assert_answered(kept)
            assert all(message in rest for message in kept) and kept[-1:] == history[-1:], seed
            assert kept == least or sum(map(count, kept)) <= budget, seed
            assert next((message.role for message in kept if message.role != "system"), "user") == "user", seed
            assert len(kept) >= len(last), seed
            last = kept
        assert trim(history, sum(map(count, history)), count) == repair(history) == history, seed
