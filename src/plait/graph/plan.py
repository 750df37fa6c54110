"""A compiled graph: all that a run needs, decided beforehand. Any number of runs share one, and none changes it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from plait.annotations import builder
from plait.graph.definition import EdgeSpec, FieldPath, NodeSpec
from plait.graph.forms import Form, GraphForm, Table
from plait.schedule import SINK, SOURCE, Schedule, Topology
from plait.schedule.walks import reach

MAX_DEPTH = 64
"""How deep graphs may be nested, or call each other."""

WHOLE = -1
"""The number of the graph as a whole, beside those of its nodes."""

Check = Callable[[Any], str | None]
"""Says what a value is, if it does not fit."""


class Expectation(NamedTuple):
    """A type that could not be proved when compiling, and is checked as each value or chunk passes."""

    type: Any
    value: Check
    chunk: Check | None


class Wire(NamedTuple):
    """What happens to a value on a link, in this order. A link that passes its value as it is has no wire."""

    edge: EdgeSpec
    take: Callable[[Any], Any] | None = None
    via_expects: Expectation | None = None
    via: Form | None = None
    expects: Expectation | None = None
    into: FieldPath | None = None
    data: bool = True


class Branch(NamedTuple):
    condition: Form
    expects: Expectation | None
    targets: Mapping[Any, int]


class PlanNode:
    """One node. Most use few of its features, so their defaults stand here and cost a compile nothing."""

    kind = "function"
    input_type: Any = Any
    output_type: Any = Any
    form: Form | None = None
    """Its form, if it has just one."""
    graph: Plan | None = None
    """The nested graph."""
    pre: Form | None = None
    post: Form | None = None
    merge: Form | None = None
    branches: Sequence[Branch] = ()
    static: Mapping[FieldPath, Any] = {}
    parameters: Mapping[str, Any] | None = None
    """The parameters, if the fields of its input fill them by name."""
    direct = True
    """Whether the value on any one link is its input as it stands."""
    brisk: tuple[Form | None, Form | None] = (None, None)
    """Its form for values, unless that involves a stream: under a caller that joins, and under one that streams."""
    simple: Callable[[Any], Any] | None = None
    """Its function, if running the node is nothing but calling that with a value."""
    threaded = False
    """Whether it is a brisk `def` whose whole visit can be made in a thread."""
    next: tuple[PlanNode | None, PlanNode | None] = (None, None)
    """Like `brisk`, the brisk node that alone gets this one's output, as its input, if the branches choose `onward`."""
    onward: Sequence[int] = ()
    steps = 0
    """How many steps begin on the way to `next`."""
    mapped: Form | None = None
    """The form of the method of its own that it last gave to `ctx.map`."""
    chooses_at_once = False
    """Whether its branches are one condition, a `def` of a value."""

    def __init__(self, index: int, spec: NodeSpec, table: Table) -> None:
        self.index = index
        self.name = spec.name
        self.spec = spec
        self.table = table

    @cached_property
    def build(self) -> Callable[[dict[FieldPath, Any]], Any]:
        """Makes its input out of fields."""
        has_any_keys = self.form and self.form.by_name and self.form.signature.var_keyword
        return builder(dict if has_any_keys else self.input_type)

    @property
    def has_plain_form(self) -> bool:
        """Whether its output is one value by nature, even when it is streamed."""
        return not (self.post or self.table[False][False]).gives_stream and self.kind != "passthrough"


