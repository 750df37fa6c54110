import dataclasses
import json
from collections.abc import AsyncIterator

import pytest

from plait import END, START, Callback, Chain, Graph, Workflow
from plait.testing import ScriptedModel


@dataclasses.dataclass
class Order:
    item: str
    count: int


async def find(item: str) -> list[str]:
    return [item]


async def answer(item: str, found: list[str], key: str) -> AsyncIterator[str]:
    yield item


async def shout(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk.upper()


def is_long(text: str) -> bool:
    return len(text) > 3


def shop():
    graph = Graph[Order, str]("shop", state=dict)
    graph.add_node("find", find, private=True)
    graph.add_node("answer", answer, static={"key": "s3cret"})
    graph.add_node("loud", Chain[str, str]("inner").then(shout))
    graph.add_edge(START, "find", take="item")
    graph.add_edge(START, "answer", fields={"item": "item"})
    graph.add_edge("find", "answer", into="found", via=sorted)
    graph.add_branch("answer", is_long, {True: "loud", False: END})
    graph.add_edge("loud", END)
    return graph


def test_a_graph_and_its_nodes_are_described_with_their_types():
    graph = shop().compile(interrupt_before=["loud"]).describe()
    assert (graph.name, graph.mode, graph.input_type, graph.output_type) == ("shop", "auto", "Order", "str")
    assert graph.state_type == "dict"
    assert [(n.name, n.kind, n.input_type, n.output_type, n.takes_stream, n.gives_stream) for n in graph.nodes] == [
        ("find", "function", "str", "list[str]", False, False),
        ("answer", "function", "{item: str, found: list[str], key: str}", "str", False, True),
        ("loud", "graph", "str", "str", True, True),
    ]
    assert [node.private for node in graph.nodes] == [True, False, False]
    assert [node.interrupt_before for node in graph.nodes] == [False, False, True]
    assert [node.name for node in graph.nodes[2].graph.nodes] == ["shout"]


def test_edges_keep_their_mappings_and_branches_their_choices():
    graph = shop().compile().describe()
    assert {(e.source, e.target, e.take, e.into, e.via, e.conditional) for e in graph.edges} == {
        (START, "find", ("item",), None, None, False),
        (START, "answer", ("item",), ("item",), None, False),
        ("find", "answer", None, ("found",), "sorted", False),
        ("answer", "loud", None, None, None, True),
        ("answer", END, None, None, None, True),
        ("loud", END, None, None, None, False),
    }
    (branch,) = graph.branches
    assert (branch.source, branch.condition) == ("answer", "is_long")
    assert branch.targets == (("True", "loud"), ("False", END))


def test_control_is_told_from_data():
    flow = Workflow[str, list[str]]()
    flow.add_node("first", find)
    flow.add_node("second", find)
    flow.add_edge(START, "first")
    flow.add_edge("first", "second", data=False)
    flow.add_edge(START, "second", control=False)
    flow.add_edge("second", END)
    into_second = {e.source: (e.data, e.control) for e in flow.compile().describe().edges if e.target == "second"}
    assert into_second == {"first": (False, True), START: (True, False)}


def test_it_is_json_data_without_the_static_values():
    data = shop().compile().describe().to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data["nodes"][1]["static"] == [["key"]]
    assert data["nodes"][2]["graph"]["name"] == "inner"
    assert "s3cret" not in json.dumps(data)


def test_it_cannot_be_changed():
    graph = shop().compile().describe()
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes[0].name = "other"
    assert hash(graph) == hash(shop().compile().describe())


def test_a_component_is_a_graph_of_one_node():
    (node,) = ScriptedModel(["hi"]).describe().nodes
    assert (node.kind, node.output_type, node.gives_stream) == ("model", "Message", True)


def test_a_graph_nested_in_many_places_is_described_once():
    app = Chain[str, str]().then(shout).compile()
    for _ in range(40):
        app = Chain[str, str]().then(app, name="a").then(app, name="b").compile()
    first, second = app.describe().nodes
    assert first.graph is second.graph


def test_compile_callbacks_receive_it():
    seen = []

    class Collector(Callback):
        def on_compile(self, graph):
            seen.append(graph)

    app = shop().compile(callbacks=[Collector()])
    assert seen == [app.describe()]
