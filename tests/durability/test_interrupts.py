"""Questions and their answers, and pauses at marks and from outside."""

import asyncio
import random
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import pydantic
import pytest

from plait import END, START, Chain, Context, Graph, NodeRunError, Paused, Resume, ResumeError, RunBusyError
from plait.errors import RunCancelledError, RunExistsError, UnknownRunError, UsageError
from plait.stores import MemoryStore
from tests.durability.asking import line, paused
from tests.support.programs import CALL_FORMS, call


async def ask(value: str, ctx: Context) -> str:
    return value + ctx.interrupt(f"after {value}?", expects=str)


async def twice(value: str, ctx: Context) -> str:
    return value + ctx.interrupt("Q1") + ctx.interrupt("Q2")


@pytest.mark.parametrize("first", CALL_FORMS)
@pytest.mark.parametrize("second", CALL_FORMS)
async def test_a_run_goes_on_in_another_form_with_its_whole_output(store, first, second):
    async def speak(value: str, ctx: Context) -> AsyncIterator[str]:
        yield value
        yield ctx.interrupt("more?")

    app = line(speak, store=store)
    (question,) = await paused(call(app, first, "ab", run_id="r"))
    assert await call(app, second, Resume("r", {question.id: "c"})) == "abc"


async def test_a_child_asks_two_questions_in_turn_and_each_is_asked_once(any_store):
    def fresh():
        return line(line(twice), store=any_store)

    (first,) = await paused(fresh().invoke("", run_id="r"))
    (second,) = await paused(fresh().invoke(Resume("r", {first.id: "a"})))
    assert (first.info, second.info, second.kind, second.path[-1]) == ("Q1", "Q2", "dynamic", "twice")
    assert await fresh().invoke(Resume("r", {second.id: "b"})) == "ab"
    assert await fresh().invoke(Resume("r")) == "ab"


@pytest.mark.parametrize("called", [False, True])
async def test_what_finished_two_levels_down_is_not_run_again(store, called):
    runs = []

    async def a(value: str) -> str:
        runs.append(value)
        return value

    inner = line(a, ask)

    async def caller(value: str) -> str:
        return await inner.invoke(value)

    app = line(line(caller if called else inner), store=store)
    (question,) = await paused(app.invoke("x", run_id="r"))
    assert await app.invoke(Resume("r", {question.id: "y"})) == "xy"
    assert runs == ["x"]


@pytest.mark.parametrize("seed", range(5))
async def test_equal_items_get_their_own_ids_and_answers_under_any_schedule(store, seed):
    rng, entered = random.Random(seed), []

    async def item(value: str, ctx: Context) -> str:
        entered.append(value)
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        return value + ctx.interrupt(value)

    async def fan(values: list, ctx: Context) -> list:
        return await ctx.map(item, values)

    app = line(fan, store=store)
    questions = await paused(app.invoke(["a", "a", "b"], run_id="r"))
    assert len({each.id for each in questions}) == 3
    assert await paused(app.invoke(Resume("r"))) == questions
    assert await paused(app.invoke(Resume("r", {questions[2].id: questions[2].info}))) == questions[:2]
    assert await app.invoke(Resume("r", {each.id: each.info for each in questions[:2]})) == ["aa", "aa", "bb"]
    assert len(entered) == 6


async def test_answering_many_questions_one_by_one_stores_each_once(store):
    async def fan(count: int, ctx: Context) -> list:
        return await ctx.map(lambda n: ctx.interrupt(n, expects=int), range(count))

    async def size(count):
        app, run_id = line(fan, store=store), str(count)
        for question in (await paused(app.invoke(count, run_id=run_id)))[1:]:
            await paused(app.invoke(Resume(run_id, {question.id: 1})))
        return sum(len(data) for _, data in store.read(run_id, values=False)[1])

    assert await size(40) < 2.2 * await size(20)


async def test_a_refused_resume_changes_nothing(any_store):
    app = line(ask, twice, store=any_store)
    (spent,) = await paused(app.invoke("x", run_id="r"))
    with pytest.raises(ResumeError, match=r"not what 'ask' expects.*5 is not of type 'string'"):
        await app.invoke(Resume("r", {spent.id: 5}))
    (pending,) = await paused(app.invoke(Resume("r", {spent.id: "y"})))
    before = any_store.read("r", values=True)
    for given, kind, message in [
        (Resume("other"), UnknownRunError, "no run 'other'"),
        (Resume("r", {"invented": 1, pending.id: "a"}), ResumeError, f"'invented'.*{pending.id}"),
        (Resume("r", {spent.id: "y"}), ResumeError, f"{spent.id}.*{pending.id}"),
        (Resume("r", {pending.id: object()}), ResumeError, "object cannot be stored"),
        (Resume("r", state={"x": 1}), ResumeError, "no state to edit"),
        (Resume("r", version=1), RunBusyError, "has just been changed"),
        ("new input", RunExistsError, "in use"),
    ]:
        with pytest.raises(kind, match=message):
            await app.invoke(given, run_id=getattr(given, "run_id", "r"))
    assert any_store.read("r", values=True) == before
    with pytest.raises(UsageError, match="by id"):
        Resume("r", True)


