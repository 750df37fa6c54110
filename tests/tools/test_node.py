import asyncio
import random
import threading
from contextvars import ContextVar
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait import Callback, Chain, Context, Resume, ResumeError
from plait.errors import CodecError, NodeRunError
from plait.events import Chunk, Emitted
from plait.messages import Media, Message, ToolCall, Usage
from plait.middleware import retry
from plait.models import ToolSpec
from plait.stores import MemoryStore, SQLiteStore
from plait.testing import ScriptedModel
from plait.tools import ToolError, ToolsNode, tool

PICTURE = Media("image/png", b"\x89PNG")


async def add(a: int, b: int) -> int:
    return a + b


def app_of(*tools, node=None, **options):
    return Chain[Message, list[Message]]().then(node or ToolsNode(tools), name="tools").compile(**options)


def texts(results):
    return [each.text for each in results]


async def test_results_keep_the_order_of_the_calls_whatever_order_they_end_in(reply):
    ended = [asyncio.Event() for _ in range(4)]
    ended[3].set()

    async def wait(n: int) -> int:
        await ended[n + 1].wait()
        ended[n].set()
        return n

    results = await ToolsNode([wait]).invoke(reply(*[("wait", {"n": n}) for n in range(3)]))
    assert results == [Message.tool(f"c{n}", str(n), name="wait") for n in range(3)]


@pytest.mark.parametrize(("options", "most"), [({}, 16), ({"limit": 3}, 3), ({"in_order": True}, 1)])
async def test_no_more_calls_run_at_once_than_the_limit(reply, options, most):
    running, seen = set(), []

    async def work(n: int):
        running.add(n)
        await asyncio.sleep(0)
        seen.append(len(running))
        running.remove(n)

    await ToolsNode([work], **options).invoke(reply(*[("work", {"n": n}) for n in range(40)]))
    assert (len(seen), max(seen)) == (40, most)


@dataclass
class Point:
    x: float


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        ("naïve", ("naïve",)),
        (True, ("true",)),
        (None, ("null",)),
        (b"raw", ("raw",)),
        ({"at": [Point(1.5)], "é": 1}, ('{"at":[{"x":1.5}],"é":1}',)),
        (range(2), ('"range(0, 2)"',)),
        (PICTURE, (PICTURE,)),
        (["A chart:", PICTURE, {"n": 1}], ("A chart:", PICTURE, '{"n":1}\n')),
    ],
)
async def test_a_value_becomes_text_json_or_media(reply, value, parts):
    (result,) = await ToolsNode([tool(lambda: value, name="get")]).invoke(reply(("get", {})))
    assert (result.parts, result.is_error) == (parts, False)


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("ad", "{}", "no tool 'ad': did you mean 'add'?"),
        ("add", '{"a": 1, "b"', "Invalid JSON"),
        ("add", "[1, 2]", "should be an object"),
        ("add", "", "a: Field required; b: Field required"),
        ("add", '{"a": "one", "b": 2}', "a: Input should be a valid integer"),
        ("add", '{"a": 1, "b": 2, "ctx": 3}', "ctx: Extra inputs"),
        pytest.param("add", '{"a": ' + "[" * 100_000, "Invalid JSON", id="deep"),
        pytest.param("add", {str(n): n for n in range(10_000)}, "Extra inputs", id="wide"),
        pytest.param("x" * 100_000, "{}", "use one of 'add'", id="long name"),
    ],
)
async def test_a_bad_call_gets_short_advice_and_its_sibling_runs(reply, name, arguments, advice):
    bad, good = await ToolsNode([add]).invoke(reply((name, arguments), ("add", {"a": 1, "b": 2})))
    assert bad.is_error and advice in bad.text and len(bad.text) < 600
    assert good.text == "3"


@pytest.mark.parametrize("arguments", ["", " ", "{}", "null"])
async def test_a_tool_that_takes_nothing_accepts_empty_arguments(reply, arguments):
    assert texts(await ToolsNode([tool(lambda: "pong", name="ping")]).invoke(reply(("ping", arguments)))) == ["pong"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(
        st.builds(
            ToolCall,
            st.sampled_from(["", "1", "2"]),
            st.sampled_from(["add", "outside"]) | st.text(),
            st.just('{"a": 1, "b": 2}') | st.text(st.characters()),
        )
    )
)
def test_every_call_gets_exactly_one_result(calls):
    outside = ToolSpec("outside", parameters={"type": "object", "required": ["never sent"]})
    results = ToolsNode([add, outside]).sync.invoke(Message.assistant("", calls))
    assert [(each.call_id, each.name) for each in results] == [(call.id, call.name) for call in calls]
    assert [not each.is_error for each in results] == [
        (c.name, c.arguments) == ("add", '{"a": 1, "b": 2}') for c in calls
    ]


