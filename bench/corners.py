"""Time each feature of the engine through each way to call it, at one size and at ten times that size.

    python -m bench.corners [GLOB ...]

A figure is µs of CPU for one unit (a node, a lap, an item or a chunk) at the larger size. After it stands its growth
from the smaller size, which is 1 where cost is in proportion to the work. The run fails if a growth passes 3.
"""

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from pydantic import BaseModel

from plait import END, START, Chain, Context, Graph

MAX_GROWTH = 3
CORNERS = {}


def corner(size):
    """Registers a function of a size, which returns a graph that takes 0 and does that many units of work."""
    return lambda build: CORNERS.setdefault(build.__name__, (build, size))


class Count(BaseModel):
    value: int
    unit: str = "items"


class Report(BaseModel):
    count: Count
    tags: list[str] = []


@dataclass
class Tally:
    seen: int = 0

    def add(self) -> None:
        self.seen += 1


async def step(number: int) -> int:
    return number + 1


def plain_step(number: int) -> int:
    return number + 1


def row(node, n, state=None, **options):
    chain = Chain(state=state)
    for _ in range(n):
        chain.then(node, **options)
    return chain


def fan(node, n, into, edge=lambda name: {}, **options):
    graph = Graph()
    graph.add_node("join", into, **options)
    graph.add_edge("join", END)
    for name in map(str, range(n)):
        graph.add_node(name, node)
        graph.add_edge(START, name)
        graph.add_edge(name, "join", **edge(name))
    return graph


def source(n):
    async def chunks(_: int) -> AsyncIterator[str]:
        for _ in range(n):
            yield "chunk"

    return chunks


async def relay(chunks: AsyncIterator[object]) -> AsyncIterator[object]:
    async for chunk in chunks:
        yield chunk


@corner(100)
def async_row(n):
    return row(step, n).compile()


@corner(100)
def def_row(n):
    return row(plain_step, n).compile()


@corner(100)
def inline_row(n):
    return row(plain_step, n, inline=True).compile()


@corner(100)
def def_row_with_context(n):
    def counted(number: int, ctx: Context[Tally]) -> int:
        ctx.state(Tally.add)
        return number + 1

    return row(counted, n, Tally).compile()


@corner(100)
def state_calls(n):
    async def counted(number: int, ctx: Context[Tally]) -> int:
        ctx.state(Tally.add)
        return number + 1

    return row(counted, n, Tally).compile()


@corner(100)
def state_hooks(n):
    def hook(number: int, tally: Tally) -> int:
        tally.add()
        return number

    return row(step, n, Tally, pre=hook, post=hook).compile()


@corner(100)
def pydantic_mappings(n):
    async def recount(count: Count) -> Report:
        return Report(count=count)

    graph, last = Graph(), "0"
    graph.add_node(last, recount)
    graph.add_edge(START, last, into="value")
    for name in map(str, range(1, n)):
        graph.add_node(name, recount)
        graph.add_edge(last, name, fields={"value": "count.value", "unit": "count.unit"})
        last = name
    graph.add_edge(last, END)
    return graph.compile()


@corner(100)
def def_updates_in_a_loop(n):
    def bump(count: Count) -> dict:
        return {"value": count.value + 1}

    graph = Graph()
    graph.add_node("bump", bump, update=True)
    graph.add_edge(START, "bump", into="value")
    graph.add_branch("bump", lambda count: "bump" if count.value < n else END, ["bump", END])
    return graph.compile(max_steps=n + 1)


@corner(100)
def async_updates(n):
    async def bump(fields: dict) -> dict:
        return {"value": fields["value"] + 1}

    return Chain().then(lambda value: {"value": value}).then(row(bump, n, update=True)).compile()


@corner(100)
def checked_edges(n):
    async def untyped(number: int):
        return number + 1

    return row(untyped, n).compile()


@corner(6)
def deep_nesting(n):
    app = row(step, 1).compile()
    for _ in range(n):
        app = row(app, 1).compile()
    return app


@corner(100)
def nested_graphs(n):
    return row(row(step, 1).compile(), n).compile()


