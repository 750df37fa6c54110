"""`Graph` and `Workflow`: nodes, edges and branches, declared one by one."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from plait.annotations import read_signature
from plait.builders.base import Builder, NodeOptions, NodeRef, SameTypes
from plait.graph.compiler import literals
from plait.graph.definition import (
    BranchSpec,
    Definition,
    EdgeSpec,
    FieldPath,
    Node,
    declaring_line,
    field_path,
    name_of,
)
from plait.runtime import Runnable

if TYPE_CHECKING:
    from plait.builders.base import Made, Takes

    Field = str | FieldPath

    class _Mapped(TypedDict, total=False):
        take: Field | None
        into: Field | None
        fields: Mapping[str, Field] | None
        via: Callable[..., Any] | None
        data: bool
        control: bool


class Graph[I = Any, O = Any](Builder[I, O]):
    """A graph from inputs of type `I` to outputs of type `O`, which may branch, run in parallel and loop."""

    _branches_carry_data = True

    @overload
    def add_node[A, B](self, name: str, node: Runnable[A, B], **options: Unpack[SameTypes]) -> Node[A, B]: ...
    @overload
    def add_node[A, B](
        self, name: str, node: Takes[AsyncIterator[A], Made[B]], **options: Unpack[SameTypes]
    ) -> Node[A, B]: ...
    @overload
    def add_node[A, B](self, name: str, node: Takes[A, Made[B]], **options: Unpack[SameTypes]) -> Node[A, B]: ...
    @overload
    def add_node[B](self, name: str, node: Callable[..., Made[B]], **options: Unpack[SameTypes]) -> Node[Any, B]: ...
    @overload
    def add_node[A, B](self, name: str, node: Takes[A, B], **options: Unpack[SameTypes]) -> Node[A, B]: ...
    @overload
    def add_node(self, name: str, node: object, **options: Unpack[NodeOptions]) -> Node[Any, Any]: ...
    def add_node(self, name: str, node: object, **options: Any) -> Node[Any, Any]:
        """Add a function, a generator, a component, a graph, or an object with any of the four call methods.

        Its annotations give its types, and say whether it takes and gives a value or an `AsyncIterator`. The options
        are those of `NodeOptions`.
        """
        if node is None:
            self._refuse(name, f"the node {name!r} is None", "pass a function, without calling it", declaring_line())
        return self._add(name, node, options, declaring_line())

    def add_passthrough(self, name: str, **options: Unpack[NodeOptions]) -> Node[Any, Any]:
        """Add a node that passes on what it gets, as a place for edges to meet or part."""
        return self._add(name, None, options, declaring_line())

    @overload
    def add_edge[A](self, source: Node[Any, A], target: Node[A, Any]) -> None: ...
    @overload
    def add_edge(self, source: str, target: NodeRef, **how: Unpack[_Mapped]) -> None: ...
    @overload
    def add_edge(self, source: NodeRef, target: str, **how: Unpack[_Mapped]) -> None: ...
    @overload
    def add_edge(
        self,
        source: NodeRef,
        target: NodeRef,
        *,
        into: Field,
        take: Field | None = ...,
        via: Callable[..., Any] | None = ...,
        control: bool = ...,
    ) -> None: ...
    @overload
    def add_edge(
        self,
        source: NodeRef,
        target: NodeRef,
        *,
        take: Field,
        via: Callable[..., Any] | None = ...,
        control: bool = ...,
    ) -> None: ...
    @overload
    def add_edge(self, source: NodeRef, target: NodeRef, *, via: Callable[..., Any], control: bool = ...) -> None: ...
    @overload
    def add_edge(
        self, source: NodeRef, target: NodeRef, *, fields: Mapping[str, Field], control: bool = ...
    ) -> None: ...
    @overload
    def add_edge(self, source: NodeRef, target: NodeRef, *, data: bool) -> None: ...
    @overload
    def add_edge(self, source: NodeRef, target: NodeRef, *, control: bool) -> None: ...
    def add_edge(
        self,
        source: NodeRef,
        target: NodeRef,
        *,
        take: Field | None = None,
        into: Field | None = None,
        fields: Mapping[str, Field] | None = None,
        via: Callable[..., Any] | None = None,
        data: bool = True,
        control: bool = True,
    ) -> None:
        """Send the output of `source` to `target`.

        `take="a.b"` sends one field of it, `via=fn` converts it, and `into="x"` makes it one field of the target's
        input, in that order. `fields={"x": "a.b"}` is short for several such edges. With `data=False` the edge only
        orders the two nodes, and with `control=False` it brings data without being a reason for the target to run.
        """
        source, target, line = name_of(source), name_of(target), declaring_line()
        if not isinstance(source, str) or not isinstance(target, str):
            what = type(target if isinstance(source, str) else source).__name__
            self._refuse("", f"an edge cannot have a {what} as an end", "pass one node's name or handle for each", line)
        edges = self._definition.edges
        if take is None and into is None and fields is None and via is None:
            edges.append(EdgeSpec(source, target, line, None, None, None, data, control))
        elif not data or (fields is not None and (take or into or via or not fields)):
            edge = EdgeSpec(source, target, line)
            remedy = "use either data=False, or fields= with at least one field, or any of take=, via= and into="
            self._refuse(target, f"the options of {edge} do not go together", remedy, line)
        else:
            for to, of in fields.items() if fields else [(into, take)]:
                paths = field_path(of) if of else None, field_path(to) if to else None
                edges.append(EdgeSpec(source, target, line, *paths, via, True, control))

    def add_branch(
        self,
        source: NodeRef,
        condition: Callable[..., Any],
        targets: Iterable[NodeRef] | Mapping[Any, NodeRef] | None = None,
    ) -> None:
        """Let `condition` choose where the output of `source` goes: to one target, or to a list of any number.

        It takes the output, or its stream, and gets no thread of its own. `targets` lists all that it may choose, or
        maps its results to nodes. They may be left out if it is annotated to return a `Literal`.
        """
        source, line = name_of(source), declaring_line()
        if targets is None:
            targets = list(literals(read_signature(condition).returns))
        if not isinstance(targets, Mapping):
            targets = {name_of(each): each for each in ([targets] if isinstance(targets, str) else targets)}
        names = {name_of(key): name_of(node) for key, node in targets.items()}
        self._definition.branches.append(BranchSpec(source, condition, names, line))
        for target in dict.fromkeys(names.values()):
            edge = EdgeSpec(source, target, line, data=self._branches_carry_data, conditional=True)
            self._definition.edges.append(edge)


class Workflow[I = Any, O = Any](Graph[I, O]):
    """A graph with no loop that keeps control apart from data: its branches only choose, and edges bring the data."""

    _branches_carry_data = False

    def _define(self) -> Definition:
        self._definition.mode = "dag"
        return super()._define()
