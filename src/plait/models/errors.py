"""How a call to a model fails, whoever provides the model."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from plait.errors import PlaitError
from plait.messages import Message


class ModelError(PlaitError):
    """The model gave no usable reply. A request that the provider refuses for any other reason is a plain ModelError.

    `retryable` says whether the same call may work later, and `retry_after` how many seconds the provider asked for.
    `status` is the HTTP status, and `partial` as much of the reply as arrived, if there are any.
    """

    retryable: bool = False

    def __init__(
        self,
        message: str,
        *,
        retryable: bool | None = None,
        retry_after: float | None = None,
        status: int | None = None,
        partial: Message | None = None,
    ) -> None:
        super().__init__(message)
        if retryable is not None:
            self.retryable = retryable
        self.retry_after = retry_after
        self.status = status
        self.partial = partial


class UnavailableError(ModelError):
    """The endpoint is down, overloaded or silent, or it dropped the connection."""

    retryable = True


class RateLimitError(ModelError):
    """Too many requests or tokens. A spent quota is not `retryable`."""

    retryable = True


class AuthenticationError(ModelError):
    """There is no key, or the endpoint refuses it."""


class ContextTooLongError(ModelError):
    """The messages are more than the model can read."""


class CutOffError(ModelError):
    """The reply stopped before its end. `partial` is marked incomplete, and has no tool calls."""


class FilteredError(CutOffError):
    """The provider's filter stopped the request or the reply, or the model refused."""


class EmptyReplyError(ModelError):
    """The reply has neither text nor a tool call."""

    retryable = True


class InvalidOutputError(ModelError):
    """The reply, which is in `partial`, does not fit the type that was asked for."""

    retryable = True


def seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    """How long a response asks its client to wait. The headers are looked up in lower case."""
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    readers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for read in readers:
        with suppress(KeyError, ValueError, OverflowError):
            if math.isfinite(seconds := read()):
                return max(seconds, 0)
    return None
