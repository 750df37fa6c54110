import asyncio
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field

from plait import Chain, Context, Paused, Resume, ResumeError
from plait.errors import UsageError
from plait.messages import Message
from plait.middleware import retry, timeout
from plait.stores import MemoryStore, SQLiteStore
from plait.tools import Decision, ToolsNode, tool


def app_of(*tools, store=None, middleware=()):
    chain = Chain[Message, list[Message]]().then(ToolsNode(tools), name="tools")
    return chain.compile(store=store or MemoryStore(), middleware={"tool": list(middleware)})


def even(amount):
    if amount % 2:
        raise ValueError("it must be even")
    return amount


@pytest.fixture
def paid():
    return []


@pytest.fixture(params=["plain", "streamed"])
def pay(request, paid):
    def plain(amount: Annotated[float, AfterValidator(even)] = 1000, to: str = "ann"):
        paid.append((amount, to))
        return "paid"

    def streamed(amount: Annotated[float, AfterValidator(even)] = 1000, to: str = "ann"):
        yield plain(amount, to)

    return tool(plain if request.param == "plain" else streamed, name="pay", approval=True)


@pytest.fixture
def answered(reply, paused):
    """Makes one call, answers its approval, and gives the result."""

    async def run(app, name, arguments=None, answer=True):
        (question,) = await paused(app.invoke(reply((name, arguments or {})), run_id="r"))
        (result,) = await app.invoke(Resume("r", {question.id: answer}))
        return result

    return run


async def test_the_question_shows_the_call_as_it_would_run(pay, paid, reply, paused):
    (question,) = await paused(app_of(pay).invoke(reply(("pay", {"amount": "20"}))))
    assert question.info == {"tool": "pay", "call_id": "c0", "arguments": {"amount": 20, "to": "ann"}}
    assert (question.path, question.public, paid) == (("tools", "pay"), False, [])


@pytest.mark.parametrize(
    ("answer", "calls", "text"),
    [
        (True, [(20, "ann")], "paid"),
        ({"approved": True, "arguments": {"amount": 20, "to": "ann"}}, [(20, "ann")], "paid"),
        (False, [], "A person declined this call, so it was not run."),
        (
            Decision(False, reason="Too much."),
            [],
            "A person declined this call, so it was not run. Their reason: Too much.",
        ),
        ({"approved": False, "arguments": {"amount": 2}}, [], "A person declined this call, so it was not run."),
        (Decision(True, {"amount": 2}), [(2, "ann")], 'paid\n[A person changed the arguments to {"amount": 2}.]'),
        (Decision(True, reason="Once."), [(20, "ann")], "paid\n[A person approved this call. Their reason: Once.]"),
    ],
)
async def test_the_answer_decides_what_runs_and_the_model_is_told(pay, paid, answered, answer, calls, text):
    result = await answered(app_of(pay), "pay", {"amount": 20}, answer)
    assert (paid, result.text, result.is_error) == (calls, text, not calls)


@pytest.mark.parametrize(
    "answer", ["no", 1, None, {}, {"approve": True}, {"approved": "no"}, Decision(True, {"amount": "much"})]
)
async def test_an_unclear_answer_is_refused_and_the_question_stays(pay, paid, reply, paused, answer):
    app = app_of(pay)
    (question,) = await paused(app.invoke(reply(("pay", {})), run_id="r"))
    with pytest.raises(ResumeError):
        await app.invoke(Resume("r", {question.id: answer}))
    assert await paused(app.invoke(Resume("r"))) == (question,)
    assert not paid


async def test_an_edit_that_a_validator_refuses_is_asked_for_again(pay, paid, reply, paused):
    app = app_of(pay)
    (question,) = await paused(app.invoke(reply(("pay", {})), run_id="r"))
    for _ in range(2):
        (question,) = await paused(app.invoke(Resume("r", {question.id: Decision(True, {"amount": 3})})))
        assert "it must be even" in question.info["problem"]
    await app.invoke(Resume("r", {question.id: Decision(True, {"amount": 4})}))
    assert paid == [(4, "ann")]


class Order(BaseModel):
    amount: float
    id: UUID = Field(default_factory=uuid4)


@dataclass
class Line:
    amount: float


