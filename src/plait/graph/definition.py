"""A graph as its author declared it: what the builders write and the compiler reads. Nothing is checked here."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Generic, NamedTuple, TypeVar

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)

START: Final = "__start__"
"""The source of the edges that carry a graph's input."""
END: Final = "__end__"
"""The target of the edges that carry a graph's output."""

Line = tuple[str, int]
FieldPath = tuple[str, ...]


class Node(Generic[In, Out]):  # noqa: UP046  (no member uses them, so their variance cannot be inferred)
    """A node's name with its types, so that a type checker can check an edge. `add_node` returns one."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Node({self.name!r})"


class NodeSpec:
    """The options are described at `Graph.add_node`. A passthrough has the body None."""

    inline = False
    update = False
    private = False
    live = False
    queue: str | None = None
    merge: Callable[..., Any] | None = None
    pre: Callable[..., Any] | None = None
    post: Callable[..., Any] | None = None
    static: Mapping[str, Any] | None = None
    middleware: Sequence[Any] = ()

    def __init__(self, name: str, body: object, line: Line) -> None:
        self.name = name
        self.body = body
        self.line = line


class EdgeSpec(NamedTuple):
    """One value's way from a node to another. An edge with `fields`, and a branch, are declared as several."""

    source: str
    target: str
    line: Line
    take: FieldPath | None = None
    into: FieldPath | None = None
    via: Callable[..., Any] | None = None
    data: bool = True
    control: bool = True
    conditional: bool = False

    def __str__(self) -> str:
        return f"the edge from {show_name(self.source)} to {show_name(self.target)}"


class BranchSpec(NamedTuple):
    source: str
    condition: Callable[..., Any]
    targets: Mapping[Any, str]
    """For each thing that the condition may return, the node that it stands for."""
    line: Line


class Definition:
    def __init__(self, name: str, state: Callable[[], Any] | None, line: Line) -> None:
        self.name = name
        self.state = state
        self.line = line
        self.input_type: Any = Any
        self.output_type: Any = Any
        self.mode: Any = "auto"
        self.nodes: list[NodeSpec] = []
        self.edges: list[EdgeSpec] = []
        self.branches: list[BranchSpec] = []


def declaring_line() -> Line:
    """The line that called the function which calls this one."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "typing":  # `Graph[In, Out]()` calls through it
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def name_of(node: str | Node[Any, Any]) -> str:
    return node.name if isinstance(node, Node) else node


def field_path(path: str | FieldPath) -> FieldPath:
    """`"a.b"` as `("a", "b")`. A tuple is how a key with a dot in it is written."""
    return tuple(path.split(".")) if isinstance(path, str) else path


def show_name(name: str) -> str:
    return "START" if name == START else "END" if name == END else repr(name)
