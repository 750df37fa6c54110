"""Entering a graph, as a node of another or as a call, and reading the stream that it puts out."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from plait.errors import NestingError
from plait.graph.plan import MAX_DEPTH, Plan
from plait.runtime import frame, wiring
from plait.runtime.scope import Scope
from plait.runtime.selectors import assigned
from plait.runtime.visit import Visit
from plait.streams.feed import Cursor, Flow
from plait.streams.tasks import sleep, stop, wake

Outlet = Callable[[Flow[Any]], None]
"""Takes a graph's output streams, to be read one after another."""


def enter(scope: Scope, plan: Plan, holder: Visit | None, settings: Mapping[str, Any]) -> None:
    """Fit a new scope to its graph. `holder` is the visit that is, or calls, the graph."""
    if scope.depth > MAX_DEPTH:
        raise scope.error(NestingError, f"graphs call each other more than {MAX_DEPTH} deep; is the recursion endless?")
    scope.plan = plan
    around = scope.wiring
    # What middleware itself calls, such as a fallback model, must not be wrapped in that middleware again.
    if around is None or holder is None or (holder.node.index in around.endpoints and holder.origin is holder):
        scope.wiring = wiring.wiring_of(plan) if plan.has_middleware else None
    else:
        scope.wiring = around.inside(holder.node.name, plan)
    if plan.has_secrets or scope.private_inputs or scope.private_outputs:
        hides = (holder.private_input, holder.private_output) if holder else (False, False)
        scope.private_inputs, scope.private_outputs = plan.secrets(*hides)
    if settings:
        scope.deps = settings.get("deps", scope.deps)
        if callbacks := settings.get("callbacks"):
            from plait.runtime.watch import Watch

            scope.watch = Watch.widened(scope.watch, scope.run, assigned(callbacks, plan, scope.path, deep=True))


def start(visit: Visit, value: Any) -> Any:
    """Start a nested graph, like `body.start`."""
    plan, form = visit.node.graph, visit.form
    assert plan is not None
    scope = visit.scope.inner(visit.path)
    enter(scope, plan, visit, getattr(visit.node.spec.body, "_bound", {}))
    scope.live = form.gives_stream and visit.is_live
    drive = partial(_drive, scope, visit, value, form.takes_stream)
    if not form.gives_stream:
        return drive(None)
    visit.own(chunks := streamed(drive))
    return chunks


async def _drive(scope: Scope, visit: Visit, value: Any, is_stream: bool, outlet: Outlet | None) -> Any:
    return await frame.Frame(scope, visit, outlet, None).drive(value, is_stream)


async def streamed(
    drive: Callable[[Outlet], Coroutine[Any, Any, Any]], *, batched: bool = False
) -> AsyncGenerator[Any]:
    """Run `drive` in a task, and yield what it puts out: chunks, or `batched` lists of them.

    However a stream ends, it is the task that says how the call went.
    """
    cursors: deque[Cursor[Any]] = deque()
    waiters: list[asyncio.Future[None]] = []

    def outlet(flow: Flow[Any]) -> None:
        cursors.append(Cursor(flow).hold())
        wake(waiters)

    task = asyncio.create_task(drive(outlet))
    task.add_done_callback(lambda _: wake(waiters))
    try:
        while cursors or not task.done():
            if not cursors:
                await sleep(waiters)
                continue
            cursor = cursors[0]
            while True:
                if batch := cursor.chunks[cursor.index :]:
                    cursor.index += len(batch)
                    for chunk in (batch,) if batched else batch:
                        yield chunk
                if cursor.index < len(cursor.chunks):
                    continue
                if cursor.feed.ended and cursor.page.next is None:
                    break
                if (hunger := cursor.advance()) is not None:
                    await hunger
                    cursor.spare = hunger
            cursors.popleft().close()
        task.result()
    finally:
        for cursor in cursors:
            cursor.close()
        await stop([task])
