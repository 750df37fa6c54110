"""What the nodes of a run share: the `Run`, and a `Scope` for each graph in it."""

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol

from plait.callbacks import mark_private
from plait.errors import Path, PlaitError
from plait.streams.tasks import doomed

if TYPE_CHECKING:
    from plait.graph.forms import Form
    from plait.graph.plan import Plan, PlanNode
    from plait.journal.codec import Classes
    from plait.journal.journal import Journal
    from plait.runtime.listeners import Listener
    from plait.runtime.portal import Portal
    from plait.runtime.selectors import Selector
    from plait.runtime.state import State
    from plait.runtime.threads import Wakeups
    from plait.runtime.visit import Visit
    from plait.runtime.watch import Watch
    from plait.runtime.wiring import Wiring


class Place(Protocol):
    def here(self) -> Visit | None: ...


CURRENT: ContextVar[Place | None] = ContextVar("plait", default=None)
"""Where the running code lies in a run. This is how a `Runnable` called inside a node joins it."""


def current_visit() -> Visit | None:
    place = CURRENT.get()
    return None if place is None else place.here()


def cancels() -> int:
    """How often the current task has been cancelled."""
    task: Any = asyncio.current_task()
    return task.cancelling()  # type: ignore[no-any-return]


class Host(Protocol):
    """Whoever drives a run as one of many machines. A run in one process has none."""

    def place(self, visit: Visit, queue: str, form: Form, value: Any) -> Any:
        """Start a node's body or a `map` item on the workers of a queue, like `body.start`."""


class Run:
    """One call from outside, with all that joins it."""

    journal: Journal | None = None
    host: Host | None = None
    portal: Portal | None = None
    """The calling thread, if it is blocked in `sync` and free to run a `def` node itself."""
    wakeups: Wakeups | None = None
    pausing = False
    """Whether a pause has been asked for from outside."""
    pause_after: Collection[str] = ()
    """Names or kinds of node, after the next of which to pause."""
    listeners: dict[int, Listener] = {}  # noqa: RUF012 (a run that is watched gets its own)
    notes: dict[str, str]
    numbers: count[int]

    def __init__(self, run_id: str | None) -> None:
        self._id = run_id
        self.loop = asyncio.get_running_loop()

    @property
    def id(self) -> str:
        if self._id is None:
            self._id = os.urandom(16).hex()
        return self._id

    def owns(self, error: BaseException) -> bool:
        """Whether an error has already been given its place in this run."""
        return isinstance(error, PlaitError) and error.run_id == self.id


class Scope:
    """One graph's part of a run. What it does not set itself, it has from the graph around it."""

    plan: Plan
    classes: Classes
    """Those that stored values may have, in a run with a journal."""
    path: Path = ()
    depth = 0
    deps: Any = None
    options: Sequence[tuple[Selector, Mapping[str, Any]]] = ()
    states: Sequence[State] = ()
    """Innermost first."""
    watch: Watch | None = None
    wiring: Wiring | None = None
    streaming = False
    """Whether somebody reads chunks as they come, so that a node with several forms should stream."""
    live = False
    """Whether this graph's output chunks reach a caller, from whom they cannot be taken back."""
    limits: Sequence[asyncio.Timeout] = ()
    """The timeouts that end this part of the run."""
    private_inputs: Collection[int] = ()
    private_outputs: Collection[int] = ()

    def __init__(self, run: Run) -> None:
        self.run = run

    def inner(self, path: Path) -> Scope:
        scope = Scope.__new__(Scope)
        scope.__dict__ = self.__dict__.copy()
        scope.path, scope.depth = path, self.depth + 1
        return scope

    def check_cancel(self, before: int) -> None:
        """Stop if the code that has just run in this task swallowed the run's cancellation.

        `before` is what `cancels()` gave beforehand. A higher count does not prove it: code that cancels its own
        task, and catches that, may leave the count raised.
        """
        task: Any = asyncio.current_task()
        if task.cancelling() > before:
            if task in doomed or any(limit.expired() for limit in self.limits):
                raise asyncio.CancelledError
            while task.cancelling() > before:
                task.uncancel()

    def error[E: PlaitError](self, kind: type[E], message: str, path: Path | None = None) -> E:
        """An error of this graph, which keeps its class on the way up."""
        error = kind(message, path=self.path if path is None else path)
        error.run_id = self.run.id
        return error

    def value_error[E: PlaitError](self, kind: type[E], node: PlanNode, message: str) -> E:
        """An error of this graph about a value that enters or leaves a node, which it may quote."""
        error = self.error(kind, message)
        if node.index in self.private_inputs or node.index in self.private_outputs:
            mark_private(error)
        return error
