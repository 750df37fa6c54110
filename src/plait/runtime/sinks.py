"""The buffer between a run and one reader of its `events()`."""

import logging
from collections.abc import Callable
from typing import Any

from plait.callbacks import Absent
from plait.errors import Paused, UsageError
from plait.events import Event, Pause, Result
from plait.runtime.visit import Visit
from plait.streams.feed import Feed


class Sink:
    """Takes `only` the events of some classes, or those that pass a test."""

    keep: Callable[[Event], object] | None = None
    is_full = False
    """Whether the next writer that can wait must `make_room`."""
    _has_logged = False

    def __init__(self, only: Any) -> None:
        self.feed: Feed[Event] = Feed()
        if callable(only) and not isinstance(only, type):
            self.keep = only
        elif only is not None:
            classes = tuple(only) if isinstance(only, tuple | list | set) else (only,)
            if not all(isinstance(each, type) and issubclass(each, Event) for each in classes):
                raise UsageError(f"only= takes classes from plait.events, or a test of an event, not {only!r:.60}")
            self.keep = lambda event: isinstance(event, classes)

    def put(self, event: Event) -> None:
        try:
            if self.keep is None or self.keep(event):
                self.is_full = self.feed.put(event)
        except Exception as error:
            if not self._has_logged:
                self._has_logged, error.__context__ = True, None
                logging.getLogger("plait").exception("the only= test of events() failed; such events are left out")

    async def make_room(self) -> None:
        self.is_full = False
        await self.feed.make_room()

    def finish(self, call: Visit, output: Any) -> None:
        shown = Absent.PRIVATE if call.private_output else output
        self.put(Result(call.scope.run.id, call.path, call.node.kind, call.number, shown))

    def pause(self, call: Visit, pause: Paused) -> None:
        self.put(Pause(pause.run_id, call.path, call.node.kind, call.number, pause.interrupts))
