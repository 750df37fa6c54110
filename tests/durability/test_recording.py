"""What is on record is not done again: nodes, `once` calls, calls inside a node and changes of the state."""

import asyncio
import sqlite3
import threading
import time
from dataclasses import astuple, dataclass, field
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from zoneinfo import ZoneInfo

import pytest

from plait import END, START, Chain, Context, Graph, MaxStepsError, NodeRunError, Resume, ResumeError, RunBusyError
from plait.errors import CodecError, DamagedStoreError, LeaseLostError, StoreError
from plait.messages import Message, ProviderPart, Reasoning
from plait.stores import MemoryStore, SQLiteStore
from plait.testing import ScriptedModel
from tests.durability.asking import line, paused


@dataclass
class Notes:
    lines: list[str] = field(default_factory=list)
    limit: int = 1


async def confirm(value, ctx: Context):
    ctx.interrupt("ok?")
    return value


async def read(_, ctx: Context[Notes]) -> list[str]:
    return ctx.state(lambda notes: list(notes.lines))


async def through(app, given, **edits):
    """Run to the one pause, and from there to the end."""
    (question,) = await paused(app.invoke(given, run_id="r"))
    return await app.invoke(Resume("r", {question.id: True}, **edits))


async def test_a_draft_is_paid_for_once_and_is_the_one_that_was_shown(store):
    model = ScriptedModel(["first draft", "second draft"])

    async def write(topic: str, ctx: Context) -> str:
        draft = await model.invoke(topic)
        return draft.text if ctx.interrupt(draft.text) else ""

    assert await through(line(write, store=store), "cats") == "first draft"


async def test_a_failed_run_gets_another_try_with_the_same_keys(any_store):
    keys = []

    async def charge(ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    async def flaky(value: str, ctx: Context) -> str:
        await ctx.once("charge", charge)
        keys.append(ctx.idempotency_key)
        if len(keys) == 2:
            raise ValueError("nul\0here \ud800")
        return value

    app = line(flaky, store=any_store)
    with pytest.raises(NodeRunError):
        await app.invoke("x", run_id="r")
    failure = (await app.runs.inspect("r")).failure
    assert failure == ("NodeRunError", "'flaky' raised ValueError: nul\0here \ud800", ("flaky",))
    assert await app.invoke(Resume("r")) == await app.invoke("x") == "x"
    assert keys[1] == keys[2] and len(set(keys)) == 4


@pytest.mark.parametrize("name", [7, "\ud800"])
async def test_a_once_name_that_cannot_be_stored_fails_the_node_and_leaves_the_run_readable(store, name):
    async def node(_, ctx: Context):
        await ctx.once(name, lambda: 1)

    app = line(node, store=store)
    with pytest.raises(NodeRunError, match="must be a str"):
        await app.invoke(0, run_id="r")
    assert (await app.runs.inspect("r")).info.status == "failed"


async def test_a_run_that_hit_its_limit_goes_on_with_more_steps(store):
    laps = []

    async def count(n: int) -> int:
        laps.append(n)
        return n + 1

    graph = Graph[int, int]()
    graph.add_node("count", count)
    graph.add_edge(START, "count")
    graph.add_branch("count", lambda n: "count" if n < 5 else END, ["count", END])
    app = graph.compile(store=store, max_steps=3)
    with pytest.raises(MaxStepsError):
        await app.invoke(0, run_id="r")
    assert (await app.invoke(Resume("r")), laps) == (5, [0, 1, 2, 3, 4])


async def test_call_sites_that_look_alike_are_told_apart(store):
    async def node(_, ctx: Context[Notes]):
        if ctx.saved is None:
            ctx.state(lambda notes: notes.lines.append("asked"))
        ctx.interrupt("ok?", state="asked")
        ctx.state(lambda notes: notes.lines.append("answered"))

    assert await through(line(node, read, state=Notes, store=store), 0) == ["asked", "answered"]


async def test_an_edit_through_what_a_state_call_returned_is_not_missed(store):
    async def node(_, ctx: Context[Notes]):
        ctx.state(lambda notes: notes.lines).append("in place")

    assert await through(line(node, confirm, read, state=Notes, store=store), 0) == ["in place"]


async def test_a_state_call_that_raises_changes_nothing(store):
    def half(notes):
        notes.lines.append("half")
        raise KeyError

    async def node(_, ctx: Context[Notes]):
        with pytest.raises(KeyError):
            ctx.state(half)
        ctx.state(lambda notes: notes.lines.append("whole"))
        ctx.interrupt("ok?")

    assert await through(line(node, read, state=Notes, store=store), 0) == ["whole"]


async def test_a_node_gets_its_original_input_again(store):
    async def spoil(items: list, ctx: Context) -> list:
        items.append("edited")
        ctx.interrupt("ok?")
        return items

    assert await through(line(spoil, store=store), []) == ["edited"]


@pytest.mark.parametrize("edit", [{"limit": 9}, lambda notes: setattr(notes, "limit", 9), Notes(["once"], 9)])
@pytest.mark.parametrize("nested", [False, True])
async def test_after_an_edit_reads_are_made_again_and_writes_are_not(store, edit, nested):
    async def node(_, ctx: Context[Notes]) -> tuple:
        ctx.state(lambda notes: notes.lines.append("once"))
        limit = ctx.state(lambda notes: notes.limit)
        ctx.interrupt("ok?")
        return limit, await read(_, ctx)

    inner = line(node, state=Notes)
    app = Chain().then(inner, name="graph").compile(store=store) if nested else inner.bind(store=store)
    assert await through(app, 0, states={("graph",) if nested else (): edit}) == (9, ["once"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"limt": 9}, "'limt'.*did you mean 'limit'"),
        ({"limit": "9"}, "'limit' is int, not str"),
        (lambda notes: notes.limt, "raised AttributeError"),
        (lambda notes: notes.lines.append(object()), r"\.lines\[0\]"),
        (confirm, "no edit"),
        (5, "no edit"),
    ],
)
async def test_a_bad_edit_is_named_and_changes_nothing(store, edit, message):
    app = line(confirm, state=Notes, store=store)
    await paused(app.invoke(0, run_id="r"))
    before = store.read("r", values=True)
    with pytest.raises(ResumeError, match=message):
        await app.invoke(Resume("r", state=edit))
    assert store.read("r", values=True) == before


