"""`performing.perform` in short, for a node that takes and gives a value in a run with no journal.

A `def` node's visit may be started in its thread. When it has need of the event loop it suspends, and is carried on
there.
"""

from asyncio import sleep
from collections.abc import Coroutine
from typing import Any

from plait.runtime import attempts, body, inputs, performing
from plait.runtime.context import Context
from plait.runtime.scope import CURRENT
from plait.runtime.state import hooked
from plait.runtime.visit import Visit
from plait.schedule import Arrivals


async def perform(visit: Visit, value: Any, arrivals: Arrivals | None, in_thread: bool = False) -> Any:
    """The input is `value`, unless it has to be made out of `arrivals`. Any middleware must be idle."""
    CURRENT.set(visit)
    node, form, scope = visit.node, visit.form, visit.scope
    try:
        if arrivals is not None:
            value = await inputs.assemble(visit, arrivals, None)
        if node.pre is not None:
            value = hooked(visit, node.pre, value)
        if scope.watch is not None:
            visit.attempts = 1
            await scope.watch.started(visit, value)
        if scope.wiring is not None and (endpoint := scope.wiring.endpoints.get(node.index)):
            output = await attempts.idly(endpoint, visit, value)
        elif form.native or in_thread:
            output = form.call(value, Context(visit, form.state_type) if form.wants_context else None)
            if not in_thread:
                output = await output
            elif body.is_unfinished(output):
                output = await _on_loop(body.finish(visit, output))
        else:
            output = await performing.start_node(visit, value)
        if node.spec.update:
            output = performing.with_changes(visit, value, output)
        if visit.owned or visit.paused:
            await _on_loop(visit.release())
        if node.post is not None:
            output = hooked(visit, node.post, output)
    except BaseException as error:
        if scope.watch is not None:
            try:
                await visit.end(error)
            except BaseException as later:
                scope.watch.failed(visit, later)
                raise
            scope.watch.failed(visit, error)
        raise
    if scope.watch is not None:
        visit.closed = True
        scope.watch.ended(visit, output)
    return output


async def _on_loop(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        await sleep(0)
        return await work
    finally:
        work.close()
