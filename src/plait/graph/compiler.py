"""Turning a definition into a plan, or into one error that lists all its problems."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from plait.annotations import Fit, is_dict_like, show_type
from plait.errors import suggest
from plait.graph import inputs
from plait.graph.definition import END, START, BranchSpec, Definition, EdgeSpec, Line, NodeSpec, show_name
from plait.graph.nodes import NodeCompiler, state_type
from plait.graph.plan import MAX_DEPTH, Branch, Plan, PlanNode, Wire
from plait.graph.problems import Problems, expectation
from plait.graph.shortcuts import mark_shortcuts
from plait.schedule import SINK, SOURCE, Dag, Link, Mode, Pregel, Schedule, Topology
from plait.schedule.walks import reach

DEFAULT_MAX_STEPS = 1000


class Options(NamedTuple):
    mode: str | Mode | None = None
    eager: bool = True
    max_steps: int | None = None
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    middleware: Any = None
    bare: bool = False
    """The graph is one component, and has that component's types."""


def compile_plan(definition: Definition, options: Options, outer: Sequence[Definition] = ()) -> Plan:
    """`outer` are the graphs that this one is being compiled inside, innermost first."""
    return _Compiler(definition, options, outer).plan()


class _Compiler:
    def __init__(self, definition: Definition, options: Options, outer: Sequence[Definition]) -> None:
        self.definition, self.options, self.problems = definition, options, Problems()
        around = [definition, *outer]
        if definition in outer or len(outer) > MAX_DEPTH:
            self._problem(f"the graph {definition.name!r} contains itself, or nests too deep", "use a loop")
            self.problems.raise_any()
        states = [state_type(each.state) for each in around if each.state]
        self.compiler = NodeCompiler(self.problems, states, partial(compile_plan, options=Options(), outer=around))
        self.nodes = [
            self.compiler.compile(i, NodeSpec(name, None, definition.line)) for i, name in enumerate((START, END))
        ]
        self.nodes[SOURCE].kind, self.nodes[SOURCE].output_type = "start", definition.input_type
        self.nodes[SINK].kind, self.nodes[SINK].input_type = "end", definition.output_type
        self.named = {START: self.nodes[SOURCE], END: self.nodes[SINK]}
        self.links: list[Link] = []
        self.edges: list[EdgeSpec] = []
        self.wires: dict[int, Wire] = {}

    def plan(self) -> Plan:
        definition, options = self.definition, self.options
        self._add_nodes()
        if options.bare:
            self.nodes[SOURCE].output_type = self.nodes[2].input_type
            self.nodes[SINK].input_type = self.nodes[2].output_type
        inflows = self._inflows()
        for node, inflow in zip(self.nodes, inflows, strict=True):
            form = node.form
            if form and (len(inflow) != 1 or inflow[0][1].into or form.by_name or node.static or not form.required):
                inputs.choose_binding(node, inflow)
        inputs.infer_outputs(self.nodes, inflows)
        for branch in definition.branches:
            self._add_branch(branch)
        topology = self._topology(inflows)
        self._check_reach(topology)
        schedule = self._schedule(topology)
        for node in self.nodes:
            if len(topology.incoming[node.index]) + len(node.static) > 1:
                self._check_meetings(node, topology.incoming[node.index], schedule)
        plan = Plan(definition.name, self.nodes, topology, schedule)
        plan.before, plan.after = self._marks(options.before, "before"), self._marks(options.after, "after")
        self.problems.raise_any()
        mode = options.mode or definition.mode
        plan.mode = mode if isinstance(mode, str) else getattr(mode, "__name__", "custom")
        plan.edges, plan.wires, plan.expects = self.edges, self.wires, expectation(plan.input_type)
        plan.middleware, plan.bare = options.middleware, options.bare
        plan.state, plan.state_type = definition.state, state_type(definition.state) if definition.state else Any
        plan.max_steps = options.max_steps or (DEFAULT_MAX_STEPS if schedule.cyclic else None)
        mark_shortcuts(plan)
        return plan

    def _add_nodes(self) -> None:
        for spec in self.definition.nodes:
            if not isinstance(spec.name, str) or not spec.name:
                self.problems.add("", f"a node's name must be text, not {spec.name!r}", "put the name first", spec.line)
            elif spec.name in self.named:
                message = f"the name {show_name(spec.name)} is already taken"
                self.problems.add(spec.name, message, "give the node another name", spec.line)
            else:
                self.named[spec.name] = node = self.compiler.compile(len(self.nodes), spec)
                self.nodes.append(node)

    def _inflows(self) -> list[inputs.Inflow]:
        inflows: list[inputs.Inflow] = [[] for _ in self.nodes]
        for edge in self.definition.edges:
            source, target = self.named.get(edge.source), self.named.get(edge.target)
            if source is None or target is None:
                self._unknown(edge.target if source else edge.source, f"{edge}", edge.line)
            elif source.index == SINK or target.index == SOURCE:
                message = f"{edge} is impossible: nothing leaves END, and nothing enters START"
                self.problems.add(edge.source, message, "link to a node instead", edge.line)
            else:
                inflows[target.index].append((source, edge))
        return [self._distinct(inflow) if len(inflow) > 1 else inflow for inflow in inflows]

    def _distinct(self, inflow: inputs.Inflow) -> inputs.Inflow:
        """Refuse a repeated edge, and see that a branch does not send again what an edge sends."""
        sending = {source for source, edge in inflow if edge.data and not edge.conditional}
        kept: dict[tuple[Any, ...], tuple[PlanNode, EdgeSpec]] = {}
        for source, edge in inflow:
            key = source, edge.conditional, edge.data, edge.take, edge.into, edge.via and id(edge.via)
            if key in kept and not edge.conditional:
                self.problems.add(edge.target, f"{edge} is declared twice", "remove one", edge.line)
            kept[key] = source, edge._replace(data=False) if edge.conditional and source in sending else edge
        return list(kept.values())

    def _add_branch(self, branch: BranchSpec) -> None:
        source = self.named.get(branch.source)
        condition = self.compiler.callable(branch.condition, branch, "the condition")
        what = f"the branch of {show_name(branch.source)}"
        if not branch.targets:
            self.problems.add(branch.source, f"{what} has no targets", "list the nodes it may choose", branch.line)
        if source is None or condition is None:
            return
        for choice in literals(condition.output_type):
            if choice not in branch.targets:
                remedy = f"add it to the targets, or {suggest(str(choice), map(str, branch.targets))}"
                self.problems.add(source.name, f"{what} may choose {choice!r}, which is no target", remedy, branch.line)
        what, remedy = f"{what} does not take the output", "change the condition's annotation"
        expects = self.problems.expect(source.output_type, condition.input_type, source.name, what, remedy, branch.line)
        targets = {key: self.named[name].index for key, name in branch.targets.items() if name in self.named}
        source.branches = [*source.branches, Branch(condition, expects, targets)]

    def _topology(self, inflows: list[inputs.Inflow]) -> Topology:
        links, edges, nodes = self.links, self.edges, self.nodes
        outgoing: list[list[int]] = [[] for _ in nodes]
        incoming: list[range] = []
        for node, inflow in zip(nodes, inflows, strict=True):
            incoming.append(range(len(links), len(links) + len(inflow)))
            if not self._is_plain(node, inflow):
                self._wire(node, inflow)
            for source, edge in inflow:
                outgoing[source.index].append(len(links))
                wire = self.wires.get(len(links))
                data, field = (wire.data, wire.into) if wire else (True, None)
                links.append(Link(source.index, node.index, edge.conditional, edge.control, data, field))
                edges.append(edge)
        return Topology([node.name for node in nodes], links, outgoing, incoming, lambda i: inputs.required(nodes[i]))

    @staticmethod
    def _is_plain(node: PlanNode, inflow: inputs.Inflow) -> bool:
        """The common case, which needs no wire and no further check: one edge of the very type that is wanted."""
        if len(inflow) != 1 or node.merge or node.static or node.parameters or not (node.form and node.form.main):
            return not inflow
        source, edge = inflow[0]
        return source.output_type is node.input_type and edge.data and not (edge.take or edge.into or edge.via)

    def _wire(self, node: PlanNode, inflow: inputs.Inflow) -> None:
        checked = inputs.Input(node, inflow, self.problems)
        node.direct = not (node.merge or node.static or node.parameters is not None)
        for link, (source, edge) in enumerate(inflow, len(self.links)):
            if not edge.data and not edge.control:
                self.problems.add(node.name, f"{edge} carries neither data nor control", "remove it", edge.line)
            via = self.compiler.callable(edge.via, edge, "via=") if edge.via else None
            if wire := checked.wire(source, edge, via):
                self.wires[link] = wire
                node.direct = False
        checked.check_complete()

    def _check_reach(self, topology: Topology) -> None:
        links = self.links
        reached = reach([SOURCE], lambda node: [links[i].target for i in topology.outgoing[node] if links[i].control])
        if SINK not in reached:
            self._problem("there is no way from START to END", "add an edge or a branch that leads to END")
        for node in self.nodes[2:] if len(reached) < len(self.nodes) else ():
            if node.index not in reached:
                message = f"the node {node.name!r} cannot be reached from START"
                self.problems.add(node.name, message, "add an edge or a branch into it", node.spec.line)

    def _schedule(self, topology: Topology) -> Schedule:
        options = self.options
        modes: dict[object, Mode] = {
            "auto": partial(Dag, loops=True, eager=options.eager),
            "dag": partial(Dag, eager=options.eager),
            "pregel": Pregel,
        }
        mode = options.mode or self.definition.mode
        if not callable(mode) and mode not in modes:
            self._problem(f"there is no mode {mode!r}", suggest(str(mode), map(str, modes)))
        if options.max_steps is not None and mode == "dag":
            self._problem("a DAG has no steps for max_steps to bound", "remove max_steps")
        elif options.max_steps is not None and options.max_steps < 1:
            self._problem(f"max_steps must be at least 1, not {options.max_steps}", "raise it")
        schedule = (mode if callable(mode) else modes.get(mode, Pregel))(topology)
        for index, message, remedy in schedule.refusals:
            self.problems.add(self.nodes[index].name, message, remedy, self.nodes[index].spec.line)
        return schedule

    def _check_meetings(self, node: PlanNode, incoming: Iterable[int], schedule: Schedule) -> None:
        """Refuse values that are sure to arrive together and cannot be merged."""
        at = show_name(node.name)
        fields: dict[tuple[str, ...], list[int]] = {}
        wholes = []
        for index in incoming:
            if field := self.links[index].field:
                fields.setdefault(field, []).append(index)
            elif self.links[index].data and not node.merge:
                wholes.append(index)
        for field, group in fields.items():
            prefixes = [field[:length] for length in range(1, len(field) + 1)]
            rivals = [index for prefix in prefixes for index in fields.get(prefix, ())]
            is_static = any(path in prefixes or path[: len(field)] == field for path in node.static)
            if is_static or (len(rivals) > 1 and schedule.meeting(rivals)):
                message = f"the field {'.'.join(field)!r} of {at} is filled twice"
                self.problems.add(node.name, message, "give each value its own field", self.edges[group[-1]].line)
        if node.parameters is not None or not wholes:
            return
        types = {i: inputs.brought(self.nodes[self.links[i].source], self.edges[i]) for i in wholes}
        kinds = {each: is_dict_like(each) for each in {id(each): each for each in types.values()}.values()}
        if Fit.NO not in kinds.values():
            return
        pair = schedule.meeting([*wholes, *(group[0] for group in fields.values())])
        for index in pair or ():
            if index in types and kinds[types[index]] is Fit.NO and pair:
                first, second = (show_name(self.edges[i].source) for i in pair)
                message = (
                    f"values from {first} and {second} meet at {at}, and {show_type(types[index])} cannot be merged"
                )
                remedy = "send each into= its own field, or give the node a merge= function"
                self.problems.add(node.name, message, remedy, self.edges[pair[1]].line)
                break

    def _marks(self, names: Sequence[str], kind: str) -> set[int]:
        for name in names:
            if name not in self.named or name in (START, END):
                self._unknown(name, f"interrupt_{kind}", self.definition.line)
        return {self.named[name].index for name in names if name in self.named}

    def _unknown(self, name: str, where: str, line: Line) -> None:
        known = [node.name for node in self.nodes[2:]]
        self.problems.add(name, f"{where} names {show_name(name)}, which is no node", suggest(str(name), known), line)

    def _problem(self, message: str, remedy: str) -> None:
        self.problems.add("", message, remedy, self.definition.line)


def literals(annotation: Any) -> Iterator[Any]:
    """The values of the `Literal`s in a type such as `Literal["a"] | list[Literal["a", "b"]]`."""
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else literals(argument)
