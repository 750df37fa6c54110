"""Compiling a node's input: the type that each edge brings, where it goes, and whether it fits there."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NotRequired, TypedDict, cast, get_args, get_origin

from plait.annotations import (
    FieldError,
    Fit,
    bind,
    checker,
    class_hints,
    field_type,
    fit,
    getter,
    has_type_vars,
    is_dict_like,
    required_fields,
    show_type,
    union,
)
from plait.graph.definition import EdgeSpec, FieldPath, Line, show_name
from plait.graph.forms import Form, spread
from plait.graph.plan import Expectation, PlanNode, Wire
from plait.graph.problems import Problems

Inflow = list[tuple[PlanNode, EdgeSpec]]
"""The edges into one node, each with its source."""

_CONVERT = "change an annotation, or adapt the value with take=, into=, fields= or via="
_TAKE_A_STREAM = "to take a stream, make the function `async def` and annotate the parameter as AsyncIterator"


def choose_binding(node: PlanNode, inflow: Inflow) -> None:
    """Decide whether the input's fields fill the node's parameters by name, or one parameter takes it whole."""
    form = node.form
    if form is None or node.pre or not (form.by_name or form.main):
        return
    parameters = {each.name: each for each in form.signature.parameters}
    if not form.by_name:
        named = {edge.into[0] for _, edge in inflow if edge.into} | {path[0] for path in node.static}
        unfed = not named and not form.required and not any(edge.data for _, edge in inflow)
        are_keys = not named <= parameters.keys() and is_dict_like(form.input_type) is not Fit.NO
        if not unfed and (named.isdisjoint(parameters) or (are_keys and not form.signature.var_keyword)):
            return
        gives_stream, form = form.gives_stream, Form(form.fn, by_name=True)
        form.gives_stream = gives_stream
        node.form, node.table = form, ((form, form), (form, form))
    node.parameters = parameters
    fields = {name: each.type if each.required else NotRequired[each.type] for name, each in parameters.items()}
    node.input_type = cast(Any, TypedDict)(f"the input of {node.name!r}", fields)


def infer_outputs(nodes: Sequence[PlanNode], inflows: Sequence[Inflow]) -> None:
    """Work out the outputs whose type depends on the input: of passthroughs, `update=True` and generic functions."""
    open_ = {
        n: n.output_type for n in nodes if n.kind == "passthrough" or n.spec.update or has_type_vars(n.output_type)
    }
    followers: dict[PlanNode, list[PlanNode]] = {node: [] for node in open_}
    for node in open_:
        for source, _ in inflows[node.index]:
            followers.get(source, []).append(node)
    for node in nodes:
        if node.post:
            node.output_type = bind(node.post.input_type, Any, node.post.output_type)
            open_.pop(node, None)
    unknown, rounds, queue = set(open_), Counter[PlanNode](), deque(open_)
    while queue:
        node = queue.popleft()
        known = [(source, edge) for source, edge in inflows[node.index] if edge.data and source not in unknown]
        if not known or node not in open_:
            continue
        rounds[node] += 1
        found = _output(node, open_[node], known) if rounds[node] < 8 + len(known) else Any  # or a loop never ends
        if node in unknown or found != node.output_type:
            node.output_type = found
            unknown.discard(node)
            queue += followers[node]
    for node in unknown:
        node.output_type = Any


def _output(node: PlanNode, declared: Any, inflow: Inflow) -> Any:
    if node.merge:
        given = bind(Any, Any, node.merge.output_type)
    elif node.static or any(edge.into for _, edge in inflow):
        given = dict[str, Any]
    else:
        given = union(brought(source, edge) for source, edge in inflow)
        if len(inflow) > 1 and get_args(given) and is_dict_like(given) is Fit.YES:
            given = given if all(source.output_type == given for source, _ in inflow) else dict[str, Any]
    if node.spec.update and not node.parameters and node.input_type is not Any and not has_type_vars(node.input_type):
        return node.input_type
    return given if node.kind == "passthrough" or node.spec.update else bind(node.input_type, given, declared)


def brought(source: PlanNode, edge: EdgeSpec) -> Any:
    """The type that an edge delivers. What is wrong with it is reported elsewhere."""
    try:
        taken = field_type(source.output_type, edge.take) if edge.take else source.output_type
    except FieldError:
        return Any
    if not callable(edge.via):
        return taken
    via = Form(edge.via)
    return bind(via.input_type, taken, via.output_type)


class Input:
    """Checks the edges into one node, and makes their wires."""

    def __init__(self, node: PlanNode, inflow: Inflow, problems: Problems) -> None:
        self.node, self.problems = node, problems
        self.ignored = bool(node.form and node.form.ignores_input and not node.pre and not node.spec.update)
        self.parts = sum(edge.data for _, edge in inflow) + len(node.static)
        self.filled = {path[0] for path in node.static} | {edge.into[0] for _, edge in inflow if edge.into}
        self.named = frozenset(self.filled)
        self.complete = self.ignored
        """Whether some edge may bring any field at all."""
        if node.merge:
            what = f"{show_name(node.name)} does not take what its merge= returns"
            if not node.parameters:
                problems.expect(node.merge.output_type, node.input_type, node.name, what, _CONVERT, node.spec.line)
            self.complete = True
        for path, value in node.static.items():
            expected = self._field(path, node.spec.line)
            if (check := checker(expected)) and (actual := check(value)):
                message = (
                    f"the static {'.'.join(path)!r} of {node.name!r}: expected {show_type(expected)}, got {actual}"
                )
                problems.add(node.name, message, "change the value, or the annotation", node.spec.line)

    def wire(self, source: PlanNode, edge: EdgeSpec, via: Form | None) -> Wire | None:
        if not edge.data or self.ignored:
            return Wire(edge, data=False)
        actual, via_expects = source.output_type, None
        if edge.take:
            try:
                actual = field_type(actual, edge.take)
            except FieldError as error:
                self.problems.add(source.name, f"on {edge}, {error.message}", error.remedy, edge.line)
                actual = Any
        if via:
            via_expects = self._expect(actual, via.input_type, edge, f"via= on {edge} does not take the value")
            actual = bind(via.input_type, actual, via.output_type)
        into = edge.into or self._implied_field(actual)
        if into:
            self.filled.add(into[0])
            what = f"{edge} does not fit the field {'.'.join(into)!r}"
            expects = self._expect(actual, self._field(into, edge.line), edge, what)
        else:
            expects = self._whole(actual, edge)
        if edge.take or via or expects or into:
            return Wire(edge, getter(edge.take) if edge.take else None, via_expects, via, expects, into)
        return None

    def check_complete(self) -> None:
        """Every field that the node cannot do without must come from somewhere."""
        node = self.node
        if self.complete or is_dict_like(node.input_type) is Fit.MAYBE:
            return
        required = required_fields(node.input_type)
        if required is None and not self.parts:
            message = f"no edge brings {show_name(node.name)} its input, which is {show_type(node.input_type)}"
            self.problems.add(node.name, message, "add an edge that carries data", node.spec.line)
        for name in sorted((required or frozenset()) - self.filled):
            message = f"no edge brings {show_name(node.name)} its required field {name!r}"
            self.problems.add(
                node.name,
                message,
                "annotate it as Context"
                if name in ("ctx", "context")
                else f"add an edge with into={name!r}, or give it a default",
                node.spec.line,
            )

    def _implied_field(self, actual: Any) -> FieldPath | None:
        """Beside edges that fill other parameters, an edge with no `into` fills the one required parameter."""
        form = self.node.form
        if self.node.parameters and form and len(form.required) == 1 and not self.node.merge:
            main = form.required[0]
            if main.name not in self.named or (main.type is not Any and fit(actual, main.type) is Fit.YES):
                return (main.name,)
        return None

    def _whole(self, actual: Any, edge: EdgeSpec) -> Expectation | None:
        node, what = self.node, f"{edge} does not fit"
        if node.merge:
            (item, *_) = get_args(node.merge.input_type) or (Any,)
            return self._expect(actual, item, edge, f"merge= does not take the value on {edge}")
        if node.parameters is not None:
            return self._by_name(actual, edge, {name: each.type for name, each in node.parameters.items()})
        has_keys = self.parts > 1 and required_fields(node.input_type) and is_dict_like(node.input_type) is Fit.YES
        if has_keys and is_dict_like(actual) is not Fit.NO:  # it may be one part of a TypedDict
            return self._by_name(actual, edge, class_hints(node.input_type))
        self.complete = True
        return self._expect(actual, node.input_type, edge, what)

    def _by_name(self, actual: Any, edge: EdgeSpec, wanted: dict[str, Any]) -> Expectation | None:
        """A value whose fields are each checked against the type that is wanted under its name."""
        checks, found = {}, False
        has_any_keys = get_origin(actual) in (dict, Mapping)
        for name, expected in wanted.items():
            try:
                given = field_type(actual, (name,))
            except FieldError:
                continue
            found = True
            if has_any_keys and (self.parts > 1 or name not in (required_fields(self.node.input_type) or ())):
                given = Any  # it need not have this key at all
            self.filled.add(name)
            if expects := self._expect(given, expected, edge, f"{edge} does not fit the field {name!r}"):
                checks[name] = expects.value
        if not found and is_dict_like(actual) is Fit.NO:
            message = f"{edge} brings {show_type(actual)}, which has none of the fields {', '.join(map(repr, wanted))}"
            self.problems.add(edge.target, message, "say which parameter it fills, with into=", edge.line)

        def check(value: Any) -> str | None:
            faults = ((name, checks[name](field)) for name, field in spread(value, checks).items())
            return next((f"one whose {name!r} is {fault}" for name, fault in faults if fault), None)

        return Expectation(self.node.input_type, check, check) if checks else None

    def _field(self, path: FieldPath, line: Line) -> Any:
        node = self.node
        if node.form and node.form.signature.var_keyword and path[0] not in (node.parameters or path):
            return Any
        try:
            return Any if self.ignored else field_type(node.input_type, path, writing=True)
        except FieldError as error:
            self.problems.add(node.name, f"at {show_name(node.name)}, {error.message}", error.remedy, line)
            self.complete = True  # the field that was meant is not missing as well
            return Any

    def _expect(self, actual: Any, expected: Any, edge: EdgeSpec, what: str) -> Expectation | None:
        return self.problems.expect(actual, expected, edge.target, what, _remedy, edge.line)


def _remedy(actual: Any, expected: Any) -> str:
    """How to mend an edge that does not fit. A `Chain` has no edges to adapt, so the usual cases name a step too."""
    if get_origin(expected) is Iterator:
        return _TAKE_A_STREAM
    wanted = required_fields(expected)
    if wanted and (get_origin(actual) or actual) is dict:
        return f"if the dict has the fields that change, give its node update=True; or else {_CONVERT}"
    with suppress(FieldError):
        if expected is str and field_type(actual, ("text",)) is str:
            return 'send its text, with take="text" or a step such as `lambda value: value.text`'
    if wanted and len(wanted) == 1 and is_dict_like(expected) is Fit.YES:
        (name,) = wanted
        return f"send it as a field, with into={name!r} or a step such as `lambda value: {{{name!r}: value}}`"
    return _CONVERT


def required(node: PlanNode) -> Collection[str] | None:
    """The fields that edges must bring for a node to run, or None where its type does not say."""
    fields = required_fields(node.input_type)
    if fields is None or (not fields and node.parameters is None and is_dict_like(node.input_type) is not Fit.NO):
        return None
    return fields - {path[0] for path in node.static}
