"""Random graphs, call forms, middleware, failures and cancels, watched in every way at once."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from plait import Callback, NodeRunError
from plait.middleware import concurrency_limit, fallback, redact, retry, timeout
from plait.otel import Tracing
from tests.support.programs import CALL_FORMS, build, call, counting, interpret, random_program
from tests.support.watching import Log, listed


class Reader(Callback):
    async def on_stream_input(self, node, chunks):
        await anext(chunks, None)

    async def on_stream_output(self, node, chunks):
        await chunks.join(str)


def some_middleware(rng):
    choices = [retry(delay=0), timeout(60, first_chunk=60), concurrency_limit(2), redact("never")]
    return rng.sample([*choices, fallback(str, on=KeyError)], rng.choice([0, 0, 1, 3]))


async def outcome(app, form, events, **settings):
    try:
        if form != "events":
            return await call(app, form, **settings)
        async with app.events("in:", **settings) as stream:
            async for event in stream:
                events.append(event)
        return events[-1].output
    except NodeRunError as error:
        return error.path[-1], type(error.__cause__)


def assert_paired(steps):
    """Each start, given with its key, is followed by exactly one end or error."""
    by_key = {}
    for how, key in steps:
        by_key.setdefault(key, []).append(how)
    assert all(hows in (["start", "end"], ["start", "error"]) for hows in by_key.values()), by_key


@pytest.mark.parametrize("seed", range(240))
async def test_every_start_has_one_end_and_watching_changes_nothing(seed, traces, caplog):
    rng, program, runs = random.Random(seed), random_program(seed), Counter()
    expected = interpret(program, "in:", runs)
    trouble, victim = ("none", "failure", "cancel")[seed % 3], rng.choice(sorted(runs))
    form, loop, usual = rng.choice([*CALL_FORMS, "events"]), asyncio.get_running_loop(), counting(Counter())

    async def work(name, value):
        if name == victim and trouble == "failure":
            raise OSError
        if name == victim and trouble == "cancel":
            loop.call_soon_threadsafe(task.cancel)
        return await usual(name, value)

    chosen = some_middleware(rng)
    app = build(program, work).compile(middleware=rng.choice([chosen, {"function": chosen}]))
    before, log, events = asyncio.all_tasks(), Log(), []
    for callbacks in (None, [log, Reader(), Tracing(traces.provider)]):
        events.clear()
        task = asyncio.create_task(outcome(app, form, events, callbacks=callbacks))
        with suppress(asyncio.CancelledError):
            assert await task == ((victim, OSError) if trouble == "failure" else expected)
        assert trouble == "cancel" or not task.cancelled()

    assert log.calls
    assert_paired((how, node) for how, node, _ in log.calls)
    if trouble != "cancel":
        assert_paired((e.type, (e.visit, e.attempt)) for e in events if e.type in ("start", "end", "error"))
    if trouble == "none":
        assert Counter(node.name for how, node, _ in log.calls if how == "end" and node.name in runs) == runs
    assert traces.open == 0
    paths = {span.context.span_id: span.attributes["plait.path"] for span in traces.spans}
    for span in traces.spans:
        assert paths.get(span.parent and span.parent.span_id, "") == span.attributes["plait.path"].rpartition("/")[0]
    assert asyncio.all_tasks() == before
    assert not caplog.records


@pytest.mark.parametrize("seed", range(60))
async def test_the_chunks_in_events_less_the_discarded_are_what_each_node_gave(seed):
    def flaky(step, work):
        async def node(value: str):
            output = await work(step.name, value)
            for letter in output:
                yield letter
                if rng.random() < 0.03:
                    raise OSError
            outputs.append(output)

        return node

    rng, outputs, program = random.Random(seed), [], random_program(seed, nested=False)
    app = build(program, counting(Counter()), node=flaky).compile(middleware=retry(50, delay=0))
    events, texts = await listed(app.events("in:")), Counter()
    for event in events:
        if event.type == "chunk" and event.kind == "function":
            texts[event.visit] = texts.get(event.visit, "") + event.chunk
        elif event.type == "discarded":
            texts.pop(event.visit, None)
    assert sorted(texts.values()) == sorted(outputs)
    assert events[-1].output == interpret(program, "in:")