async def test_of_many_resumes_at_once_and_a_new_input_one_acts(any_store):
    paid = []

    async def pay(value: str) -> str:
        paid.append(value)
        return value

    app = line(ask, pay, store=any_store)
    (question,) = await paused(app.invoke("x", run_id="r"))
    calls = [app.invoke(Resume("r", {question.id: "y"})) for _ in range(8)] + [app.invoke("z", run_id="r")]
    ends = await asyncio.gather(*calls, return_exceptions=True)
    assert paid == [end for end in ends if not isinstance(end, ResumeError)] == ["xy"]


async def test_an_answer_applies_only_to_the_question_that_was_shown(store):
    prices = [10, 99, 99]

    async def buy(_: str, ctx: Context) -> tuple:
        price = prices.pop(0)
        return price, ctx.interrupt(f"pay {price}?", state={"asked": price}), ctx.saved

    app = line(buy, store=store)
    (cheap,) = await paused(app.invoke("", run_id="r"))
    (dear,) = await paused(app.invoke(Resume("r", {cheap.id: True})))
    assert dear.info == "pay 99?" and dear.id != cheap.id
    assert await app.invoke(Resume("r", {dear.id: False})) == (99, False, {"asked": 99})


class Booking(pydantic.BaseModel, strict=True):
    day: date


@dataclass
class Offer:
    price: int


async def test_info_and_answers_keep_their_classes_where_no_annotation_names_them(store):
    async def book(_: str, ctx: Context) -> str:
        return ctx.interrupt(Offer(5), expects=Booking).day.isoformat()

    app = line(book, store=store)
    (question,) = await paused(app.invoke("", run_id="r"))
    assert (question.info, question.expects) == (Offer(5), Booking.model_json_schema())
    assert (await app.runs.inspect("r")).interrupts == [question]
    assert (await line(book, store=store).runs.inspect("r")).interrupts[0].info == {"price": 5}
    with pytest.raises(ResumeError, match=r"\$\.day"):
        await app.invoke(Resume("r", {question.id: {"day": "soon"}}))
    assert await app.invoke(Resume("r", {question.id: Booking(day=date(2030, 1, 2))})) == "2030-01-02"


async def test_a_pause_cannot_be_swallowed(store):
    async def caught(value: str, ctx: Context) -> str:
        try:
            return ctx.interrupt("caught")
        except BaseException:
            return "swallowed"

    async def grouped(value: str, ctx: Context) -> str:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(ask(value, ctx))
        return task.result()

    app = line(caught, grouped, store=store)
    (first,) = await paused(app.invoke("", run_id="r"))
    (second,) = await paused(app.invoke(Resume("r", {first.id: "a"})))
    assert await app.invoke(Resume("r", {second.id: "b"})) == "ab"


async def test_marks_pause_before_and_after_also_at_the_last_node(store):
    async def shout(value: str) -> str:
        return value.upper()

    app = line(shout, store=store, interrupt_before=["shout"], interrupt_after=["shout"])
    assert [(each.kind, each.path) for each in await paused(app.invoke("a", run_id="r"))] == [("before", ("shout",))]
    await app.runs.prune("r")
    assert [each.kind for each in await paused(app.invoke(Resume("r")))] == ["after"]
    await app.runs.prune("r")
    assert await app.invoke(Resume("r")) == "A"


def waiting(**terms):
    async def wait(_: str, ctx: Context) -> str:
        return ctx.interrupt("go?", **terms)

    return wait


async def test_a_resume_after_the_deadline_gives_the_default_unless_it_answers(store):
    app = line(waiting(expects=str, deadline=0, default="nobody came"), store=store)
    (question,) = await paused(app.invoke("", run_id="late"))
    assert question.default == "nobody came" and question.deadline <= datetime.now(UTC)
    assert await app.invoke(Resume("late")) == "nobody came"
    (question,) = await paused(app.invoke("", run_id="answered"))
    assert await app.invoke(Resume("answered", {question.id: "yes"})) == "yes"


async def test_a_deadline_counts_from_the_first_asking(store):
    async def both(_: str, ctx: Context) -> list:
        return await asyncio.gather(waiting(deadline=timedelta(days=1))("", ctx), ask("", ctx), return_exceptions=True)

    app = line(both, store=store)
    timed, other = await paused(app.invoke("", run_id="r"))
    assert await paused(app.invoke(Resume("r"))) == (timed, other)
    assert await paused(app.invoke(Resume("r", {other.id: "a"}))) == (timed,)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"default": 1}, "pass deadline="),
        ({"deadline": -1}, "a deadline is"),
        ({"deadline": float("nan")}, "a deadline is"),
        ({"deadline": "1h"}, "a deadline is"),
        ({"deadline": 1, "expects": bool}, "default of an interrupt is not what it expects"),
        ({"expects": {"type": "yes"}}, "JSON schema"),
        ({"expects": threading.Thread}, "no JSON schema"),
    ],
)
async def test_a_question_that_could_never_be_settled_fails_its_node(store, terms, message):
    with pytest.raises(NodeRunError, match=message):
        await line(waiting(**terms), store=store).invoke("")