class Colour(StrEnum):
    RED = "red"


@dataclass
class Parcel:
    colour: Colour
    content: object


async def test_values_come_back_exactly_from_every_store(any_store):
    when = datetime(2030, 3, 4, tzinfo=ZoneInfo("Asia/Tokyo"))
    parcel = Parcel(Colour.RED, {"nul\0": ("\0\ud800", {1}, Decimal("1.10"), when, 2**80), 1: Message.user("hi")})

    async def hold(parcel: Parcel, ctx: Context) -> Parcel:
        return await confirm(parcel, ctx)

    assert repr(await through(line(hold, store=any_store), parcel)) == repr(parcel)


def circular():
    (value := []).append(value)
    return value


def deep():
    value = []
    for _ in range(200):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "message"), [(threading.Lock, "cannot be stored"), (circular, "contains itself"), (deep, "levels deep")]
)
async def test_a_value_that_would_not_come_back_is_refused_with_its_node_and_place(store, make, message):
    async def node(_):
        return {"key": make()}

    with pytest.raises(CodecError, match=rf"output of 'node'.* at \['key'\].*{message}") as caught:
        await line(node, store=store).invoke(0, run_id="r")
    assert caught.value.path == ("node",)
    assert not store.heads(["r"])[0].info.owned


async def test_a_damaged_record_is_named_and_the_run_can_still_be_deleted(tmp_path):
    with SQLiteStore(tmp_path / "db") as store:
        app = line(confirm, store=store)
        await paused(app.invoke(0, run_id="r"))
        db = sqlite3.connect(store.path, isolation_level=None)
        db.execute("UPDATE plait_records SET data = substr(data, 2) WHERE id = (SELECT MAX(id) FROM plait_records)")
        db.close()
        with pytest.raises(DamagedStoreError, match="record 1 of run 'r'"):
            await app.invoke(Resume("r"))
        await app.runs.delete("r")
        assert await app.runs.list() == []


class Full(MemoryStore):
    is_full = False

    def commit(self, changes):
        if self.is_full and any(change.records for change in changes):
            raise OSError("No space left on device")
        return super().commit(changes)


async def test_what_follows_a_once_call_does_not_run_until_that_is_durable():
    acted = []

    def again(inner):
        async def endpoint(value, ctx):
            try:
                return await inner(value, ctx)
            except StoreError:
                return await inner(value, ctx)

        return endpoint

    async def node(_, ctx: Context):
        store.is_full = not tried
        await ctx.once("start", lambda: None)
        acted.append(True)

    with Full() as store:
        app, tried = line(node, store=store, middleware=[again]), False
        with pytest.raises(StoreError, match="No space left"):
            await app.invoke(0, run_id="r")
        assert not acted
        store.is_full, tried = False, True
        await app.invoke(Resume("r"))
        assert acted == [True]


