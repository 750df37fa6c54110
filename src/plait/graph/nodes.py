"""Compiling one node: its forms, hooks and declared types."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.annotations import Fit, fit, is_dict_like, read_signature, show_type
from plait.errors import CompileError
from plait.graph.definition import Definition, NodeSpec, field_path
from plait.graph.forms import Form, Table, forms_of, passthrough, table
from plait.graph.placing import check_placed
from plait.graph.plan import MAX_DEPTH, Plan, PlanNode
from plait.graph.problems import Problems

_PASSTHROUGH = passthrough()


class NodeCompiler:
    """`states` are the types of state in reach, innermost first, and `nest` compiles a graph used as a node."""

    def __init__(self, problems: Problems, states: Sequence[Any], nest: Callable[[Definition], Plan]) -> None:
        self.problems, self.states, self.nest = problems, states, nest
        self._functions: dict[int, tuple[Form, Table]] = {}

    def compile(self, index: int, spec: NodeSpec) -> PlanNode:
        if known := self._functions.get(id(spec.body)):
            node = PlanNode(index, spec, known[1])
            node.form = form = known[0]
            node.input_type, node.output_type = form.input_type, form.output_type
        else:
            node = self._first(index, spec)
        if spec.static:
            node.static = {field_path(path): value for path, value in spec.static.items()}
        if spec.merge:
            node.merge = self.callable(spec.merge, spec, "merge=")
        if spec.pre or spec.post:
            self._hooks(node)
        if spec.queue is not None:
            check_placed(node, self.problems)
        return node

    def callable(self, fn: Any, at: Any, role: str, *, hook: bool = False) -> Form | None:
        """The form of a function that must take one value, or a value and the state. `at` is its node or edge."""
        name = at.name if isinstance(at, NodeSpec) else at.source
        form = Form(fn, hook=hook) if callable(fn) else None
        if form is None or len(form.required) > 1 + hook:
            takes = "(value, state)" if hook else "one value"
            self.problems.add(name, f"{role} of {name!r} must be a function of {takes}", "pass one", at.line)
            return None
        return form

    def _first(self, index: int, spec: NodeSpec) -> PlanNode:
        """A node whose body has not been seen before."""
        body: Any = spec.body
        node = PlanNode(index, spec, _PASSTHROUGH)
        if body is None:
            node.kind = "passthrough"
        elif graph := self._graph(spec):
            node.kind, node.graph, node.table = getattr(body, "kind", "graph"), graph, graph.table
            node.input_type, node.output_type = graph.input_type, graph.output_type
        elif forms := forms_of(body):
            form = forms[0]
            node.form = form if len(forms) == 1 else None
            node.table = ((form, form), (form, form)) if node.form else table(forms)
            node.input_type, node.output_type = form.input_type, form.output_type
            if form.fn is body:
                self._functions[id(body)] = form, node.table
            else:
                node.kind = getattr(body, "kind", "component")
                node.input_type = getattr(body, "input_type", None) or form.input_type
                node.output_type = getattr(body, "output_type", None) or form.output_type
        elif not hasattr(body, "_define"):
            message = f"the node {spec.name!r} cannot be run: it is of type {type(body).__name__}"
            remedy = "pass a function (without calling it), a component, a graph, or an object with `invoke`"
            self.problems.add(spec.name, message, remedy, spec.line)
        return node

    def _graph(self, spec: NodeSpec) -> Plan | None:
        graph = getattr(spec.body, "_graph", None)
        if hasattr(type(spec.body), "_define"):  # a builder, which is compiled along with this graph
            try:
                graph = self.nest(spec.body._define())  # type: ignore[attr-defined]
            except CompileError as error:
                self.problems.found |= {
                    p._replace(message=f"in {spec.name!r}, {p.message}"): None for p in error.problems
                }
        if not isinstance(graph, Plan):
            return None
        if graph.depth >= MAX_DEPTH:
            message = f"{spec.name!r} nests graphs more than {MAX_DEPTH} deep"
            self.problems.add(spec.name, message, "use a loop, or put the graphs side by side", spec.line)
        return graph

    def _hooks(self, node: PlanNode) -> None:
        spec, remedy = node.spec, "change the hook's annotation, or the node's"
        if spec.pre and (pre := self._hook(spec.pre, spec, "pre=")):
            what = f"{spec.name!r} does not take what its pre= hook returns"
            self.problems.expect(pre.output_type, node.input_type, spec.name, what, remedy, spec.line)
            node.pre = pre
            if pre.input_type is not Any or is_dict_like(node.input_type) is Fit.YES:
                node.input_type = pre.input_type
            elif pre.output_type is not node.input_type:
                node.input_type = Any
        if spec.post and (post := self._hook(spec.post, spec, "post=")):
            what = f"the post= hook of {spec.name!r} does not take the node's output"
            given = node.input_type if spec.update else node.output_type
            self.problems.expect(given, post.input_type, spec.name, what, remedy, spec.line)
            node.post = post

    def _hook(self, fn: Any, spec: NodeSpec, role: str) -> Form | None:
        hook = self.callable(fn, spec, role, hook=True)
        if hook is None:
            return None
        if len(hook.signature.parameters) < 2:
            message = f"{role} of {spec.name!r} must be a function of (value, state)"
            self.problems.add(spec.name, message, "add the second parameter", spec.line)
            return None
        hook.state_type = hook.signature.parameters[1].type
        if all(fit(state, hook.state_type) is Fit.NO for state in self.states):
            have = " or ".join(map(show_type, self.states)) or "no state"
            message = f"the {role} hook of {spec.name!r} takes {show_type(hook.state_type)}, but the graph has {have}"
            remedy = "pass state= to the graph; to reach an outer graph's state, add this graph to it uncompiled"
            self.problems.add(spec.name, message, remedy, spec.line)
        return hook


def state_type(factory: Callable[[], Any]) -> Any:
    return factory if isinstance(factory, type) else read_signature(factory).returns
