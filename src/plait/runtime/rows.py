"""The short way for a lone simple node in a plain frame, and for the row of such nodes after it.

The channels hear only of the row's last node. Unless the run is watched, no visit is made for a node that calls no
`Runnable`, and a row of `def` nodes makes one trip to a thread.
"""

from __future__ import annotations

import asyncio
from contextvars import copy_context
from inspect import isawaitable
from time import monotonic
from types import AsyncGeneratorType
from typing import TYPE_CHECKING, Any

from plait.graph.forms import Form
from plait.graph.plan import PlanNode
from plait.runtime import attempts, body, routing, threads
from plait.runtime.context import Context
from plait.runtime.jobs import SLICE_S
from plait.runtime.scope import CURRENT, cancels
from plait.runtime.state import at_once, find_state
from plait.runtime.stepping import carry_on, isolated
from plait.runtime.visit import Visit
from plait.streams import Stream
from plait.streams.feed import Flow

if TYPE_CHECKING:
    from plait.runtime.frame import Frame
    from plait.runtime.watch import Watch


class Rows:
    node: PlanNode | None = None
    """The node that is running."""
    visit: Visit | None = None
    """Its visit, if it has needed one."""

    def __init__(self, frame: Frame) -> None:
        self.scope, self.parent, self.channels, self.limit = frame.scope, frame.visit, frame.channels, frame.limit
        self.jobs = frame.jobs

    @staticmethod
    def can_run(frame: Frame) -> bool:
        ready = frame.channels.ready
        if len(ready) != 1 or frame.channels.steps > frame.limit or frame.halted:
            return False
        ((index, arrivals),) = ready
        node, scope = frame.plan.nodes[index], frame.scope
        if node.simple is None and (node.brisk is None or scope.streaming or scope.watch):
            return False
        return len(arrivals) == 1 and type(arrivals[0][1]) is not Flow

    def here(self) -> Visit | None:
        if self.visit is None and self.node is not None:
            self.visit = Visit(self.scope, self.node, self.parent)
        return self.visit

    async def run(self) -> None:
        """Go on for as long as exactly one simple node is ready. This is the hot loop, so it is flat."""
        CURRENT.set(self)
        channels, nodes, fresh = self.channels, self.scope.plan.nodes, copy_context
        ready, watch = channels.ready, self.scope.watch
        before, due = cancels(), monotonic() + SLICE_S
        index, ((_, value),) = ready.pop()
        node: Any = nodes[index]
        while True:
            self.node = node
            try:
                if node.threaded and watch is None:
                    node, value = await isolated(self._in_thread(node, value), fresh())
                    due = 0
                else:
                    if watch is None:
                        work = node.simple(value) if node.simple else self._briskly(node, value)
                    else:
                        work = self._watched(watch, node, value)
                    run = fresh().run
                    try:
                        signal = run(work.send, None)
                    except StopIteration as done:
                        value = done.value
                    else:
                        value = await carry_on(work, run, signal)
                        due = 0
                if (visit := self.visit) is not None:
                    if visit.owned or visit.paused:
                        await visit.release()
                    visit.closed, self.visit = True, None
                if not node.branches:
                    chosen: Any = ()
                elif node.chooses_at_once:
                    chosen = routing.route_at_once(self.scope, node, value)
                elif node.chooses_in_context:
                    chosen = fresh().run(routing.route_in_context, Visit(self.scope, node, self.parent), value)
                else:
                    chosen, due = await isolated(self._route(value), fresh()), 0
            except BaseException as error:
                return await self._fail(error, before)
            if (now := monotonic()) > due:
                self.node = None
                if due:
                    await asyncio.sleep(0)
                self.scope.check_cancel(before)
                if self.jobs.error is not None:
                    return None
                due = monotonic() + SLICE_S if due else now + SLICE_S
            if node.next is not None:
                node = node.next
                continue
            channels.report(node.index, value, chosen)
            if not ready:
                if self.jobs.frame.unsettled:
                    break
                channels.advance()
            if len(ready) != 1 or channels.steps > self.limit:
                break
            index, arrivals = ready[0]
            node = nodes[index]
            if node.simple is None and (node.brisk is None or self.scope.streaming or watch):
                break
            if len(arrivals) != 1 or type(value := arrivals[0][1]) is Flow:
                break
            ready.clear()
        self.node = None
        return None

    async def _watched(self, watch: Watch, node: Any, value: Any) -> Any:
        """`perform` for a simple node, in view of callbacks or of `events()`."""
        visit = self.visit = Visit(self.scope, node, self.parent)
        visit.form, visit.attempts = node.form, 1
        CURRENT.set(visit)
        try:
            try:
                await watch.started(visit, value)
                output = await (body.start(visit, node.form, value) if node.threaded else node.simple(value))
            except BaseException as error:
                await visit.end(error)
                raise
            if visit.owned or visit.paused:
                await visit.end()
        except BaseException as error:
            watch.failed(visit, error)
            raise
        visit.closed = True
        watch.ended(visit, output)
        return output

    async def _briskly(self, node: PlanNode, value: Any) -> Any:
        """`perform` for a brisk node. Any middleware that it has is idle."""
        visit = self.visit = Visit(self.scope, node, self.parent)
        assert node.brisk is not None
        form = visit.form = node.brisk
        CURRENT.set(visit)
        if node.pre is not None:
            value = _hooked(visit, node.pre, value)
        if endpoint := self.scope.wiring and self.scope.wiring.endpoints.get(node.index):
            output = await attempts.idly(endpoint, visit, value)
        else:
            output = await form.call(value, Context(visit, form.state_type))
        if node.post is None:
            return output
        if visit.owned or visit.paused:
            await visit.release()
        return _hooked(visit, node.post, output)

    async def _in_thread(self, node: PlanNode, value: Any) -> tuple[PlanNode, Any]:
        """Run `def` nodes for as long as they follow each other. Returns the last, with its output."""
        stopped = False

        def work() -> tuple[PlanNode, Any]:
            current: Any = node
            output = value
            while True:
                output = copy_context().run(current.simple, output)
                following = current.next
                if stopped or self.visit or following is None or not following.threaded or _is_unfinished(output):
                    return current, output
                self.node = current = following

        trip = Visit(self.scope, node, self.parent)
        trip.in_place = self.parent.is_top
        try:
            last, output = await threads.call(work, trip)
        finally:
            stopped = True
        if _is_unfinished(output) and (visit := self.here()):
            output = await body.finish(visit, output)
        return last, output

    async def _route(self, value: Any) -> list[int]:
        assert self.node is not None
        router = Visit(self.scope, self.node, self.parent)
        CURRENT.set(router)
        return await routing.route(router, value)

    async def _fail(self, error: BaseException, before: int) -> None:
        """The visit stays, closed, so that a thread which is left running is refused whatever it asks."""
        visit = self.here()
        assert visit is not None
        try:
            await visit.end(error)
        except BaseException as later:
            error = later
        self.jobs.frame.unsettled += 1
        self.jobs.ended_inline(visit, error, before)


def _hooked(visit: Visit, hook: Form, value: Any) -> Any:
    state = find_state(visit, hook.state_type)
    with state.lock:
        return at_once(hook.call((value, state.value), Context(visit, hook.state_type) if hook.wants_context else None))


def _is_unfinished(output: Any) -> bool:
    return type(output) not in _PLAIN and (isinstance(output, AsyncGeneratorType | Stream) or isawaitable(output))


_PLAIN = {str, int, float, dict, list, tuple, bool}
