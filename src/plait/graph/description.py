"""A compiled graph as plain, read-only data: for pictures, the inspector and `Callback.on_compile`.

It holds names and types only. No function, static value or other object of the user's is reachable from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from plait.annotations import show_type
from plait.graph.definition import FieldPath
from plait.graph.plan import Branch, Plan, PlanNode
from plait.schedule import SINK, SOURCE


@dataclass(frozen=True)
class NodeDescription:
    """One node. Types are text, as they are written, and that of a stream is the type of its chunks."""

    name: str
    kind: str
    """`"function"`, `"passthrough"`, `"graph"`, or a component's own, such as `"model"`."""
    input_type: str
    """For a function whose parameters are filled by name, those, as in `{question: str, docs: list[Document]}`."""
    output_type: str
    takes_stream: bool
    gives_stream: bool
    private: bool
    interrupt_before: bool
    interrupt_after: bool
    static: tuple[FieldPath, ...]
    """The fields of its input that are fixed."""
    graph: Description | None
    """The nested graph."""


@dataclass(frozen=True)
class EdgeDescription:
    """One way from a node, or `START`, to a node, or `END`. An edge with `fields=` is one of these for each field."""

    source: str
    target: str
    take: FieldPath | None
    into: FieldPath | None
    via: str | None
    """The name of the function that converts the value."""
    data: bool
    control: bool
    conditional: bool
    """Whether it is an arm of a branch."""


@dataclass(frozen=True)
class BranchDescription:
    source: str
    condition: str
    """The name of the function that chooses."""
    targets: tuple[tuple[str, str], ...]
    """Each thing that it may return, as text, with the node that this stands for."""


@dataclass(frozen=True)
class Description:
    """What `Runnable.describe()` returns. `START` and `END` stand in its edges, and are not among its nodes."""

    name: str
    mode: str
    input_type: str
    output_type: str
    state_type: str | None
    nodes: tuple[NodeDescription, ...]
    edges: tuple[EdgeDescription, ...]
    branches: tuple[BranchDescription, ...]

    def to_dict(self) -> dict[str, Any]:
        """The same as JSON data: a dict for each description, with the names of its fields, and lists for tuples."""
        return {name: _plain(value) for name, value in vars(self).items()}


def describe(plan: Plan) -> Description:
    return _describe(plan, {})


def _describe(plan: Plan, known: dict[Plan, Description]) -> Description:
    """`known` lets a graph that is nested in many places be described once."""
    for nested in plan.nested:
        if nested not in known:
            known[nested] = _describe(nested, known)
    return Description(
        name=plan.name,
        mode=plan.mode,
        input_type=show_type(plan.nodes[SOURCE].output_type),
        output_type=show_type(plan.nodes[SINK].input_type),
        state_type=show_type(plan.state_type) if plan.state else None,
        nodes=tuple(_node(plan, node, known) for node in plan.nodes[2:]),
        edges=tuple(_edge(plan, link) for links in plan.topology.outgoing for link in links),
        branches=tuple(_branch(plan, node, branch) for node in plan.nodes for branch in node.branches),
    )


def _node(plan: Plan, node: PlanNode, known: Mapping[Plan, Description]) -> NodeDescription:
    form = node.table[True][True]
    is_own = node.kind != "passthrough"  # a passthrough streams only if its neighbours do
    if node.parameters is None:
        input_type = show_type(node.input_type)
    else:
        input_type = f"{{{', '.join(f'{name}: {show_type(each.type)}' for name, each in node.parameters.items())}}}"
    return NodeDescription(
        name=node.name,
        kind=node.kind,
        input_type=input_type,
        output_type=show_type(node.output_type),
        takes_stream=is_own and Plan._takes_stream(node),
        gives_stream=is_own and (node.post or form).gives_stream,
        private=node.spec.private,
        interrupt_before=node.index in plan.before,
        interrupt_after=node.index in plan.after,
        static=tuple(node.static),
        graph=known[node.graph] if node.graph else None,
    )


def _edge(plan: Plan, link: int) -> EdgeDescription:
    edge = plan.edges[link]
    via = _name(edge.via) if edge.via else None
    return EdgeDescription(
        edge.source, edge.target, edge.take, edge.into, via, edge.data, edge.control, edge.conditional
    )


def _branch(plan: Plan, source: PlanNode, branch: Branch) -> BranchDescription:
    targets = tuple((str(choice), plan.nodes[index].name) for choice, index in branch.targets.items())
    return BranchDescription(source.name, _name(branch.condition.fn), targets)


def _name(fn: object) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Description | NodeDescription | EdgeDescription | BranchDescription):
        return {name: _plain(each) for name, each in vars(value).items()}
    return value
