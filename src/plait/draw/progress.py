"""What every display of a run's progress needs of its callbacks: that a node began, and how it ended."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from plait.callbacks import Absent, Callback, NodeRun
from plait.errors import NodeRunError, PlaitError

Outcome = Literal["done", "paused", "cancelled", "failed"]
MARKS: dict[Outcome, str] = {"done": "✓", "paused": "‖", "cancelled": "-", "failed": "✗"}


class Progress(Callback, ABC):
    @abstractmethod
    def began(self, node: NodeRun) -> None: ...

    @abstractmethod
    def ended(self, node: NodeRun, outcome: Outcome, detail: str) -> None:
        """`detail` is the output's text, or the error if it is this node's own."""

    def on_start(self, node: NodeRun, input: Any) -> None:
        if _has_own_path(node):
            self.began(node)

    def on_end(self, node: NodeRun, output: Any) -> None:
        if _has_own_path(node):
            self.ended(node, "paused" if output is Absent.PAUSED else "done", text_of(output))

    def on_answered(self, node: NodeRun, output: Any) -> None:
        self.on_start(node, None)
        self.on_end(node, output)

    def on_error(self, node: NodeRun, error: BaseException) -> None:
        if not _has_own_path(node):
            return
        if not isinstance(error, Exception):
            self.ended(node, "cancelled", "")
        elif isinstance(error, PlaitError) and error.path not in ((), node.path):
            self.ended(node, "failed", "")
        else:
            cause = (error.__cause__ if isinstance(error, NodeRunError) else None) or error
            self.ended(node, "failed", f"{type(cause).__name__}: {cause}")


def text_of(value: Any) -> str:
    """The text of a string, a message or the like, and none for any other value."""
    text = getattr(value, "text", value)
    return text if isinstance(text, str) else ""


def _has_own_path(node: NodeRun) -> bool:
    """A graph that a node calls has that node's path."""
    return node.parent is None or node.parent.path != node.path
