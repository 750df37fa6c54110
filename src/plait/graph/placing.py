"""Checking that a node with `queue=` needs nothing that cannot travel to another machine."""

from collections.abc import Iterator, Sequence
from typing import Any

from plait.annotations import Fit, fit, show_type
from plait.graph.forms import Form
from plait.graph.plan import PlanNode
from plait.graph.problems import Problems


def check_placed(node: PlanNode, problems: Problems) -> None:
    """Its hooks, middleware and branches stay with the run, so only its body matters."""
    spec, what = node.spec, f"{node.name!r} is placed on a queue"
    if not isinstance(spec.queue, str) or not spec.queue.strip():
        problems.add(node.name, f"queue= of {node.name!r} must be a name, not {spec.queue!r}", "pass one", spec.line)
    for state in _outer_states(node, _forms(node), ()):
        message = f"{what}, where it cannot reach the run's state, {show_type(state)}"
        problems.add(node.name, message, "use the state in its pre= and post= hooks, or remove queue=", spec.line)
    if any(each.streams for form in _forms(node) if form.by_name for each in form.signature.parameters):
        message = f"{what}, where a stream cannot be one of several parameters"
        problems.add(node.name, message, "take the joined value, or remove queue=", spec.line)


def _forms(node: PlanNode) -> list[Form]:
    return [*node.table[0], *node.table[1]]


def _outer_states(node: PlanNode, forms: Sequence[Form | None], own: Sequence[Any]) -> Iterator[Any]:
    """The types of state that the forms, or the node's graph, ask for, and that are not among `own`."""
    for form in filter(None, forms):
        needs_state = form.state_type is not Any or form in (node.pre, node.post)
        if needs_state and all(fit(state, form.state_type) is Fit.NO for state in own):
            yield form.state_type
    if graph := node.graph:
        own = [*own, graph.state_type] if graph.state else own
        for inner in graph.nodes:
            conditions = [branch.condition for branch in inner.branches]
            yield from _outer_states(inner, [*_forms(inner), inner.pre, inner.post, inner.merge, *conditions], own)
