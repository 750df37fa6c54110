"""A private node's values must be nowhere: each test looks through all that a run shows."""

import logging
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress

import pytest

from plait import END, START, Callback, Chain, Context, Graph, PlaitError
from plait.callbacks import Absent, loggable
from plait.middleware import cache, fallback, redact, retry
from plait.otel import Tracing
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from plait.wire import details_data
from tests.support.watching import Log, wrapped

SECRET = "hunter" + "2"


class Careless(Log):
    """Logs all that it can reach, and then fails."""

    def on_start(self, node, input):
        super().on_start(node, input)
        raise RuntimeError

    def on_error(self, node, error):
        self.calls.append(("error", node, [traceback.format_exception(error), vars(error)]))
        logging.getLogger("app").exception("failed")
        raise RuntimeError

    async def on_stream_input(self, node, chunks):
        async for chunk in chunks:
            self.calls.append(("chunk", node, chunk))

    on_stream_output = on_stream_input


@pytest.fixture
def shown(caplog, traces):
    async def everything(app, given=""):
        log, texts = Careless(), []
        with suppress(PlaitError):
            async for event in app.events(given, callbacks=[log, Tracing(traces.provider, content=True)]):
                texts += [repr(event), event.to_json()]
        assert texts
        return "\n".join([*texts, repr(log.calls), caplog.text, *(span.to_json() for span in traces.spans)])

    return everything


async def fetch(_) -> str:
    return SECRET


async def fetch_stream(_) -> AsyncIterator[str]:
    yield SECRET


