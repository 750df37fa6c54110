"""An agent as a node of a graph, and as a tool of another agent."""

import pytest

from plait import END, START, Chain, Context, Graph, Resume
from plait.agents import Agent, BudgetError, Meter
from plait.events import Chunk
from plait.messages import Message, Usage
from plait.testing import ScriptedModel
from plait.tools import tool
from tests.agents.kit import add, ask, call, calls, paused, told

COST = Usage(10, 1)


def relaying(name, **arguments):
    """A model that calls one tool, and then says its result."""

    def reply(messages):
        if messages[-1].role == "tool":
            return Message.assistant(f"{name} said {messages[-1].text}", usage=COST)
        return calls(call(name, **arguments), usage=COST)

    return ScriptedModel(reply)


def three_deep(innermost, **settings):
    clerk = Agent(relaying("add", a=1, b=2), [innermost], name="clerk")
    manager = Agent(relaying("clerk", input="Add."), [tool(clerk, name="clerk")], name="manager")
    return Agent(relaying("manager", input="Ask."), [tool(manager, name="manager")], **settings)


async def test_usage_passes_up_and_histories_stay_apart(form, maybe_store):
    outcome = await ask(three_deep(add, store=maybe_store).detailed, form, "go")
    assert outcome.usage == Usage(60, 6)
    assert told(outcome.messages) == [
        "user: go",
        "assistant: manager()",
        "tool: clerk said add said 3",
        "assistant: manager said clerk said add said 3",
    ]


async def test_a_pause_passes_up_and_nothing_is_paid_twice(form, store):
    agent = three_deep(tool(add, approval=True), store=store).detailed
    pause = await paused(ask(agent, form, "go"))
    (question,) = pause.interrupts
    assert question.path == ("tools", "manager", "tools", "clerk", "tools", "add")
    outcome = await ask(agent, form, Resume(pause.run_id, {question.id: True}))
    assert outcome.output.text.endswith("add said 3") and outcome.usage == Usage(60, 6)


async def test_an_inner_agents_tokens_are_events_and_not_the_outer_ones_stream():
    agent = three_deep(add)
    assert "".join([chunk.text async for chunk in agent.stream("go")]) == "manager said clerk said add said 3"
    chunks = [event async for event in agent.events("go", only=Chunk) if isinstance(event, Chunk)]
    assert "".join(each.chunk.text for each in chunks if each.path[-2:] == ("clerk", "model")) == "add said 3"


async def test_what_inner_agents_spend_counts_against_the_outer_budget():
    with pytest.raises(BudgetError) as caught:
        await three_deep(add, max_tokens=50).invoke("go")
    assert (caught.value.path, caught.value.usage) == ((), Usage(50, 5))


async def test_an_inner_agent_that_runs_out_is_an_error_result():
    inner = Agent(ScriptedModel(lambda _: call("add", a=1, b=2)), [add], max_turns=1)
    reply = await Agent(relaying("inner", input="Add."), [tool(inner, name="inner")]).invoke("go")
    assert reply.text == "inner said inner failed with BudgetError."


async def test_agents_are_nodes_and_a_meter_sums_their_usage(form, maybe_store):
    def bill(reply: Message, ctx: Context[Meter]) -> str:
        return f"{reply.text} for {ctx.state(lambda meter: meter.usage.total_tokens)}"

    graph = Graph[str, str](state=Meter)
    graph.add_node("writer", Agent(relaying("add", a=1, b=2), [add]))
    graph.add_node(
        "editor", Agent(ScriptedModel(lambda messages: Message.assistant(messages[0].text.upper(), usage=COST)))
    )
    graph.add_node("bill", bill)
    graph.add_edge(START, "writer")
    graph.add_edge("writer", "editor", take="text")
    graph.add_edge("editor", "bill")
    graph.add_edge("bill", END)
    assert await ask(graph.compile(store=maybe_store), form, "go") == "ADD SAID 3 for 33"


async def test_a_field_of_an_agents_stream_is_that_of_its_answer_alone(form):
    graph = Graph[str, str]()
    graph.add_node("agent", Agent(ScriptedModel([calls(call("add", a=1, b=2), text="Wait"), "It is 3"]), [add]))
    graph.add_edge(START, "agent")
    graph.add_edge("agent", END, take="text")
    assert await ask(graph.compile(), form, "go") == "It is 3"


async def test_a_nested_budget_is_raised_by_its_path(form, store):
    agent = Agent(relaying("add", a=1, b=2), [add], max_turns=1)
    app = Chain[str, Message]().then(agent, name="helper").compile(store=store)
    with pytest.raises(BudgetError, match=r"states=\{\('helper',\): \{'max_turns'") as caught:
        await ask(app, form, "go", run_id="r")
    more = Resume("r", states={caught.value.path: {caught.value.limit: 2}})
    assert (await ask(app, form, more)).text == "add said 3"
