import asyncio
import random
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import contextmanager

import pytest

from plait import Chain, Context
from plait.middleware import CircuitOpenError, circuit_breaker, concurrency_limit, rate_limit, retry, timeout
from tests.support.programs import CALL_FORMS, build, call, counting, interpret, random_program
from tests.support.watching import cause_of, listed, settle, wrapped


class Crowd:
    def __init__(self):
        self.now = self.most = 0
        self.lock = threading.Lock()

    @contextmanager
    def joined(self):
        with self.lock:
            self.now += 1
            self.most = max(self.most, self.now)
        try:
            yield
        finally:
            with self.lock:
                self.now -= 1

    async def work(self, value):
        with self.joined():
            for _ in range(5):
                await asyncio.sleep(0)
            return value


async def many(text: str) -> AsyncIterator[str]:
    for _ in range(300):
        yield text


async def test_a_limit_holds_across_runs_loops_and_threads():
    crowd = Crowd()
    app = wrapped(crowd.work, concurrency_limit(3))

    async def batch():
        return await asyncio.gather(*map(app.invoke, range(20)))

    others = [asyncio.to_thread(asyncio.run, batch()) for _ in range(3)]
    assert await asyncio.gather(batch(), *others, asyncio.to_thread(app.sync.invoke, 7)) == [[*range(20)]] * 4 + [7]
    assert crowd.most == 3


async def test_waiters_go_in_order_and_cancelled_ones_lose_no_place():
    order, gate, rng = [], asyncio.Event(), random.Random(0)

    async def work(number):
        await gate.wait()
        order.append(number)
        rng.choice(tasks).cancel()
        await asyncio.sleep(0)

    app = wrapped(work, concurrency_limit(1))
    tasks = [asyncio.create_task(app.invoke(number)) for number in range(100)]
    await settle()
    gate.set()
    await asyncio.wait(tasks)
    await app.invoke(100)
    assert order == sorted(order)
    assert order[-1] == 100


@pytest.mark.parametrize("apart", [False, True])
async def test_calls_inside_a_node_borrow_its_place(apart):
    crowd, limit = Crowd(), concurrency_limit(2)
    inner = wrapped(crowd.work, limit)

    async def fan_out(_, ctx: Context):
        return await asyncio.gather(*(inner.invoke(n, run_id=str(n) if apart else None) for n in range(5)))

    app = wrapped(wrapped(fan_out, limit), limit)
    assert await asyncio.gather(*map(app.invoke, range(4))) == [[*range(5)]] * 4
    assert crowd.most == 2


async def test_a_def_node_lends_its_place_too():
    limit = concurrency_limit(1)
    inner = wrapped(lambda number: number + 1, limit)
    assert await wrapped(lambda number: inner.sync.invoke(number), limit).invoke(1) == 2


async def test_the_stages_of_a_stream_share_one_place():
    async def relay(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in chunks:
            yield chunk

    app = Chain().then(many).then(relay).then(relay).compile(middleware=concurrency_limit(1))
    assert await app.stream("x").join() == "x" * 300


@pytest.mark.parametrize("inside", [False, True])
async def test_the_reader_of_a_limited_stream_may_make_limited_calls(inside):
    limit = concurrency_limit(1)
    source, shout = wrapped(many, limit), wrapped(Crowd().work, limit)

    async def read(text):
        return [await shout.invoke(chunk) async for chunk in source.stream(text)]

    assert await (wrapped(read, limit).invoke if inside else read)("x") == ["x"] * 300


async def test_a_stream_keeps_its_place_until_it_is_closed():
    crowd, more = Crowd(), asyncio.Event()

    async def slow(_) -> AsyncIterator[str]:
        with crowd.joined():
            yield "a"
            await more.wait()

    app = wrapped(slow, concurrency_limit(1))
    async with app.stream(0) as first:
        await anext(first)
        second = asyncio.create_task(listed(app.stream(0)))
        await settle()
    more.set()
    assert await second == ["a"]
    assert crowd.most == 1


@pytest.mark.parametrize("seed", range(40))
async def test_any_graph_gives_the_same_output_with_one_place_for_all_its_nodes(seed):
    program, guards = random_program(seed), [concurrency_limit(1), retry(), timeout(60), circuit_breaker()]
    app = build(program, counting(Counter())).compile(middleware={"function": guards})
    assert await call(app, CALL_FORMS[seed % 4]) == interpret(program, "in:")


async def test_no_window_has_more_starts_than_the_rate_allows(waits):
    async def now(_):
        return sum(waits)

    app = wrapped(now, rate_limit(3, per=10))
    assert await asyncio.gather(*map(app.invoke, range(8))) == [0, 0, 0, 10, 10, 10, 20, 20]


async def test_a_circuit_opens_lets_one_call_try_again_and_closes(waits):
    gate = asyncio.Event()

    async def service(error):
        if error:
            raise error
        await gate.wait()

    app = wrapped(service, circuit_breaker(2, reset_after=30))
    for error in (OSError(), TypeError(), OSError()):
        assert await cause_of(app.invoke(error)) is error
    assert isinstance(await cause_of(app.invoke(None)), CircuitOpenError)
    await asyncio.sleep(30)
    assert isinstance(await cause_of(app.invoke(OSError())), OSError)
    assert isinstance(await cause_of(app.invoke(None)), CircuitOpenError)
    await asyncio.sleep(30)
    for is_cancelled in (True, False):
        probe = asyncio.create_task(app.invoke(None))
        await settle()
        assert "another call" in str(await cause_of(app.invoke(None)))
        probe.cancel() if is_cancelled else gate.set()
        await asyncio.wait([probe])
    assert isinstance(await cause_of(app.invoke(OSError())), OSError)
    assert await app.invoke(None) is None
