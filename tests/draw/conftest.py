from collections.abc import AsyncIterator

import pytest

from plait import END, START, Chain, Graph


async def same(text: str) -> str:
    return text


async def spell(text: str) -> AsyncIterator[str]:
    yield text


@pytest.fixture
def nested():
    """A graph that branches to a node of each name, and then to a nested graph, which has them all again in a row."""

    def build(names):
        inner = Chain[str, str]()
        graph = Graph[str, str]()
        graph.add_node("first", spell)
        graph.add_edge(START, "first")
        for name in names:
            inner.then(same, name=name)
            graph.add_node(name, same)
            graph.add_edge(name, f"in {names[0]}")
        graph.add_branch("first", lambda text: text, {f"to {name}": name for name in names})
        graph.add_node(f"in {names[0]}", inner)
        graph.add_edge(f"in {names[0]}", END)
        return graph.compile()

    return build
