"""The targets that the command line is tried on. Each test has a copy in its own folder."""

import asyncio
import datetime
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from plait import Chain, Context
from plait.stores import MemoryStore, SQLiteStore

HOSTILE = "[bold]<b>\x1b[2J\x1b]0;title\x07\x9b31m\rover"


@dataclass
class Trip:
    city: str
    day: datetime.date
    seats: list[int]


@dataclass
class Settings:
    until: datetime.date = datetime.date(2030, 1, 1)


async def spell(text: str) -> AsyncIterator[str]:
    print("a node's own print")
    for letter in text:
        yield letter


async def plan(trip: Trip) -> dict:
    return {"to": trip.city, "weekday": trip.day.isoweekday(), "seats": sum(trip.seats)}


async def count(text: str) -> str:
    with Path("calls").open("a") as calls:
        calls.write("x")
    return text


async def wait(text: str) -> AsyncIterator[str]:
    yield "waiting\n"
    while not Path("go").exists():
        await asyncio.sleep(0.01)
    yield text


def block(text: str) -> str:
    print("waiting", flush=True)
    threading.Event().wait()


async def fail(text: str) -> str:
    if not Path("go").exists():
        raise ValueError(f"no luck with {text}\n{HOSTILE}")
    return text


async def choose(text: str, ctx: Context) -> AsyncIterator[str]:
    yield "Thinking. "
    size = ctx.interrupt(f"Which size? {HOSTILE}", expects=Literal["small", "large"])
    yield f"{size} {text}"


async def ask_name(text: str, ctx: Context) -> str:
    return ctx.interrupt("Name?", expects=str)


async def ask_trip(text: str, ctx: Context) -> str:
    return ctx.interrupt("Trip?", expects=Trip).city


async def ask_anything(text: str, ctx: Context) -> list:
    return [ctx.interrupt("Well?")]


async def until(text: str, ctx: Context[Settings]) -> str:
    return ctx.state(lambda settings: settings.until.strftime("%d %B"))


async def anything(value):
    return [value]


def chain(*nodes, **options):
    made = Chain[str, str]("demo", state=Settings)
    for node in nodes:
        made.then(node)
    return made.compile(**options)


echo = chain(spell)
trips = Chain[Trip, dict]("trips").then(plan)
untyped = Chain().then(anything).compile()
slow = chain(count, wait, str.upper)
slow_stream = chain(count, wait)
blocked = chain(block)
flaky = chain(count, fail)
sizes = chain(choose)
vague = Chain[str, list]().then(ask_anything).compile()
both = Chain[str, dict]().parallel(name=ask_name, trip=ask_trip).compile()
gated = chain(count, until, interrupt_before=["until"])
secret = Chain[str, int]().then(str.upper, private=True).then(len).compile()
secret_failure = Chain[str, str]().then(fail, private=True).compile()
opaque = Chain[str, object]().then(lambda text: object(), name="make").compile()
odd = Chain[str, str](HOSTILE).then(spell, name=HOSTILE).compile()
own_store = chain(spell, store=SQLiteStore("own.db"))
in_memory = chain(choose, store=MemoryStore())


async def double_all(count: int, ctx: Context) -> int:
    return sum(await ctx.map(lambda number: 2 * number, range(count), limit=1))


batch = Chain[int, int]().then(double_all)
