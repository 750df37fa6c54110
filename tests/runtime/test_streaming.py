import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator

import pytest

from plait import END, START, Chain, Graph, NodeRunError
from tests.support.programs import CALL_FORMS, call


async def relay(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk


async def constant(_) -> str:
    return "y"


async def settle(turns=200):
    for _ in range(turns):
        await asyncio.sleep(0)


class Counted:
    def __init__(self, count=10**9):
        self.count, self.made, self.closed = count, 0, False

    async def source(self, _) -> AsyncIterator[str]:
        try:
            while self.made < self.count:
                self.made += 1
                yield "x"
        finally:
            await asyncio.sleep(0)
            self.closed = True


SHAPES = {
    "plain": lambda source: Chain().then(source),
    "stages": lambda source: Chain().then(source).then(relay).then(relay),
    "nested": lambda source: Chain().then(Chain().then(source).compile()).then(Chain().then(relay).compile()),
    "merged": lambda source: Chain().parallel(a=source, b=constant),
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@shapes
async def test_the_last_chunk_may_wait_until_the_caller_has_the_first(shape):
    received = asyncio.Event()

    async def source(_) -> AsyncIterator[str]:
        yield "first"
        await received.wait()
        yield "last"

    seen = ""
    async for chunk in shape(source).compile().stream(None):
        seen += str(chunk)
        if "first" in seen:
            received.set()
    assert "last" in seen


@shapes
async def test_a_stalled_reader_holds_the_source_back_and_closing_releases_it(shape):
    counted, before = Counted(), asyncio.all_tasks()
    async with shape(counted.source).compile().stream(None) as stream:
        await anext(stream)
        await settle()
        assert counted.made < 500
    assert counted.closed
    assert asyncio.all_tasks() == before


@shapes
async def test_a_stream_that_is_dropped_is_closed_soon_after(shape):
    counted, before = Counted(), asyncio.all_tasks()
    async for _ in shape(counted.source).compile().stream(None):
        break
    await settle()
    assert counted.closed
    assert asyncio.all_tasks() == before


class Chunk:
    pass


async def relay_chunks(chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
    async for chunk in chunks:
        yield chunk


@pytest.mark.parametrize("form", ["stream", "transform", "invoke"])
async def test_a_long_stream_takes_constant_memory(form):
    alive, most = weakref.WeakSet(), 0

    async def source(_):
        for _ in range(20_000):
            alive.add(chunk := Chunk())
            yield chunk

    async def measure(chunks: AsyncIterator[Chunk]) -> int:
        nonlocal most
        async for _ in chunks:
            most = max(most, len(alive))
        return most

    chain = Chain() if form == "transform" else Chain().then(source)
    chain.then(relay_chunks).then(Chain().then(relay_chunks).compile())
    if form == "invoke":
        await chain.then(measure).compile().invoke(None)
    else:
        await measure(getattr(chain.compile(), form)(source(None)))
    assert 0 < most < 1000


async def test_chunks_wait_for_a_node_that_has_yet_to_start():
    counted, ended = Counted(5000), asyncio.Event()

    async def source(_) -> AsyncIterator[str]:
        async for chunk in counted.source(None):
            yield chunk
        ended.set()

    async def late(_) -> int:
        await ended.wait()
        return 1

    async def join(chunks: AsyncIterator[str], extra: int) -> int:
        return extra + len([chunk async for chunk in chunks])

    assert await Chain().parallel(chunks=source, extra=late).then(join).compile().invoke(None) == 5001


@pytest.mark.parametrize("form", CALL_FORMS)
async def test_a_node_runs_to_its_end_though_nobody_reads_it(form):
    counted = Counted(1000)

    async def first(chunks: AsyncIterator[str]) -> str:
        return await anext(chunks)

    assert await call(Chain().then(counted.source).then(first).compile(), form) == "x"
    assert counted.made == 1000


async def test_a_branch_decides_on_the_first_chunk_and_its_target_gets_them_all():
    started = asyncio.Event()

    async def source(_) -> AsyncIterator[str]:
        yield "a"
        await started.wait()
        yield "b"

    async def peek(chunks: AsyncIterator[str]) -> str:
        return await anext(chunks)

    async def target(chunks: AsyncIterator[str]) -> str:
        started.set()
        return "".join([chunk async for chunk in chunks])

    assert await Chain().then(source).branch(peek, {"a": target, "b": relay}).compile().invoke(None) == "ab"


@shapes
async def test_an_error_in_mid_stream_comes_after_its_chunks_and_names_its_node(shape):
    async def source(_) -> AsyncIterator[str]:
        await settle(10)
        yield "one"
        yield "two"
        raise ValueError("cut")

    seen = ""
    with pytest.raises(NodeRunError, match="cut") as caught:
        async for chunk in shape(source).compile().stream(None):
            seen += str(chunk)
    assert "two" in seen
    assert caught.value.path[-1] in ("source", "a")


async def test_an_error_in_the_callers_own_stream_is_raised_as_it_is():
    async def chunks():
        yield "a"
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await Chain().then(relay).compile().collect(chunks())


async def test_a_graph_that_has_its_answer_closes_an_endless_input():
    counted = Counted()

    async def first(chunks: AsyncIterator[str]) -> str:
        return await anext(chunks)

    assert await Chain().then(first).compile().collect(counted.source(None)) == "x"
    assert counted.closed


async def test_a_generator_is_driven_and_closed_by_one_task():
    tasks = set()

    async def source(_) -> AsyncIterator[str]:
        try:
            while True:
                tasks.add(asyncio.current_task())
                yield "x"
        finally:
            tasks.add(asyncio.current_task())

    async with Chain().then(source).compile().stream(None) as stream:
        for _ in range(200):
            await asyncio.create_task(asyncio.wait_for(anext(stream), None))
    assert len(tasks) == 1


async def test_a_timeout_that_fires_at_a_yield_fails_that_node_and_not_the_caller():
    closed = asyncio.Event()

    async def source(_) -> AsyncIterator[str]:
        try:
            async with asyncio.timeout(0.001):
                while True:
                    yield "x"
        finally:
            closed.set()

    stream = Chain().then(source).compile().stream(None)
    await anext(stream)
    await closed.wait()
    with pytest.raises(NodeRunError) as caught:
        await stream.join()
    assert isinstance(caught.value.__cause__, TimeoutError)
    assert not asyncio.current_task().cancelling()


async def test_a_def_generator_streams_from_one_thread_and_is_closed():
    closed = []

    def source(_) -> Iterator[str]:
        try:
            while True:
                yield "x"
        finally:
            closed.append(True)

    async with Chain().then(source).compile().stream(None) as stream:
        assert await anext(stream) == "x"
    assert closed


@pytest.mark.parametrize("form", CALL_FORMS)
async def test_a_class_with_several_forms_is_run_in_the_one_that_fits(form):
    used = []

    class Echo:
        async def invoke(self, text: str) -> str:
            used.append("invoke")
            return text

        async def stream(self, text: str) -> AsyncIterator[str]:
            used.append("stream")
            yield text

    assert await call(Chain().then(Echo()).compile(), form, "ab") == "ab"
    assert used == ["invoke" if form in ("invoke", "collect") else "stream"]


@pytest.mark.parametrize("mode", ["auto", "pregel"])
async def test_a_long_streaming_loop_does_not_overflow_the_stack(mode):
    laps = iter(range(3000))

    async def again(chunks: AsyncIterator[str]) -> str:
        return END if next(laps) == 2999 else "relay"

    graph = Graph[str, str]()
    graph.add_edge(START, graph.add_node("relay", relay))
    graph.add_branch("relay", again, ["relay", END])
    assert await graph.compile(mode=mode, max_steps=3000).transform(["a", "b"]).join() == "ab"


async def test_a_long_chain_and_a_wide_fan_out_do_not_overflow_the_stack():
    async def inc(n: int) -> int:
        return n + 1

    chain, stages = Chain[int, int](), Chain[str, str]()
    for _ in range(20_000):
        chain.then(inc)
    for _ in range(3000):
        stages.then(relay)
    wide = Chain().parallel(**{f"arm{i}": inc for i in range(5000)}).then(len)
    assert await chain.compile().invoke(0) == 20_000
    assert await stages.compile().stream("a").join() == "a"
    assert await wide.compile().invoke(0) == 5000
