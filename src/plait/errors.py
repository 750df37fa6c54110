"""Every error that Plait raises, in one tree.

PlaitError
    CompileError            the graph is wrong
    NodeRunError            a node raised; the original is `__cause__`
    GraphRunError           the graph itself could not go on
        MaxStepsError, NoOutputError, MergeError, MappingError, BranchError, NestingError
        RunTimeoutError, RunCancelledError
    Paused                  the run waits for a `Resume`
    ResumeError             a run cannot be started or resumed; nothing was changed
        UnknownRunError, RunExistsError, RunBusyError
    StoreError              the store failed
        LeaseLostError, DamagedStoreError
    DispatchError           Temporal cannot be reached, or no worker takes the run
    CodecError              a value cannot be saved or loaded exactly
    ConcatError             chunks cannot be joined
    StreamClosedError       a stream was used after it was closed
    UsageError              Plait was called wrongly
    MissingExtraError       an optional dependency is not installed

The packages for models, tools, retrieval, middleware and agents add their own under PlaitError.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from datetime import datetime

Path = tuple[str, ...]
"""Node names from the top graph down. The top graph itself is `()`."""


class PlaitError(Exception):
    """The root of Plait's errors. `path` names the node or graph at fault, and `run_id` the run, if there is one."""

    run_id: str | None = None

    def __init__(self, message: str, *, path: Path = ()) -> None:
        super().__init__(message)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than their message, so copying must not call __init__.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class Problem(NamedTuple):
    """One thing that is wrong with a graph."""

    node: str
    message: str
    remedy: str
    line: str = ""
    """Where it was declared, as `file:line`."""

    def __str__(self) -> str:
        return f"{self.message}\n    at {self.line}\n    fix: {self.remedy}"


class CompileError(PlaitError):
    """The graph is wrong. `problems` lists all that was found."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        super().__init__("\n".join([f"the graph has {count}:", *(f"  - {problem}" for problem in problems)]))
        self.problems = tuple(problems)


class NodeRunError(PlaitError):
    """The node at `path` raised the exception in `__cause__`."""


class GraphRunError(PlaitError):
    """The graph at `path` could not go on."""


class MaxStepsError(GraphRunError):
    """The call used up its `max_steps`. With a store, the run can be resumed."""


class NoOutputError(GraphRunError):
    """Nothing is left to run, and nothing has reached END."""


class MergeError(GraphRunError):
    """Values that met at a node could not be merged."""


class MappingError(GraphRunError):
    """A value does not fit the edge that it passed."""


class BranchError(GraphRunError):
    """A branch's condition raised, or chose what is not one of its targets."""


class NestingError(GraphRunError):
    """Graphs call each other more deeply than Plait allows."""


class RunTimeoutError(GraphRunError, TimeoutError):
    """The call did not end within its `timeout`."""


class RunCancelledError(GraphRunError):
    """The run was stopped from outside, with `runs.cancel`."""


InterruptKind = Literal["before", "after", "dynamic", "external"]


class Interrupt(NamedTuple):
    """One reason why a run is paused. A `"dynamic"` one needs an answer, given under its `id`."""

    id: str
    path: Path
    kind: InterruptKind
    info: Any = None
    expects: Mapping[str, Any] | None = None
    """The JSON schema of the answer."""
    public: bool = False
    """Whether the run's own client may see and answer it. Otherwise it is for the operator."""
    deadline: datetime | None = None
    """From this time on, in UTC, a `Resume` that does not answer it gives it `default` as its answer."""
    default: Any = None


class Paused(PlaitError):
    """The run is saved, and goes on when it is called with `Resume(run_id, answers)`."""

    run_id: str

    def __init__(self, run_id: str, interrupts: Sequence[Interrupt]) -> None:
        places = ", ".join(f"{each.kind} {show_path(each.path)}" for each in interrupts[:10])
        answers = ", {interrupt.id: answer}" if any(each.kind == "dynamic" for each in interrupts) else ""
        super().__init__(f"run {run_id!r} is paused ({places}); go on with Resume({run_id!r}{answers})")
        self.run_id = run_id
        self.interrupts = tuple(interrupts)


class ResumeError(PlaitError):
    """The run cannot be started or resumed as asked. Nothing was changed."""


class UnknownRunError(ResumeError):
    """The store has no run with this id."""


class RunExistsError(ResumeError):
    """A new run was started under an id that is in use."""


class RunBusyError(ResumeError):
    """Another caller is driving the run, or an earlier run of the conversation has not ended."""


class StoreError(PlaitError):
    """The store could not be read or written."""


class LeaseLostError(StoreError):
    """Another owner has taken the run over, so this one may no longer write."""


class DamagedStoreError(StoreError):
    """What was read is not what this version of Plait writes: a foreign file, a newer format or a damaged record."""


class DispatchError(PlaitError):
    """Temporal cannot be reached, or no worker takes the run. What was stored is kept."""


class CodecError(PlaitError):
    """A value would not come back exactly, or a stored one no longer fits its class."""


class ConcatError(PlaitError):
    """There is no rule that joins these chunks into one value."""


class StreamClosedError(PlaitError):
    """A stream was read, or a pipe was written, after it was closed."""


class UsageError(PlaitError):
    """Plait was called in a way that cannot work."""


class MissingExtraError(PlaitError, ImportError):  # type: ignore[misc]
    """The feature needs a package that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Surround the import of an optional dependency, so that its absence names the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error.name} is not installed. In Plait\'s folder, run: pip install ".[{extra}]"'
        raise MissingExtraError(message) from error


def show_path(path: Path) -> str:
    """A path as messages show it."""
    return repr("/".join(path)) if path else "the top graph"


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name: the nearest known names, or else the first of them."""
    from difflib import get_close_matches

    names = list(known)
    if near := get_close_matches(name, names):
        return f"did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "there are none to choose from"
    return f"use one of {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else ''}"
