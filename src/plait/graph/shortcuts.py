"""Marks the nodes of a plan that can go the short way (see `runtime.rows`), and the rows that they form."""

from plait.graph.forms import Form
from plait.graph.plan import Plan, PlanNode


def mark_shortcuts(plan: Plan) -> None:
    converted = {plan.topology.links[link].target for link, wire in plan.wires.items() if wire.via}
    for node in plan.nodes[2:]:
        _mark(node, node.index in converted)
        if len(node.branches) == 1:
            condition = node.branches[0].condition
            node.chooses_at_once = _is_plain_def(condition) and condition.positional
    for index, onward in plan.schedule.straight.items():
        link = plan.topology.links[onward.link]
        node, successor = plan.nodes[index], plan.nodes[link.target]
        if successor.direct:
            joined, streamed = successor.brisk
            node.next = successor if joined else None, successor if streamed else None
            node.steps = onward.steps
            if node.branches:
                node.onward = [link.target] if link.conditional else []


def _mark(node: PlanNode, has_via: bool) -> None:
    spec, (joined, streamed) = node.spec, node.table[False]
    hooks = [hook for hook in (node.pre, node.post) if hook]
    takes_streams = node.parameters and any(parameter.streams for parameter in node.parameters.values())
    if not joined.is_plain or takes_streams or not all(map(_is_plain_def, hooks)):
        return
    node.brisk = joined, streamed if streamed.is_plain and not spec.live else None
    if spec.live or joined is not streamed:
        return
    node.threaded = joined.style == "function" and not (spec.inline or node.merge or has_via)
    if joined.is_simple and node.direct and (joined.native or node.threaded) and not (hooks or spec.update):
        node.simple = joined.fn


def _is_plain_def(form: Form) -> bool:
    return form.style == "function" and form.is_plain
