"""The two ends of a frame: the stream that comes in at START, and the value or stream that goes out at END."""

import asyncio
from collections.abc import AsyncIterable
from typing import TYPE_CHECKING, Any

from plait.runtime import body, inputs
from plait.runtime.scope import CURRENT
from plait.runtime.visit import PauseSignal, Visit
from plait.streams.feed import Feed, Flow
from plait.streams.stream import pour
from plait.streams.tasks import close, stop

if TYPE_CHECKING:
    from plait.runtime.frame import Frame
    from plait.runtime.nesting import Outlet


class Ports:
    intake: asyncio.Task[None] | None = None
    """Reads the input stream. It is no job: a graph that has its output need not read its input to the end."""
    end: Visit | None = None
    shown: object = None
    """The last output that a live node has sent to the caller."""
    sent: Feed[Any] | None = None
    kept: Flow[Any] | None = None

    def __init__(self, frame: Frame, outlet: Outlet | None) -> None:
        self.frame, self.outlet = frame, outlet

    def take_in(self, start: Visit, chunks: AsyncIterable[Any]) -> Flow[Any]:
        self.source, self.feed = chunks, inputs.Intake(self.frame.plan.input_type)
        self.intake = asyncio.Task(self._take_in(start), context=self.frame.context.copy())
        return Flow(self.feed)

    async def _take_in(self, start: Visit) -> None:
        frame, feed = self.frame, self.feed
        recorder = frame.recorder if frame.visit.is_top else None  # any other graph is given its input again
        kept = Flow(feed) if recorder else None
        try:
            await pour(self.source, feed)
            if recorder:
                recorder.finished(start, kept)
                await recorder.journal.flush()
        except BaseException as error:
            if not isinstance(error, PauseSignal | asyncio.CancelledError):
                start.feed = feed
                frame.jobs.fail(error, start)
            feed.end(error)
        feed.end()

    async def drain(self) -> None:
        """Before a pause, the input must be on record, since the caller will not send it again."""
        if self.intake is not None and self.frame.recorder and self.frame.visit.is_top:
            await self.feed.finished()

    async def close(self) -> None:
        assert self.intake is not None
        try:
            await stop([self.intake])
        finally:
            self.feed.end(asyncio.CancelledError())
            await close(self.source)

    def show(self, output: Any) -> None:
        """Send a live node's output to a caller that streams."""
        if self.outlet is not None and self.frame.scope.live:
            self.shown = output
            self.outlet(output if type(output) is Flow else Flow.of([output]))

    def reach_end(self, visit: Visit) -> None:
        frame = self.frame
        if self.outlet is not None and frame.plan.marked and frame.unsettled > 1 and not frame.visit.is_top:
            frame.deferred = [*frame.deferred, visit]  # the graph around would take a first chunk for the end of pauses
            return
        frame.unsettled -= 1
        self.end = visit
        if self.outlet is None:
            return
        if any(type(output) is Flow and inputs.is_ordering(visit, link) for link, output in visit.arrivals):
            frame.jobs.spawn(visit, self._send_later)
        else:
            self._send(visit)

    async def _send_later(self, visit: Visit) -> None:
        await inputs.await_orderings(visit, visit.arrivals)
        self._send(visit)

    def _send(self, visit: Visit) -> None:
        assert self.outlet is not None
        arrivals, visit.arrivals = visit.arrivals, []
        is_shown = self.shown is not None and any(output is self.shown for _, output in arrivals)
        flow = inputs.open_stream(visit, arrivals, self.frame.jobs.spawn)
        self.sent = flow.feed
        if self.frame.recorder or self.frame.scope.watch:
            self.kept = flow if self.frame.recorder or self.frame.plan.as_node.has_plain_form else Flow.of(())
        if not is_shown:
            self.outlet(flow)

    async def output(self) -> Any:
        """The output, once every job has ended."""
        assert self.end is not None
        if self.sent is not None:
            await self.sent.finished()
            return self.kept
        arrivals = self.end.arrivals
        if self.end.node.direct and len(arrivals) == 1:
            return await body.value_of(self.end, arrivals[0][1])
        CURRENT.set(self.frame.visit)
        try:
            return await inputs.assemble(self.end, arrivals, self.frame.jobs.spawn)
        finally:
            await self.end.end()
