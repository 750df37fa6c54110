"""Idle middleware is skipped for as long as a node succeeds. No node or caller may be able to tell."""

import asyncio
import random
from contextlib import suppress

import pytest

from plait import END, START, Chain, Context, Graph, NodeRunError, PlaitError
from plait.errors import UsageError
from plait.middleware import fallback, redact, retry
from plait.testing import ScriptedModel
from tests.support.watching import forever


def noting(entered, idle):
    def middleware(next):
        def endpoint(value, ctx):
            entered.append(ctx.path)
            return next(value, ctx)

        return endpoint

    middleware.idle = idle
    return middleware


async def story(seed, idle, entered):
    """All that can be seen of a node which does random things and then fails, pauses, is cancelled or returns."""
    rng, seen, contexts, keys = random.Random(seed), [], [], []
    model = ScriptedModel(lambda _: "pin-1")

    async def node(value: int, ctx: Context[list]) -> int:
        keys.append(ctx.idempotency_key)
        seen.append((value, ctx.attempt, ctx.path, keys[0] == keys[-1]))
        for earlier in contexts:
            with suppress(UsageError):
                seen.append(earlier.state(len))
        contexts.append(ctx)
        if rng.random() < 0.5:
            seen.append(await ctx.once("charge", lambda: seen.append("charged") or len(seen)))
        if rng.random() < 0.5:
            seen.append((await model.invoke("hi")).text)
        if rng.random() < 0.3:
            seen.append(await ctx.map(str, [1, 2]))
        match rng.choice(["return", "passing", "passing", "passing", "lasting", "pause", "hidden pause", "cancel"]):
            case "passing":
                raise OSError(ctx.attempt)
            case "lasting":
                raise KeyError(ctx.attempt)
            case "pause":
                ctx.interrupt()
            case "hidden pause":
                with suppress(BaseException):
                    ctx.interrupt()
                raise OSError
            case "cancel":
                task.cancel()
                await forever()
        return value + 1

    def hook(value: int, state: list) -> int:
        seen.append("hook")
        state.append(value)
        return value * 2

    graph = Graph[int, int](state=list)
    hooks = dict.fromkeys(rng.sample(["pre", "post"], rng.randint(0, 2)), hook)
    retries = [retry(rng.randint(1, 3), delay=0) for _ in range(rng.randint(1, 2))]
    graph.add_node("node", node, middleware=[noting(entered, idle), *retries], **hooks)
    graph.add_edge(START, "node")
    graph.add_edge("node", END)
    app = graph.compile(middleware=rng.choice([[], {(..., "model"): redact(r"pin-\d")}]))
    task = asyncio.create_task(app.invoke(1))
    try:
        return seen, await task
    except (PlaitError, asyncio.CancelledError) as error:
        return seen, repr(error), repr(error.__cause__), repr(error.__cause__ and error.__cause__.__context__)


@pytest.mark.parametrize("seed", range(200))
async def test_a_node_does_the_same_whether_its_middleware_is_idle_or_not(seed):
    assert await story(seed, True, []) == await story(seed, False, [])


async def test_the_stories_do_take_the_short_way():
    entered = []
    for seed in range(20):
        await story(seed, True, entered)
    assert 0 < len(entered) < 20


async def invert(number: int, ctx: Context) -> float:
    return 1 / number


def inverting(*middleware):
    return Chain[int, float]().then(invert, name="node", middleware=middleware).compile()


async def test_idle_middleware_is_entered_only_for_a_failure():
    app = inverting(noting(entered := [], idle=True), retry())
    assert (await app.invoke(2), entered) == (0.5, [])
    with pytest.raises(NodeRunError):
        await app.invoke(0)
    assert entered == [("node",)]


@pytest.mark.parametrize("policy", [retry(delay=0, reject=bool), fallback(lambda _: 1, reject=bool)])
async def test_a_policy_that_sees_the_output_is_not_idle(policy):
    with pytest.raises(NodeRunError, match="rejected"):
        await inverting(retry(1), policy).invoke(2)


async def test_a_node_with_no_context_is_retried_beside_one_that_has_it():
    errors = [OSError()]

    async def plain(number: float) -> float:
        if errors:
            raise errors.pop()
        return number

    assert await Chain[int, float]().then(invert).then(plain).compile(middleware=retry(delay=0)).invoke(2) == 0.5