async def test_the_model_sees_only_an_exceptions_name_and_callbacks_see_all_of_it(reply):
    errors = {}

    class Errors(Callback):
        def on_error(self, node, error):
            errors[node.path, node.kind] = error

    def connect():
        raise ConnectionError("postgres://admin:hunter2@db")

    async def find():
        raise ToolError("No such order.")

    app, calls = app_of(connect, find), reply(("connect", {}), ("find", {}))
    results = await app.invoke(calls, callbacks=[Errors()])
    assert [(r.text, r.is_error) for r in results] == [
        ("connect failed with ConnectionError.", True),
        ("No such order.", True),
    ]
    assert await app.invoke(calls) == results
    assert "hunter2" in str(errors[("tools", "connect"), "tool"])


async def test_a_failure_inside_a_runnable_is_named_by_its_cause(reply):
    def fail(text: str) -> str:
        raise KeyError("hunter2")

    inner = tool(Chain[str, str]().then(fail).compile(), name="inner")
    assert texts(await app_of(inner).invoke(reply(("inner", {"input": "x"})))) == ["inner failed with KeyError."]


async def test_a_graph_called_by_a_tool_has_the_same_path_whether_or_not_it_is_watched(reply):
    def where(_: str, ctx: Context) -> str:
        return "/".join(ctx.path)

    app = app_of(tool(Chain[str, str]().then(where).compile(), name="inner"))
    calls = reply(*[("inner", {"input": "x"})] * 2)
    for callbacks in ([], [Callback()]):
        assert texts(await app.invoke(calls, callbacks=callbacks)) == ["tools/inner/where"] * 2


async def test_a_value_that_the_run_cannot_store_fails_the_run(reply):
    def ask(ctx: Context):
        ctx.interrupt("?", state=threading.Lock())

    with pytest.raises(CodecError):
        await app_of(ask, store=MemoryStore()).invoke(reply(("ask", {})))


async def test_a_long_result_is_cut_and_says_so(reply):
    node = ToolsNode([tool(lambda n: ["x" * n, PICTURE], name="dump")], max_chars=10)
    whole, cut = await node.invoke(reply(("dump", {"n": 10}), ("dump", {"n": 5000})))
    assert whole.parts == ("x" * 10, PICTURE)
    assert cut.parts == ("x" * 10 + "\n[Cut: these are the first 10 of 5,000 characters.]", PICTURE)


async def test_the_calls_of_a_reply_that_was_cut_off_are_not_run(reply):
    (result,) = await ToolsNode([add]).invoke(replace(reply(("add", {"a": 1, "b": 2})), finish_reason="length"))
    assert result.is_error and "not run" in result.text


@pytest.mark.parametrize("style", ["async", "def", "stream"])
async def test_a_tool_that_takes_too_long_is_an_error_result(reply, style):
    release = threading.Event()

    async def wait():
        await asyncio.Event().wait()

    async def stream():
        yield "some"
        await wait()

    slow = tool({"async": wait, "def": lambda: release.wait(), "stream": stream}[style], name="slow", timeout=0.01)
    (result,) = await ToolsNode([slow]).invoke(reply(("slow", {})))
    release.set()
    assert (result.text, result.is_error) == ("slow timed out after 0.01 s, so its outcome is unknown.", True)


async def test_only_a_successful_result_returns_directly(reply):
    node = ToolsNode([add, tool(add, name="final", return_directly=True)])
    results = await node.invoke(reply(("final", {"a": 1, "b": 2}), ("final", {}), ("add", {"a": 1, "b": 2}), ("?", {})))
    assert [node.returns_directly(each) for each in results] == [True, False, False, False]


async def test_a_toolset_is_asked_once(reply):
    class Remote:
        asked = 0

        async def tools(self):
            self.asked += 1
            return [tool(add, name="sum")]

    node = ToolsNode([remote := Remote(), add])
    assert node.static_specs is None
    assert texts(await node.invoke(reply(("sum", {"a": 1, "b": 2})))) == ["3"]
    assert ([spec.name for spec in await node.specs()], remote.asked) == (["sum", "add"], 1)


def five_kinds():
    async def words():
        yield "one "
        yield "two"

    def rows():
        yield {"n": 1}
        yield PICTURE

    text, data = tool(lambda: "text", name="text"), tool(lambda: [{"n": 1}, PICTURE], name="data")
    return [text, data, tool(words), tool(rows), tool(ToolSpec("outside"))]


