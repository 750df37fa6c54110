"""How far two tuples hold the very same objects.

`==` on tuples is as fast, but takes 1 for True and a message for one with another id. `map(is_, ...)` is exact, but
costs more for a history of 20,000 messages than all the rest of a durable step. So long tuples are compared by the
addresses with which CPython ends them. They are only read, and a tuple cannot change and keeps its items alive.
"""

import ctypes
import struct
import sys
from bisect import bisect_left
from itertools import compress, count
from operator import is_not
from typing import Any

_POINTER = tuple.__itemsize__
_MANY = 256


def identical_prefix(old: tuple[Any, ...], new: tuple[Any, ...]) -> int:
    """How many leading items are the very same objects."""
    length = min(len(old), len(new))
    if length < _MANY or not _HAS_ADDRESSES:
        return next(compress(count(), map(is_not, old, new, strict=False)), length)
    before, after = _addresses(old, length), _addresses(new, length)
    if before == after:
        return length
    view = memoryview(before)
    return bisect_left(range(length), True, key=lambda i: not after.startswith(view[: (i + 1) * _POINTER]))


def _addresses(items: tuple[Any, ...], length: int) -> bytes:
    return ctypes.string_at(id(items) + tuple.__basicsize__, length * _POINTER)


_HAS_ADDRESSES = sys.implementation.name == "cpython" and _addresses((sys,), 1) == struct.pack("P", id(sys))
"""An interpreter that lays tuples out in another way gets the slow comparison."""
