"""A run owns all that it starts, and its errors say where they come from."""

import asyncio
import contextlib
import threading
import traceback
from collections.abc import AsyncIterator

import anyio
import pytest

from plait import END, START, Chain, Component, Context, Graph, MaxStepsError, NodeRunError
from plait.errors import NestingError, RunTimeoutError, UsageError
from tests.support.programs import CALL_FORMS, call

forms = pytest.mark.parametrize("form", CALL_FORMS)


@pytest.fixture(autouse=True)
async def no_task_is_left():
    before = asyncio.all_tasks()
    yield
    assert asyncio.all_tasks() - {asyncio.current_task()} <= before


class Stuck:
    """A node that never ends, and whose clean-up takes several turns of the loop."""

    def __init__(self):
        self.started, self.cleaned = asyncio.Event(), 0

    async def __call__(self, _):
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            for _ in range(5):
                await asyncio.sleep(0)
            self.cleaned += 1


async def boom(_):
    await asyncio.sleep(0)
    raise ValueError("boom")


def nest(node, name="inner"):
    return Chain().then(node, name=name).compile()


@forms
async def test_clean_up_finishes_under_a_scope_that_cancels_every_await(form):
    stuck = Stuck()

    async def calls(_, ctx: Context):
        await ctx.map(nest(stuck), [1, 2])

    for app, count in ((nest(stuck), 1), (Chain().parallel(a=nest(nest(stuck)), b=calls).compile(), 3)):
        stuck.cleaned = 0
        async with anyio.create_task_group() as group:
            group.start_soon(call, app, form)
            for _ in range(30):
                await asyncio.sleep(0)
            group.cancel_scope.cancel()
        assert stuck.cleaned == count


@forms
async def test_a_timeout_stops_the_run(form):
    stuck = Stuck()
    with pytest.raises(RunTimeoutError, match=r"after 0\.01 s") as caught:
        await call(nest(stuck), form, timeout=0.01)
    assert isinstance(caught.value, TimeoutError)
    assert stuck.cleaned == stuck.started.is_set()  # on a busy machine, the time can be up before the node starts


async def test_a_timeout_reaches_a_loop_that_never_suspends():
    async def spin(n: int) -> int:
        return n

    graph = Graph()
    graph.add_edge(START, graph.add_node("spin", spin))
    graph.add_branch("spin", lambda _: "spin", ["spin", END])
    with pytest.raises(RunTimeoutError):
        await graph.compile(max_steps=10**12).invoke(0, timeout=0.01)


@pytest.mark.parametrize("with_context", [False, True])
async def test_a_node_cannot_swallow_the_runs_cancellation(with_context):
    async def stubborn(_):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()

    async def stubborn_with_context(_, ctx: Context):
        await stubborn(_)

    ran = []
    app = Chain().then(stubborn_with_context if with_context else stubborn).then(ran.append).compile()
    with pytest.raises(RunTimeoutError):
        await app.invoke(0, timeout=0.01)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(app.invoke(0), 0.01)
    assert not ran


async def test_a_nodes_own_timeout_or_task_group_is_its_own_business():
    async def careful(_):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Future()
        with contextlib.suppress(ExceptionGroup):
            await grouped(_)
        return "fine"

    async def grouped(_):
        async with asyncio.TaskGroup() as group:
            group.create_task(boom(_))

    assert await Chain().then(careful).then(careful).compile().invoke(0) == "fine"
    with pytest.raises(NodeRunError, match="ExceptionGroup"):
        await nest(grouped).invoke(0)


async def test_a_cancellation_from_inside_a_node_is_that_nodes_failure():
    async def awaits_a_cancelled_task(_):
        (future := asyncio.Future()).cancel()
        await future

    with pytest.raises(NodeRunError, match="CancelledError"):
        await nest(awaits_a_cancelled_task).invoke(0)