async def test_chunks_are_events_of_the_tool_and_join_to_its_result(reply):
    def silent():
        yield from ()

    app, calls = app_of(*five_kinds(), silent), reply(("words", {}), ("rows", {}), ("silent", {}), ("rows", "["))
    events = [event async for event in app.events(calls)]
    chunks = [event.chunk.text for event in events if isinstance(event, Chunk) and event.path == ("tools", "words")]
    assert chunks == ["one ", "two"]
    assert [each.parts for each in events[-1].output[:3]] == [("one two",), ('{"n":1}\n', PICTURE), ()]
    assert events[-1].output[3].is_error
    assert events[-1].output == await app.invoke(calls)


async def test_one_middleware_covers_all_five_kinds(reply, paused):
    def stamp(next):
        async def endpoint(call, ctx):
            return f"{call.name}: {(await next(call, ctx)).text.strip()}"

        return endpoint

    tools = five_kinds()
    app = app_of(*tools, store=MemoryStore(), middleware={"tool": [stamp]})
    (question,) = await paused(app.invoke(reply(*[(each.name, {}) for each in tools]), run_id="r"))
    results = await app.invoke(Resume("r", {question.id: "done"}))
    assert texts(results) == ["text: text", 'data: {"n":1}', "words: one two", 'rows: {"n":1}', "outside: done"]
    assert [each.call_id for each in results] == ["c0", "c1", "c2", "c3", "c4"]


async def test_a_retried_stream_leaves_only_its_good_attempt_and_one_idempotency_key(reply):
    keys = []

    async def flaky(ctx: Context):
        keys.append(ctx.idempotency_key)
        yield f"attempt {len(keys)}"
        if len(keys) == 1:
            raise ConnectionError

    results = await app_of(flaky, middleware={"tool": [retry(delay=0)]}).invoke(reply(("flaky", {})))
    assert (texts(results), len(set(keys))) == (["attempt 2"], 1)


async def test_a_described_tool_is_run_by_the_caller(reply, paused):
    schema = {"properties": {"n": {"type": "integer"}, "emoji": {"type": "string", "pattern": r"\p{Emoji}"}}}
    app = app_of(ToolSpec("locate", "Where the user is.", schema), store=MemoryStore())
    calls = reply(("locate", {"n": 1, "emoji": "🙂"}), ("locate", {"n": "one"}), ("locate", '{"n": NaN}'))
    (question,) = await paused(app.invoke(calls, run_id="r"))
    assert question.public
    assert question.info == {"tool": "locate", "call_id": "c0", "arguments": {"n": 1, "emoji": "🙂"}}
    found, mistyped, malformed = await app.invoke(Resume("r", {question.id: {"city": "Oslo"}}))
    assert found.text == '{"city":"Oslo"}'
    assert "not of type 'integer'" in mistyped.text and "Invalid JSON" in malformed.text


async def test_three_like_calls_pause_with_three_ids_that_survive_a_restart(reply, paused, tmp_path):
    def ask(ctx: Context):
        return ctx.interrupt("Which?")

    async def in_new_store(given, **settings):
        async with SQLiteStore(tmp_path / "runs.db") as store:
            return await app_of(ask, store=store).invoke(given, **settings)

    same = Message.assistant("", [ToolCall("same", "ask", "{}")] * 3)
    ids = [each.id for each in await paused(in_new_store(same, run_id="r"))]
    assert len(set(ids)) == 3
    assert [each.id for each in await paused(in_new_store(Resume("r", {ids[1]: "b"})))] == [ids[0], ids[2]]
    with pytest.raises(ResumeError, match=ids[0]):
        await in_new_store(Resume("r", {ids[1]: "again"}))
    assert sorted(texts(await in_new_store(Resume("r", {ids[0]: "a", ids[2]: "c"})))) == ["a", "b", "c"]


@pytest.mark.parametrize("seed", range(10))
async def test_each_paused_call_gets_its_own_answer_under_every_schedule(reply, paused, seed):
    chance = random.Random(seed)

    async def ask(n: int, ctx: Context):
        for _ in range(chance.randrange(20)):
            await asyncio.sleep(0)
        return [n, ctx.interrupt(n)]

    app = app_of(ask, store=MemoryStore())
    later, sooner = reversed(await paused(app.invoke(reply(("ask", {"n": 0}), ("ask", {"n": 1})), run_id="r")))
    await paused(app.invoke(Resume("r", {later.id: later.info})))
    assert texts(await app.invoke(Resume("r", {sooner.id: sooner.info}))) == ["[0,0]", "[1,1]"]


