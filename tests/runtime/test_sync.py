import asyncio
import signal
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from plait import Chain, Context, NodeRunError
from plait.errors import RunTimeoutError
from plait.events import Emitted
from plait.runtime import threads


async def upper(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk.upper()


APP = Chain[str, str]().then(upper).compile()


def all_four():
    return (
        APP.sync.invoke("ab"),
        APP.sync.collect(iter("ab")),
        [*APP.sync.stream("ab")],
        [*APP.sync.transform(["a", "b"])],
    )


def test_the_four_forms_block():
    assert all_four() == ("AB", "AB", ["AB"], ["A", "B"])


async def test_they_work_inside_a_running_loop_and_inside_a_node():
    expected = ("AB", "AB", ["AB"], ["A", "B"])
    assert all_four() == expected
    for inline in (False, True):
        assert await Chain().then(lambda _: all_four(), inline=inline).compile().invoke(0) == expected


def test_a_lone_def_node_runs_in_the_callers_thread_unless_a_timeout_applies():
    def thread(_, ctx: Context):
        return threading.current_thread()

    for node in (thread, lambda _: threading.current_thread()):
        app = Chain().then(node).compile()
        assert app.sync.invoke(0) is threading.current_thread()
        assert app.sync.invoke(0, timeout=60) is not threading.current_thread()


def test_a_timeout_returns_without_a_def_node():
    release = threading.Event()
    with pytest.raises(RunTimeoutError):
        Chain().then(lambda _: release.wait()).compile().sync.invoke(0, timeout=0.01)
    release.set()


def test_a_def_node_has_the_context_in_sync_form_and_may_start_a_loop():
    def node(n: int, ctx: Context) -> int:
        ctx.sync.emit("begun")
        doubled = ctx.sync.map(lambda item: ctx.sync.once("double", lambda: item * 2), range(n))
        return sum(doubled) + asyncio.run(asyncio.sleep(0, 100))

    app = Chain().then(node).compile()
    assert app.sync.invoke(3) == 106
    assert [event.value for event in app.sync.events(3, only=Emitted)] == ["begun"]


def test_leaving_a_stream_stops_its_run():
    closed = []

    async def endless(_) -> AsyncIterator[str]:
        try:
            while True:
                yield "x"
        finally:
            closed.append(True)

    app = Chain().then(endless).compile()
    with app.sync.stream(0) as stream:
        next(stream)
    for _ in app.sync.stream(0):
        break
    assert closed == [True, True]


def test_many_threads_share_one_graph_and_a_stream_may_change_threads():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(APP.sync.invoke, "abcdefgh" * 20)) == list("ABCDEFGH" * 20)
        stream = APP.sync.transform(["a"] * 200)
        assert [pool.submit(next, stream, None).result() for _ in range(201)] == ["A"] * 200 + [None]


async def test_a_def_node_may_block_until_another_run_releases_it():
    variable, barrier = ContextVar("variable"), threading.Barrier(40)
    app = Chain().then(lambda _: (barrier.wait(), variable.get())[1]).compile()

    async def run(n):
        variable.set(n)
        return await app.invoke(0)

    assert await asyncio.gather(*map(run, range(40))) == list(range(40))


async def test_nested_calls_cannot_starve_the_threads():
    inner = Chain().then(lambda n: n + 1).compile()
    barrier = threading.Barrier(threads.THREADS)

    def outer(n):
        barrier.wait()  # every thread of the pool is now taken
        return inner.sync.invoke(n)

    app = Chain().then(outer).compile()
    assert sum(await asyncio.gather(*(app.invoke(0) for _ in range(threads.THREADS)))) == threads.THREADS


async def test_stop_iteration_in_a_def_node_is_its_failure():
    with pytest.raises(NodeRunError, match="StopIteration"):
        await Chain().then(next).compile().invoke(iter(()))


@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_cleans_up_and_is_raised(is_async):
    cleaned = []

    def interrupted(_):
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            cleaned.append(True)

    async def waits(_):
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    with pytest.raises(KeyboardInterrupt):
        Chain().then(waits if is_async else interrupted).compile().sync.invoke(0)
    assert cleaned
    assert APP.sync.invoke("a") == "A"
