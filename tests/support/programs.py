"""Random programs of series, parallel arms, choices and loops: as a graph, and as a plain interpreter runs them.

Every value is a short string. A step gives a digest of its name and its input, so the output proves which values went
where. A loop counts its laps with a mark at the end of the value, which every step inside it carries along.
"""

import asyncio
import hashlib
import random
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import count

from plait import END, START, Graph

CALL_FORMS = ("invoke", "stream", "collect", "transform")
NODE_FORMS = ("invoke", "collect", "stream", "transform", "def", "def_stream")


@dataclass
class Step:
    name: str
    form: str


@dataclass
class Series:
    parts: list


@dataclass
class Parallel:
    name: str
    arms: list
    by_field: bool


@dataclass
class Choice:
    name: str
    arms: list
    on_stream: bool


@dataclass
class Loop:
    name: str
    body: object
    laps: int


@dataclass
class Nested:
    name: str
    body: object


def random_program(seed, *, depth=3, forms=NODE_FORMS, nested=True):
    rng, numbers = random.Random(seed), count()

    def make(depth):
        name = f"n{next(numbers)}"
        kind = rng.choice(["step", "series", "series", "parallel", "choice", "loop", "nested"]) if depth else "step"
        if kind == "series":
            return Series([make(depth - 1) for _ in range(rng.randint(2, 3))])
        if kind in ("parallel", "choice"):
            arms = [make(rng.randrange(depth)) for _ in range(rng.randint(2, 3))]
            return (Parallel if kind == "parallel" else Choice)(name, arms, rng.random() < 0.5)
        if kind == "loop":
            return Loop(name, make(depth - 1), rng.randint(1, 3))
        if kind == "nested" and nested:
            return Nested(name, make(depth - 1))
        return Step(name, rng.choice(forms))

    return Series([make(depth), make(depth - 1)])


def digest(name, value):
    """A step's output. The laps, after the colon, pass through."""
    return hashlib.sha256(f"{name}|{value}".encode()).hexdigest()[:6] + value[value.index(":") :]


def joined(name, values):
    return digest(name, "".join(value.partition(":")[0] for value in values) + values[0][values[0].index(":") :])


def pick(choice, value):
    return int(digest(choice.name, value)[:6], 16) % len(choice.arms)


def interpret(program, value, runs=None):
    """The output that `if`, `while` and `gather` give. `runs` counts each step by its name."""
    runs = Counter() if runs is None else runs
    match program:
        case Step(name):
            runs[name] += 1
            return digest(name, value)
        case Series(parts):
            for part in parts:
                value = interpret(part, value, runs)
            return value
        case Parallel(name, arms):
            return joined(name, [interpret(arm, value, runs) for arm in arms])
        case Choice(arms=arms):
            return interpret(arms[pick(program, value)], value, runs)
        case Loop(body=body, laps=laps):
            value += "0"
            for lap in range(1, laps + 1):
                value = interpret(body, value, runs)[:-1] + str(lap)
            return value[:-1]
        case Nested(body=body):
            return interpret(body, value, runs)