class Plan:
    def __init__(self, name: str, nodes: list[PlanNode], topology: Topology, schedule: Schedule) -> None:
        self.name = name
        self.nodes = nodes
        """START and END come first."""
        self.topology = topology
        self.schedule = schedule
        self.mode = "auto"
        self.edges: Sequence[EdgeSpec] = ()
        """For each link, how it was declared."""
        self.wires: Mapping[int, Wire] = {}
        self.expects: Expectation | None = None
        """What the caller's input must be."""
        self.state: Callable[[], Any] | None = None
        self.state_type: Any = Any
        self.max_steps: int | None = None
        self.before: Collection[int] = ()
        self.after: Collection[int] = ()
        self.middleware: Any = None
        """As it was given to `compile`."""
        self.wiring: Any = None
        """The runtime's chains of that middleware."""
        self.bare = False
        """Whether this is no user's graph, but a component that is called by itself."""

    @property
    def input_type(self) -> Any:
        return self.nodes[SOURCE].output_type

    @property
    def output_type(self) -> Any:
        return self.nodes[SINK].input_type

    @cached_property
    def named(self) -> dict[str, PlanNode]:
        return {node.name: node for node in self.nodes[2:]}

    @cached_property
    def nested(self) -> list[Plan]:
        return list(dict.fromkeys(node.graph for node in self.nodes if node.graph))

    @cached_property
    def depth(self) -> int:
        return 1 + max((plan.depth for plan in self.nested), default=0)

    @cached_property
    def marked(self) -> bool:
        """Whether it has `interrupt_before` or `interrupt_after` marks, at any depth."""
        return bool(self.before or self.after) or any(plan.marked for plan in self.nested)

    @cached_property
    def has_middleware(self) -> bool:
        own = self.middleware or any(node.spec.middleware for node in self.nodes)
        return bool(own) or any(plan.has_middleware for plan in self.nested)

    @cached_property
    def has_secrets(self) -> bool:
        return any(node.spec.private for node in self.nodes) or any(plan.has_secrets for plan in self.nested)

    @cached_property
    def secrets(self) -> Callable[[bool, bool], tuple[Collection[int], Collection[int]]]:
        """The nodes whose input, and those whose output, is private, given whether the graph's own are."""
        return cache(partial(_secrets, self))

    @cached_property
    def as_node(self) -> PlanNode:
        """Stands for the graph as a whole, when it is called."""
        node = PlanNode(WHOLE, NodeSpec(self.name, None, ("", 0)), self.table)
        node.kind, node.input_type, node.output_type = "graph", self.input_type, self.output_type
        return node

    @cached_property
    def table(self) -> Table:
        """Its forms as a node of another graph."""
        firsts = self._beyond_passthroughs(SOURCE, self.targets)
        lasts = self._beyond_passthroughs(SINK, self.sources)
        passes = self.nodes[SINK] in firsts
        takes = passes or any(map(self._takes_stream, firsts))
        takes = takes or any(branch.condition.takes_stream for branch in self.nodes[SOURCE].branches)

        def form(streamed_in: bool, streamed_out: bool) -> Form:
            gives = any(row[streamed_out].gives_stream for node in lasts if node.index > SINK for row in node.table)
            gives = gives or any(node.post and node.post.gives_stream for node in lasts)
            live = streamed_out and any(node.spec.live for node in self.nodes)
            return GraphForm(streamed_in and takes, gives or live or (streamed_in and passes))

        return (form(False, False), form(False, True)), (form(True, False), form(True, True))

    @cached_property
    def live(self) -> Collection[int]:
        """The nodes whose chunks can reach a caller that streams, while they are still being made."""

        def feeders(index: int) -> Iterable[int]:
            return self.sources(index) if index == SINK or self._takes_stream(self.nodes[index]) else ()

        return reach([SINK, *(node.index for node in self.nodes if node.spec.live)], feeders)

    def sources(self, node: int) -> Iterator[int]:
        """The nodes that send data to this one."""
        return (link.source for i in self.topology.incoming[node] if (link := self.topology.links[i]).data)

    def targets(self, node: int) -> Iterator[int]:
        return (link.target for i in self.topology.outgoing[node] if (link := self.topology.links[i]).data)

    def _beyond_passthroughs(self, start: int, step: Callable[[int], Iterable[int]]) -> list[PlanNode]:
        found = reach(step(start), lambda index: step(index) if self.nodes[index].kind == "passthrough" else ())
        return [self.nodes[index] for index in found if self.nodes[index].kind != "passthrough"]

    @staticmethod
    def _takes_stream(node: PlanNode) -> bool:
        form = node.pre or node.table[True][True]
        return form.takes_stream or any(each.streams for each in form.signature.parameters)


def _secrets(plan: Plan, hides_input: bool, hides_output: bool) -> tuple[Collection[int], Collection[int]]:
    if hides_input and hides_output:
        return range(WHOLE, len(plan.nodes)), range(WHOLE, len(plan.nodes))

    def is_private(node: PlanNode, side: int) -> bool:
        return node.spec.private or bool(node.graph and WHOLE in node.graph.secrets(False, False)[side])

    def carries(index: int) -> bool:
        return plan.nodes[index].kind == "passthrough" or plan.nodes[index].spec.update

    def same_value(index: int) -> list[int]:
        return [*filter(carries, plan.targets(index)), *(plan.sources(index) if carries(index) else ())]

    ins = {node.index for node in plan.nodes if is_private(node, 0)} | ({SINK} if hides_output else set())
    outs = {node.index for node in plan.nodes if is_private(node, 1)} | ({SOURCE} if hides_input else set())
    outs = set(reach(outs.union(*map(plan.sources, ins)), same_value))
    ins = ins.union(*map(plan.targets, outs))
    return ins | ({WHOLE} if SOURCE in outs else set()), outs | ({WHOLE} if SINK in ins else set())
