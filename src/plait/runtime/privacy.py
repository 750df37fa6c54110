"""What those who watch a run may see of its values and errors."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from plait.callbacks import Absent, PrivateError
from plait.errors import GraphRunError, NodeRunError
from plait.runtime.attempts import Veil
from plait.runtime.visit import Visit
from plait.streams import Stream
from plait.streams.feed import Flow

_MARK = "__plait_private__"


def shown(value: Any, is_private: bool, veils: Sequence[Veil]) -> Any:
    if is_private:
        return Absent.PRIVATE
    cls = type(value)
    if cls is Flow or cls is Stream or (cls is dict and Stream in map(type, value.values())):
        return Absent.STREAMED
    for veil in veils:
        value = veil(value)
    return value


def shown_error(error: BaseException, visit: Visit, is_veiled: bool) -> BaseException:
    """An error that may quote a private value is replaced, here and wherever it or its effects are seen next."""
    is_exposed = is_veiled or visit.private_input or visit.private_output
    if isinstance(error, GraphRunError) and visit.scope.plan.has_secrets:  # of a branch, a merge or an edge
        is_exposed = True
    if not is_exposed and not _comes_of_private(error):
        return error
    if isinstance(error, asyncio.CancelledError):
        return asyncio.CancelledError()
    vars(error)[_MARK] = True
    cause = error.__cause__ if isinstance(error, NodeRunError) and error.__cause__ else error
    return PrivateError(type(cause).__name__, error.path if isinstance(error, NodeRunError) else visit.path)


def _comes_of_private(error: BaseException) -> bool:
    seen, left = set(), [error]
    while left:
        if id(each := left.pop()) not in seen:
            if _MARK in vars(each):
                return True
            seen.add(id(each))
            left += [link for link in (each.__cause__, each.__context__) if link is not None]
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return False
