"""The inbox of a conversation, and the loop that works it off."""

import asyncio
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from plait import Chain, Context, PlaitError, Resume
from plait.agents import Agent, InboxFullError, TurnLoop
from plait.errors import StoreError, UsageError
from plait.events import Chunk
from plait.models import AuthenticationError
from plait.stores import PostgresStore
from plait.testing import ScriptedModel, Stall
from plait.tools import tool
from tests.agents.kit import Fuse, Gate, add, assert_answered, call, cancel, told
from tests.agents.worker import noting


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def stall():
    return Stall()


@pytest.fixture
def agent(gate, stall, store):
    """It calls a tool, stalls or fails when a message says so, and otherwise repeats the last message."""
    special = {
        "slow": call("slow"),
        "add": call("add", a=1, b=2),
        "stall": ["Well", stall, " then"],
        "fail": AuthenticationError("no key"),
    }
    model = ScriptedModel(lambda messages: special.get(messages[-1].text, f"re {messages[-1].text}"))
    return Agent(model, [gate.slow, tool(add, approval=True)], store=store)


@pytest.fixture
def loop(agent):
    return TurnLoop(agent, "c")


async def turns_of(loop):
    return [turn async for turn in loop]


def drain(loop):
    loop.stop("idle")
    return asyncio.create_task(turns_of(loop))


def ends(turns):
    return [f"{turn.input} {turn.status}" for turn in turns]


@pytest.fixture
def asked(agent, monkeypatch):
    """An event that is set once a run has been asked to pause."""
    asked, pause = asyncio.Event(), type(agent.runs).pause

    async def noted(*arguments, **options):
        try:
            return await pause(*arguments, **options)
        finally:
            asked.set()

    monkeypatch.setattr(type(agent.runs), "pause", noted)
    return asked


async def test_messages_are_answered_in_order_each_by_its_own_run(agent, loop):
    ids = [await loop.push(text) for text in "abc"]
    turns = await drain(loop)
    assert [(turn.run_id, turn.output.text) for turn in turns] == list(zip(ids, ["re a", "re b", "re c"], strict=True))
    assert told(await agent.history("c"))[-3:] == ["assistant: re b", "user: c", "assistant: re c"]
    assert await drain(loop) == [] and len(await agent.runs.list()) == 3


async def test_it_drives_any_runnable(store):
    def total(number: int, ctx: Context[list]) -> int:
        return ctx.state(lambda seen: seen.append(number) or sum(seen))

    loop = TurnLoop(Chain[int, int](state=list).then(total).compile(store=store), "c")
    await asyncio.gather(*map(loop.push, [1, 2, 3]))
    assert [turn.output for turn in await drain(loop)] == [1, 3, 6]


async def test_a_loop_that_waits_hears_of_a_push_from_elsewhere(agent, loop):
    turns = aiter(loop)
    waiting = asyncio.ensure_future(anext(turns))
    await TurnLoop(agent, "c").push("a")
    assert (await waiting).output.text == "re a"
    loop.stop()
    assert [turn async for turn in turns] == []


async def test_input_during_a_tool_call_or_the_last_answer_starts_the_next_turn(agent, loop, gate, stall):
    await loop.push("slow")
    turns = drain(loop)
    await gate.reached.wait()
    await loop.push("stall")
    gate.opened.set()
    await stall.reached()
    await loop.push("bye")
    stall.release()
    assert ends(await turns) == ["slow done", "stall done", "bye done"]
    assert told(await agent.history("c"))[2:] == [
        "tool: at last",
        "assistant: re at last",
        "user: stall",
        "assistant: Well then",
        "user: bye",
        "assistant: re bye",
    ]


async def test_a_message_with_an_id_is_answered_once(agent, loop):
    first = await loop.push("a", id="1")
    assert await loop.push("a", id="1", preempt=True) == first
    assert ends(await drain(loop)) == ["a done"]
    assert await loop.push("a", id="1") == first and await drain(loop) == []
    assert await TurnLoop(agent, "other").push("a", id="1") != first


async def test_a_full_inbox_refuses_and_loses_nothing(agent):
    loop = TurnLoop(agent, "c", capacity=2)
    pushed = await asyncio.gather(*map(loop.push, "abc"), return_exceptions=True)
    assert isinstance(pushed[2], InboxFullError) and "full, with 2 messages" in str(pushed[2])
    assert ends(await drain(loop)) == ["a done", "b done"]
    await loop.push("c")


