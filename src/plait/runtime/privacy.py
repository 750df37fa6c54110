"""What those who watch a run may see of its values and errors."""

import asyncio
from collections.abc import Sequence
from typing import Any

from plait.callbacks import Absent, PrivateError, loggable, mark_private
from plait.runtime.attempts import Attempt, Veil
from plait.runtime.visit import Visit
from plait.streams import Stream
from plait.streams.feed import Flow


def shown(value: Any, is_private: bool, veils: Sequence[Veil]) -> Any:
    if is_private:
        return Absent.PRIVATE
    cls = type(value)
    if cls is Flow or cls is Stream or (cls is dict and Stream in map(type, value.values())):
        return Absent.STREAMED
    try:
        for veil in veils:
            value = veil(value)
    except Exception:  # being watched must not fail a run
        return Absent.PRIVATE
    return value


def is_veiled(visit: Visit) -> bool:
    """Whether it runs inside a node whose output is redacted."""
    above = visit.parent
    while above is not None and not (type(above) is Attempt and above.veils):
        above = above.parent
    return above is not None


def shown_error(error: BaseException, visit: Visit, has_veils: bool) -> BaseException:
    """An error that may quote a private value is replaced, here and wherever it or its effects are seen next."""
    is_exposed = has_veils or visit.private_input or visit.private_output
    if isinstance(error, asyncio.CancelledError):
        return asyncio.CancelledError() if is_exposed or loggable(error) is not error else error
    if is_exposed:
        mark_private(error)
    if (safe := loggable(error)) is not error and isinstance(safe, PrivateError):
        safe.path = safe.path or visit.path
    return safe
