"""Conversations, and listing, inspecting, forking, pruning and deleting runs."""

import asyncio
import threading
from dataclasses import dataclass, field

import pytest

from plait import END, START, Context, Graph, NodeRunError, Resume, ResumeError, RunBusyError
from plait.errors import UnknownRunError, UsageError
from plait.messages import Message
from plait.stores import Runs, register
from tests.durability.asking import line, paused


@dataclass
class Chat:
    history: list[Message] = field(default_factory=list)


async def reply(text: str, ctx: Context[Chat]) -> int:
    ctx.state(lambda chat: chat.history.append(Message.user(text)))
    if text == "ask":
        ctx.interrupt("sure?")
    if text == "fail":
        raise ValueError
    return ctx.state(lambda chat: len(chat.history))


def chat(store):
    return line(reply, state=Chat, store=store)


def stored(store, run_id):
    _, records, values = store.read(run_id, values=True)
    return b"".join(data for _, data in records + values)


async def test_a_conversation_carries_its_state_whichever_process_takes_the_turn(any_store):
    one, other = chat(any_store), chat(any_store)
    assert [await app.invoke("hi", conversation="c") for app in (one, one, other, one, other)] == [1, 2, 3, 4, 5]
    assert await one.invoke("hi", conversation="d") == await one.invoke("hi") == 1


async def test_a_paused_turn_holds_the_conversation_until_it_is_answered_or_given_up(store):
    app = chat(store)
    await paused(app.invoke("ask", conversation="c", run_id="first"))
    with pytest.raises(RunBusyError, match="'first'") as caught:
        await app.invoke("hi", conversation="c")
    assert caught.value.run_id == "first"
    assert await app.runs.cancel("first")
    assert await app.invoke("hi", conversation="c") == 2
    with pytest.raises(ResumeError, match="has gone on"):
        await app.invoke(Resume("first"))


async def test_turns_that_race_lose_no_message_unannounced(any_store):
    calls = [chat(any_store).invoke("hi", conversation="c") for _ in range(6)]
    turns = [end for end in await asyncio.gather(*calls, return_exceptions=True) if not isinstance(end, RunBusyError)]
    assert sorted(turns) == list(range(1, len(turns) + 1))
    assert await chat(any_store).invoke("hi", conversation="c") == len(turns) + 1


async def test_twice_the_turns_take_twice_the_bytes(store):
    async def size(turns):
        app = chat(store)
        for turn in range(turns):
            await app.invoke(f"{turn:04}" * 100, conversation=str(turns))
        runs = await app.runs.list(conversation=str(turns), limit=turns)
        records = sum(len(data) for run in runs for _, data in store.read(run.run_id, values=False)[1])
        return records + len(stored(store, runs[0].run_id))

    assert 1.9 < await size(400) / await size(200) < 2.1


async def test_deleting_a_turn_keeps_what_later_ones_need_and_the_last_takes_all_with_it(any_store):
    app = chat(any_store)
    for run_id in ("a", "b", "c"):
        await app.invoke(f"secret {run_id}", conversation="talk", run_id=run_id)
    await app.runs.delete("a")
    await app.runs.delete("c")
    assert b"secret a" in stored(any_store, "b") and b"secret c" not in stored(any_store, "b")
    assert await app.invoke("hi", conversation="talk", run_id="d") == 3
    await app.runs.delete("b")
    await app.runs.delete("d")
    assert await app.invoke("hi", conversation="talk", run_id="e") == 1
    assert b"secret" not in stored(any_store, "e")
    with pytest.raises(UnknownRunError):
        await app.runs.delete("a")


async def test_a_conversation_is_deleted_whole_unless_it_is_being_driven(any_store):
    entered, done = asyncio.Event(), asyncio.Event()

    async def wait(text: str, ctx: Context[Chat]) -> None:
        entered.set()
        await done.wait()

    app = chat(any_store)
    for conversation in "ccdc":
        await app.invoke("hi", conversation=conversation)
    turn = asyncio.create_task(line(wait, state=Chat, store=any_store).invoke("", conversation="c"))
    await entered.wait()
    with pytest.raises(RunBusyError):
        await app.runs.delete_conversation("c")
    done.set()
    await turn
    with pytest.raises(UsageError, match="must be a str"):
        await app.runs.delete_conversation(None)
    assert [await app.runs.delete_conversation("c") for _ in range(2)] == [4, 0]
    assert [run.conversation for run in await app.runs.list()] == ["d"]
    assert [await app.invoke("hi", conversation=conversation) for conversation in "cd"] == [1, 2]


