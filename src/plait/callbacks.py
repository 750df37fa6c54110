"""Callbacks: code that watches runs, and cannot change them."""

from collections.abc import Awaitable, Callable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

from plait.errors import NodeRunError, Path, PlaitError, UsageError
from plait.streams import Stream

if TYPE_CHECKING:
    from plait.graph.description import Description

__all__ = ["Absent", "Callback", "NodeRun", "PrivateError", "add_global_callback", "loggable"]

_MARK = "__plait_private__"


class Absent(Enum):
    """Stands in for an input or output that a callback or event does not carry."""

    STREAMED = "streamed"
    """It went by as a stream."""
    PRIVATE = "private"
    """It is the input or output of a private node."""
    PAUSED = "paused"
    """The node paused before it had an output."""
    DISCARDED = "discarded"
    """Middleware set this attempt aside."""


class PrivateError(PlaitError):
    """Stands in for an error whose text may quote a private or redacted value. `kind` is the name of its class."""

    def __init__(self, kind: str, path: Path) -> None:
        super().__init__(f"{kind} (the details may be private)", path=path)
        self.kind = kind


def mark_private(error: BaseException) -> None:
    """Note that an error may quote a private value, as may any other that it leads to."""
    vars(error)[_MARK] = True


def loggable(error: BaseException) -> BaseException:
    """The error itself, or a `PrivateError` if it or one of its causes may quote a private or redacted value."""
    seen, left = set(), [error]
    while left:
        if _MARK in vars(each := left.pop()):
            cause = (error.__cause__ if isinstance(error, NodeRunError) else None) or error
            return PrivateError(type(cause).__name__, error.path if isinstance(error, PlaitError) else ())
        if id(each) not in seen:
            seen.add(id(each))
            left += [link for link in (each.__cause__, each.__context__) if link is not None]
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return error


class NodeRun:
    """One attempt of a node, or one call of a graph. Each of its callbacks gets the same object, so it can be a key."""

    def __init__(
        self,
        path: Path,
        name: str,
        kind: str,
        run_id: str,
        attempt: int,
        parent: NodeRun | None,
        attributes: Mapping[str, Any],
        notes: dict[str, str],
    ) -> None:
        self.path = path
        self.name = name
        self.kind = kind
        """`"function"`, `"graph"`, `"passthrough"`, or a component's, such as `"model"` or `"tool"`."""
        self.run_id = run_id
        self.attempt = attempt
        """Counted from 1. It is 0 where middleware answered and the node never ran."""
        self.parent = parent
        self.attributes = attributes
        """What a component says of itself, such as a model's name."""
        self.notes = notes
        """What callbacks write here when a stored run starts, they find again when it is resumed."""

    def __repr__(self) -> str:
        return f"NodeRun({'/'.join(self.path)!r}, kind={self.kind!r}, attempt={self.attempt})"


class Callback:
    """Override the methods that you need. An exception in one is logged, and the run goes on.

    Each `on_start` is followed by exactly one `on_end` or `on_error`. A `def` method is called in the node's own
    context, so it must be quick. An `async def` method is queued, in order, and never delays a node.
    """

    def on_compile(self, graph: Description) -> None:
        """A graph has been compiled with this callback, or while it was global."""

    def on_start(self, node: NodeRun, input: Any) -> Awaitable[None] | None:
        """The node is about to run."""

    def on_end(self, node: NodeRun, output: Any) -> Awaitable[None] | None:
        """The node has finished, its stream included. A pause ends it too, with `Absent.PAUSED`."""

    def on_error(self, node: NodeRun, error: BaseException) -> Awaitable[None] | None:
        """The node failed or was cancelled, before or during its stream."""

    def on_answered(self, node: NodeRun, output: Any) -> Awaitable[None] | None:
        """Middleware gave the output in the node's place, as a cache or a fallback does."""

    async def on_stream_input(self, node: NodeRun, chunks: Stream[Any]) -> None:
        """A copy of the node's input. It never holds the node back, and is closed if it falls 16,000 chunks behind."""

    async def on_stream_output(self, node: NodeRun, chunks: Stream[Any]) -> None:
        """A copy of the node's output, after middleware, on the same terms. A copy just ends if its stream fails."""


_DEFAULTS = {name: method for name, method in vars(Callback).items() if name.startswith("on_")}
GLOBAL: list[Callback] = []


def methods_of(callback: Callback) -> dict[str, Callable[..., Any]]:
    """Those that it overrides. What is no callback is refused."""
    methods = {
        name: method
        for name, default in _DEFAULTS.items()
        if (method := getattr(callback, name, None)) and getattr(method, "__func__", None) is not default
    }
    if not isinstance(callback, Callback) and (not methods or isinstance(callback, type)):
        raise UsageError(f"a callback must be an instance of a subclass of Callback, not {callback!r}")
    return methods


def add_global_callback(callback: Callback) -> Callable[[], None]:
    """Watch every run that starts from now on. Returns the function that stops it."""
    methods_of(callback)  # a wrong one would otherwise fail every run
    GLOBAL.append(callback)
    return lambda: GLOBAL.remove(callback) if callback in GLOBAL else None
