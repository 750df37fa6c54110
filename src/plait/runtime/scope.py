"""What the nodes of a run share: the `Run`, and a `Scope` for each graph in it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from plait.errors import Path, PlaitError

if TYPE_CHECKING:
    from plait.graph.plan import Plan
    from plait.journal.codec import Classes
    from plait.journal.journal import Journal
    from plait.runtime.portal import Portal
    from plait.runtime.selectors import Selector
    from plait.runtime.state import State
    from plait.runtime.visit import Visit
    from plait.runtime.watch import Listener, Watch
    from plait.runtime.wiring import Wiring

E = TypeVar("E", bound=PlaitError)


class Place(Protocol):
    def here(self) -> Visit | None: ...


CURRENT: ContextVar[Place | None] = ContextVar("plait", default=None)
"""Where the running code lies in a run. This is how a `Runnable` called inside a node joins it."""


def current_visit() -> Visit | None:
    place = CURRENT.get()
    return None if place is None else place.here()


class Run:
    """One call from outside, with all that joins it."""

    journal: Journal | None = None
    portal: Portal | None = None
    """The calling thread, if it is blocked in `sync` and free to run a `def` node itself."""
    pausing = False
    """Whether a pause has been asked for from outside."""
    pause_after: Collection[str] = ()
    """Names or kinds of node, after the next of which to pause."""
    listeners: Sequence[Listener] = ()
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
    private_inputs: Collection[int] = ()
    private_outputs: Collection[int] = ()

    def __init__(self, run: Run) -> None:
        self.run = run

    def inner(self, path: Path) -> Scope:
        scope = Scope.__new__(Scope)
        scope.__dict__ = self.__dict__.copy()
        scope.path, scope.depth = path, self.depth + 1
        return scope

    def error(self, kind: type[E], message: str, path: Path | None = None) -> E:
        """An error of this graph, which keeps its class on the way up."""
        error = kind(message, path=self.path if path is None else path)
        error.run_id = self.run.id
        return error