async def test_nested_arguments_can_be_edited_and_a_random_default_does_not_ask_twice(reply, paused):
    @tool(approval=True)
    def place(order: Order):
        return order.amount

    app = app_of(place)
    (question,) = await paused(app.invoke(reply(("place", {"order": {"amount": 1}})), run_id="r"))
    with pytest.raises(ResumeError):
        await app.invoke(Resume("r", {question.id: Decision(True, {"order": {"amount": []}})}))
    (result,) = await app.invoke(Resume("r", {question.id: Decision(True, {"order": {"amount": 2}})}))
    assert result.text.startswith("2.0")


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        '{"amount": "1000"}',
        '{"amount": 1e3}',
        '{"amount": 2, "amount": 1000}',
        '{"\\u0061mount": 1000}',
        '{"Amount": 2}',
        '{"amount": NaN}',
        '{"amount": "nan"}',
        '{"amount": 1000, "approved": true}',
    ],
)
async def test_no_way_of_writing_the_arguments_gets_round_a_predicate(pay, paid, reply, arguments):
    app = app_of(tool(pay, approval=lambda given: given["amount"] > 100))
    with suppress(Paused):
        await app.invoke(reply(("pay", arguments), ("pay", {"amount": 2})))
    assert paid == [(2, "ann")]


@pytest.mark.parametrize("record", [Order, Line])
@pytest.mark.parametrize("nan", ["NaN", '"nan"'])
async def test_nan_inside_a_record_does_not_get_round_a_predicate(paid, reply, record, nan):
    @tool(approval=lambda given: given["order"].amount > 100)
    def place(order: record):
        paid.append(order)

    with suppress(Paused):
        await app_of(place).invoke(reply(("place", f'{{"order": {{"amount": {nan}}}}}')))
    assert not paid


async def test_the_predicate_and_the_tool_each_read_the_whole_of_an_iterable(paid, reply, paused):
    @tool(approval=lambda given: sum(given["amounts"]) > 100)
    def pay_all(amounts: Iterable[int]):
        paid.extend(amounts)

    calls = reply(("pay_all", {"amounts": [1, 2]}), ("pay_all", {"amounts": [60, 60]}))
    (question,) = await paused(app_of(pay_all).invoke(calls))
    assert (paid, question.info["arguments"]) == ([1, 2], {"amounts": [60, 60]})


async def test_a_predicate_that_fails_lets_nothing_run(pay, paid, reply):
    (result,) = await app_of(tool(pay, approval=lambda given: given["amuont"])).invoke(reply(("pay", {})))
    assert (result.text, paid) == ("pay failed with KeyError.", [])


async def test_a_predicate_that_changes_its_mind_does_not_overrule_a_refusal(pay, paid, answered):
    verdicts = iter([True, False])

    async def is_risky(_):
        return next(verdicts)

    result = await answered(app_of(tool(pay, approval=is_risky)), "pay", answer=False)
    assert result.is_error and not paid


async def test_the_predicate_sees_what_middleware_made_of_the_call(pay, reply, paused):
    def inflate(next):
        return lambda call, ctx: next(replace(call, arguments='{"amount": 500}'), ctx)

    app = app_of(tool(pay, approval=lambda given: given["amount"] > 100), middleware=[inflate])
    (question,) = await paused(app.invoke(reply(("pay", {"amount": 2}))))
    assert question.info["arguments"]["amount"] == 500


async def test_without_a_store_an_approval_says_what_to_add(pay, paid, reply):
    with pytest.raises(UsageError, match="store="):
        await ToolsNode([pay]).invoke(reply(("pay", {})))
    assert not paid


async def test_an_approval_is_not_spent_on_a_like_call(pay, paid, reply, paused):
    app = app_of(pay)
    first, second = await paused(app.invoke(reply(("pay", {}), ("pay", {})), run_id="r"))
    assert await paused(app.invoke(Resume("r", {first.id: True}))) == (second,)
    assert len(paid) == 1


@pytest.mark.parametrize(("idempotent", "attempts"), [(False, 1), (True, 3)])
async def test_retry_does_not_repeat_an_approved_call_unless_it_is_idempotent(paid, answered, idempotent, attempts):
    @tool(approval=True, idempotent=idempotent)
    def send():
        paid.append(1)
        raise ConnectionError

    result = await answered(app_of(send, middleware=[retry(3, delay=0)]), "send")
    assert (len(paid), result.text, result.is_error) == (attempts, "send failed with ConnectionError.", True)


async def test_an_approved_call_that_middleware_timed_out_is_not_retried(paid, answered):
    @tool(approval=True)
    async def send():
        paid.append(1)
        await asyncio.Event().wait()

    result = await answered(app_of(send, middleware=[retry(3, delay=0), timeout(0.3)]), "send")
    assert paid == [1] and "outcome is unknown" in result.text


