"""The rules of each mode, and the shapes of loop that "auto" refuses."""

import asyncio
from collections import Counter

import pytest

from plait import END, START, CompileError, Graph, MaxStepsError, NoOutputError
from plait.schedule import Channels, Schedule


def sketch(edges, branches=(), runs=None):
    """A graph over dicts, from "a>b" pairs. Each node gives its own name as a key, with how often it has run."""
    graph, runs = Graph(), Counter() if runs is None else runs
    ends = {"start": START, "end": END}
    pairs = [pair.split(">") for pair in edges.split()]

    def node(name):
        async def run(value):
            runs[name] += 1
            runs[name, *sorted(value)] += 1
            return {name: runs[name]}

        return run

    names = [name for pair in pairs for name in pair] + [name for source, _, to in branches for name in (source, *to)]
    for name in dict.fromkeys(name for name in names if name not in ends):
        graph.add_node(name, node(name))
    for source, target in pairs:
        graph.add_edge(ends.get(source, source), ends.get(target, target))
    for source, condition, targets in branches:
        graph.add_branch(ends.get(source, source), condition, {name: ends.get(name, name) for name in targets})
    return graph


def again(node, laps, back, out="end"):
    return node, lambda value: back if value[node] % laps else out, [back, out]


UNEVEN = "start>a1 a1>a2 a2>join start>b1 b1>b2 b2>b3 b3>join"


@pytest.mark.parametrize("mode", ["auto", "dag"])
async def test_arms_of_two_and_three_nodes_meet_once(mode):
    runs = Counter()
    await sketch(f"{UNEVEN} join>end", runs=runs).compile(mode=mode).invoke({})
    assert runs["join"] == runs["join", "a2", "b3"] == 1


async def test_in_pregel_a_join_runs_for_each_arrival():
    runs = Counter()
    await sketch(UNEVEN, [again("join", 2, "idle")], runs).compile(mode="pregel").invoke({})
    assert runs["join", "a2"] == runs["join", "b3"] == 1


async def test_a_loop_does_not_change_what_a_join_does():
    runs = Counter()
    await sketch(f"start>fork {UNEVEN.replace('start', 'fork')}", [again("join", 3, "fork")], runs).compile().invoke({})
    assert runs["join"] == runs["join", "a2", "b3"] == 3


async def test_a_join_runs_with_the_arm_that_was_taken():
    runs = Counter()
    await sketch("a>join b>join join>end", [("start", lambda _: "b", "ab")], runs).compile().invoke({})
    assert (runs["a"], runs["join", "b"]) == (0, 1)


async def test_a_run_in_which_nothing_reaches_end_is_an_error():
    with pytest.raises(NoOutputError) as caught:
        await sketch("a>end", [("start", lambda _: [], "a")]).compile().invoke({})
    assert caught.value.path == ()


async def test_a_dag_has_no_barrier_unless_it_is_asked_for():
    signal = asyncio.Event()

    async def waits(_):
        await signal.wait()
        return {}

    async def signals(_):
        signal.set()
        return {}

    graph = sketch("start>first")
    for name, node, source in (("waits", waits, START), ("signals", signals, "first")):
        graph.add_node(name, node)
        graph.add_edge(source, name)
        graph.add_edge(name, END)
    assert await graph.compile(mode="dag").invoke({}) == {}
    signal.clear()
    with pytest.raises(TimeoutError):
        await graph.compile(mode="dag", eager=False).invoke({}, timeout=0.01)


async def test_a_field_from_outside_is_there_on_every_lap_until_a_newer_one_replaces_it():
    seen = []

    async def write(topic: str, advice: str) -> str:
        seen.append((topic, advice))
        return f"draft {len(seen)}"

    graph = Graph[dict[str, str], str]()
    graph.add_node("write", write)
    graph.add_node("advise", lambda draft: f"after {draft}")
    graph.add_node("retry", lambda _: {})
    graph.add_edge(START, "write", fields={"topic": "topic", "advice": "advice"})
    graph.add_branch("write", lambda _: {1: "advise", 2: "retry"}.get(len(seen), END), ["advise", "retry", END])
    graph.add_edge("advise", "write", into="advice")
    graph.add_edge("retry", "write")
    assert await graph.compile().invoke({"topic": "t", "advice": "none"}) == "draft 3"
    assert seen == [("t", "none"), ("t", "after draft 1"), ("t", "after draft 1")]


