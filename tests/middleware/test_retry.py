import asyncio
import threading
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from urllib.error import HTTPError

import pytest

from plait import END, START, Chain, Context, Graph, NodeRunError, Paused, Resume, concat
from plait.callbacks import Absent
from plait.errors import UsageError
from plait.events import Chunk, Discarded
from plait.messages import ToolCall
from plait.middleware import RejectedError, fallback, retry, timeout
from plait.models import AuthenticationError, RateLimitError, UnavailableError
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from tests.support.programs import CALL_FORMS, call
from tests.support.watching import Log, cause_of, forever, listed, wrapped


def failing(*errors):
    """A node that raises these in turn, and then gives the number of its attempt."""

    async def node(_, ctx: Context):
        if ctx.attempt <= len(errors):
            raise errors[ctx.attempt - 1]
        return ctx.attempt

    return node


async def test_waits_double_with_jitter_up_to_the_maximum(waits):
    assert await wrapped(failing(*[OSError()] * 5), retry(6, delay=1, max_delay=5)).invoke(0) == 6
    for wait, longest in zip(waits, [1, 2, 4, 5, 5], strict=True):
        assert longest / 2 <= wait <= longest
    assert waits[3] != waits[4]


async def test_the_last_error_is_raised_when_the_attempts_are_spent(waits):
    errors = [OSError(1), OSError(2), OSError(3)]
    assert await cause_of(wrapped(failing(*errors), retry(2)).invoke(0)) is errors[1]


@pytest.mark.parametrize(
    "error", [RateLimitError("slow down", retry_after=7), HTTPError("", 429, "", {"Retry-After": "7"}, None)]
)
async def test_retry_after_is_waited_out_unless_it_is_too_long(error, waits):
    assert await wrapped(failing(error), retry()).invoke(0) == 2
    assert await cause_of(wrapped(failing(error), retry(max_delay=5)).invoke(0)) is error
    assert waits == [7]
    getattr(error, "close", lambda: None)()


@pytest.mark.parametrize(
    "header", [timedelta(seconds=30), "nan", "soon", "-5", "Wed, 21 Oct 2015 07:28:00 GMT"], ids=str
)
async def test_retry_after_may_be_a_date_and_nonsense_is_ignored(header, waits):
    error, is_ahead = OSError(), isinstance(header, timedelta)
    error.headers = {"Retry-After": format_datetime(datetime.now(UTC) + header) if is_ahead else header}
    await wrapped(failing(error), retry(delay=1)).invoke(0)
    assert 20 < waits[0] <= 30 if is_ahead else 0.5 <= waits[0] <= 1


@pytest.mark.parametrize(
    "error", [AuthenticationError("no"), RateLimitError("quota", retryable=False), TypeError(), UsageError("wrong")]
)
async def test_what_cannot_succeed_is_not_retried_even_out_of_a_nested_graph(error):
    assert await cause_of(wrapped(failing(error), retry(delay=0)).invoke(0)) is error
    assert await cause_of(wrapped(wrapped(failing(error)), retry(delay=0)).invoke(0, callbacks=(log := Log()))) is error
    assert len(log.at("node")) == 2


@pytest.mark.parametrize("on", [KeyError, (KeyError, IndexError), lambda error: error.args == ("again",)])
async def test_on_chooses_the_errors(on):
    other = OSError()
    assert await cause_of(wrapped(failing(KeyError("again"), other), retry(on=on, delay=0)).invoke(0)) is other


async def test_a_policy_rejects_an_output():
    async def is_early(attempt):
        return attempt < 3

    assert await wrapped(failing(), retry(reject=is_early, delay=0)).invoke(0, callbacks=(log := Log())) == 3
    assert [value for method, value in log.at("node") if method == "end"] == [Absent.DISCARDED] * 2 + [3]
    error = await cause_of(wrapped(failing(), retry(2, reject=is_early, delay=0)).invoke(0))
    assert isinstance(error, RejectedError)
    assert error.output == 2


@pytest.mark.parametrize("store", [None, MemoryStore])
@pytest.mark.parametrize("fails_over", [False, True])
async def test_a_stream_dropped_mid_arguments_is_marked_and_only_the_good_attempt_goes_on(fails_over, store):
    broken = [ToolCall("1", "pay", '{"sum": 9', index=0), UnavailableError("dropped")]
    good = [ToolCall("2", "pay", '{"sum"', index=0), ToolCall(arguments=": 5}", index=0)]
    model = ScriptedModel([broken, good])
    middleware = fallback(ScriptedModel([good])) if fails_over else retry(delay=0)
    executed = []

    async def execute(chunks: AsyncIterator) -> int:
        executed.extend(concat([chunk async for chunk in chunks]).tool_calls)
        return 0

    app = Chain().then(model, middleware=[middleware]).then(execute).compile(store=store and store())
    events = await listed(app.events("pay", only=(Chunk, Discarded)))
    assert [event.type for event in events] == ["chunk", "discarded", "chunk", "chunk"]
    assert executed == [ToolCall("2", "pay", '{"sum": 5}')]