async def relay(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk


async def size(text: str) -> int:
    return len(text)


async def size_of_stream(chunks: AsyncIterator[str]) -> int:
    return sum([len(chunk) async for chunk in chunks])


async def refuse(text: str) -> str:
    raise ValueError(f"bad: {text or SECRET}")


async def refuse_later(text: str) -> AsyncIterator[str]:
    yield "fine"
    await refuse(text)


async def ask(text: str, ctx: Context) -> str:
    return (await ScriptedModel(lambda messages: messages[0].text).invoke(text)).text


async def call_private(_) -> int:
    return await Chain().then(fetch).then(refuse, private=True).compile().invoke("")


async def quote_private(_) -> int:
    try:
        return await call_private("")
    except PlaitError as error:
        raise RuntimeError(str(error.__cause__)) from None


def branching(condition):
    graph = Graph()
    graph.add_node("fetch", fetch, private=True)
    graph.add_edge(START, "fetch")
    graph.add_branch("fetch", condition, [END])
    return graph


def with_edge(**how):
    graph = Graph()
    graph.add_node("fetch", fetch, private=True)
    graph.add_passthrough("through")
    graph.add_node("size", size)
    graph.add_edge(START, "fetch")
    graph.add_edge("fetch", "through", **how)
    graph.add_edge("through", "size")
    graph.add_edge("size", END)
    return graph


def into_relay(**how):
    graph = Graph()
    graph.add_node("fetch", fetch_stream, private=True)
    graph.add_node("size", size_of_stream)
    graph.add_edge(START, "fetch")
    graph.add_edge("fetch", "size", **how)
    graph.add_edge("size", END)
    return graph


def guard(next):
    return lambda value, ctx: refuse(value)


def rescue(next):
    async def endpoint(value, ctx):
        try:
            return await next(value, ctx)
        except ValueError:
            return await next(value, ctx)

    return endpoint


GRAPHS = {
    "to the next node": lambda: Chain().then(fetch, private=True).then(size),
    "from the node before": lambda: Chain().then(fetch).then(size, private=True),
    "to the end": lambda: Chain().then(fetch, private=True),
    "streamed": lambda: Chain().then(fetch_stream).then(relay, private=True).then(size_of_stream),
    "through a passthrough": with_edge,
    "into a field": lambda: Chain().then(fetch, private=True).parallel(a=size, b=size),
    "out of a nested graph": lambda: Chain().then(Chain().then(fetch, private=True).compile()).then(size),
    "into a nested graph": lambda: Chain().then(fetch, private=True).then(wrapped(size)),
    "inside a private graph": lambda: Chain().then(Chain().then(fetch_stream).then(size).compile(), private=True),
    "to a call inside it": lambda: Chain().then(fetch).then(ask, private=True).then(size),
    "its error": lambda: Chain().then(refuse, private=True),
    "its error in mid-stream": lambda: Chain().then(refuse_later, private=True).then(relay).then(relay).then(size),
    "the next node's error": lambda: Chain().then(fetch, private=True).then(refuse_later).then(relay).then(size),
    "the error of the node before": lambda: Chain().then(size).then(lambda _: refuse("")).then(size, private=True),
    "an error in a called graph": lambda: Chain().then(call_private),
    "an error that quotes it": lambda: Chain().then(quote_private),
    "a branch's choice": lambda: branching(lambda text: text),
    "a branch's error": lambda: branching(lambda text: int(text)),
    "an edge's error": lambda: with_edge(via=lambda text: str(int(text))),
    "an error of an edge into a stream": lambda: into_relay(via=lambda text: str(int(text))),
    "a merge's error": lambda: Chain().then(fetch, private=True).then(size, merge=lambda texts: str(int(texts[0]))),
    "a field that it names": lambda: Chain().then(fetch, private=True).then(lambda text: {text: 1}, update=True),
    "a branch in a nested graph": lambda: Chain().then(fetch, private=True).then(Chain().branch(str, {"a": size})),
    "a guard's error": lambda: Chain().then(fetch).then(size, private=True, middleware=[guard]).then(str),
    "retried": lambda: Chain().then(refuse, private=True, middleware=[rescue, retry(delay=0)]),
    "rejected": lambda: Chain().then(fetch, private=True, middleware=[retry(delay=0, reject=bool)]),
    "inside a redacted node": lambda: Chain().then(wrapped(fetch_stream), middleware=[redact(SECRET)]),
    "a redacted node's error": lambda: Chain().then(refuse, middleware=[redact(SECRET)]),
    "an alternative's": lambda: Chain().then(refuse, private=True, middleware=[fallback(wrapped(fetch_stream))]),
}


@pytest.mark.parametrize("make", GRAPHS.values(), ids=GRAPHS)
async def test_a_private_value_is_shown_nowhere(make, shown):
    assert SECRET not in await shown(make().compile())


@pytest.mark.parametrize("make", GRAPHS.values(), ids=GRAPHS)
async def test_nor_is_it_in_the_error_to_log_or_the_stored_run_when_nobody_watches(make):
    app, texts = make().compile(store=MemoryStore()), []
    for each in (app.bind(store=None), app):
        try:
            await each.invoke("", run_id="r")
        except PlaitError as error:
            texts += traceback.format_exception(loggable(error))
    assert SECRET not in "".join(texts) + repr(details_data(await app.runs.inspect("r")))


async def test_the_search_finds_a_value_that_is_not_private(shown):
    assert SECRET in await shown(wrapped(fetch))


async def test_a_private_nodes_input_is_hidden_as_the_runs_and_its_output_in_a_cache_hit(shown):
    app = Chain().then(lambda text: text, private=True, middleware=[cache(scope="all")]).compile()
    assert SECRET not in await shown(app, SECRET) + await shown(app, SECRET)


async def test_the_caller_and_other_nodes_lose_nothing():
    error = OSError("plain to see")

    async def fail(_):
        raise error

    assert await Chain().then(fetch, private=True).compile().invoke("", callbacks=Callback()) == SECRET
    app = Chain().then(size).then(str).then(fetch, private=True).then(size).then(fail).compile()
    with pytest.raises(PlaitError):
        await app.invoke("", callbacks=(log := Log()))
    assert log.at("size_2") == [("start", Absent.PRIVATE), ("end", 7)]
    assert log.at("fail") == [("start", 7), ("error", error)]
    assert log.at()[-1][1].__cause__ is error


@pytest.mark.parametrize(
    ("finish", "text"),
    [
        (lambda chain: chain.branch(lambda number: f"way {number}", {"other": str}), "chose 'way 7'"),
        (lambda chain: chain.branch(lambda number: number / 0, {"other": str}), "division by zero"),
        (lambda chain: chain.then(lambda number: number).then(size), "expected str, and got int"),
    ],
)
async def test_a_graphs_error_about_values_that_are_not_private_is_shown(finish, text):
    chain = Chain().then(fetch, private=True).then(size).then(abs)
    with pytest.raises(PlaitError) as raised:
        await finish(chain).compile().invoke("")
    assert text in str(loggable(raised.value))