@corner(100)
def calls_in_a_node(n):
    inner = row(step, 1).compile()

    async def calling(number: int) -> int:
        for _ in range(n):
            number = await inner.invoke(number)
        return number

    return row(calling, 1).compile()


@corner(100)
def many_branches(n):
    chain = Chain()
    for _ in range(n):
        chain.branch(lambda number: number % 2, {0: step, 1: step})
    return chain.compile()


@corner(100)
def one_wide_branch(n):
    return Chain().branch(lambda number: number, dict.fromkeys(range(n), step)).compile()


@corner(100)
def wide_join(n):
    return fan(step, n, len, lambda name: {"into": name}).compile()


@corner(100)
def wide_def_merge(n):
    return fan(plain_step, n, step, merge=sum).compile()


@corner(100)
def wide_stream_merge(n):
    return fan(source(10), n, relay, lambda name: {"into": name}).compile()


@corner(100)
def wide_stream_copy(n):
    return Chain().then(source(100)).parallel(**dict.fromkeys(map(str, range(n // 10)), relay)).compile()


@corner(100)
def streaming_loop(n):
    async def again(text: str) -> AsyncIterator[str]:
        yield str(int(text) + 1)

    graph = Graph()
    graph.add_node("again", again)
    graph.add_edge(START, "again", via=str)
    graph.add_branch("again", lambda text: "again" if int(text) < n else END, ["again", END])
    return graph.compile(max_steps=n + 1)


@corner(1000)
def def_generator(n):
    def chunks(_: int) -> Iterator[str]:
        for _ in range(n):
            yield "chunk"

    return row(chunks, 1).compile()


@corner(1000)
def mapped_chunks(n):
    async def chunks(_: int) -> AsyncIterator[dict[str, str]]:
        for _ in range(n):
            yield {"text": "chunk"}

    graph = Graph()
    graph.add_node("chunks", chunks)
    graph.add_edge(START, "chunks")
    graph.add_edge("chunks", END, take="text", into="answer")
    return graph.compile()


def mapping(fn, n):
    async def mapped(_: int, ctx: Context) -> list[int]:
        return await ctx.map(fn, range(n), limit=50)

    return row(mapped, 1).compile()


@corner(1000)
def def_map(n):
    return mapping(plain_step, n)


@corner(300)
def graph_map(n):
    return mapping(row(step, 1).compile(), n)


@corner(100_000)
def large_value(n):
    numbers = list(range(n))

    async def first(items: list[int]) -> int:
        return items[0]

    return Chain().then(lambda _: numbers).then(first).compile()


async def drain(stream):
    async for _ in stream:
        pass


WAYS = {
    "invoke": lambda loop, app: loop.run(app.invoke(0)),
    "stream": lambda loop, app: loop.run(drain(app.stream(0))),
    "collect": lambda loop, app: loop.run(app.collect([0])),
    "transform": lambda loop, app: loop.run(drain(app.transform([0]))),
    "events": lambda loop, app: loop.run(drain(app.events(0))),
    "sync": lambda loop, app: app.sync.invoke(0),
    "sync.stream": lambda loop, app: list(app.sync.stream(0)),
}


def microseconds(work, *arguments):
    samples = []
    gc.collect()
    for _ in range(5):
        began = time.process_time()
        work(*arguments)
        samples.append(time.process_time() - began)
    return min(samples) * 1e6


def main(globs):
    print(f"{'':24}{'units':>8}" + "".join(f"{way:>15}" for way in [*WAYS, "compile"]))
    worst = 0
    with asyncio.Runner() as loop:
        for name, (build, n) in CORNERS.items():
            if any(fnmatch(name, glob) for glob in globs):
                apps = build(n), build(10 * n)
                costs = [[microseconds(call, loop, app) for app in apps] for call in WAYS.values()]
                costs.append([microseconds(build, size) for size in (n, 10 * n)])
                cells = [(large / (10 * n), large / (10 * small)) for small, large in costs]
                print(f"{name:24}{10 * n:>8}" + "".join(f"{cost:>10.2f} x{growth:.1f}" for cost, growth in cells))
                worst = max(worst, *(growth for _, growth in cells))
    print(f"worst growth {worst:.1f}, target {MAX_GROWTH}")
    return worst > MAX_GROWTH


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