async def test_a_field_from_outside_does_not_start_a_node_that_needs_something_from_inside():
    judged = []

    async def judge(draft: int, rubric: int) -> int:
        judged.append((draft, rubric))
        return draft

    graph = Graph[int, int]()
    graph.add_node("write", lambda n: n + 1)
    graph.add_node("judge", judge)
    graph.add_passthrough("good")
    graph.add_edge(START, "write")
    graph.add_edge(START, "judge", into="rubric")
    graph.add_branch("write", lambda n: "good" if n % 2 == 0 else "write", ["good", "write"])
    graph.add_edge("good", "judge", into="draft")
    graph.add_branch("judge", lambda n: END if n > 3 else "write", ["write", END])
    assert await graph.compile().invoke(0) == 4
    assert judged == [(2, 0), (4, 0)]


async def test_what_comes_after_a_loop_waits_for_it_and_gets_the_last_value():
    graph = sketch("start>a a>b a>end start>round round>end", [("b", lambda v: ["a"] * (v["b"] < 3), "a")])
    assert await graph.compile().invoke({}) == {"a": 3, "round": 1}


async def test_a_side_node_runs_once_a_lap_and_is_a_join():
    runs = Counter()
    await sketch("start>a a>b a>log b>log", [again("b", 3, "a")], runs).compile().invoke({})
    assert runs["log"] == runs["log", "a", "b"] == 3


@pytest.mark.parametrize("first", "ab")
async def test_a_loop_may_have_several_ways_in(first):
    runs = Counter()
    branches = [("start", lambda _: first, "ab"), again("a", 2, "b"), again("b", 2, "a")]
    assert await sketch("", branches, runs).compile().invoke({}) == {first: 2}
    assert runs["a"] + runs["b"] == 3


@pytest.mark.parametrize("mode", ["auto", "pregel"])
async def test_max_steps_allows_exactly_that_many(mode):
    def app(**options):
        return sketch("start>a", [again("a", 5, "a")]).compile(mode=mode, **options)

    assert await app(max_steps=5).invoke({}) == {"a": 5}
    assert await app(max_steps=1).invoke({}, max_steps=5) == {"a": 5}
    with pytest.raises(MaxStepsError, match="max_steps=4"):
        await app(max_steps=4).invoke({})


async def test_an_endless_loop_stops_after_a_thousand_laps():
    runs = Counter()
    with pytest.raises(MaxStepsError):
        await sketch("start>a", [again("a", 10**6, "a")], runs).compile().invoke({})
    assert runs["a"] == 1000


def never(*targets):
    return lambda _: [], targets


@pytest.mark.parametrize(
    ("edges", "branches", "remedy"),
    [
        ("start>a a>b b>a", [("b", *never("end"))], "add_branch"),
        ("start>a a>log b>log", [("a", *never("a", "b")), ("b", *never("b", "end"))], "side node of its own"),
        ("start>h h>x h>z y>j z>j", [("x", *never("h", "y")), ("j", *never("h", "end"))], "at a passthrough"),
        ("f>a a>m m>j f>b b>j", [("start", *never("f", "m")), ("j", *never("f", "end"))], "before the fork"),
        (
            "f>a m>j f>b b>j",
            [("start", *never("f", "m")), ("a", *never("m")), ("j", *never("f", "end"))],
            "before the fork",
        ),
        (
            "start>a start>b",
            [("start", *never("a", "b")), ("a", *never("b", "end")), ("b", *never("a"))],
            "through state",
        ),
    ],
)
def test_a_shape_that_would_split_a_join_is_refused_with_its_remedy(edges, branches, remedy):
    with pytest.raises(CompileError, match=remedy):
        sketch(edges, branches).compile()


async def test_the_remedy_for_two_loops_to_one_node_works():
    runs = Counter()
    graph = sketch("start>outer outer>h outer>z h>x y>j z>j", [again("x", 2, "h", "y"), again("j", 2, "outer")], runs)
    await graph.compile().invoke({})
    assert (runs["x"], runs["j"], runs["j", "y", "z"]) == (4, 2, 2)


def test_a_dag_refuses_a_cycle():
    with pytest.raises(CompileError, match="cycle through 'a'"):
        sketch("start>a", [again("a", 2, "a")]).compile(mode="dag")


async def test_a_mode_of_ones_own():
    class FirstWins(Schedule):
        """A node runs on the first value that reaches it, and never again."""

        def __init__(self, topology):
            self.topology = topology

        def open(self):
            return Race(self.topology)

    class Race(Channels):
        def __init__(self, topology):
            super().__init__()
            self.topology, self.started = topology, set()

        def report(self, node, output, chosen):
            for link in self.topology.outgoing[node]:
                if (target := self.topology.links[link].target) not in self.started:
                    self.started.add(target)
                    self.ready.append((target, [(link, output)]))

    assert await sketch("start>near near>end start>far far>farther farther>end").compile(mode=FirstWins).invoke({}) == {
        "near": 1
    }
