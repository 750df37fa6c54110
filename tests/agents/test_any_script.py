"""Random scripts, with failing tools, approvals, retries, cancels and crashes, leave the history that they should."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress

import pytest

from plait import Context, NodeRunError, Paused, Resume
from plait.agents import Agent
from plait.errors import StoreError
from plait.messages import Message, ToolCall
from plait.middleware import retry
from plait.models import UnavailableError
from plait.testing import ScriptedModel
from plait.tools import ToolError, tool
from tests.agents.kit import Fuse, ask, assert_answered, told

RESULTS = {
    "plain": "plain {}",
    "streams": "streams {}",
    "fails": "fails {}",
    "asks": "asks {} True",
    "pay": "pay {}",
    "denied": "A person declined this call, so it was not run.",
    "missing": "There is no tool",
}
FAULTS = {"down": [UnavailableError("down")], "empty": [""], "broken": ["Half a", UnavailableError("dropped")]}


class Play:
    """One script. With `stops`, its run is also cancelled, paused and crashed, at places that the seed chooses."""

    def __init__(self, seed, store, *, stops):
        rng, numbers = random.Random(seed), iter(range(100))
        self.replies = [
            Message.assistant(
                rng.choice(["", " ", "Let me see."]),
                [
                    ToolCall(f"id-{n}", rng.choice(list(RESULTS)), json.dumps({"n": next(numbers)}))
                    for n in range(rng.randint(1, 3))
                ],
            )
            for _ in range(rng.randint(0, 4))
        ] + [Message.assistant("That is all.")]
        self.faults = [rng.choices(list(FAULTS), k=rng.choice([0, 0, 0, 1, 2])) for _ in self.replies]
        self.stops = rng.choices(["cancel", "pause", "crash", "crash"], k=rng.randint(1, 5)) if stops else []
        self.rng, self.store, self.paid, self.was_stopped = rng, store, Counter(), stops
        hooks = {name: _same for name in ("before", "before_model", "after_model", "after") if rng.random() < 0.2}
        tools = [self.plain, self.streams, self.fails, self.asks]
        tools += [tool(self.pay, name=name, approval=True) for name in ("pay", "denied")]
        model, in_order = ScriptedModel(self.reply), rng.random() < 0.3
        self.agent = Agent(model, tools, retry=retry(delay=0), in_order=in_order, store=store, **hooks)

    async def reply(self, messages):
        assert_answered(messages)
        turn = sum(message.role == "assistant" for message in messages)
        await self.work()
        return FAULTS[self.faults[turn].pop()] if self.faults[turn] else self.replies[turn]

    async def plain(self, n: int):
        await self.work()
        return f"plain {n}"

    async def streams(self, n: int):
        yield "streams"
        await self.work()
        yield f" {n}"

    async def fails(self, n: int):
        await self.work()
        raise ToolError(f"fails {n}")

    async def asks(self, n: int, ctx: Context):
        return f"asks {n} {ctx.interrupt({'tool': 'asks'})}"

    async def pay(self, n: int):
        self.paid[n] += 1
        await self.work()
        return f"pay {n}"

    async def work(self):
        if self.countdown == 0 and self.stop == "cancel":
            self.task.cancel()
        if self.countdown == 0 and self.stop == "pause":
            self.countdown = None
            await self.agent.runs.pause("r", grace=self.rng.choice([0, None]))
        self.countdown = self.countdown - 1 if self.countdown else None
        for _ in range(self.rng.randrange(4)):
            await asyncio.sleep(0)

    async def history(self, form):
        """Drive the run to its end, answering one question at a time."""
        await self.agent.submit("go", run_id="r", conversation="c")
        while (await self.agent.runs.info("r")).status != "done":
            questions = [each for each in (await self.agent.runs.inspect("r")).interrupts if each.kind == "dynamic"]
            answers = {each.id: each.info["tool"] != "denied" for each in questions[-1:]}
            await self.leg(form, Resume("r", answers))
            assert_answered(await self.agent.history("c"))
        return await self.agent.history("c")

    async def leg(self, form, resume):
        self.stop = self.stops.pop() if self.stops else None
        self.countdown = self.rng.randrange(4)
        self.store.commits = self.rng.randrange(8) if self.stop == "crash" else None
        self.task = asyncio.create_task(ask(self.agent, form, resume))
        try:
            with suppress(Paused, asyncio.CancelledError, *[StoreError] * (self.stop == "crash")):
                assert (await self.task).text == "That is all."
        except NodeRunError as error:
            # A plain stream cannot take back what it has delivered.
            assert form == "stream" and error.path == ("model",) and str(error.__cause__) == "dropped"
        self.store.commits = None
        while (await self.agent.runs.info("r")).owned:
            await asyncio.sleep(0.01)

    def check(self, history):
        expected = ["user: go"]
        for reply in self.replies:
            expected += told([reply])
            for call in reply.tool_calls:
                expected.append("tool: " + RESULTS[call.name].format(n := json.loads(call.arguments)["n"]))
                if call.name == "pay" and self.was_stopped and "outcome is unknown" in history[len(expected) - 1].text:
                    expected[-1] = "tool: pay was cut off"
                    assert self.paid[n] <= 1
                else:
                    assert self.paid[n] == (call.name == "pay")
        assert [line[: len(start)] for line, start in zip(told(history), expected, strict=True)] == expected


async def _same(value):
    return value


async def played(seed, form, *, stops):
    with Fuse(lease=0.5) as store:
        play = Play(seed, store, stops=stops)
        history = await play.history(form)
    play.check(history)
    return history


@pytest.mark.parametrize("seed", range(30))
async def test_every_form_leaves_the_same_history(seed):
    plain, events, stream = [await played(seed, form, stops=False) for form in ("invoke", "events", "stream")]
    assert plain == events == stream


@pytest.mark.parametrize("seed", range(40))
async def test_cancels_and_crashes_change_nothing_but_an_approved_call_that_they_cut_off(seed):
    await asyncio.gather(*(played(seed, form, stops=True) for form in ("invoke", "events", "stream")))