async def test_a_node_that_blocks_the_loop_for_longer_than_the_lease_keeps_its_run(tmp_path):
    async def block(value: str) -> str:
        time.sleep(2 * store.lease)
        with pytest.raises(RunBusyError):
            await app.invoke(Resume("r"))
        return value

    with SQLiteStore(tmp_path / "db", lease=1) as store:
        app = line(block, store=store)
        assert await app.invoke("x", run_id="r") == "x"


class Stalling(SQLiteStore):
    """The store as an owner sees it that may be frozen."""

    def __init__(self, path):
        super().__init__(path, lease=0.1)
        self.awake = threading.Event()
        self.awake.set()

    def commit(self, changes):
        self.awake.wait()
        return super().commit(changes)


async def test_a_stalled_owner_is_replaced_and_both_attempts_carry_one_key(tmp_path):
    keys, entered = [], asyncio.Event()

    async def tool(_: str, ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        if ctx.deps == "stalled":
            stalling.awake.clear()
            entered.set()
        return ctx.deps

    with Stalling(tmp_path / "db") as stalling, SQLiteStore(tmp_path / "db") as store:
        app = line(tool, store=store)
        first = asyncio.create_task(app.bind(store=stalling).invoke("", run_id="r", deps="stalled"))
        await entered.wait()
        try:
            while (await app.runs.info("r")).owned:
                await asyncio.sleep(0.02)
            assert await app.invoke(Resume("r"), deps="successor") == "successor"
        finally:
            stalling.awake.set()
        with pytest.raises(LeaseLostError):
            await first
        assert await app.invoke(Resume("r")) == "successor"
        assert keys == [keys[0]] * 2


@pytest.mark.parametrize("form", ["invoke", "stream"])
@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
async def test_a_reply_with_reasoning_comes_back_from_every_adapter_with_no_registration(
    provider, tmp_path, protocol, form
):
    sealed = ProviderPart("anthropic", '{"type": "redacted_thinking", "data": "xyz"}')
    provider.script(Message.assistant([Reasoning("Let me think", signature="signed"), sealed, "Yes"]), "Fine", "Fine")
    model, replies = provider.model(protocol), []

    async def ask(text):
        prompt = [Message.user(text)]
        replies.append(await (model.invoke(prompt) if form == "invoke" else model.stream(prompt).join()))
        return replies[0]

    async with SQLiteStore(tmp_path / "runs.db") as store:
        (question,) = await paused(line(ask, confirm, store=store).invoke("Well?", run_id="r"))
    async with SQLiteStore(tmp_path / "runs.db") as store:
        loaded = await line(ask, confirm, store=store).invoke(Resume("r", {question.id: True}))
    (reply,) = replies
    assert loaded is not reply and astuple(loaded) == astuple(reply) and loaded.reasoning == "Let me think"
    for each in (reply, loaded):
        await model.invoke([Message.user("Well?"), each, Message.user("Sure?")])
    assert provider.requests[1].body == provider.requests[2].body
    assert "Let me think" in str(provider.requests[2].body)


async def test_the_text_of_a_failure_is_stored_exactly(any_store):
    async def fail(text):
        raise ValueError(text)

    app = line(fail, store=any_store)
    with pytest.raises(NodeRunError) as caught:
        await app.invoke("a\0b", run_id="r")
    assert (await app.runs.inspect("r")).failure == ("NodeRunError", str(caught.value), ("fail",))


async def test_the_failure_of_a_private_node_is_stored_without_its_text_wherever_it_is_called(store):
    async def check(pin):
        raise ValueError(f"{pin} is wrong")

    inner = Chain().then(check, private=True).compile()

    async def outer(_):
        return await inner.invoke("8" * 6)

    app = line(outer, store=store)
    with pytest.raises(NodeRunError):
        await app.invoke(None, run_id="r")
    message = (await app.runs.inspect("r")).failure.message
    assert "ValueError" in message and "888888" not in message


async def test_a_resume_with_a_version_goes_on_only_if_the_run_has_not_changed(store):
    app = line(confirm, store=store)
    (question,) = await paused(app.invoke(1, run_id="r"))
    seen = await app.runs.info("r")
    await app.runs.cancel("r")
    with pytest.raises(RunBusyError, match="changed"):
        await app.invoke(Resume("r", {question.id: True}, version=seen.version))
    assert await app.invoke(Resume("r", {question.id: True}, version=(await app.runs.info("r")).version)) == 1
