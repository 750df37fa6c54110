"""How shipped middleware fails a node. In a graph, each is the `__cause__` of a `NodeRunError`."""

from typing import Any

from plait.errors import PlaitError


class NodeTimeoutError(PlaitError, TimeoutError):
    """The node took longer than its `timeout` allows."""


class RejectedError(PlaitError):
    """A policy rejected the last `output`, and no further attempt could be made."""

    retryable = True

    def __init__(self, output: Any) -> None:
        super().__init__("its output was rejected, and no further attempt could be made")
        self.output = output


class CircuitOpenError(PlaitError):
    """The node has failed too often of late, and was not called."""
