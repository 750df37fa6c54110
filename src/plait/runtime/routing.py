"""Asking a node's branches where its output goes."""

from collections.abc import Coroutine, Hashable
from contextvars import copy_context
from typing import Any

from plait.errors import BranchError
from plait.graph.definition import Node, show_name
from plait.graph.forms import Form
from plait.graph.plan import Branch, PlanNode
from plait.runtime import body
from plait.runtime.inputs import verify
from plait.runtime.scope import CURRENT, Scope
from plait.runtime.visit import PauseSignal, Visit


async def route(visit: Visit, output: Any, unfinished: Any = None) -> list[int]:
    """The nodes that the branches choose, for a value or a flow. `unfinished` is what the condition has returned."""
    chosen: list[int] = []
    for branch in visit.node.branches:
        source = output if branch.condition.takes_stream else await body.value_of(visit, output)
        if branch.expects and not branch.condition.takes_stream:
            verify(visit, branch.expects, source, f"the branch of {show_name(visit.node.name)}")
        try:
            choice = await (
                body.finish(visit, unfinished) if unfinished else body.apply(visit, branch.condition, source)
            )
        except BaseException as error:
            await visit.end(error)
            raise failure(visit.scope, visit.node, error)  # noqa: B904
        await visit.release()  # a stream that the condition has left unread must not be held back
        chosen += targets(visit.scope, visit.node, branch, choice)
    await visit.end()
    return chosen


def targets(scope: Scope, node: PlanNode, branch: Branch, choice: Any) -> list[int]:
    """The nodes that a condition's result stands for."""
    if isinstance(choice, Node):
        choice = choice.name
    try:
        return [branch.targets[choice]]
    except KeyError, TypeError:
        if isinstance(choice, list | tuple | set | frozenset):
            return [target for each in choice for target in targets(scope, node, branch, each)]
    what = repr(choice)[:80] if isinstance(choice, Hashable) else f"a {type(choice).__name__}"
    known = ", ".join(show_name(key) for key in branch.targets)
    raise scope.value_error(
        BranchError, node, f"the branch of {show_name(node.name)} chose {what}, which is not among {known}"
    )


def failure(scope: Scope, node: PlanNode, error: BaseException) -> BaseException:
    """The error that ends the run when a condition raises."""
    if scope.run.owns(error) or not isinstance(error, Exception):
        return error
    blamed = scope.value_error(
        BranchError, node, f"the branch of {show_name(node.name)} raised {type(error).__name__}: {error}"
    )
    blamed.__cause__ = error
    return blamed


def route_at_once(scope: Scope, node: PlanNode, graph: Visit, value: Any) -> list[int] | Coroutine[Any, Any, list[int]]:
    """`route` for a value. It gives the choice itself if the condition is a `def` that does, and else a coroutine."""
    if not node.chooses_at_once:
        return _route_later(Visit(scope, node, graph), value, None)
    (branch,) = node.branches
    condition = branch.condition
    try:
        if branch.expects:
            verify(Visit(scope, node, graph), branch.expects, value, f"the branch of {show_name(node.name)}")
        if condition.wants_context:
            choice = copy_context().run(_ask, router := Visit(scope, node, graph), condition, value)
        else:
            choice, router = condition.fn(value), None
    except Exception as error:
        raise failure(scope, node, error)  # noqa: B904
    if body.is_unfinished(choice):  # from a lambda around an `async def`
        return _route_later(router or Visit(scope, node, graph), value, choice)
    return targets(scope, node, branch, choice)


async def _route_later(router: Visit, value: Any, unfinished: Any) -> list[int]:
    CURRENT.set(router)
    router.closed = False
    return await route(router, value, unfinished)


def _ask(router: Visit, condition: Form, value: Any) -> Any:
    CURRENT.set(router)
    try:
        choice = condition.call(value, router.context(condition.state_type))
    finally:
        router.closed = True
    if router.paused:
        raise PauseSignal
    return choice
