"""Telling which errors may pass, and so are worth another attempt."""

from collections.abc import Callable

from plait.errors import NodeRunError, PlaitError, UsageError
from plait.middleware.checks import check_function

type Errors = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], object]
"""Exception classes, or a test of an exception."""

_LASTING = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    FileExistsError,
    FileNotFoundError,
    ImportError,
    LookupError,
    MemoryError,
    NameError,
    NotImplementedError,
    PermissionError,
    PlaitError,
    RecursionError,
    SyntaxError,
    TypeError,
)
_PASSING_STATUSES = (408, 409, 425, 429)


def is_transient(error: Exception) -> bool:
    """Whether the same call may work later.

    An error's own `retryable` decides, if it has one. Otherwise every error may pass, except an HTTP client error and
    those that mark a mistake in the program, such as `TypeError`, `KeyError` or one of Plait's own.
    """
    if isinstance(retryable := getattr(error, "retryable", None), bool):
        return retryable
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in _PASSING_STATUSES
    return isinstance(error, TimeoutError) or not isinstance(error, _LASTING)


def original(error: Exception) -> Exception:
    """What was raised at first, if the error comes out of a nested graph."""
    while isinstance(error, NodeRunError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


def matcher(name: str, errors: Errors) -> Callable[[Exception], object]:
    if isinstance(errors, type | tuple):
        classes = errors if isinstance(errors, tuple) else (errors,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
            raise UsageError(f"{name} takes subclasses of Exception, or a test of an exception, not {errors!r:.60}")
        return lambda error: isinstance(original(error), classes)
    check_function(name, errors)
    return lambda error: errors(original(error))