@pytest.mark.parametrize(("in_order", "before"), [(False, ["a", "c", "fail"]), (True, ["a", "fail"])])
async def test_finished_and_failed_calls_are_not_repeated_after_a_pause(reply, paused, in_order, before):
    ran = []

    async def step(name: str, ctx: Context):
        if name == "b":
            name = f"{ctx.interrupt('?', state='saved')} {ctx.saved}"
        ran.append(name)
        if name == "fail":
            raise ValueError

    app = app_of(node=ToolsNode([step], in_order=in_order), store=MemoryStore())
    (question,) = await paused(app.invoke(reply(*[("step", {"name": n}) for n in ("a", "fail", "b", "c")]), run_id="r"))
    assert sorted(ran) == before
    await app.invoke(Resume("r", {question.id: "b"}))
    assert sorted(ran) == ["a", "b saved", "c", "fail"]


async def test_after_a_cancel_only_the_streaming_sibling_runs_again(reply):
    ran, closed, stalled = [], [], asyncio.Event()

    async def quick():
        ran.append("quick")

    async def stream():
        ran.append("stream")
        try:
            yield "one "
            if not stalled.is_set():
                stalled.set()
                await asyncio.Event().wait()
            yield "two"
        finally:
            closed.append(True)

    app = app_of(node=ToolsNode([quick, stream], limit=1), store=MemoryStore())
    call = asyncio.create_task(app.invoke(reply(("quick", {}), ("stream", {})), run_id="r"))
    await stalled.wait()
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled() and closed
    assert texts(await app.invoke(Resume("r"))) == ["null", "one two"]
    assert ran == ["quick", "stream", "stream"]


async def test_a_tool_reads_a_childs_stream_and_the_parent_sees_it_once(reply):
    model = ScriptedModel(lambda _: Message.assistant("from the child", usage=Usage(3, 4)))
    child, read = Chain[str, Message]().then(model, name="model").compile(), []

    async def delegate():
        async for chunk in child.stream("go"):
            read.append(chunk.text)
            yield chunk

    events = [event async for event in app_of(delegate).events(reply(("delegate", {})))]
    seen = [e.chunk.text for e in events if isinstance(e, Chunk) and e.path == ("tools", "delegate", "model")]
    assert seen == read and "".join(read) == "from the child"
    assert [(each.role, each.text, each.usage) for each in events[-1].output] == [
        ("tool", "from the child", Usage(3, 4))
    ]


async def test_a_runnables_events_and_pauses_pass_up(reply, paused):
    async def confirm(text: str, ctx: Context) -> str:
        answer = ctx.interrupt(text)
        await ctx.emit(answer)
        return answer

    app = app_of(tool(Chain[str, str]().then(confirm).compile(), name="child"), store=MemoryStore())
    (question,) = await paused(app.invoke(reply(("child", {"input": "Sure?"})), run_id="r"))
    events = [event async for event in app.events(Resume("r", {question.id: "yes"}))]
    assert question.path == ("tools", "child", "confirm")
    assert [(e.path, e.value) for e in events if isinstance(e, Emitted)] == [(question.path, "yes")]
    assert texts(events[-1].output) == ["yes"]


async def test_a_blocked_def_tool_is_released_by_another_run_and_sees_its_callers_variables(reply):
    user, both = ContextVar("user"), threading.Barrier(2)

    def meet():
        both.wait(30)
        return user.get()

    async def run_as(name):
        user.set(name)
        return texts(await app.invoke(reply(("meet", {}))))

    app = app_of(meet)
    assert await asyncio.gather(run_as("ann"), run_as("bob")) == [["ann"], ["bob"]]


async def test_a_tool_has_the_runs_deps_and_state(reply):
    def note(word: str, ctx: Context[list, str]):
        ctx.state(lambda notes: notes.append(word))
        return [ctx.deps, ctx.state(len)]

    app = Chain[Message, list[Message]](state=list).then(ToolsNode([note], in_order=True)).compile()
    results = await app.invoke(reply(("note", {"word": "a"}), ("note", {"word": "b"})), deps="db")
    assert texts(results) == ['["db",1]', '["db",2]']


async def test_a_toolset_that_cannot_be_fetched_fails_the_node(reply):
    class Down:
        async def tools(self):
            raise ConnectionError("down")

    with pytest.raises(NodeRunError, match="down"):
        await app_of(Down()).invoke(reply(("any", {})))
