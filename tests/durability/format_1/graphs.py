"""The graphs whose runs are stored in this folder. They stand for users' programs, so they must not be changed.

Each piece of work adds its name to the list in `ctx.deps`.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePosixPath, PureWindowsPath
from types import MappingProxyType
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic

from plait import END, START, Chain, Context, Graph
from plait.agents import Agent
from plait.messages import Message, Reasoning, ToolCall
from plait.testing import ScriptedModel
from plait.tools import tool


class Speed(Enum):
    FAST = 1


class Place(NamedTuple):
    aisle: int
    shelf: str


class Tag(msgspec.Struct):
    text: str


class Line(pydantic.BaseModel):
    article: str
    price: Decimal
    speed: Speed = Speed.FAST


@dataclass
class Parcel:
    place: Place
    tag: Tag
    line: Line
    rest: list[Any]


@dataclass
class Log:
    entries: list[str] = field(default_factory=list)


LINES = [Line(article="tea", price=Decimal("3.10")), Line(article="urn", price=Decimal("250"))]
PARCEL = Parcel(
    Place(1, "b"),
    Tag("fragile"),
    LINES[0],
    [
        *(None, True, -(2**80), float("nan"), 1j, Fraction(1, 3), "nul\0 \ud800 é", "long " * 2000, b"\xff"),
        *(bytearray(b"a"), range(1, 9, 2), UUID(int=7), PurePosixPath("a/b"), PureWindowsPath("a/b")),
        *(date(2030, 3, 4), time(5, 6, tzinfo=UTC), timedelta(1), datetime(2030, 3, 4, tzinfo=ZoneInfo("Asia/Tokyo"))),
        *((1,), {2}, frozenset({3}), {(4,): 5}, deque([6], 7), OrderedDict(a=1), defaultdict(list, a=[]), Counter("a")),
        *(MappingProxyType({"a": 1}), list(range(100))),
    ],
)


async def hold(parcel: Parcel) -> Parcel:
    return parcel


async def count(laps: list[int], ctx: Context) -> list[int]:
    ctx.deps.append("count")
    return [*laps, len(laps)]


async def spell(laps: list[int], ctx: Context) -> AsyncIterator[str]:
    ctx.deps.append("spell")
    yield f"{len(laps)} "
    yield "laps"


async def quote(ctx: Context) -> int:
    ctx.deps.append("quote")
    return 5


async def check(line: Line, ctx: Context) -> bool:
    ctx.deps.append(f"check {line.article}")
    return line.price < 100 or ctx.interrupt(line, expects=bool)


def orders(*replies):
    """A loop and a stream, and then a nested graph that records work of every kind before an item asks a question."""
    model = ScriptedModel(replies)

    async def review(text: str, ctx: Context[Log]) -> str:
        ctx.state(lambda log: log.entries.extend([word.upper() for word in text.split()]))
        fee = await ctx.once("quote", quote, ctx)
        draft = await model.invoke([Message.user(text)])
        checks = await ctx.map(check, LINES)
        return f"{draft.text}, {fee}, {checks}, {ctx.state(lambda log: log.entries)}"

    graph = Graph[list[int], str](name="orders", state=Log)
    graph.add_node("count", count)
    graph.add_node("spell", spell)
    graph.add_node("office", Chain[str, str]().then(review).compile())
    graph.add_edge(START, "count")
    graph.add_branch("count", lambda laps: "count" if len(laps) < 80 else "spell", ["count", "spell"])
    graph.add_edge("spell", "office")
    graph.add_edge("office", END)
    return graph.compile(max_steps=100)


def batch(broken=False):
    """Its third item fails with its idempotency key, or else returns that."""

    async def pay(number: int, ctx: Context) -> str:
        ctx.deps.append(f"pay {number}")
        if number == 3 and broken:
            raise ConnectionError(ctx.idempotency_key)
        return ctx.idempotency_key

    async def pay_all(last: int, ctx: Context) -> list[str]:
        return await ctx.map(pay, range(1, last + 1), limit=1)

    return Chain[int, list[str]]().then(pay_all).compile()


def agent():
    """It looks up any message, and asks for approval to refund the one that says so."""

    async def look_up(text: str, ctx: Context) -> str:
        ctx.deps.append("look_up")
        return f"found {text}"

    async def refund(euros: int, ctx: Context) -> str:
        ctx.deps.append("refund")
        return f"refunded {euros}"

    def reply(messages):
        if (last := messages[-1]).role == "tool":
            return f"{last.text} after {len(messages)} messages"
        calls = [ToolCall(f"{len(messages)}a", "look_up", f'{{"text": "{last.text}"}}')]
        calls += [ToolCall(f"{len(messages)}b", "refund", '{"euros": 9}')] if last.text == "refund" else []
        return Message.assistant(Reasoning("Let me see", "scripted", "signed"), calls)

    return Agent(ScriptedModel(reply), [look_up, tool(refund, approval=True)])


parcels = Chain[Parcel, Parcel]().then(hold).compile(interrupt_after=["hold"])
