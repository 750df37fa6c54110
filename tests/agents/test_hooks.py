"""Hooks, middleware, retry and failover."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

import pytest

from plait import Context, NodeRunError, PlaitError, Resume
from plait.agents import Agent, AgentState, BudgetError, Outcome, Request
from plait.events import Chunk, Discarded
from plait.messages import Message, Usage
from plait.middleware import RejectedError, fallback, retry, timeout
from plait.models import AuthenticationError, UnavailableError
from plait.testing import ScriptedModel, Stall
from plait.tools import tool
from tests.agents.kit import add, ask, call, calls, paused, told

QUICK = retry(delay=0)
DOWN = UnavailableError("down")


async def test_hooks_and_middleware_run_in_the_documented_order(form, maybe_store):
    log = []

    def hook(name):
        return lambda value: log.append(name) or value

    def around(name):
        def middleware(next):
            async def endpoint(value, ctx):
                log.append(name)
                output = await next(value, ctx)
                log.append(f"/{name}")
                return output

            return endpoint

        return middleware

    agent = Agent(
        ScriptedModel([call("add", a=1, b=2), "3"]),
        [add],
        before=hook("before"),
        before_model=hook("before_model"),
        model_middleware=[around("outer"), around("inner")],
        retry=around("retry"),
        after_model=hook("after_model"),
        tool_middleware=[around("tool")],
        after=hook("after"),
        store=maybe_store,
    )
    assert (await ask(agent, form, "go")).text == "3"
    turn = ["before_model", "outer", "inner", "retry", "/retry", "/inner", "/outer", "after_model"]
    assert log == ["before", *turn, "tool", "/tool", *turn, "after"]


async def test_what_before_returns_is_kept_and_what_before_model_returns_is_not(form, store):
    def masked(messages: list[Message]) -> list[Message]:
        return [Message.user(message.text.replace("1234", "****")) for message in messages]

    def reminded(request: Request) -> Request:
        request.messages.append(Message.user("Be brief."))
        return request

    model = ScriptedModel([call("add", a=1, b=2), "ok"])
    agent = Agent(model, [add], before=masked, before_model=reminded, store=store)
    await ask(agent, form, "PIN 1234", conversation="c")
    kept = ["user: PIN ****", "assistant: add()", "tool: 3"]
    assert told(model.calls[1].messages) == [*kept, "user: Be brief."]
    assert told(await agent.history("c")) == [*kept, "assistant: ok"]


async def test_a_hook_may_rewrite_the_history_for_good(store):
    def summarise(messages: list[Message], ctx: Context[AgentState]) -> list[Message]:
        def shorten(state):
            state.messages = [Message.user(f"({len(state.messages)} earlier)")]

        ctx.state(shorten)
        return messages

    agent = Agent(ScriptedModel(["a", "b"]), before=summarise, store=store)
    await agent.invoke("1", conversation="c")
    assert told((await agent.detailed.invoke("2", conversation="c")).messages) == ["user: 2", "assistant: b"]
    assert told(await agent.history("c")) == ["user: (3 earlier)", "user: 2", "assistant: b"]


async def test_a_tool_that_is_hidden_cannot_be_called(form, maybe_store):
    async def wipe() -> None:
        pytest.fail("the hidden tool ran")

    model = ScriptedModel([calls(call("wipe"), call("add", a=1, b=2)), "ok"])
    agent = Agent(model, [add, wipe], before_model=lambda request: replace(request, tools=["add"]), store=maybe_store)
    await ask(agent, form, "go")
    assert [each.name for each in model.calls[0].options["tools"]] == ["add"]
    assert [(each.is_error, each.text[:23]) for each in model.calls[1].messages[-2:]] == [
        (True, "There is no tool 'wipe'"),
        (False, "3"),
    ]


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [
        ({"before": lambda messages: None}, "what before returned must be a list of Message"),
        ({"before_model": lambda request: request.messages}, "Request"),
        ({"before_model": lambda request: replace(request, tools=["ad"])}, "'ad', which is not a tool.*'add'"),
        ({"after_model": lambda reply: reply.text}, "Message"),
    ],
)
async def test_a_hook_that_returns_the_wrong_thing_is_told_so(hook, complaint):
    with pytest.raises(PlaitError, match=complaint):
        await Agent(ScriptedModel(["ok"]), [add], **hook).invoke("go")


async def test_a_hook_that_parts_a_call_from_its_result_does_not_reach_the_model():
    model = ScriptedModel([call("add", a=1, b=2), "ok"])
    agent = Agent(model, [add], before_model=lambda request: replace(request, messages=request.messages[-1:]))
    with pytest.raises(PlaitError, match=r"before_model.*no call with that id"):
        await agent.invoke("go")
    assert len(model.calls) == 1


async def test_only_what_after_model_gives_is_shown_kept_and_run(form, store):
    def censor(reply: Message) -> Message:
        return Message.assistant("I cannot do that.") if reply.tool_calls else reply

    agent = Agent(ScriptedModel([calls(call("add"), text="A secret")]), [add], after_model=censor, store=store)
    if form == "stream":
        assert [chunk.text async for chunk in agent.stream("go", conversation="c")] == ["I cannot do that."]
    else:
        await ask(agent, form, "go", conversation="c")
    assert told(await agent.history("c")) == ["user: go", "assistant: I cannot do that."]


async def test_after_model_may_stream():
    async def shout(chunks: AsyncIterator[Message]) -> AsyncIterator[Message]:
        async for chunk in chunks:
            yield replace(chunk, parts=(chunk.text.upper(),))

    stall = Stall()
    async with Agent(ScriptedModel([["a", stall, "b"]]), after_model=shout).stream("go") as stream:
        assert (await anext(stream)).text == "A"
        stall.release()
        assert [chunk.text async for chunk in stream] == ["B"]


async def test_after_gets_the_outcome_of_a_success_alone(form):
    seen = []

    async def after(outcome: Outcome) -> None:
        seen.append(told(outcome.messages))

    agent = Agent(ScriptedModel(["Hi there", AuthenticationError("no")]), after=after)
    assert (await ask(agent, form, "go")).text == "Hi there"
    with pytest.raises(NodeRunError):
        await ask(agent, form, "go")
    assert seen == [["user: go", "assistant: Hi there"]]


@pytest.mark.parametrize("name", ["before", "before_model", "after_model", "after"])
async def test_any_hook_may_pause(name, form, store):
    async def check(value, ctx: Context):
        assert ctx.interrupt("Go on?")
        return value

    model = ScriptedModel(["ok"])
    agent = Agent(model, store=store, **{name: check})
    pause = await paused(ask(agent, form, "go", conversation="c"))
    assert (await ask(agent, form, Resume(pause.run_id, {pause.interrupts[0].id: True}))).text == "ok"
    assert told(await agent.history("c")) == ["user: go", "assistant: ok"]


async def test_a_transient_error_is_retried_by_default_and_no_other(form):
    model = ScriptedModel([DOWN, "ok", AuthenticationError("no key")])
    assert (await ask(Agent(model), form, "go")).text == "ok"
    with pytest.raises(NodeRunError, match="no key"):
        await ask(Agent(model), form, "go")


async def test_events_mark_the_attempt_that_broke_off_and_a_stream_fails(store):
    agent = Agent(ScriptedModel([["Bad", DOWN], "Good"] * 2), retry=QUICK, store=store)
    events = agent.events("go", conversation="c", only=(Chunk, Discarded))
    seen = [getattr(event, "chunk", None) async for event in events if event.path == ("model",)]
    assert [chunk and chunk.text for chunk in seen] == ["Bad", None, "Good"]
    with pytest.raises(NodeRunError, match="down"):
        await ask(agent, "stream", "again", conversation="c")
    assert told(await agent.history("c")) == ["user: go", "assistant: Good", "user: again"]


@pytest.mark.parametrize("form", ["invoke", "events"])
async def test_every_attempt_is_paid_for_and_only_the_good_one_is_a_turn(form, maybe_store):
    replies = [Message.assistant(text, usage=Usage(10, 1)) for text in ("", "rude", "", "kind")]
    policy = retry(4, delay=0, reject=lambda reply: reply.text == "rude")
    agent = Agent(ScriptedModel(replies), retry=policy, max_turns=1, store=maybe_store)
    outcome = await ask(agent.detailed, form, "go")
    assert told(outcome.messages) == ["user: go", "assistant: kind"] and outcome.usage == Usage(40, 4)


async def test_a_reply_that_is_always_rejected_is_an_error():
    with pytest.raises(NodeRunError) as caught:
        await Agent(ScriptedModel(lambda _: "rude"), retry=retry(delay=0, reject=bool)).invoke("go")
    assert isinstance(caught.value.__cause__, RejectedError)


@pytest.mark.parametrize("attempt", [["Bad", DOWN], "Bad"], ids=["failed", "rejected"])
async def test_a_cancel_between_attempts_keeps_nothing_of_the_bad_one(attempt, store):
    agent = Agent(ScriptedModel([attempt]), retry=retry(delay=60, reject=bool), store=store)
    async with agent.events("go", conversation="c", only=Discarded) as events:
        await anext(events)
    assert told(await agent.history("c")) == ["user: go"]


async def test_each_model_has_its_own_retries_and_a_run_stays_with_the_one_that_worked(form, maybe_store):
    first, second = ScriptedModel([DOWN] * 3 + ["first again"]), ScriptedModel([DOWN, DOWN, call("add", a=1, b=2), "3"])
    agent = Agent(first, [add], model_middleware=[fallback(second)], retry=QUICK, store=maybe_store)
    assert (await ask(agent, form, "go")).text == "3"
    assert (len(first.calls), len(second.calls)) == (3, 4)
    assert second.calls[0] == first.calls[0]
    assert (await ask(agent, form, "go")).text == "first again"


async def test_a_backup_takes_over_from_a_silent_model_and_counts_against_the_budget():
    backup = ScriptedModel(lambda _: calls(call("add", a=1, b=2), usage=Usage(10, 0)))
    middleware = [fallback(backup), timeout(0.01)]
    with pytest.raises(BudgetError, match="max_tokens"):
        await Agent(ScriptedModel([Stall()]), [add], model_middleware=middleware, max_tokens=20).invoke("go")
    assert len(backup.calls) == 2


async def test_tool_middleware_retries_a_call_but_not_a_pause(store):
    failures = [ConnectionError(), ConnectionError()]

    async def flaky() -> str:
        await asyncio.sleep(0)
        if failures:
            raise failures.pop()
        return "fine"

    model = ScriptedModel([calls(call("flaky"), call("add", a=1, b=2)), "ok"])
    agent = Agent(model, [flaky, tool(add, approval=True)], tool_middleware=[QUICK], store=store)
    pause = await paused(agent.invoke("go"))
    await agent.invoke(Resume(pause.run_id, {each.id: True for each in pause.interrupts}))
    assert told(model.calls[1].messages)[-2:] == ["tool: fine", "tool: 3"]
