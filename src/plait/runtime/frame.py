"""The one loop: start the nodes that are ready, report their outputs to the channels, and ask what is ready now.

A frame drives one graph once. A lone ready node runs in the driver's own task. Others run as jobs, and a job that ends
starts its successors itself, so the driver wakes only when no job is left, or when one has failed.
"""

import sys
from collections.abc import Collection
from contextvars import copy_context
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

from plait.errors import MaxStepsError, NoOutputError, show_path
from plait.runtime import inputs, performing
from plait.runtime.jobs import Jobs
from plait.runtime.ports import Ports
from plait.runtime.rows import Rows, take_lone
from plait.runtime.scope import CURRENT, Scope, cancels
from plait.runtime.state import State
from plait.runtime.stepping import isolated
from plait.runtime.visit import PauseSignal, Visit
from plait.schedule import SINK, SOURCE, Arrivals
from plait.streams.feed import Feed, Flow

if TYPE_CHECKING:
    from plait.errors import InterruptKind
    from plait.runtime.nesting import Outlet
    from plait.runtime.recording import Recorder


class Frame:
    recorder: Recorder | None = None
    is_equipped = False
    halted = False
    """Whether a pause is coming, so that nothing more starts."""
    parked = False
    """Whether some node waits for a resume."""
    interrupted = False
    """Whether a node has paused in this call. Its siblings' successors then wait, and their marks are not looked at."""
    deferred: Collection[Visit] = ()
    """Ready, but held until another node settles."""

    def __init__(self, scope: Scope, visit: Visit, outlet: Outlet | None, max_steps: int | None) -> None:
        """`visit` is that of the graph as a whole. With an `outlet`, the output is streamed there."""
        self.scope, self.visit, self.plan = scope, visit, scope.plan
        self.channels = scope.plan.schedule.open()
        self.max_steps = self.limit = max_steps or scope.plan.max_steps or sys.maxsize
        self.outlet, self.unsettled = outlet, 0
        wiring = scope.wiring if scope.wiring is not None and scope.wiring.endpoints else None
        is_wrapped = wiring is not None and (scope.watch is not None or not wiring.is_idle)
        self.is_plain = not (scope.run.journal or scope.plan.marked or is_wrapped)
        """Whether nodes can go the short way."""
        self.is_bare = self.is_plain and not (wiring or scope.watch)
        """Whether nothing needs to know of a simple node but the channels."""

    def equip(self) -> None:
        """Make what the long way needs. Thousands of runs that wait on the short way are quicker without it."""
        if not self.is_equipped:
            self.is_equipped = True
            self.context, self.jobs, self.ports = copy_context(), Jobs(self), Ports(self, self.outlet)
            self.pending: list[Visit] = []

    @property
    def has_failed(self) -> bool:
        return self.is_equipped and self.jobs.error is not None

    @property
    def is_alone(self) -> bool:
        """Whether the event loop has nothing else to do while a lone node runs."""
        has_output_waiting = self.is_equipped and (self.ports.sent is not None or self.ports.shown is not None)
        return self.is_bare and (self.visit.is_top or self.visit.in_place) and not has_output_waiting

    async def drive(self, value: Any, is_stream: bool) -> Any:
        """Run the graph on a value or a stream. Returns its output, if that is not streamed or must be recorded."""
        outside = CURRENT.get()
        try:
            self._begin(value, is_stream)
            del value
            while not self.has_failed:
                is_busy = self.halted or (self.is_equipped and (self.jobs.tasks or self.pending))
                if self.is_plain and not is_busy and (entry := take_lone(self)):
                    rows, entry = Rows(self).run(*entry), None
                    await rows
                    CURRENT.set(outside)
                    if self.has_failed:
                        break
                self.equip()
                if self._has_only_end_left():
                    self.ports.end = self._visit(*self.channels.ready.pop())
                    return await self.ports.output()
                if (lone := self.dispatch(may_inline=True)) is not None:
                    await self._run_inline(lone)
                elif self.jobs.tasks:
                    await self.jobs.wait()
                elif self.jobs.error is None:
                    return await self._conclude()
            raise self.jobs.error  # type: ignore[misc]
        except BaseException as error:
            self.equip()
            await self.jobs.abort(error)
            raise
        finally:
            if self.ports.intake is not None:
                await self.ports.close()
            CURRENT.set(outside)
            del self.jobs.frame, self.ports.frame  # so that a run is freed at once, with no collector

    def _begin(self, value: Any, is_stream: bool) -> None:
        scope, plan = self.scope, self.plan
        if scope.run.journal is not None:
            from plait.runtime.recording import Recorder

            self.recorder = Recorder(self, scope.run.journal)
        if plan.state is not None:
            state = self.recorder.open_state(plan.state) if self.recorder else State(plan.state(), scope, ())
            scope.states = (state, *scope.states)
        if self.is_plain and not is_stream and not plan.nodes[SOURCE].branches:
            self.channels.report(SOURCE, value, ())
            self.channels.advance()
            return
        self.equip()
        start = Visit(scope, plan.nodes[SOURCE], self.visit)
        self.unsettled += 1
        if not self.recorder or self.recorder.admit(start):
            self.route(start, self.ports.take_in(start, value) if is_stream else value)

    def _has_only_end_left(self) -> bool:
        """Whether the output can be made at once, which saves a third of the time of a small graph."""
        channels = self.channels
        if len(channels.ready) != 1 or channels.ready[0][0] != SINK or channels.dropped or channels.steps > self.limit:
            return False
        return self.is_plain and not (
            self.unsettled or self.outlet or self.jobs.tasks or self.halted or self.jobs.error
        )

    def dispatch(self, *, may_inline: bool = False) -> Visit | None:
        """Start all that can start, except a lone node that the driver can run itself."""
        while self._collect() and self._may_start():
            batch, self.pending = self.pending, []
            if self.recorder:
                batch = self.recorder.first_of(batch)
            if len(batch) == 1 and not self.jobs.tasks and batch[0].node.index != SINK and not self._prepare(batch[0]):
                if not may_inline:
                    self.pending = batch
                    return None
                if self.recorder:
                    self.recorder.launch(batch[0])
                return batch[0]
            for visit in batch:
                self._launch(visit)
        return None

    def _collect(self) -> bool:
        """Make visits of what the channels have ready, replaying those that are on record. True if any is left."""
        channels, ready = self.channels, self.channels.ready
        while True:
            if not ready and not self.unsettled and (self.scope.streaming or not self.jobs.tasks):
                channels.advance()
            if not ready:
                return bool(self.pending)
            batch = ready.copy()
            ready.clear()
            self.unsettled += len(batch)
            if self.is_bare and (len(batch) > 1 or self.jobs.tasks) and self._may_start():
                batch = self.jobs.spawn_simple(batch)
            for index, arrivals in batch:
                visit = self._visit(index, arrivals)
                if not self.recorder or self.recorder.admit(visit):
                    self.pending.append(visit)

    def _visit(self, index: int, arrivals: Arrivals) -> Visit:
        visit = Visit(self.scope, self.plan.nodes[index], self.visit)
        visit.arrivals = arrivals
        return visit

    def _may_start(self) -> bool:
        if self.recorder:
            self.recorder.reset_steps()
        if self.halted or self.jobs.error is not None:
            return False
        if self.plan.before:
            self._stop_before()
        if self.scope.run.pausing and any(visit.node.index != SINK for visit in self.pending):
            self._stop(self.visit, "external")
        return not self.halted and self.channels.steps <= self.limit

    def _prepare(self, visit: Visit) -> bool:
        """Choose the visit's form, and return whether its output goes on as a stream."""
        node = visit.node
        if self.recorder:
            self.recorder.load(visit)
        if sources := [output.feed for _, output in visit.arrivals if type(output) is Flow]:
            visit.sources = sources
        if node.form is not None:
            visit.form = node.form
        else:
            is_wrapped = not node.graph and self.scope.wiring and node.index in self.scope.wiring.endpoints
            is_stream = node.pre.gives_stream if node.pre else bool(sources) and not is_wrapped
            visit.form = node.table[is_stream][self.scope.streaming]
        visit.streams = node.post.gives_stream if node.post else visit.form.gives_stream and not node.spec.update
        return visit.streams

    def _launch(self, visit: Visit) -> None:
        node = visit.node
        streams = self._prepare(visit)
        if node.index == SINK:
            self.ports.reach_end(visit)
            return
        if self.recorder:
            self.recorder.launch(visit)
        self.jobs.spawn(visit, partial(performing.perform, self))
        if streams:
            visit.feed = Feed(node.output_type)
            visit.flow = Flow(visit.feed)
            if inputs.is_at_hand(visit) and not (node.graph and node.graph.marked):
                self._publish(visit)

    async def _run_inline(self, visit: Visit) -> None:
        visit.in_place = self.is_alone
        before = cancels()
        try:
            await isolated(performing.perform(self, visit), self.context.copy())
        except BaseException as error:
            self.jobs.ended_inline(visit, error, before)
        self.scope.check_cancel(before)
        await self.jobs.breathe()

    def publish(self, visit: Visit) -> None:
        """A job's stream is about to be made, so its readers can start."""
        self._publish(visit)
        self.dispatch()

    def _publish(self, visit: Visit) -> None:
        flow, visit.flow = visit.flow, None
        assert flow is not None
        if visit.node.spec.live:
            self.ports.show(flow)
        self.route(visit, flow)

    def route(self, visit: Visit, output: Any) -> None:
        """Settle a visit: now, or in a job if it has branches to ask."""
        if visit.node.branches:
            job = Visit(self.scope, visit.node, self.visit)
            self.jobs.spawn(job, lambda _: performing.choose(self, visit, output))
        else:
            self.settle(visit, output, ())

    def settle(self, visit: Visit, output: Any, chosen: Collection[int]) -> None:
        node, run = visit.node, self.scope.run
        self.channels.report(node.index, output, chosen)
        self.unsettled -= 1
        if self.deferred:
            self.pending, self.deferred = [*self.deferred, *self.pending], ()
        if node.spec.live and visit.streams is False and hasattr(visit, "form"):
            self.ports.show(output)
        if node.index in self.plan.after:
            self._stop(visit, "after")
        if run.pause_after and (node.name in run.pause_after or node.kind in run.pause_after):
            run.pausing = True

    def park(self) -> None:
        """A node has paused. A question that the caller has already seen does not hold the others up."""
        journal = self.scope.run.journal
        self.parked = True
        if journal is None or journal.has_news:
            self.halted = self.interrupted = True

    def _stop_before(self) -> None:
        for visit in self.pending:
            if visit.node.index in self.plan.before:
                self._stop(visit, "before")

    def _stop(self, visit: Visit, kind: InterruptKind) -> None:
        self.halted |= not self.recorder or self.recorder.stop(visit, kind)

    async def _conclude(self) -> Any:
        """Nothing runs, and nothing more can start."""
        scope = self.scope
        for never_run in [*self.pending, *starmap(self._visit, self.channels.dropped)]:
            if self.recorder and len(never_run.arrivals) > 1:
                self.recorder.load(never_run)
            inputs.check_merge(never_run, never_run.arrivals)
        if self.halted or self.parked:
            if not self.interrupted:
                self._stop_before()
            await self.ports.drain()
            self.visit.paused = True
            raise PauseSignal
        if self.pending:
            message = f"{show_path(scope.path)} did not end within max_steps={self.max_steps}; is a loop endless?"
            raise scope.error(MaxStepsError, message)
        if self.ports.end is None:
            raise scope.error(
                NoOutputError, f"nothing reached END of {show_path(scope.path)}: no branch chose a way there"
            )
        return await self.ports.output()
