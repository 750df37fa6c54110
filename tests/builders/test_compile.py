"""What compile refuses, and what it must never refuse."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NewType, Protocol, TypedDict, TypeVar

import pytest

from plait import END, START, Chain, CompileError, Context, Graph, MappingError, Workflow
from plait.prompts import Prompt
from plait.stores import MemoryStore
from plait.testing import ScriptedModel

T = TypeVar("T")
UserId = NewType("UserId", int)


@dataclass
class Order:
    item: str
    count: int = 1


class HasItem(Protocol):
    item: str


async def count(text: str) -> int:
    return len(text)


async def shout(text: str) -> str:
    return text.upper()


def problems(graph, **options):
    with pytest.raises(CompileError) as caught:
        graph.compile(**options)
    return caught.value.problems


def line(*nodes, **how):
    """A graph through the nodes, with `how` on the edge into the last."""
    graph = Graph()
    handles = [graph.add_node(f"n{i}", node) for i, node in enumerate(nodes)]
    for source, target in zip([START, *handles], [*handles, END], strict=True):
        graph.add_edge(source, target, **(how if target is handles[-1] else {}))
    return graph


def test_a_mismatch_names_the_node_both_types_the_line_and_the_remedy():
    graph = Graph[str, str]()
    graph.add_edge(START, graph.add_node("count", count))
    graph.add_edge("count", graph.add_node("shout", shout))
    declared = inspect.currentframe().f_lineno - 1
    graph.add_edge("shout", END)
    (problem,) = problems(graph)
    assert problem.node == "shout"
    assert "from 'count' to 'shout'" in problem.message
    assert "expected str, got int" in problem.message
    assert problem.line == f"{__file__}:{declared}"
    assert "via=" in problem.remedy


def test_every_problem_is_listed_at_once():
    graph = Graph[int, int]()
    graph.add_node("shout", shout)
    graph.add_node("shout", shout)
    graph.add_node("island", shout)
    graph.add_edge(START, "shout")
    graph.add_edge("shuot", END)
    text = "\n".join(map(str, problems(graph, interrupt_before=["islnad"])))
    for part in (
        "already taken",
        "expected str, got int",
        "did you mean 'shout'",
        "no way",
        "cannot be reached",
        "'island'?",
    ):
        assert part in text


def gives(annotation):
    async def node(_):
        raise NotImplementedError

    node.__annotations__ = {"return": annotation}
    return node


def takes(annotation):
    async def node(value):
        return value

    node.__annotations__ = {"value": annotation}
    return node


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (bool, int),
        (list[str], Sequence[str]),
        (str, str | None),
        (UserId, int),
        (Annotated[str, 1], str),
        (Order, HasItem),
    ],
)
def test_types_that_fit_compile(actual, expected):
    assert line(gives(actual), takes(expected)).compile()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(list[int], list[str]), (str, int | None), (int, HasItem), (None, str), (dict[str, str], Order)],
)
def test_types_that_cannot_fit_are_refused(actual, expected):
    assert "expected" in problems(line(gives(actual), takes(expected)))[0].message


async def test_a_type_that_only_may_fit_is_checked_where_the_value_passes():
    async def maybe(given) -> str | None:
        return given

    app = line(maybe, shout).compile()
    assert await app.invoke("a") == "A"
    with pytest.raises(MappingError, match="the edge from 'n0' to 'n1' expected str, and got None"):
        await app.invoke(None)


async def test_the_callers_input_is_checked():
    app = Chain[str, str]().then(shout).compile()
    with pytest.raises(MappingError, match="expected str, and got int"):
        await app.invoke(1)
    with pytest.raises(MappingError, match="expected str, and got int"):
        await app.collect(["a", 1])


async def test_callables_as_people_write_them():
    @dataclass
    class Local:
        text: str

    def logged(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)

        return wrapper

    @logged
    async def wrap(text: str) -> Local:
        return Local(text)

    class Unwrap:
        def __call__(self, local: Local) -> str:
            return local.text

        async def twice(self, text: str) -> list[str]:
            return [text, text]

    def first(items: list[T]) -> T:
        return items[0]

    def add(prefix: str, text: str, *, suffix: str) -> str:
        return prefix + text + suffix

    nodes = [
        wrap,
        Unwrap(),
        Unwrap().twice,
        first,
        functools.partial(add, "<", suffix=">"),
        str.upper,
        lambda s: shout(s),
    ]
    assert await line(*nodes).compile().invoke("a") == "<A>"
    assert "expected Local, got str" in problems(line(Unwrap().twice, first, Unwrap()))[0].message


def test_a_passthrough_has_the_type_of_what_it_gets():
    graph = Graph[str, str]()
    graph.add_node("count", count)
    names = [START, "count", *(graph.add_passthrough(f"p{i}") for i in range(3)), END]
    for source, target in zip(names, names[1:], strict=False):  # noqa: RUF007
        graph.add_edge(source, target)
    assert "expected str, got int" in problems(graph)[0].message


@pytest.mark.parametrize(
    "how", [{"take": "itme"}, {"into": "itme"}, {"fields": {"item": "itme"}}, {"fields": {"itme": "item"}}]
)
def test_a_misspelt_field_names_the_nearest(how):
    (problem, *_) = problems(line(gives(Order), takes(Order), **how))
    assert "'itme'" in problem.message
    assert "did you mean 'item'" in problem.remedy


@pytest.mark.parametrize(
    ("static", "fault"), [({"cuont": 2}, "'cuont'"), ({"count": "2"}, "expected int, got str"), ({"item": ""}, "twice")]
)
def test_a_static_field_is_checked(static, fault):
    graph = Workflow[str, Order]()
    graph.add_edge(START, graph.add_node("order", takes(Order), static=static), into="item")
    graph.add_edge("order", END)
    (problem,) = problems(graph)
    assert problem.node == "order"
    assert fault in problem.message


def test_a_parameter_that_no_edge_fills_is_refused():
    async def answer(question: str, docs: list[str], ctx) -> str: ...

    found = problems(line(shout, answer, into="question"))
    assert [problem.remedy for problem in found] == [
        "annotate it as Context",
        "add an edge with into='docs', or give it a default",
    ]


def fan_in(join, **options):
    graph = Graph[str, str]()
    graph.add_edge(graph.add_node("join", join, **options), END)
    for name in "ab":
        graph.add_edge(graph.add_node(name, shout), "join")
    return graph


@pytest.mark.parametrize("mode", ["auto", "pregel"])
def test_values_that_are_sure_to_meet_need_a_way_to_merge(mode):
    graph = fan_in(shout)
    graph.add_edge(START, "a")
    graph.add_edge(START, "b")
    (problem,) = problems(graph, mode=mode)
    assert "'a' and 'b' meet at 'join'" in problem.message


async def test_arms_of_which_one_is_taken_need_no_merge():
    graph = fan_in(shout)
    graph.add_branch(START, lambda text: text, ["a", "b"])
    assert await graph.compile().invoke("b") == "B"


async def test_typed_dicts_may_each_bring_a_part():
    class A(TypedDict):
        a: int

    class Both(A):
        b: str

    async def a(_) -> A:
        return {"a": 1}

    graph = Graph[dict, Both]()
    graph.add_edge(START, graph.add_node("a", a))
    graph.add_edge("a", END)
    graph.add_edge(START, END)
    assert await graph.compile().invoke({"b": "x"}) == {"a": 1, "b": "x"}
    with pytest.raises(MappingError, match="'b' is int"):
        await graph.compile().invoke({"b": 2})


async def test_a_literal_is_checked_against_the_targets_and_can_stand_for_them():
    def route(text: str) -> Literal["a", "b"]:
        return "a"

    graph = fan_in(shout)
    graph.add_branch(START, route)
    assert await graph.compile().invoke("x") == "X"
    graph.add_branch(START, route, ["a"])
    assert "may choose 'b'" in problems(graph)[0].message


async def test_a_hook_needs_a_state_of_its_type():
    def hook(text: str, order: Order) -> str:
        return order.item

    for state in (None, dict):
        assert "takes Order, but the graph has" in problems(Chain(state=state).then(shout, pre=hook))[0].message
    inner = Chain().then(shout, pre=hook)
    assert await Chain(state=functools.partial(Order, "tea")).then(inner).compile().invoke("") == "TEA"


def test_a_stream_has_the_type_of_its_chunks():
    async def numbers(_: str, ctx: Context) -> AsyncIterator[int]:
        yield 1

    assert "expected str, got int" in problems(line(numbers, shout))[0].message


@pytest.mark.parametrize(
    ("declare", "fault"),
    [
        (lambda g: g.add_edge("n0", END), "declared twice"),
        (lambda g: g.add_edge(END, "n0"), "nothing leaves END"),
        (lambda g: g.add_node(START, shout), "already taken"),
        (lambda g: g.add_node("n", 3), "cannot be run"),
        (lambda g: g.add_node("n", g), "contains itself"),
        (lambda g: g.add_node("n", shout, inlined=True), "did you mean 'inline'"),
        (lambda g: g.add_edge("n0", END, take="a", fields={"a": "b"}), "do not go together"),
        (lambda g: g.add_branch("n0", len, []), "no targets"),
        (lambda g: g.compile(mode="pergel"), "did you mean 'pregel'"),
        (lambda g: g.compile(mode="dag", max_steps=3), "no steps"),
        (lambda g: g.compile(store="runs.db"), "SQLiteStore"),
        (lambda g: Graph(state=Order("tea")), "pass its class"),
    ],
)
def test_a_slip_is_named(declare, fault):
    graph = line(shout)
    with pytest.raises(CompileError, match=fault):
        declare(graph)
        graph.compile()


async def test_nesting_past_the_limit_is_refused():
    app = line(shout).compile()
    for _ in range(63):
        app = line(app).compile()
    assert await app.invoke("a") == await app.stream("a").join() == "A"
    assert "more than 64 deep" in problems(line(app))[0].message


async def test_a_compiled_graph_is_not_changed_by_its_builder():
    graph = line(shout)
    app = graph.compile()
    graph.add_edge("n0", graph.add_node("later", lambda _: 1 / 0))
    assert await app.invoke("a") == "A"


def first(lines: Iterator[str]) -> str:
    return next(lines)


@pytest.mark.parametrize(
    ("declare", "remedy"),
    [
        (lambda: Graph(Order), r"Graph\[In, Out\]"),
        (lambda: Graph().add_edge(["a", "b"], END), "one node's name or handle"),
        (lambda: Graph().add_edge(START, count), "one node's name or handle"),
        (lambda: Chain().then(count).compile(store="runs.db"), r"SQLiteStore\(path\)"),
        (lambda: Chain[str, str]().then(first).compile(), "annotate the parameter as AsyncIterator"),
    ],
)
def test_a_habit_from_elsewhere_gets_its_remedy(declare, remedy):
    with pytest.raises(CompileError, match=remedy):
        declare()


def test_a_problem_of_a_whole_typed_graph_has_the_line_that_made_it():
    graph, line = Graph[str, str](), inspect.currentframe().f_lineno
    assert [problem.line for problem in problems(graph)] == [f"{__file__}:{line}"]


def test_a_chain_with_the_wrong_output_is_blamed_on_its_last_step():
    chain = Chain[str, str]().then(shout)
    chain, line = chain.then(count), inspect.currentframe().f_lineno
    assert [problem.line for problem in problems(chain)] == [f"{__file__}:{line}"]


async def one_more(order: Order) -> dict[str, int]:
    return {"count": order.count + 1}


@pytest.mark.parametrize(
    ("chain", "remedy"),
    [
        (Chain[Order, Order]().then(one_more), "update=True"),
        (Chain().then(ScriptedModel([])).then(shout), "lambda value: value.text"),
        (Chain().then(shout).then(Prompt("Sum up {topic}")), "lambda value: {'topic': value}"),
    ],
)
def test_the_usual_mismatches_have_remedies_of_their_own(chain, remedy):
    (problem,) = problems(chain)
    assert remedy in problem.remedy


async def test_the_text_of_a_reply_can_be_taken_as_the_remedy_says():
    graph = Graph[str, str]()
    graph.add_node("model", ScriptedModel(lambda messages: "Three days."))
    graph.add_edge(START, "model")
    graph.add_edge("model", END, take="text")
    assert await graph.compile().invoke("When?") == await graph.compile().collect(["When?"]) == "Three days."


def test_a_builder_that_is_called_says_to_compile_it():
    with pytest.raises(AttributeError, match=r"compile\(\)\.invoke"):
        Chain().then(shout).invoke("a")


def test_a_class_is_no_store():
    (problem,) = problems(Chain().then(shout), store=MemoryStore)
    assert "a class" in problem.message
