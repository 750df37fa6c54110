"""What a caller is told when a request is refused. No text is passed on unless it was written for that caller."""

import logging
from typing import NotRequired, TypedDict

from starlette.exceptions import HTTPException

from plait.callbacks import loggable
from plait.errors import ResumeError, RunBusyError, RunExistsError, StoreError, UnknownRunError
from plait.wire import InputError, TooLargeError

logger = logging.getLogger("plait.serve")


class Fault(TypedDict):
    """Why a request was refused. Nothing was changed."""

    error: str
    field: NotRequired[str]


def explain(error: Exception) -> tuple[int, Fault]:
    """The HTTP status and the body for an exception."""
    match error:
        case HTTPException():
            return error.status_code, {"error": error.detail}
        case InputError():
            return 413 if isinstance(error, TooLargeError) else 422, {"error": str(error), "field": error.field}
        case UnknownRunError():
            return 404, {"error": "there is no such run"}
        case RunBusyError() | RunExistsError():
            return 409, {"error": "the run, or an earlier one of its conversation, is busy or paused"}
        case ResumeError():
            logger.warning("%s", error)
            return 409, {"error": "the run cannot go on; the server's log says why"}
    logger.error("a request failed", exc_info=loggable(error))
    if isinstance(error, StoreError):
        return 503, {"error": "the store cannot be reached; try again"}
    return 500, {"error": "the server failed; its log says why"}