def step_function(step, work):
    """The step as a node. `await work(name, value)` is its body, and must return `digest(name, value)`."""

    async def invoke(value: str) -> str:
        return await work(step.name, value)

    async def collect(chunks: AsyncIterator[str]) -> str:
        return await work(step.name, "".join([chunk async for chunk in chunks]))

    async def stream(value: str) -> AsyncIterator[str]:
        output = await work(step.name, value)
        yield output[:2]
        await asyncio.sleep(0)
        yield output[2:]

    async def transform(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        for character in await collect(chunks):
            yield character

    def in_thread(value: str) -> str:
        return asyncio.run(work(step.name, value))

    def in_thread_stream(value: str):
        yield from in_thread(value)

    forms = {"invoke": invoke, "collect": collect, "stream": stream, "transform": transform}
    return (forms | {"def": in_thread, "def_stream": in_thread_stream})[step.form]


def counting(runs):
    """The usual `work`, which counts in `runs`, and suspends a few times so that steps finish out of order."""

    async def work(name, value):
        runs[name] += 1
        output = digest(name, value)
        for _ in range(int(output[:6], 16) % 3):
            await asyncio.sleep(0)
        return output

    return work


def build(program, work, *, shuffle=None, state=None, node=step_function):
    """The program as an uncompiled graph. `node(step, work)` makes each step's node. `shuffle` seeds the order."""
    nodes, links = [], []

    def add(name, body, **options):
        nodes.append((name, body, options))
        return name

    def edge(source, target, **how):
        links.append(lambda graph: graph.add_edge(source, target, **how))

    def branch(source, condition, targets):
        links.append(lambda graph: graph.add_branch(source, condition, targets))

    def lay(part):
        """Declare a part, and return its first and its last node."""
        match part:
            case Step(name):
                return add(name, node(part, work)), name
            case Nested(name, body):
                return add(name, build(body, work, shuffle=shuffle, node=node).compile()), name
            case Series(parts):
                ends = [lay(each) for each in parts]
                for (_, last), (first, _) in zip(ends, ends[1:], strict=False):  # noqa: RUF007
                    edge(last, first)
                return ends[0][0], ends[-1][1]
            case Parallel(name, arms):
                return _lay_parallel(part, [lay(arm) for arm in arms], add, edge, shuffle)
            case Choice(name, arms):
                ends = [lay(arm) for arm in arms]
                targets = [first for first, _ in ends]
                branch(add(name, None), _condition(part, targets), targets)
                for _, last in ends:
                    edge(last, f"{name}.end")
                return name, add(f"{name}.end", None)
            case Loop(name, body, laps):
                first, last = lay(body)
                edge(add(name, lambda value: value + "0", inline=True), add(f"{name}.head", None))
                edge(f"{name}.head", first)
                edge(last, add(f"{name}.count", _count_lap))
                again, out = f"{name}.head", add(f"{name}.end", lambda value: value[:-1], inline=True)
                branch(f"{name}.count", lambda value: again if int(value[-1]) < laps else out, [again, out])
                return name, out

    first, last = lay(program)
    edge(START, first)
    edge(last, END)
    if shuffle is not None:
        random.Random(shuffle).shuffle(nodes)
        random.Random(shuffle).shuffle(links)
    graph = Graph[str, str](state=state)
    for name, body, options in nodes:
        graph.add_passthrough(name) if body is None else graph.add_node(name, body, **options)
    for link in links:
        link(graph)
    return graph


def _lay_parallel(parallel, ends, add, edge, shuffle):
    name, join = add(parallel.name, None), f"{parallel.name}.join"
    by_field = parallel.by_field or shuffle is not None  # merge= follows the order of the edges

    async def join_fields(fields: dict[str, str]) -> str:
        return joined(name, [fields[f"arm{i}"] for i in range(len(ends))])

    for i, (first, last) in enumerate(ends):
        edge(name, first)
        edge(last, join, **({"into": f"arm{i}"} if by_field else {}))
    if by_field:
        return name, add(join, join_fields)
    return name, add(join, lambda value: value, inline=True, merge=lambda values: joined(name, values))


async def _count_lap(value: str) -> str:
    return value[:-1] + str(int(value[-1]) + 1)


def _condition(choice, targets):
    async def on_stream(chunks: AsyncIterator[str]):
        return targets[pick(choice, "".join([chunk async for chunk in chunks]))]

    return on_stream if choice.on_stream else lambda value: targets[pick(choice, value)]


async def call(app, form, given="in:", **settings):
    """Call in any of the four forms, and give the joined output."""
    if form in ("collect", "transform") and isinstance(given, str):
        given = list(given)
    result = getattr(app, form)(given, **settings)
    return await (result if form in ("invoke", "collect") else result.join(str))
