"""What a caller says to go on with a saved run."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from plait.errors import Path, UsageError


class Resume:
    """Pass this in place of the input, in any call form, to go on with a paused, failed or crashed run.

    `answers` maps the ids of dynamic interrupts to their answers; the others stay open. `state` edits the top graph's
    state, and `states` those of nested graphs, by path. An edit is a mapping of fields to new values, or a function
    that changes the state in place or returns a new one. With the `version` of a `RunInfo`, the run goes on only if it
    has not changed since.
    """

    __slots__ = ("answers", "run_id", "states", "version")

    def __init__(
        self,
        run_id: str,
        answers: Mapping[str, Any] | None = None,
        *,
        state: Mapping[str, Any] | Callable[[Any], Any] | None = None,
        states: Mapping[Path, Mapping[str, Any] | Callable[[Any], Any]] | None = None,
        version: int | None = None,
    ) -> None:
        if not isinstance(answers, Mapping | None):
            raise UsageError(f"answers are given by id, as {{interrupt.id: answer}}, not as {type(answers).__name__}")
        self.run_id, self.version = run_id, version
        self.answers = dict(answers or {})
        self.states = dict(states or {}) | ({} if state is None else {(): state})

    def __repr__(self) -> str:
        return f"Resume({self.run_id!r})"


class Migration(NamedTuple):
    """How runs that were saved by an earlier version of a graph fit this one. Nodes are given by name or by path."""

    nodes: Mapping[str | Path, str] = {}
    """Each renamed node's old name, with its new one."""
    accept: Collection[str | Path] = ()
    """Nodes whose changed links or types, or the graphs that they call, are known to suit what was saved."""
    classes: Mapping[str, type] = {}
    """Each renamed class's old name, with today's class."""
    fields: Mapping[type, Callable[[dict[str, Any]], dict[str, Any]]] = {}
    """For a class whose fields have changed, a function from the stored fields to today's."""
