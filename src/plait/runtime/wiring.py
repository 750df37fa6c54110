"""Chaining each node's middleware, once, around the endpoint that makes one attempt at the node."""

from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any
from weakref import WeakKeyDictionary

from plait.errors import Path, UsageError
from plait.graph.plan import Plan
from plait.runtime import attempts
from plait.runtime.context import Context
from plait.runtime.endpoints import Endpoint, Middleware, Reply
from plait.runtime.selectors import Chooser, Selector, assigned, listed

Rules = Sequence[tuple[Selector, Middleware]]


class Wiring:
    """The endpoints of one graph's nodes. `inherited` are the rules, by kind and path, of the graphs around it."""

    def __init__(self, plan: Plan, path: Path = (), inherited: Rules = ()) -> None:
        own = assigned(plan.middleware or (), plan, path, deep=False)
        self.path = path
        self.rules: Rules = [*inherited, *((selector, each) for selector, each in own if selector)]
        self.endpoints: dict[int, Endpoint] = {}
        self.is_idle = True
        """Whether all its middleware has nothing to do for as long as the nodes succeed."""
        self._inner: WeakKeyDictionary[Plan, dict[str, Wiring]] = WeakKeyDictionary()
        choose = Chooser([*inherited, *own])
        for node in plan.nodes[2:]:
            chosen = [*choose((*path, node.name), node.kind), *listed(node.spec.middleware or ())]
            if chosen and node.kind != "passthrough":
                self.endpoints[node.index] = _chain(chosen)
                self.is_idle &= all(getattr(each, "idle", False) for each in chosen)
            if node.graph:
                self.inside(node.name, node.graph)

    def inside(self, name: str, plan: Plan) -> Wiring | None:
        """The wiring of a graph that the node `name` is, or calls."""
        if not self.rules:
            return wiring_of(plan)
        by_name = self._inner.setdefault(plan, {})
        if name not in by_name:
            by_name[name] = Wiring(plan, (*self.path, name), self.rules)
        return by_name[name]


def wiring_of(plan: Plan) -> Wiring | None:
    """A graph's own wiring, or None if it has no middleware."""
    if plan.wiring is None and plan.has_middleware:
        plan.wiring = Wiring(plan)
    return plan.wiring  # type: ignore[no-any-return]


def _chain(middleware: Sequence[Middleware]) -> Endpoint:
    """The first is outermost."""
    endpoint: Endpoint = attempts.attempt
    for each in reversed(middleware):
        if not callable(each):
            raise UsageError(f"middleware must be a function from an endpoint to an endpoint, not {each!r}")
        wrapper = each(endpoint if getattr(each, "transparent", False) else _guarding(endpoint))
        if not callable(wrapper):
            raise UsageError(f"the middleware {each!r} must return a function of (value, ctx), not {wrapper!r}")
        endpoint = _replying(wrapper)
    return endpoint


def _replying(wrapper: Callable[[Any, Context[Any, Any]], Any]) -> Endpoint:
    def endpoint(value: Any, ctx: Context[Any, Any]) -> Reply:
        made = wrapper(value, ctx)
        if type(made) is CoroutineType:
            return Reply(made, ctx._visit, False)
        if isinstance(made, Reply):
            return made
        if not hasattr(made, "__aiter__") and not hasattr(made, "__await__"):
            raise UsageError(f"the middleware {wrapper!r} must be `async def`, or return what the endpoint does")
        return Reply(made, ctx._visit, hasattr(made, "__aiter__"))

    return endpoint


def _guarding(inner: Endpoint) -> Endpoint:
    """An endpoint that gives only those chunks that will not be taken back."""

    def endpoint(value: Any, ctx: Context[Any, Any]) -> Reply:
        reply = inner(value, ctx)
        reply._guarded = True
        return reply

    return endpoint
