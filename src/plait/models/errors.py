"""How a call to a model fails, whoever provides the model."""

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