class Gate:
    """A node that waits to be let through, and one after it."""

    def __init__(self, store):
        self.entered, self.open, self.runs = asyncio.Event(), asyncio.Event(), []

        async def slow(value: str) -> str:
            self.runs.append("slow")
            self.entered.set()
            await self.open.wait()
            return value

        async def last(value: str) -> str:
            self.runs.append("last")
            return value

        self.app = Chain[str, str]().then(slow).then(last).compile(store=store)

    async def start(self):
        task = asyncio.create_task(self.app.invoke("x", run_id="r"))
        await self.entered.wait()
        return task


@pytest.mark.parametrize(("grace", "runs"), [(None, ["slow", "last"]), (0, ["slow", "slow", "last"])])
async def test_a_pause_from_outside_waits_for_running_nodes_unless_their_grace_is_over(any_store, grace, runs):
    gate = Gate(any_store)
    task = await gate.start()
    with pytest.raises(RunBusyError):
        await gate.app.invoke(Resume("r"))
    assert await gate.app.runs.pause("r", grace=grace)
    if grace is None:
        gate.open.set()
    assert [each.kind for each in await paused(task)] == ["external"]
    assert not await gate.app.runs.pause("r")
    gate.open.set()
    assert (await gate.app.invoke(Resume("r")), gate.runs) == ("x", runs)


@pytest.mark.parametrize(("requests", "status"), [([True], "queued"), ([False, True], "paused")])
async def test_a_run_is_requeued_only_if_nobody_wants_it_paused(store, requests, status):
    gate = Gate(store)
    task = await gate.start()
    for requeue in requests:
        await gate.app.runs.pause("r", requeue=requeue)
    gate.open.set()
    assert len(await paused(task)) == (status == "paused")
    info = await gate.app.runs.info("r")
    assert (info.status, await gate.app.invoke(Resume("r", version=info.version))) == (status, "x")


async def test_a_cancelled_run_can_be_resumed(any_store):
    gate = Gate(any_store)
    task = await gate.start()
    with pytest.raises(UsageError, match="grace"):
        await gate.app.runs.pause("r", grace="soon")
    assert await gate.app.runs.cancel("r")
    with pytest.raises(RunCancelledError):
        await task
    assert (await gate.app.runs.info("r")).status == "cancelled"
    gate.open.set()
    assert await gate.app.invoke(Resume("r")) == "x"


async def test_running_siblings_finish_before_the_pause(store):
    finished = []

    async def slow(value: str) -> str:
        for _ in range(20):
            await asyncio.sleep(0)
        finished.append(value)
        return value

    graph = Graph[str, dict]()
    for node in (slow, ask):
        graph.add_node(node.__name__, node)
        graph.add_edge(START, node.__name__)
        graph.add_edge(node.__name__, END, into=node.__name__)
    app = graph.compile(store=store)
    with pytest.raises(Paused) as pause:
        await app.invoke("x")
    assert finished == ["x"]
    assert await app.invoke(Resume(pause.value.run_id, {pause.value.interrupts[0].id: "y"})) == {
        "slow": "x",
        "ask": "xy",
    }
    assert finished == ["x"]


@pytest.mark.parametrize(
    ("expects", "answer", "fault"),
    [
        (bool | dict, "yes", "expects: 'yes' is not of type 'boolean' or 'object'"),
        (list[int | None], [1, "two"], "expects: at $[1], 'two' is not of type 'integer' or 'null'"),
    ],
)
async def test_a_refused_answer_is_told_the_types_that_would_fit(expects, answer, fault):
    async def ask(_, ctx: Context):
        return ctx.interrupt("Which?", expects=expects)

    app = Chain().then(ask).compile(store=MemoryStore())
    with pytest.raises(Paused) as pause:
        await app.invoke(None, run_id="r")
    with pytest.raises(ResumeError) as refusal:
        await app.invoke(Resume("r", {pause.value.interrupts[0].id: answer}))
    assert fault in str(refusal.value)


async def test_resuming_a_run_that_has_an_owner_says_how_long_a_dead_one_keeps_it():
    async def resume_itself(_):
        with pytest.raises(RunBusyError) as refusal:
            await app.invoke(Resume("r"))
        return str(refusal.value)

    app = Chain().then(resume_itself).compile(store=MemoryStore())
    assert "if its process has died, when its lease has run out" in await app.invoke(None, run_id="r")
