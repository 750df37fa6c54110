"""Random graphs, stopped at each of their writes in turn, end as if they had never been stopped."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import pytest

from plait import Chain, Context, Paused, Resume
from plait.errors import StoreError
from plait.stores import MemoryStore
from tests.support.programs import CALL_FORMS, build, call, digest, interpret, random_program, step_function

FORMS = ("invoke", "collect", "stream", "transform", "state", "map", "once", "ask", "calls", "hooked")


@dataclass
class Tally:
    seen: list[str] = field(default_factory=list)


class Fuse(MemoryStore):
    """Takes `writes` writes. The run's later ones are lost, as in a crash, but for the one that frees it."""

    writes = None

    def commit(self, changes):
        if self.writes is not None and any(change.records for change in changes):
            if not self.writes:
                raise OSError("the fuse has blown")
            self.writes -= 1
        return super().commit(changes)


def node(step, work):
    """A step that also uses the state, pieces of work or questions. Each piece goes through `work`, with its key."""
    name = step.name

    async def keyed(value: str, ctx: Context) -> str:
        return await work(name, value, ctx.idempotency_key)

    async def state(value: str, ctx: Context[Tally]) -> AsyncIterator[str]:
        ctx.state(lambda tally: tally.seen.append(f"{name} in"))
        yield await ctx.once("work", keyed, value)
        ctx.state(lambda tally: tally.seen.append(f"{name} out"))

    async def mapped(value: str, ctx: Context[Tally]) -> str:
        async def item(number: int) -> str:
            ctx.state(lambda tally: tally.seen.append(f"{name} item"))
            if number:
                assert ctx.interrupt(f"{name} {number} {value}") == f"{name} {number} {value}!"
            return await keyed(value, ctx)

        (output,) = set(await ctx.map(item, [0, 1, 1], limit=2))
        return output

    async def once(value: str, ctx: Context) -> str:
        await ctx.once("first", keyed, value)
        return await ctx.once("second", keyed, value)

    async def ask(value: str, ctx: Context[Tally]) -> str:
        output = await ctx.once("work", keyed, value)
        for question in (f"{name} {output}?", "sure?"):
            ctx.state(lambda tally: tally.seen.append(f"{name} asks"))
            assert ctx.interrupt(question) == f"{question}!"
        return output

    def note(value: str, notes: list) -> str:
        notes.append(f"{name} hook")
        return value

    async def report(value: str, ctx: Context[list]) -> str:
        assert ctx.state(len) == 2
        return value

    if step.form == "hooked":
        return Chain[str, str](state=list).then(keyed, pre=note, post=note).then(report).compile()
    if step.form == "calls":
        inner = Chain[str, str]().then(ask).compile()

        async def calls(value: str) -> str:
            return await inner.invoke(value)

        return calls
    return {"state": state, "map": mapped, "once": once, "ask": ask}.get(step.form) or step_function(step, work)


class Trial:
    def __init__(self, seed):
        self.program, self.rng, self.done = (
            random_program(seed, forms=FORMS, depth=2 + seed % 2),
            random.Random(seed),
            [],
        )
        self.graph = build(self.program, self.work, state=Tally, node=node).compile()

    async def work(self, name, value, key=None):
        self.done.append((name, value, key))
        for _ in range(self.rng.randrange(3)):
            await asyncio.sleep(0)
        return digest(name, value)

    async def finish(self, app, given, run_id, *, prune=False):
        """Drive a run to its end in any call forms, answering some of its questions at each pause."""
        while True:
            try:
                return await call(app, self.rng.choice(CALL_FORMS), given, run_id=run_id)
            except Paused as pause:
                chosen = self.rng.sample(pause.interrupts, self.rng.randint(1, len(pause.interrupts)))
                given = Resume(run_id, {each.id: f"{each.info}!" for each in chosen})
                if prune:
                    await app.runs.prune(run_id)

    async def ending(self, app, run_id):
        return Counter((await app.runs.inspect(run_id)).state.value.seen)


@pytest.mark.parametrize("seed", range(12))
async def test_a_run_that_is_stopped_at_any_write_ends_like_an_unbroken_one(seed):
    trial = Trial(seed)
    expected = interpret(trial.program, "in:")
    with MemoryStore() as store:
        app = trial.graph.bind(store=store)
        assert await trial.finish(app, "in:", "run") == expected
        state, unbroken = await trial.ending(app, "run"), Counter((name, value) for name, value, _ in trial.done)
    for writes in range(1, 10_000):
        with Fuse() as store:
            app, store.writes = trial.graph.bind(store=store), writes
            trial.done.clear()
            try:
                await trial.finish(app, "in:", "run")
                break
            except StoreError:
                store.writes = None
            details = await app.runs.inspect("run")
            if details.input is None:
                continue
            pieces = Counter("".join(step.output.value) for step in details.steps if is_one_work(step, trial.program))
            before = len(trial.done)
            if prune := trial.rng.random() < 0.4:
                await app.runs.prune("run")
            assert await trial.finish(app, Resume("run"), "run", prune=prune) == expected
            assert await trial.ending(app, "run") == state
            # What is done after the stop is exactly what an unbroken run does, less what was on record.
            afterwards = Counter(digest(name, value) for name, value, _ in trial.done[before:])
            assert afterwards + pieces == Counter(digest(*work) for work in unbroken.elements())
            assert len({key for *_, key in trial.done if key}) == len({each for each in trial.done if each[2]})


def is_one_work(step, program):
    """Whether a recorded step stands for exactly one call of `work`."""
    if step.kind != "node":
        return step.kind in ("once", "item")
    return step.name == "keyed" or forms_of(program).get(step.name) in CALL_FORMS


def forms_of(program):
    parts = getattr(program, "parts", None) or getattr(program, "arms", None) or [getattr(program, "body", None)]
    if parts == [None]:
        return {program.name: program.form}
    return {name: form for part in parts for name, form in forms_of(part).items()}


@pytest.mark.parametrize("seed", range(30, 42))
async def test_a_fork_from_any_step_ends_like_its_original(seed, store):
    trial = Trial(seed)
    app = trial.graph.bind(store=store)
    expected = await trial.finish(app, "in:", "run")
    state, steps = await trial.ending(app, "run"), (await app.runs.inspect("run")).steps
    for step in trial.rng.sample(range(len(steps) + 1), min(len(steps), 8)):
        fork = await app.runs.fork("run", step)
        assert len((await app.runs.inspect(fork)).steps) == step
        assert await trial.finish(app, Resume(fork), fork, prune=step % 2) == expected
        assert await trial.ending(app, fork) == state