async def test_a_plain_stream_that_has_delivered_chunks_fails_and_repeats_nothing():
    model = ScriptedModel([UnavailableError("before any chunk"), ["Hel", UnavailableError("dropped")], "Hello"])
    seen = []
    with pytest.raises(NodeRunError, match="dropped"):
        async for chunk in wrapped(model, retry(delay=0)).stream("hi"):
            seen.append(chunk.text)
    assert seen == ["Hel"]


async def test_a_stream_that_no_caller_reads_is_retried_in_a_streamed_run():
    model = ScriptedModel([["Hel", UnavailableError("dropped")], "Hello"])
    app = Chain().then(model, middleware=[retry(delay=0)]).then(lambda reply: reply.text).compile()
    assert await listed(app.stream("hi")) == ["Hello"]


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("stalls", [False, True])
async def test_a_node_that_takes_a_stream_sees_all_of_it_again(form, stalls):
    async def spell(text: str) -> AsyncIterator[str]:
        for letter in text:
            yield letter

    async def read(chunks: AsyncIterator[str], ctx: Context) -> str:
        if ctx.attempt == 1:
            await anext(chunks)
            await forever() if stalls else None
            raise OSError
        return concat([chunk async for chunk in chunks])

    middleware = [retry(50, delay=0), *([timeout(0.02)] if stalls else [])]
    app = Chain().then(spell).then(read, middleware=middleware).compile()
    assert await call(app, form, "abc" * 100) == "abc" * 100


async def test_a_stream_in_one_parameter_is_seen_again():
    async def read(chunks: AsyncIterator[str], end: str, ctx: Context) -> str:
        text = concat([chunk async for chunk in chunks])
        if ctx.attempt == 1:
            raise OSError
        return text + end

    graph = Graph()
    graph.add_node("read", read, static={"end": "!"}, middleware=[retry(delay=0)])
    graph.add_edge(START, "read", into="chunks")
    graph.add_edge("read", END)
    assert await graph.compile().collect(["a", "b"]) == "ab!"


async def test_a_reader_is_not_retried_for_the_failure_of_its_source():
    async def source(_) -> AsyncIterator[str]:
        yield "a"
        raise OSError

    async def read(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in chunks:
            yield chunk

    app = Chain().then(source).then(read, middleware=[retry(delay=0)]).compile()
    with pytest.raises(NodeRunError) as caught:
        await listed(app.stream(0, callbacks=(log := Log())))
    assert caught.value.path == ("source",)
    assert len(log.at("read")) == 2


@pytest.mark.parametrize("disguised", [False, True])
async def test_a_pause_is_never_retried(disguised):
    entries = []

    async def ask(_, ctx: Context) -> str:
        entries.append(1)
        try:
            return ctx.interrupt("well?")
        except BaseException:
            if disguised:
                raise OSError from None
            raise

    app = wrapped(ask, fallback(lambda _: "default"), retry(on=Exception, delay=0), store=MemoryStore())
    with pytest.raises(Paused) as pause:
        await app.invoke(0)
    assert len(entries) == 1
    assert await app.invoke(Resume(pause.value.run_id, {pause.value.interrupts[0].id: "yes"})) == "yes"


@pytest.mark.parametrize("store", [None, MemoryStore])
async def test_attempts_share_their_once_calls_and_idempotency_key(store):
    paid, keys = [], []

    async def pay(_, ctx: Context) -> int:
        await ctx.once("pay", lambda: paid.append(1))
        keys.append(ctx.idempotency_key)
        if len(keys) < 3:
            raise OSError
        return 0

    await wrapped(pay, retry(delay=0), store=store and store()).invoke(0)
    assert (len(paid), len(keys), len(set(keys))) == (1, 3, 1)


@pytest.mark.parametrize("store", [None, MemoryStore])
async def test_a_node_that_cannot_use_a_models_reply_asks_again(store):
    model = ScriptedModel(["four", "4"])

    async def count(question: str) -> int:
        return int((await model.invoke(question)).text)

    assert await wrapped(count, retry(delay=0), store=store and store()).invoke("2 + 2?") == 4


async def test_a_retry_waits_for_the_thread_of_a_def_node():
    release, order = threading.Event(), []

    def blocked(_):
        order.append("in")
        release.wait()
        order.append("out")

    def release_later(error):
        asyncio.get_running_loop().call_later(0.05, release.set)
        return True

    await wrapped(blocked, retry(20, on=release_later, delay=0), timeout(0.02)).invoke(0)
    assert order[:4] == ["in", "out", "in", "out"]


async def test_a_cancel_ends_the_wait_for_the_next_attempt():
    failed = asyncio.Event()
    app = wrapped(failing(OSError()), retry(on=lambda _: not failed.set(), delay=60))
    task = asyncio.create_task(app.invoke(0))
    await failed.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    "arguments", [{"attempts": 0}, {"delay": -1}, {"delay": "1"}, {"on": "OSError"}, {"on": str}, {"reject": 1}]
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        retry(**arguments)
