"""The loop itself: its input, its output, its budgets and its typed answers."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

from plait import Context, NodeRunError, PlaitError, Resume, concat
from plait.agents import Agent, BudgetError
from plait.errors import UsageError
from plait.messages import Message, ToolCall, Usage
from plait.models import CutOffError, EmptyReplyError
from plait.testing import ScriptedModel
from plait.tools import ToolError, tool
from tests.agents.kit import add, ask, assert_answered, call, calls, paused, told


def adding(turns, usage=None):
    """A model that calls `add` until the history has `turns` results."""

    def reply(messages):
        done = sum(message.role == "tool" for message in messages)
        return calls(call("add", a=done, b=1), usage=usage) if done < turns else Message.assistant("done", usage=usage)

    return ScriptedModel(reply)


async def test_it_runs_the_calls_until_a_reply_has_none(form, maybe_store):
    model = ScriptedModel([calls(call("add", a=1, b=2), call("add", a=3, b=4), text="Let me see."), "3 and 7"])
    agent = Agent(model, [add], instructions="Be {brief}.", store=maybe_store)
    assert (await ask(agent, form, "Add these.")).text == "3 and 7"
    assert told(model.calls[1].messages) == [
        "system: Be {brief}.",
        "user: Add these.",
        "assistant: Let me see. add() add()",
        "tool: 3",
        "tool: 7",
    ]
    assert [each.name for each in model.calls[0].options["tools"]] == ["add"]


async def test_a_stream_has_every_reply_under_its_own_id_and_joins_to_the_last():
    agent = Agent(ScriptedModel([calls(call("add", a=1, b=2), text="One moment"), "It is 3"]), [add])
    chunks = [chunk async for chunk in agent.stream("Add.")]
    assert [chunk.text for chunk in chunks] == ["One", " moment", "", "It", " is", " 3"]
    assert len({chunk.id for chunk in chunks}) == 2
    assert concat(chunks) == Message.assistant("It is 3")


def test_it_can_be_called_from_sync_code(maybe_store):
    agent = Agent(adding(2), [add], store=maybe_store)
    assert agent.sync.invoke("go").text == concat(list(agent.sync.stream("go"))).text == "done"


async def test_the_outcome_has_the_messages_and_the_summed_usage(form, maybe_store):
    outcome = await ask(Agent(adding(1, Usage(10, 2)), [add], store=maybe_store).detailed, form, "go")
    assert outcome.output.text == "done" and outcome.usage == Usage(20, 4)
    assert told(outcome.messages) == ["user: go", "assistant: add()", "tool: 1", "assistant: done"]


async def test_runs_at_once_do_not_mix():
    async def echo(messages):
        await asyncio.sleep(0)
        return messages[-1].text if len(messages) > 1 else call("add", a=int(messages[0].text), b=0)

    agent = Agent(ScriptedModel(echo), [add])
    replies = await asyncio.gather(*(agent.invoke(str(n)) for n in range(20)))
    assert [reply.text for reply in replies] == [str(n) for n in range(20)]


async def test_instructions_may_be_a_function_of_the_context():
    async def later(ctx: Context) -> str:
        return f"Greet {ctx.deps}."

    for instructions in (later, lambda ctx: f"Greet {ctx.deps}."):
        model = ScriptedModel(["Hello"])
        await Agent(model, instructions=instructions).invoke(Message.user("hi"), deps="Ada")
        assert told(model.calls[0].messages) == ["system: Greet Ada.", "user: hi"]


async def test_instructions_that_give_no_text_are_named():
    with pytest.raises(PlaitError, match="instructions must return text, not NoneType"):
        await Agent(ScriptedModel(["Hello"]), instructions=lambda ctx: None).invoke("hi")


async def test_calls_may_run_in_order():
    order = []

    async def step(n: int) -> None:
        for _ in range(3 - n):
            await asyncio.sleep(0)
        order.append(n)

    model = ScriptedModel([calls(*(call("step", n=n) for n in range(3))), "done"])
    await Agent(model, [step], in_order=True).invoke("go")
    assert order == [0, 1, 2]


async def test_a_tool_that_returns_directly_ends_the_run_unless_it_fails(form, maybe_store):
    @tool(return_directly=True)
    async def hand_over(to: str) -> str:
        if to == "nobody":
            raise ToolError("Name a team.")
        return f"Over to {to}."

    replies = [call("hand_over", to="nobody"), calls(call("add", a=1, b=1), call("hand_over", to="sales"))]
    agent = Agent(ScriptedModel(replies * 2), [add, hand_over], store=maybe_store)
    assert (await ask(agent, form, "go")).text == "Over to sales."
    outcome = await ask(agent.detailed, form, "go")
    assert told(outcome.messages)[-3:] == ["assistant: add() hand_over()", "tool: 2", "tool: Over to sales."]


async def test_a_toolset_is_fetched_when_it_is_first_needed(form):
    class Later:
        async def tools(self):
            return [tool(add)]

    assert (await ask(Agent(model := adding(1), [Later()]), form, "go")).text == "done"
    assert [each.name for each in model.calls[0].options["tools"]] == ["add"]


async def test_an_approval_pauses_the_run_and_the_model_is_not_asked_again(form, store):
    model = adding(1)
    agent = Agent(model, [tool(add, approval=True)], store=store)
    pause = await paused(ask(agent, form, "go"))
    (question,) = pause.interrupts
    assert question.path == ("tools", "add")
    assert (await ask(agent, form, Resume(pause.run_id, {question.id: True}))).text == "done"
    assert len(model.calls) == 2


@pytest.mark.parametrize("given", ["", " \n", [], Message.user("")])
async def test_an_empty_input_is_refused(given):
    with pytest.raises(UsageError, match="input is empty"):
        await Agent(ScriptedModel([])).invoke(given)


@pytest.mark.parametrize("given", [7, None, ["hi"], [Message.user("hi"), {"role": "user", "content": "hi"}]])
async def test_an_input_of_another_type_is_refused(given):
    with pytest.raises(PlaitError, match="Message"):
        await Agent(ScriptedModel([])).invoke(given)


async def test_a_call_with_no_result_is_repaired_and_a_stray_result_refused():
    model = ScriptedModel(["Sorry"])
    await Agent(model, [add]).invoke([Message.user("Add."), calls(call("add")), Message.user("Well?")])
    assert_answered(sent := model.calls[0].messages)
    assert sent[2].is_error and "unknown" in sent[2].text
    with pytest.raises(UsageError, match="message 1 is a result for 'lost'"):
        await Agent(model).invoke([Message.user("Add."), Message.tool("lost", "3")])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"model": "gpt"}, "is a ChatModel"),
        ({"tools": add}, "in a list"),
        ({"tools": [add, add]}, "two tools are named 'add'"),
        ({"max_turns": -1}, "max_turns must be"),
        ({"max_tokens": 1.5}, "max_tokens must be"),
        ({"instructions": ["Be brief."]}, "instructions are text"),
        ({"output": int}, "output is an object"),
        ({"max_turn": 3}, "max_turns"),
        ({"retry": 3}, "retry"),
        ({"before": "strip"}, "before"),
    ],
)
def test_a_mistake_fails_when_it_is_declared(settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        Agent(**{"model": ScriptedModel([])} | settings)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (" ", EmptyReplyError),
        (Message.assistant("The answer i", finish_reason="length"), CutOffError),
        (Message.assistant("", [ToolCall("1", "add", '{"a": 1, "b": 2}')], finish_reason="length"), CutOffError),
    ],
)
async def test_a_reply_that_is_empty_or_cut_off_is_no_answer(reply, error, form, store):
    agent = Agent(ScriptedModel([reply]), [add], retry=None, store=store)
    with pytest.raises(NodeRunError) as caught:
        await ask(agent, form, "go", conversation="c")
    assert isinstance(caught.value.__cause__, error) and caught.value.path == ("model",)
    assert told(await agent.history("c")) == ["user: go"]


async def test_a_model_that_only_names_unknown_tools_runs_out_of_turns():
    model = ScriptedModel(lambda _: call("ad"))
    with pytest.raises(BudgetError, match="max_turns=25") as caught:
        await Agent(model, [add]).invoke("go")
    assert len(model.calls) == 25 and "'add'" in caught.value.messages[-1].text


@pytest.mark.parametrize(
    ("limit", "few", "turns"), [("max_turns", 3, 3), ("max_tokens", 25, 3), ("max_tool_calls", 3, 4)]
)
async def test_a_budget_ends_the_run_which_goes_on_with_more(limit, few, turns, form, store):
    ran = []

    async def add(a: int, b: int) -> int:
        ran.append(a)
        return a + b

    model = adding(5, Usage(9, 1))
    agent = Agent(model, [add], store=store, **{limit: few})
    with pytest.raises(BudgetError, match=f"{limit}={few}") as caught:
        await ask(agent, form, "go", run_id="r")
    assert (caught.value.limit, caught.value.usage.total_tokens, ran) == (limit, 10 * turns, [0, 1, 2])
    assert_answered(caught.value.messages)
    with pytest.raises(BudgetError):
        await ask(agent, form, Resume("r"))
    assert (await ask(agent, form, Resume("r", state={limit: 100}))).text == "done"
    assert ran == [0, 1, 2, 3, 4] and len(model.calls) == 6


async def test_without_a_store_a_run_goes_on_from_its_messages():
    agent = Agent(model := adding(3), [add], max_turns=2)
    with pytest.raises(BudgetError, match=r"error\.messages") as caught:
        await agent.invoke("go")
    assert (await agent.invoke(caught.value.messages)).text == "done" and len(model.calls) == 4


async def test_calls_past_the_budget_are_said_not_to_have_run():
    with pytest.raises(BudgetError) as caught:
        await Agent(adding(1), [add], max_tool_calls=0).invoke("go")
    assert "was not run" in caught.value.messages[-1].text


async def test_with_no_limit_a_run_outlasts_a_graphs_steps():
    assert (await Agent(adding(600), [add], max_turns=None).invoke("go")).text == "done"


class Total(BaseModel):
    euros: int = Field(ge=0)


async def test_a_typed_answer_that_does_not_fit_goes_back_to_the_model(form, maybe_store):
    model = ScriptedModel([call("add", a=1, b=2), "Three", '{"euros": -3}', '{"euros": 3}'])
    assert await ask(Agent(model, [add], output=Total, store=maybe_store), form, "go") == Total(euros=3)
    assert "euros: Input should be greater than or equal to 0" in model.calls[-1].messages[-1].text
    assert model.calls[0].options["output_schema"]["required"] == ["euros"]


async def test_corrections_are_a_budget(form, store):
    model = ScriptedModel(["no", "no", "no", '{"euros": 3}'])
    agent = Agent(model, output=Total, store=store)
    with pytest.raises(BudgetError, match="max_corrections=2: the reply is not a valid Total"):
        await ask(agent, form, "go", run_id="r")
    assert len(model.calls) == 3
    assert await ask(agent, form, Resume("r", state={"max_corrections": 3})) == Total(euros=3)


async def test_a_typed_answer_may_come_from_a_tool_and_be_in_an_outcome(store):
    @dataclass
    class Sum:
        value: int

    @tool(return_directly=True)
    async def total() -> Sum:
        return Sum(3)

    agent = Agent(ScriptedModel([call("total")]), [total], output=Sum, store=store).detailed
    assert (await agent.invoke("go", run_id="r")).output == (await agent.invoke(Resume("r"))).output == Sum(3)
