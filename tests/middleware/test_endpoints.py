"""Middleware of a user's own."""

from collections.abc import AsyncIterator

import pytest

from plait import END, START, Chain, CompileError, Context, Graph
from plait.callbacks import Absent
from plait.errors import StreamClosedError, UsageError
from plait.events import Chunk
from plait.middleware import Provisional, retry, timeout
from plait.testing import ScriptedModel
from tests.support.programs import CALL_FORMS, call
from tests.support.watching import Log, cause_of, listed, wrapped


async def plain(text: str) -> str:
    return text + "!"


async def streamed(text: str) -> AsyncIterator[str]:
    yield text
    yield "!"


async def transforming(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk
    yield "!"


def upper_whole(next):
    async def endpoint(value, ctx):
        return (await next(value, ctx)).upper()

    return endpoint


def upper_chunks(next):
    async def endpoint(value, ctx):
        async for chunk in next(value, ctx):
            yield chunk.upper()

    return endpoint


def tag(name):
    return lambda next: lambda value, ctx: next(value + name, ctx)


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("node", [plain, streamed, transforming])
@pytest.mark.parametrize("middleware", [upper_whole, upper_chunks])
async def test_one_middleware_covers_every_form(middleware, node, form):
    assert await call(wrapped(node, middleware), form, "hi") == "HI!"


async def test_the_graphs_middleware_is_outside_the_nodes_and_the_first_is_outermost():
    app = wrapped(plain, tag("3"), tag("4"), middleware=[tag("1"), {"function": tag("2")}])
    assert await app.invoke("") == "1234!"


async def test_a_path_or_a_handle_chooses_one_node():
    graph = Graph()
    first = graph.add_node("first", plain)
    graph.add_node("inner", Chain().then(plain, name="a").then(plain, name="b").compile())
    graph.add_edge(START, first)
    graph.add_edge(first, "inner")
    graph.add_edge("inner", END)
    assert await graph.compile(middleware={first: tag("1"), ("inner", "b"): tag("2")}).invoke("") == "1!!2!"


async def test_a_kind_reaches_what_a_function_calls():
    model = ScriptedModel(lambda messages: messages[0].text)

    async def ask(text: str) -> str:
        return (await model.invoke(text)).text

    assert await wrapped(ask, middleware={(..., "model"): tag("?")}).invoke("hi") == "hi?"


async def test_a_guard_may_call_the_kind_that_it_guards_between_chunks():
    judge = ScriptedModel(lambda _: "fine")

    def guard(next):
        async def endpoint(value, ctx):
            async for chunk in next(value, ctx):
                await judge.invoke(chunk.text)
                yield chunk

        return endpoint

    app = wrapped(ScriptedModel(["one two"]), middleware={"model": guard})
    assert (await app.stream("hi").join()).text == "one two"
    assert len(judge.calls) == 2


async def test_callbacks_show_that_an_answered_node_did_not_run():
    def answer(next):
        async def endpoint(value, ctx):
            return "canned"

        return endpoint

    assert await wrapped(streamed, answer).stream("hi", callbacks=(log := Log())).join() == "canned"
    assert [method for method, _ in log.at("node")] == ["answered"]


async def test_callbacks_see_the_input_and_the_output_that_middleware_has_made():
    await wrapped(plain, upper_whole, tag("x")).invoke("a", callbacks=(log := Log()))
    assert log.at("node") == [("start", "ax"), ("end", "AX!")]


async def test_a_stream_that_middleware_leaves_unread_is_closed():
    closed = []

    async def endless(_: str) -> AsyncIterator[str]:
        try:
            while True:
                yield "x"
        finally:
            closed.append(True)

    def first(next):
        async def endpoint(value, ctx):
            return await anext(aiter(next(value, ctx)))

        return endpoint

    assert await wrapped(endless, first).invoke("", callbacks=(log := Log())) == "x"
    assert closed == [True]
    assert log.at("node") == [("start", ""), ("end", Absent.STREAMED)]


@pytest.mark.parametrize("outer", [upper_whole, upper_chunks])
async def test_middleware_never_sees_the_chunks_of_a_discarded_attempt(outer):
    async def flaky(_: str, ctx: Context) -> AsyncIterator[str]:
        yield f"try {ctx.attempt}"
        if ctx.attempt == 1:
            raise OSError

    events = await listed(wrapped(flaky, outer, retry(delay=0)).events(""))
    assert events[-1].output == "TRY 2"
    assert all(event.chunk == "TRY 2" for event in events if isinstance(event, Chunk))


async def test_provisional_lets_middleware_take_chunks_back():
    def second_thoughts(next):
        async def endpoint(value, ctx):
            provisional = Provisional.begin(ctx)
            yield "draft"
            assert await provisional.discard()
            yield await next(value, ctx)

        return endpoint

    assert await wrapped(streamed, second_thoughts).invoke("hi") == "hi!"


async def test_a_reply_or_an_input_stream_that_is_used_twice_is_an_error():
    def reads_twice(next):
        async def endpoint(value, ctx):
            reply = next(value, ctx)
            return await reply + await reply

        return endpoint

    def calls_twice(next):
        async def endpoint(value, ctx):
            return await next(value, ctx) + await next(value, ctx)

        return endpoint

    assert isinstance(await cause_of(wrapped(streamed, reads_twice).invoke("hi")), UsageError)
    assert isinstance(await cause_of(wrapped(transforming, calls_twice).invoke("hi")), StreamClosedError)


@pytest.mark.parametrize(
    ("middleware", "message"),
    [
        ({"nod": tag("")}, "did you mean 'node'"),
        ({"functoin": tag("")}, "did you mean 'function'"),
        ({7: tag("")}, "chooses no node"),
        ([retry], "to make the middleware, write retry"),
        ([timeout], "to make the middleware, write timeout"),
        (["retry"], "must be a function"),
        ([lambda next: None], "must return a function"),
    ],
)
def test_wrong_middleware_is_refused_when_compiling(middleware, message):
    with pytest.raises(CompileError, match=message):
        wrapped(plain, middleware=middleware)
