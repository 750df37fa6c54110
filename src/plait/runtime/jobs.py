"""The tasks of one frame: starting them, hearing how they end, and stopping them all."""

import asyncio
from collections.abc import Collection
from time import monotonic
from typing import TYPE_CHECKING, Any

from plait.runtime.inputs import Work
from plait.runtime.scope import CURRENT, cancels
from plait.runtime.visit import PauseSignal, Visit
from plait.schedule import Arrivals
from plait.streams.feed import Flow
from plait.streams.tasks import cancel, wait_out

if TYPE_CHECKING:
    from plait.runtime.frame import Frame

SLICE_S = 0.0005
"""How long nodes that never suspend may keep the event loop to themselves."""
_GRACE_S = 1.0


class Jobs:
    error: BaseException | None = None
    """The first failure, which the frame ends with."""
    waiter: asyncio.Future[None] | None = None
    spared: Collection[asyncio.Task[None]] = ()
    due = 0.0

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.loop = frame.scope.run.loop
        self.tasks: dict[Visit, asyncio.Task[None]] = {}

    def spawn(self, visit: Visit, work: Work) -> None:
        """Run `work(visit)` as a job. When it ends, so does the visit's feed."""
        # Not create_task: an eager task factory would run the job before the frame has finished launching it.
        self.tasks[visit] = task = asyncio.Task(
            self._job(visit, work), loop=self.loop, context=self.frame.context.copy()
        )
        if self.error is not None:
            cancel(task)

    def spawn_simple(self, ready: list[tuple[int, Arrivals]]) -> list[tuple[int, Arrivals]]:
        """In a plain frame, start those of the ready nodes that use no feature, and return the others."""
        frame, loop, tasks, others = self.frame, self.loop, self.tasks, []
        scope, parent, nodes, fresh = frame.scope, frame.visit, frame.plan.nodes, frame.context.copy
        for entry in ready:
            node, arrivals = nodes[entry[0]], entry[1]
            if (
                node.simple
                and not (node.threaded or node.branches)
                and len(arrivals) == 1
                and type(value := arrivals[0][1]) is not Flow
            ):
                visit = Visit(scope, node, parent)
                tasks[visit] = asyncio.Task(self._simple_job(visit, value), loop=loop, context=fresh())
            else:
                others.append(entry)
        return others

    async def _job(self, visit: Visit, work: Work) -> None:
        try:
            running = work(visit)
            del work  # which may hold a stream from its start
            await running
        except BaseException as error:
            self._leave(visit, error)
        else:
            self._leave(visit, None)

    async def _simple_job(self, visit: Visit, value: Any) -> None:
        """`_job` and `perform` for a node with no feature in use, which halves the cost of a wide fan-out."""
        CURRENT.set(visit)
        try:
            try:
                output = await visit.node.simple(value)  # type: ignore[misc]
            except BaseException as error:
                await visit.end(error)
                raise
            if visit.owned or visit.paused:
                await visit.end()
            visit.closed = True
            frame = self.frame
            frame.channels.report(visit.node.index, output, ())
            frame.unsettled -= 1
        except BaseException as error:
            self._leave(visit, error)
        else:
            self._leave(visit, None)

    def _leave(self, visit: Visit, error: BaseException | None) -> None:
        del self.tasks[visit]
        if error is not None:
            self.ended(visit, error)
        elif visit.feed is not None:
            visit.feed.end()
        if self.error is None and self.tasks:
            frame = self.frame
            if frame.channels.ready or frame.pending or not frame.unsettled:
                try:
                    frame.dispatch()
                except Exception as failure:
                    self.fail(failure)
        elif self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)

    def ended(self, visit: Visit, error: BaseException) -> None:
        """A visit has paused, failed or been cancelled."""
        if self.error is None and isinstance(error, PauseSignal):
            self.frame.park()
        elif self.error is None:
            self.fail(visit.blame(error), visit)
        if visit.feed is not None:
            visit.feed.end(self.error or error)

    def fail(self, error: BaseException, source: Visit | None = None) -> None:
        """Cancel all jobs, but for those that carry the chunks which a failed stream has made on to the caller."""
        if self.error is not None:
            return
        self.error = error
        failed = {source.feed} if source is not None and self.frame.ports.outlet is not None else set()
        spared = self.spared = []
        for visit, task in self.tasks.items():
            if visit.feed is not None and not failed.isdisjoint(visit.sources):
                failed.add(visit.feed)
                spared.append(task)
            else:
                cancel(task)
        if self.waiter is not None and not self.waiter.done():
            self.waiter.set_result(None)

    def wait(self) -> asyncio.Future[None]:
        """Until no job is left, or one has failed."""
        self.waiter = self.loop.create_future()
        return self.waiter

    async def abort(self, error: BaseException) -> None:
        """Leave no job behind."""
        self.fail(error)
        if not self.tasks:
            return
        try:
            if self.spared and error is self.error:
                await asyncio.wait(self.spared, timeout=_GRACE_S)
        finally:
            for task in self.spared:
                cancel(task)
            try:
                await wait_out(list(self.tasks.values()))
            finally:
                for visit in self.tasks:  # those that were cancelled before their first step
                    if visit.feed is not None:
                        visit.feed.end(self.error)

    def ended_inline(self, visit: Visit, error: BaseException, before: int) -> None:
        """Like `ended`, for a visit that ran in the driver's task, where a cancellation may be the driver's own."""
        if isinstance(error, asyncio.CancelledError) and cancels() > before:
            raise error
        self.frame.scope.check_cancel(before)
        self.ended(visit, error)

    async def breathe(self) -> None:
        """After a node that ran in the driver's task, let other tasks run now and then."""
        if not self.due:
            self.due = monotonic() + SLICE_S
        elif monotonic() > self.due:
            await asyncio.sleep(0)
            self.due = monotonic() + SLICE_S
