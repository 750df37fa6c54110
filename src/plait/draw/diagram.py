"""What a picture of a graph shows, in any format: boxes, arrows, and a frame around each nested graph."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal, NamedTuple

from plait.draw.text import one_line
from plait.errors import UsageError
from plait.graph.definition import END, START, FieldPath
from plait.graph.description import Description, EdgeDescription, NodeDescription
from plait.runtime import Runnable

Drawable = Runnable[Any, Any] | Description
Role = Literal["terminal", "function", "component", "graph"]

MAX_BOXES = 50_000
COLOURS: dict[Role, tuple[str, str]] = {
    "terminal": ("#e9ecef", "#868e96"),
    "function": ("#e7f0ff", "#4c6ef5"),
    "component": ("#e6fcf5", "#0ca678"),
    "graph": ("#faf8ff", "#9775fa"),
}
"""The fill and the outline."""
INK = "#212529"
_WIDTH = 80


class Box(NamedTuple):
    """Its `id` is made here, so no name of the user's is ever syntax."""

    id: str
    role: Role
    name: str
    note: str
    inside: Diagram | None = None

    @property
    def entry(self) -> Box:
        return self.inside.boxes[0] if self.inside else self

    @property
    def exit(self) -> Box:
        return self.inside.boxes[-1] if self.inside else self


class Arrow(NamedTuple):
    source: Box
    target: Box
    lines: Sequence[str]
    conditional: bool


class Diagram(NamedTuple):
    boxes: list[Box]
    """START is first, and END last."""
    arrows: list[Arrow]


def diagram(graph: Drawable, depth: int | None) -> Diagram:
    """Nested graphs are opened `depth` levels down, or all the way."""
    if not isinstance(graph, Runnable | Description):
        raise UsageError(f"only a compiled graph can be drawn, not {type(graph).__name__}; call compile() first")
    if depth is not None and depth < 0:
        raise UsageError(f"depth must be 0 or more, not {depth}")
    return _diagram(graph if isinstance(graph, Description) else graph.describe(), depth, _ids())


def _ids() -> Iterator[str]:
    for number in count():
        if number == MAX_BOXES:
            raise UsageError(f"a picture holds at most {MAX_BOXES:,} nodes; pass a depth, to leave nested graphs shut")
        yield f"n{number}"


def _diagram(graph: Description, depth: int | None, ids: Iterator[str]) -> Diagram:
    boxes = {START: Box(next(ids), "terminal", "START", one_line(graph.input_type, _WIDTH))}
    boxes |= {node.name: _box(node, depth, ids) for node in graph.nodes}
    boxes[END] = Box(next(ids), "terminal", "END", one_line(graph.output_type, _WIDTH))
    return Diagram([*boxes.values()], [*_arrows(graph, boxes)])


def _box(node: NodeDescription, depth: int | None, ids: Iterator[str]) -> Box:
    role: Role = "graph" if node.graph else "function" if node.kind in ("function", "passthrough") else "component"
    facts = {
        node.kind: node.kind not in ("function", node.name, "graph" if depth != 0 else ""),
        "streams": node.gives_stream,
        "private": node.private,
        "pause before": node.interrupt_before,
        "pause after": node.interrupt_after,
    }
    note = ", ".join(fact for fact, holds in facts.items() if holds)
    box = Box(next(ids), role, one_line(node.name, _WIDTH), one_line(note, _WIDTH))
    return box._replace(inside=_diagram(node.graph, depth and depth - 1, ids)) if node.graph and depth != 0 else box


def _arrows(graph: Description, boxes: dict[str, Box]) -> Iterator[Arrow]:
    """Edges that differ only in their fields share an arrow."""
    choices: dict[tuple[str, str], list[str]] = {}
    for branch in graph.branches:
        for choice, name in branch.targets:
            choices.setdefault((branch.source, name), []).extend([] if choice == name else [choice])
    labels: dict[tuple[str, str, bool], list[str]] = {}
    for edge in graph.edges:
        lines = choices[edge.source, edge.target] if edge.conditional else _carried(edge)
        labels.setdefault((edge.source, edge.target, edge.conditional), []).extend(lines)
    for (source, target, conditional), lines in labels.items():
        tail, head = boxes[source], boxes[target]
        if tail is head:  # no layout can lead an arrow from a frame to itself
            tail, head = tail.exit, head.entry
        yield Arrow(tail, head, [one_line(line, _WIDTH) for line in dict.fromkeys(lines)], conditional)


def _carried(edge: EdgeDescription) -> list[str]:
    """As in `docs = sorted(.found)`, for `take="found", via=sorted, into="docs"`."""
    if not edge.data:
        return ["order only"]
    value = f".{_dotted(edge.take)}" if edge.take else ""
    value = f"{edge.via}({value})" if edge.via else value
    mapping = " = ".join(filter(None, [_dotted(edge.into or ()), value]))
    return [*filter(None, [mapping, "" if edge.control else "data only"])]


def _dotted(path: FieldPath) -> str:
    return ".".join(map(str, path))