@forms
async def test_a_failure_cancels_its_siblings_and_has_its_path(form):
    stuck = Stuck()
    with pytest.raises(NodeRunError) as caught:
        await call(Chain().parallel(a=stuck, b=nest(nest(boom), "middle")).compile(), form)
    assert caught.value.path == ("b", "middle", "inner")
    assert isinstance(caught.value.__cause__, ValueError)
    assert stuck.cleaned == 1


@forms
async def test_a_dead_end_is_waited_for_and_can_fail_the_run(form):
    graph = Graph()
    graph.add_edge(START, END)
    graph.add_edge(START, graph.add_node("dead end", boom))
    with pytest.raises(NodeRunError, match="boom"):
        await call(graph.compile(), form)


async def test_nesting_lengthens_the_path_and_keeps_the_class():
    graph = Graph()
    graph.add_edge(START, graph.add_passthrough("spin"))
    graph.add_branch("spin", lambda _: "spin", ["spin", END])
    endless = graph.compile(max_steps=2)

    async def calls(value):
        return await nest(endless).invoke(value)

    with pytest.raises(MaxStepsError) as caught:
        await nest(calls, "caller").invoke(0)
    assert caught.value.path == ("caller", "inner")


async def test_a_traceback_begins_in_the_users_code():
    for node in (boom, lambda _: 1 / 0):
        with pytest.raises(NodeRunError) as caught:
            await nest(nest(node)).invoke(0)
        assert [frame.filename for frame in traceback.extract_tb(caught.value.__cause__.__traceback__)] == [__file__]
        assert len(traceback.extract_tb(caught.value.__traceback__)) <= 4


async def test_endless_recursion_is_refused():
    async def recurse(n):
        return await app.invoke(n)

    app = nest(recurse)
    with pytest.raises(NestingError, match="64 deep"):
        await app.invoke(0)


async def test_a_stream_that_a_node_leaves_open_is_closed_with_the_node():
    closed = []

    async def endless(_) -> AsyncIterator[str]:
        try:
            while True:
                yield "x"
        finally:
            closed.append(True)

    kept = []

    async def peeks(_):
        kept.append(nest(endless).stream(None))
        return await anext(kept[0])

    assert await Chain().then(peeks).then(lambda _: bool(closed)).compile().invoke(0)
    await kept[0].aclose()


async def test_a_component_that_is_called_by_itself_raises_its_own_errors():
    class Broken(Component):
        async def run(self, value, ctx):
            raise KeyError(ctx.path)

    async def calls(value):
        await Broken().invoke(value)

    with pytest.raises(KeyError, match="Broken"):
        await Broken().invoke(0)
    with pytest.raises(NodeRunError, match=r"'inner' raised KeyError: \('inner', 'Broken'\)"):
        await nest(calls).invoke(0)


async def test_a_cancel_returns_without_a_def_node_whose_context_is_then_refused():
    release, refused, ran = threading.Event(), [], []
    done = threading.Event()

    def blocks(_, ctx: Context):
        release.wait()
        try:
            ctx.state(list.clear)
        except UsageError as error:
            refused.append(error)
        done.set()

    with pytest.raises(RunTimeoutError):
        await Chain(state=list).then(blocks).then(ran.append).compile().invoke(0, timeout=0.05)
    release.set()
    await asyncio.to_thread(done.wait)
    assert len(refused) == 1
    assert not ran


async def test_a_cancel_stops_a_row_of_def_nodes_between_two():
    started, release, ran = threading.Event(), threading.Event(), []

    def blocks(_):
        started.set()
        release.wait()
        return threading.current_thread()

    task = asyncio.create_task(Chain().then(blocks).then(ran.append).compile().invoke(0))
    await asyncio.to_thread(started.wait)
    task.cancel()
    await asyncio.wait([task])
    release.set()
    assert await Chain().then(blocks).compile().invoke(0) is not threading.current_thread()
    assert task.cancelled()
    assert not ran