async def test_runs_are_listed_by_status_in_pages(any_store):
    app = chat(any_store)
    for number in range(5):
        await paused(app.invoke("ask", run_id=f"p{number}"))
    with pytest.raises(NodeRunError):
        await app.invoke("fail", run_id="f")
    await app.submit("hi", run_id="q")

    async def ids(**filters):
        return [info.run_id for info in await Runs(any_store).list(**filters)]

    assert await ids(status="paused", limit=3) == ["p4", "p3", "p2"]
    assert await ids(status="paused", after="p2") == ["p1", "p0"]
    assert (await ids(status="failed"), await ids(status="queued")) == (["f"], ["q"])
    assert await app.invoke(Resume("q")) == 1


async def test_a_run_is_inspected_step_by_step_with_its_graph_or_without(store):
    async def double(n: int, ctx: Context) -> int:
        return await ctx.once("twice", lambda: 2 * n)

    app = line(reply, double, state=Chat, store=store)
    await app.invoke("hi", run_id="r")
    details = await app.runs.inspect("r")
    assert (details.input.value, details.output.value, details.state.value) == ("hi", 2, Chat([Message.user("hi")]))
    assert [(step.number, step.kind, step.name, step.output.value) for step in details.steps] == [
        (1, "node", "reply", 1),
        (2, "once", "twice", 2),
        (3, "node", "double", 2),
    ]
    assert details.steps[2].inputs["reply"].value == 1
    assert (await Runs(store).inspect("r")).state.value["history"][0]["role"] == "user"


async def test_a_fork_of_a_turn_starts_from_its_state_and_leaves_the_conversation_alone(any_store):
    app = chat(any_store)
    for run_id in ("a", "b"):
        await app.invoke("hi", conversation="c", run_id=run_id)
    fork = await app.runs.fork("b", 0)
    assert await app.invoke(Resume(fork, state=lambda chat: chat.history.extend(chat.history * 9))) == 11
    assert await app.invoke("hi", conversation="c") == 3
    with pytest.raises(UsageError, match="steps 0 to 1"):
        await app.runs.fork("b", 2)
    await app.runs.prune("b")
    with pytest.raises(ResumeError, match="pruned"):
        await app.runs.fork("b", 0)


def rewriting(store, laps):
    async def rewrite(draft: str, ctx: Context[dict]) -> str:
        lap = int(draft.split()[1]) + 1
        ctx.state(lambda state: state.update(last=f"state {lap} " * 20))
        if lap in (3, laps):
            ctx.interrupt(f"question {lap} ")
        return f"draft {lap} " * 20

    graph = Graph[str, str](state=dict)
    graph.add_node("rewrite", rewrite)
    graph.add_edge(START, "rewrite")
    graph.add_branch("rewrite", lambda draft: END if f" {laps} " in draft else "rewrite", ["rewrite", END])
    return graph.compile(store=store)


async def test_a_pruned_run_goes_on_with_an_equal_state_and_keeps_nothing_else(any_store):
    app = rewriting(any_store, 50)
    (first,) = await paused(app.invoke("draft 0", run_id="r"))
    (last,) = await paused(app.invoke(Resume("r", {first.id: "old answer"})))
    state = (await app.runs.inspect("r")).state.value
    await app.runs.prune("r")
    details, left = await app.runs.inspect("r"), stored(any_store, "r")
    assert (details.state.value, details.interrupts, details.info.status) == (state, [last], "paused")
    assert not any(old in left for old in (b"draft 47 ", b"state 49 ", b"question 3 ", b"old answer"))
    assert await app.invoke(Resume("r", {last.id: True})) == "draft 50 " * 20
    await app.runs.prune("r")
    assert await app.invoke(Resume("r")) == "draft 50 " * 20
    assert b"draft 49 " not in stored(any_store, "r")


async def test_a_big_run_is_checked_off_the_event_loop(store):
    threads = set()

    class Token:
        pass

    register(Token, to=lambda _: 0, back=lambda _: threads.add(threading.current_thread()) or Token())

    async def many(_) -> list:
        return [(Token(), f"{n}" * 99) for n in range(500)]

    async def drop(_) -> int:
        return 0

    app = line(many, drop, store=store, interrupt_after=["drop"])
    await paused(app.invoke(0, run_id="r"))
    assert await app.invoke(Resume("r")) == 0
    assert threads and threading.current_thread() not in threads
