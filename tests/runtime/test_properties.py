"""Rules that hold for every graph, tried on random ones."""

import asyncio
import random
from collections import Counter

import pytest

from plait import NodeRunError
from tests.support.programs import CALL_FORMS, NODE_FORMS, build, call, counting, digest, interpret, random_program

ASYNC_FORMS = NODE_FORMS[:4]


@pytest.mark.parametrize("seed", range(150))
async def test_auto_gives_what_a_plain_interpreter_gives(seed):
    program = random_program(seed, depth=3 + seed % 2, forms=ASYNC_FORMS if seed % 5 else NODE_FORMS)
    expected_runs, runs = Counter(), Counter()
    expected = interpret(program, "in:", expected_runs)
    app = build(program, counting(runs), shuffle=seed if seed % 2 else None).compile(eager=bool(seed % 3))
    for form in CALL_FORMS:
        runs.clear()
        assert await call(app, form) == expected
        assert runs == expected_runs


class Tracked:
    """Work whose clean-up needs the event loop, and which knows how much of it is under way."""

    def __init__(self, failing=None):
        self.open, self.failing = 0, failing

    async def __call__(self, name, value):
        self.open += 1
        try:
            await asyncio.sleep(0)
            if name == self.failing:
                raise ValueError(name)
            return digest(name, value)
        finally:
            self.open -= 1


@pytest.mark.parametrize("seed", range(100))
async def test_a_run_cancelled_at_any_point_leaves_nothing_running(seed):
    rng, work = random.Random(seed), Tracked()
    program = random_program(seed, forms=ASYNC_FORMS)
    app = build(program, work).compile()
    before = asyncio.all_tasks()
    for form in CALL_FORMS:
        task = asyncio.create_task(call(app, form))
        for _ in range(rng.randrange(40)):
            await asyncio.sleep(0)
        if task.done():
            assert task.result() == interpret(program, "in:")
            continue
        while not task.done():  # again and again, as anyio does
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled()
        assert (work.open, asyncio.all_tasks()) == (0, before)


@pytest.mark.parametrize("seed", range(100))
async def test_a_failure_names_its_node_in_every_form_and_leaves_nothing_running(seed):
    program, runs = random_program(seed, forms=ASYNC_FORMS), Counter()
    interpret(program, "in:", runs)
    work = Tracked(random.Random(seed).choice(sorted(runs)))
    app = build(program, work).compile()
    before = asyncio.all_tasks()
    for form in CALL_FORMS:
        with pytest.raises(NodeRunError) as caught:
            await call(app, form)
        assert caught.value.path[-1] == work.failing == str(caught.value.__cause__)
        assert (work.open, asyncio.all_tasks()) == (0, before)
