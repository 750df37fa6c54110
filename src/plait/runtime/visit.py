"""A visit: one run of one node, or a piece of work inside that, such as an attempt, a `once` call or a `map` item."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

from plait.callbacks import mark_private
from plait.errors import NodeRunError, Path, UsageError, show_path
from plait.runtime import context
from plait.streams import Stream
from plait.streams.feed import Cursor, Feed, Flow
from plait.streams.tasks import close, stop

if TYPE_CHECKING:
    from concurrent.futures import Future

    from plait.callbacks import NodeRun
    from plait.graph.forms import Form
    from plait.graph.plan import PlanNode
    from plait.journal.records import Address, Segment
    from plait.runtime.endpoints import Provisional
    from plait.runtime.scope import Scope
    from plait.schedule import Arrivals


class PauseSignal(BaseException):
    """Unwinds a node that must wait. Catching it changes nothing, since the visit remembers that it has paused."""


class Visit:
    """There is one for most nodes that run, so what only some need has its default here and costs nothing."""

    form: Form
    arrivals: Arrivals
    segment: Segment | None = None
    """Its place in its parent, if it is a piece of a node's work."""
    streams = False
    """Whether its output goes on as a stream."""
    feed: Feed[Any] | None = None
    flow: Flow[Any] | None = None
    """Its feed from the start, until that is published to its successors."""
    sources: Sequence[Feed[Any]] = ()
    """The streams that it reads, or waits for."""
    paused = False
    closed = False
    cancelled = False
    in_place = False
    """Whether a `def` may run in the caller's own thread."""
    owned: dict[Any, None] | None = None
    counts: dict[tuple[str, str], int] | None = None

    # Middleware
    attempts = 0
    successes = 0
    base: Visit | None = None
    """For an attempt, the visit that it is an attempt at."""
    provisional: Provisional | None = None
    abandoned: Sequence[Future[Any]] = ()
    """Threads that an earlier attempt left running."""
    results: dict[Address, Any] | None = None
    """Those of `once` calls, for later attempts in a run with no journal."""

    # Callbacks and events
    watched: NodeRun | None = None
    """The attempt that has started and not ended."""
    failure: BaseException | None = None
    number = 0

    # The journal
    after: Sequence[Feed[Any]] = ()
    """Work that this depends on and that is not yet recorded. Each feed ends when its work is."""
    only_maps = False
    """Whether it does nothing with its items' results but return them. They may then share its commit."""
    began = 0.0
    senders: tuple[str, ...] = ()

    _path: Path | None = None
    _address: Address | None = None

    def __init__(self, scope: Scope, node: PlanNode, parent: Visit | None) -> None:
        self.scope = scope
        self.node = node
        self.parent = parent

    def here(self) -> Visit:
        return self

    @property
    def origin(self) -> Visit:
        """The node's own visit."""
        visit = self
        while visit.parent is not None and visit.parent.node is self.node and visit.parent.scope is self.scope:
            visit = visit.parent
        return visit

    @property
    def is_top(self) -> bool:
        """Whether it stands for a whole run."""
        return self.parent is None

    @property
    def is_live(self) -> bool:
        """Whether its chunks reach a caller as they are made."""
        return self.scope.live and self.node.index in self.scope.plan.live

    @property
    def private_input(self) -> bool:
        return self.node.index in self.scope.private_inputs

    @property
    def private_output(self) -> bool:
        return self.node.index in self.scope.private_outputs

    @property
    def path(self) -> Path:
        if self._path is None:
            self._path = (*self.scope.path, self.node.name)
        return self._path

    @property
    def address(self) -> Address:
        if self._address is None:
            if self.segment is None or self.parent is None:  # no journal gave it one, so it need only be unique
                self._address = (("node", os.urandom(16).hex(), 0),)
            else:
                self._address = (*self.parent.address, self.segment)
        return self._address

    def count(self, kind: str, name: str) -> Segment:
        """The segment of the next piece of work with this kind and name."""
        if self.counts is None:
            self.counts = {}
        before = self.counts.get((kind, name), 0)
        self.counts[kind, name] = before + 1
        return kind, name, before

    def piece(self, segment: Segment | None) -> Visit:
        piece = Visit(self.scope, self.node, self)
        piece.segment = segment
        return piece

    def context(self, state_type: Any) -> context.Context[Any, Any]:
        return context.Context(self, state_type)

    def check_open(self) -> None:
        if self.closed:
            raise UsageError(f"{show_path(self.path)} has ended, so its context can no longer be used", path=self.path)

    def own(self, resource: Any) -> None:
        """Have a task or an async iterator ended when this visit ends."""
        if self.owned is None:
            self.owned = {}
        self.owned[resource] = None

    def disown(self, resource: Any) -> None:
        if self.owned:
            self.owned.pop(resource, None)

    def read(self, source: Any, *, hold: bool = True) -> Stream[Any]:
        """A stream of a flow from its start, or of one value. With `hold`, its writer waits for it from now on."""
        cursor = Cursor(source if type(source) is Flow else Flow.of([source]))
        self.own(cursor.hold() if hold else cursor)
        return Stream(cursor)

    async def release(self, error: BaseException | None = None) -> None:
        """End all that the visit owns, newest first. Then raise the pause that its code may have swallowed."""
        cancel = error if isinstance(error, asyncio.CancelledError) else None
        while self.owned:
            resource, _ = self.owned.popitem()
            try:
                await (stop([resource]) if isinstance(resource, asyncio.Future) else _unwind(resource, cancel))
            except BaseException as later:
                await self.release(later)
                raise
        if self.paused and cancel is None:
            raise PauseSignal from None

    async def end(self, error: BaseException | None = None) -> None:
        """Release, and refuse all further use of the visit's context."""
        try:
            await self.release(error)
        finally:
            self.closed, self.cancelled = True, isinstance(error, asyncio.CancelledError)

    def blame(self, error: BaseException) -> BaseException:
        """The error that a failure in this visit ends the run with."""
        is_private = self.private_input or self.private_output
        if is_private and isinstance(error, Exception):
            mark_private(error)
        if self.scope.run.owns(error) or not isinstance(error, Exception | asyncio.CancelledError):
            return error
        cause = type(error).__name__
        if str(error) and not is_private:
            cause = f"{cause}: {error}"
        if (notes := getattr(error, "__notes__", None)) and not is_private:
            cause = f"{cause} ({'; '.join(map(str, notes))})"
        blamed = self.scope.error(NodeRunError, f"{show_path(self.path)} raised {cause}", self.path)
        blamed.__cause__ = _without_own_frames(error)
        return blamed


async def _unwind(iterator: AsyncIterator[Any], cancel: asyncio.CancelledError | None) -> None:
    """Close a generator. One at a `yield` gets the cancellation first, which its own timeout may have sent."""
    if cancel is not None and getattr(iterator, "ag_frame", None) is not None and hasattr(iterator, "athrow"):
        try:
            await iterator.athrow(cancel)
        except StopAsyncIteration, asyncio.CancelledError:
            return
    await close(iterator)


def _without_own_frames(error: BaseException) -> BaseException:
    """Drop the runtime's frames from the top of a traceback, so that it begins in the user's code."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        trace = trace.tb_next
    return error.with_traceback(trace or error.__traceback__)


_PLUMBING = ("plait.runtime", "plait.graph", "plait.streams", "concurrent.futures")