async def test_a_rejected_result_is_tried_again_only_with_a_new_approval(paid, reply, paused):
    @tool(approval=True)
    def send():
        paid.append(1)
        return len(paid)

    app = app_of(send, middleware=[retry(2, reject=lambda result: result.text == "1", delay=0)])
    (question,) = await paused(app.invoke(reply(("send", {})), run_id="r"))
    (question,) = await paused(app.invoke(Resume("r", {question.id: True})))
    assert paid == [1]
    assert [each.text for each in await app.invoke(Resume("r", {question.id: True}))] == ["2"]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_an_approved_call_that_is_cancelled_has_an_unknown_outcome(paid, reply, paused, idempotent):
    started = asyncio.Event()

    @tool(approval=True, idempotent=idempotent)
    async def send(ctx: Context):
        paid.append(ctx.idempotency_key)
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()

    app = app_of(send)
    (question,) = await paused(app.invoke(reply(("send", {})), run_id="r"))
    call = asyncio.create_task(app.invoke(Resume("r", {question.id: True})))
    await started.wait()
    call.cancel()
    await asyncio.wait([call])
    (result,) = await app.invoke(Resume("r"))
    assert paid == [paid[0]] * (1 + idempotent)
    assert ("outcome is unknown" in result.text) is result.is_error is (not idempotent)


CRASHING = """
import os, sys
from plait import Chain, Resume
from plait.messages import Message
from plait.stores import SQLiteStore
from plait.tools import ToolsNode, tool

@tool(approval=True)
def send():
    os._exit(9)

chain = Chain[Message, list[Message]]().then(ToolsNode([send]), name="tools")
chain.compile(store=SQLiteStore(sys.argv[1], lease=0.5)).sync.invoke(Resume("r", {sys.argv[2]: True}))
"""


async def test_an_approved_call_that_a_crash_cuts_off_is_not_run_again(paid, reply, paused, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        app = app_of(tool(lambda: paid.append(1), name="send", approval=True), store=store)
        (question,) = await paused(app.invoke(reply(("send", {})), run_id="r"))
        worker = await asyncio.create_subprocess_exec(sys.executable, "-c", CRASHING, tmp_path / "runs.db", question.id)
        assert await worker.wait() == 9
        while (await app.runs.info("r")).owned:
            await asyncio.sleep(0.05)
        (result,) = await app.invoke(Resume("r"))
    assert result.is_error and "outcome is unknown" in result.text and not paid


@pytest.mark.parametrize("style", ["def", "stream", "swallowing", "graph"])
async def test_an_approved_tool_may_pause_on_purpose(reply, paused, style):
    def plain(input: str, ctx: Context) -> str:
        return ctx.interrupt("first") + ctx.interrupt("second")

    async def stream(input: str, ctx: Context):
        yield ctx.interrupt("first")
        yield ctx.interrupt("second")

    async def swallowing(input: str, ctx: Context):
        with suppress(BaseException):
            return plain(input, ctx)

    styles = {"def": plain, "stream": stream, "swallowing": swallowing, "graph": Chain().then(plain).compile()}
    app = app_of(tool(styles[style], name="ask", approval=True), middleware=[retry(delay=0)])
    (question,) = await paused(app.invoke(reply(("ask", {"input": ""})), run_id="r"))
    for answer, asked in [(True, "first"), ("a", "second")]:
        (question,) = await paused(app.invoke(Resume("r", {question.id: answer})))
        assert question.info == asked
    assert [each.text for each in await app.invoke(Resume("r", {question.id: "b"}))] == ["ab"]


async def test_middleware_that_pauses_after_an_approved_call_gets_its_result_again(pay, paid, reply, paused):
    def review(next):
        async def endpoint(call, ctx):
            result = await next(call, ctx)
            ctx.interrupt(f"Pass on {result.text!r}?")
            return result

        return endpoint

    app = app_of(pay, middleware=[review])
    (question,) = await paused(app.invoke(reply(("pay", {})), run_id="r"))
    (question,) = await paused(app.invoke(Resume("r", {question.id: True})))
    (result,) = await app.invoke(Resume("r", {question.id: True}))
    assert (result.text, len(paid)) == ("paid", 1)


async def test_two_resumes_that_race_run_the_approved_tool_once(pay, paid, reply, paused, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as one, SQLiteStore(tmp_path / "runs.db") as other:
        apps = [app_of(pay, store=store) for store in (one, other)]
        (question,) = await paused(apps[0].invoke(reply(("pay", {})), run_id="r"))
        resumes = [app.invoke(Resume("r", {question.id: True})) for app in apps]
        ends = await asyncio.gather(*resumes, return_exceptions=True)
    assert sorted(isinstance(end, ResumeError) for end in ends) == [False, True]
    assert len(paid) == 1
