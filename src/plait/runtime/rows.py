"""The short way through a plain frame, for as long as exactly one node is ready, and takes and gives a value.

The channels hear only of the last node of a row. A simple node gets no visit unless it calls a `Runnable`, and `def`
nodes that follow each other share one trip to a thread.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextvars import copy_context
from functools import partial
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from plait.graph.plan import PlanNode
from plait.runtime import body, brisk, threads
from plait.runtime.jobs import SLICE_S
from plait.runtime.routing import route_at_once
from plait.runtime.scope import CURRENT, cancels
from plait.runtime.stepping import carry_on, isolated
from plait.runtime.visit import Visit
from plait.schedule import Arrivals
from plait.streams.feed import Flow

if TYPE_CHECKING:
    from plait.runtime.frame import Frame

Entry = tuple[PlanNode, Any, Arrivals | None]
"""A node with its input, or with the arrivals that make its input."""


def take_lone(frame: Frame, *, threaded: bool = False) -> Entry | None:
    """Take the one node that is ready out of the channels, if it can go the short way."""
    channels = frame.channels
    if len(ready := channels.ready) != 1 or channels.steps > frame.limit:
        return None
    index, arrivals = ready[0]
    node = frame.plan.nodes[index]
    if node.brisk[frame.scope.streaming] is None or (threaded and not node.threaded):
        return None
    for _, value in arrivals:
        if type(value) is Flow:
            return None
    ready.clear()
    return (node, value, None) if node.direct and len(arrivals) == 1 else (node, None, arrivals)


class Rows:
    node: PlanNode | None = None
    """The node that is running."""
    visit: Visit | None = None
    """Its visit, if it has needed one."""
    stopped = False
    """Tells a thread that nobody waits for it any more."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.scope = frame, frame.scope

    def here(self) -> Visit | None:
        if self.visit is None and self.node is not None:
            self.visit = Visit(self.scope, self.node, self.frame.visit)
        return self.visit

    async def run(self, node: Any, value: Any, arrivals: Arrivals | None) -> None:
        """This is the hot loop, so it is flat."""
        CURRENT.set(self)
        frame, fresh, is_bare, streaming = self.frame, copy_context, self.frame.is_bare, self.scope.streaming
        before, due = cancels(), monotonic() + SLICE_S
        while True:
            self.node = node
            try:
                if node.threaded and is_bare:
                    node, value = await isolated(self._trip(node, value, arrivals), fresh())
                    due = 0
                else:
                    is_simple = node.simple and is_bare and arrivals is None
                    work, context = node.simple(value) if is_simple else self._visit(node, value, arrivals), fresh()
                    try:
                        signal = context.run(work.send, None)
                    except StopIteration as done:
                        value = done.value
                    else:
                        value = await carry_on(work, context, signal)
                        due = 0
                if (visit := self.visit) is not None:
                    if visit.owned or visit.paused:
                        await visit.release()
                    visit.closed, self.visit = True, None
                if node is None or not node.branches:
                    chosen: Any = ()
                elif type(chosen := route_at_once(self.scope, node, frame.visit, value)) is not list:
                    chosen, due = await isolated(chosen, fresh()), 0
            except BaseException as error:
                return await self._fail(error, before)
            if (now := monotonic()) > due:
                self.node = None
                if due:
                    await asyncio.sleep(0)
                self.scope.check_cancel(before)
                if frame.has_failed:
                    return None
                due = monotonic() + SLICE_S if due else now + SLICE_S
            if node is not None:
                following = node.next[streaming]
                if following is not None and chosen == node.onward and (not node.steps or self._count_steps(node)):
                    node, arrivals = following, None
                    continue
                self._report(node, value, chosen)
            if (entry := take_lone(frame)) is None:
                self.node = None
                return None
            node, value, arrivals = entry

    def _count_steps(self, node: PlanNode) -> bool:
        """False if the way to the next node would pass the limit, which the long way then reports."""
        channels = self.frame.channels
        if channels.steps + node.steps > self.frame.limit:
            return False
        channels.steps += node.steps
        return True

    def _report(self, node: PlanNode, output: Any, chosen: Collection[int]) -> None:
        channels = self.frame.channels
        channels.report(node.index, output, chosen)
        if not channels.ready and not self.frame.unsettled:
            channels.advance()

    async def _report_later(self, node: PlanNode, output: Any, chosen: Awaitable[Collection[int]]) -> None:
        self._report(node, output, await chosen)

    def _visit(
        self, node: Any, value: Any, arrivals: Arrivals | None, in_thread: bool = False
    ) -> Coroutine[Any, Any, Any]:
        visit = self.visit = Visit(self.scope, node, self.frame.visit)
        visit.form = node.brisk[self.scope.streaming]
        if not visit.form.native:
            visit.in_place = self.frame.is_alone
        return brisk.perform(visit, value, arrivals, in_thread)

    async def _trip(self, *entry: Any) -> tuple[PlanNode | None, Any]:
        """Run `def` nodes in a thread. Returns the last with its output, or None if the channels have heard of it."""
        trip = Visit(self.scope, entry[0], self.frame.visit)
        trip.in_place = self.frame.is_alone
        try:
            node, output, finish = await threads.call(partial(self._in_thread, *entry), trip)
        except BaseException:
            self.stopped = True
            raise
        return node, await finish() if finish else output

    def _in_thread(
        self, node: Any, value: Any, arrivals: Arrivals | None
    ) -> tuple[PlanNode | None, Any, Callable[[], Awaitable[Any]] | None]:
        """The last of the three is what is left of the node's work for the event loop to do."""
        while True:
            self.node, context = node, copy_context()
            work = None if node.simple and arrivals is None else self._visit(node, value, arrivals, in_thread=True)
            if self.stopped:  # only now, so that a visit which has begun is sure to be found and closed
                if work is not None:
                    work.close()
                return None, None, None
            if work is None:
                value = context.run(node.simple, value)
                if body.is_unfinished(value):
                    return node, None, partial(body.finish, self.here(), value)  # type: ignore[arg-type]
            else:
                try:
                    return node, None, partial(carry_on, work, context, context.run(work.send, None))
                except StopIteration as done:
                    value = done.value
            if (visit := self.visit) is not None:
                if visit.owned or visit.paused:
                    return node, value, None
                visit.closed, self.visit = True, None
            if self.stopped or self.frame.has_failed:
                return node, value, None
            chosen: Any = route_at_once(self.scope, node, self.frame.visit, value) if node.branches else ()
            if isinstance(chosen, CoroutineType):
                return None, None, partial(self._report_later, node, value, chosen)
            following = node.next[self.scope.streaming]
            if following and following.threaded and chosen == node.onward and self._count_steps(node):
                node, arrivals = following, None
                continue
            self._report(node, value, chosen)
            if (entry := take_lone(self.frame, threaded=True)) is None:
                return None, None, None
            node, value, arrivals = entry

    async def _fail(self, error: BaseException, before: int) -> None:
        """The visit stays, closed, so that a thread which is left running is refused whatever it asks."""
        visit = self.here()
        assert visit is not None
        try:
            await visit.end(error)
        except BaseException as later:
            error = later
        self.frame.equip()
        self.frame.unsettled += 1
        self.frame.jobs.ended_inline(visit, error, before)