@pytest.mark.parametrize("message", [object(), Resume("r")])
async def test_a_message_that_cannot_be_stored_is_refused_at_the_push(loop, message):
    with pytest.raises(PlaitError):
        await loop.push(message)
    await loop.push("a")
    assert ends(await drain(loop)) == ["a done"]


def test_a_mistake_is_named(agent, loop):
    for mistake, complaint in [
        (lambda: TurnLoop(agent.bind(store=None), "c"), "store="),
        (lambda: TurnLoop(agent, "c", capacity=0), "capacity"),
        (lambda: TurnLoop(agent, "c", grace=-1), "grace"),
        (lambda: TurnLoop(agent, None), "conversation"),
        (lambda: loop.stop("idel"), "'idle'"),
        (lambda: loop.stop("safe_point", -1), "seconds"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            mistake()


async def test_a_turn_that_fails_is_reported_and_the_next_goes_on(loop):
    for text in ("fail", " ", 7, "a"):
        await loop.push(text)
    turns = await drain(loop)
    assert ends(turns) == ["fail failed", "  failed", "7 failed", "a done"] and "no key" in str(turns[0].error)


async def test_a_turn_that_is_cancelled_from_outside_is_over(agent, loop, gate):
    run_id, _ = await loop.push("slow"), await loop.push("a")
    turns = drain(loop)
    await gate.reached.wait()
    await agent.runs.cancel(run_id)
    assert ends(await turns) == ["slow cancelled", "a done"]


@pytest.mark.parametrize("answered", [True, False])
async def test_a_question_holds_later_messages_until_it_is_settled(agent, loop, answered):
    await loop.push("add")
    await loop.push("a")
    (turn,) = await drain(loop)
    assert turn.status == "paused" and await drain(loop) == []
    await (
        agent.invoke(Resume(turn.run_id, {turn.interrupts[0].id: True})) if answered else agent.runs.cancel(turn.run_id)
    )
    assert ends(await drain(loop)) == ["add done" if answered else "add cancelled", "a done"]


async def test_a_preempting_message_gives_a_question_up(agent, loop):
    await loop.push("add")
    await drain(loop)
    await loop.push("never mind", preempt=True)
    assert ends(await drain(loop)) == ["add preempted", "never mind done"]
    assert_answered(await agent.history("c"))


async def test_a_preempted_turn_ends_at_a_safe_point_and_keeps_its_results(agent, gate, asked):
    loop = TurnLoop(agent, "c", safe_points=["tools"])
    await loop.push("slow")
    turns = drain(loop)
    await gate.reached.wait()
    await loop.push("a")
    await loop.push("b", preempt=True)
    await asked.wait()
    gate.opened.set()
    assert ends(await turns) == ["slow preempted", "a done", "b done"]
    assert told(await agent.history("c"))[:4] == ["user: slow", "assistant: slow()", "tool: at last", "user: a"]


async def test_a_preempted_turn_is_cut_off_after_the_grace_and_keeps_what_was_shown(agent):
    async def on_event(event):
        if isinstance(event, Chunk) and event.chunk.text == "Well":
            await loop.push("stop", id="once", preempt=True)

    loop = TurnLoop(agent, "c", grace=0, on_event=on_event)
    await loop.push("stall")
    assert ends(await drain(loop)) == ["stall preempted", "stop done"]
    assert told(await agent.history("c")) == ["user: stall", "assistant: Well", "user: stop", "assistant: re stop"]


async def test_a_message_that_is_preempted_at_its_very_start_still_enters_the_history(store):
    entries = []

    async def before(messages):
        entries.append(messages)
        if len(entries) == 1:
            await loop.push("b", preempt=True)
            await asyncio.Event().wait()
        return messages

    agent = Agent(ScriptedModel(lambda _: "ok"), before=before, store=store)
    loop = TurnLoop(agent, "c", grace=0)
    await loop.push("a")
    await drain(loop)
    assert [message.text for message in await agent.history("c") if message.role == "user"] == ["a", "b"]


@pytest.mark.parametrize(
    ("stop", "first", "entries"),
    [(["turn"], "done", 1), (["safe_point"], "paused", 1), (["safe_point", 0.01], "paused", 2), (["now"], "paused", 2)],
)
async def test_after_a_stop_another_loop_goes_on(agent, gate, asked, stop, first, entries):
    loop = TurnLoop(agent, "c")
    await loop.push("slow")
    await loop.push("a")
    turns = asyncio.create_task(turns_of(loop))
    await gate.reached.wait()
    loop.stop(*stop)
    if entries == 1:
        if first == "paused":
            await asked.wait()
        gate.opened.set()
    assert ends(await turns) == [f"slow {first}"]
    gate.opened.set()
    assert ends(await drain(TurnLoop(agent, "c"))) == ["slow done", "a done"][first == "done" :]
    assert gate.entries == entries and len(await agent.history("c")) == 6


async def test_a_loop_that_is_cancelled_loses_no_message(agent, loop, gate):
    await loop.push("slow")
    turns = drain(loop)
    await gate.reached.wait()
    await cancel(turns)
    gate.opened.set()
    assert ends(await drain(TurnLoop(agent, "c"))) == ["slow done"]


async def test_a_failing_on_event_ends_the_loop_and_loses_no_message(agent):
    async def on_event(event):
        raise BrokenPipeError

    await (loop := TurnLoop(agent, "c", on_event=on_event)).push("a")
    with pytest.raises(BrokenPipeError):
        await drain(loop)
    assert ends(await drain(TurnLoop(agent, "c"))) == ["a done"]


async def test_after_a_crash_at_any_write_each_message_has_one_answer():
    async def crash_after(commits):
        with Fuse(lease=0.5) as store:
            model = ScriptedModel(lambda messages: "ok" if messages[-1].role == "tool" else call("add", a=1, b=2))
            agent, pushed, turns = Agent(model, [add], store=store), [], []
            store.commits, loop = commits, TurnLoop(agent, "c")
            with suppress(StoreError):
                for text in "ab":
                    await loop.push(text)
                    pushed.append(text)
                loop.stop("idle")
                async for turn in loop:
                    turns.append(turn)
            survived, store.commits = store.commits, None
            turns += await drain(TurnLoop(agent, "c"))
            history = told(await agent.history("c"))
        answered = [turn.input for turn in turns]
        assert answered[: len(pushed)] == pushed and len(set(answered)) == len(answered), commits
        assert history == [
            line for text in answered for line in (f"user: {text}", "assistant: add()", "tool: 3", "assistant: ok")
        ]
        return survived

    assert (await asyncio.gather(*map(crash_after, range(40))))[-1]


async def test_loops_that_race_on_postgres_answer_each_message_once(agent, postgres_url):
    async with PostgresStore(postgres_url) as one, PostgresStore(postgres_url) as other:
        loops = [TurnLoop(agent.bind(store=store), "c") for store in (one, other)]
        for number in range(8):
            await loops[number % 2].push(str(number))
        turns = [turn for each in await asyncio.gather(*map(drain, loops)) for turn in each]
        assert sorted(ends(turns)) == [f"{number} done" for number in range(8)]
        assert told(await agent.bind(store=one).history("c"))[1::2] == [f"assistant: re {n}" for n in range(8)]


@asynccontextmanager
async def worker(root, *arguments):
    command = [sys.executable, "-m", "tests.agents.worker", *arguments]
    process = await asyncio.create_subprocess_exec(*command, cwd=root, stdout=asyncio.subprocess.PIPE)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def test_two_processes_take_over_from_one_that_is_killed(tmp_path, pytestconfig):
    root, path = pytestconfig.rootpath, tmp_path / "runs.db"
    agent = noting(path)
    async with agent.store:
        for text in "abcdef":
            await TurnLoop(agent, "c").push(text)
        async with worker(root, path, "b") as doomed:
            assert [await doomed.stdout.readline() for _ in range(3)] == [b"noting a\n", b"done a\n", b"noting b\n"]
        async with worker(root, path) as one, worker(root, path) as other:
            lines = (await one.stdout.read() + await other.stdout.read()).decode().splitlines()
        assert sorted(lines) == [f"{what} {text}" for what in ("done", "noting") for text in "bcdef"]
        assert told(await agent.history("c"))[3::4] == [f"assistant: noted {text}" for text in "abcdef"]
