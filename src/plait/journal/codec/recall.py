"""What one save remembers for the next, so that an unchanged part of a value is not walked again.

`==` cannot tell that nothing changed, since 1 == True and a class may define it as it likes. Identity can. So a frozen
value is remembered by its id, and a mutable one by the identity of everything that it holds.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any

from plait.journal.codec.identity import identical_prefix
from plait.journal.codec.kinds import Node
from plait.journal.codec.table import Ref

Views = tuple[Iterable[Any], ...]
Watch = tuple[Views, tuple[Any, ...]]
"""Live views of mutable containers, and what they gave, one after the other, when the containers were saved."""

END = (object(),)
"""Follows each container in a `Watch`, or an item that moved to the next container would go unnoticed."""


class View:
    """A live view of any value: each pass takes the value apart anew."""

    __slots__ = ("split", "value")

    def __init__(self, split: Callable[[Any], Iterable[Any]], value: Any) -> None:
        self.split, self.value = split, value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.split(self.value))


@dataclass(slots=True)
class Trail:
    """A long sequence as it was last saved."""

    node: list[Node]
    items: tuple[Any, ...] = ()
    ref: Ref = 0
    digest: Any = field(default_factory=hashlib.sha256)
    views: Views = ()
    seen: tuple[Any, ...] = ()
    marks: list[tuple[int, int, int, int, int]] = field(default_factory=lambda: [(0, 0, 0, 0, 0)])
    """Places to go on from. At each: how many items, `seen` and `views` there are so far, and their size and height."""

    def rewind(self, items: tuple[Any, ...]) -> None:
        """Drop the marks from the first item on that was replaced, or edited in place."""
        keep = len(self.marks)
        if self.items and (same := identical_prefix(self.items, items)) < len(self.items):
            keep = bisect_right(self.marks, same, key=itemgetter(0))
        if self.views:
            try:
                unchanged = identical_prefix(self.seen, tuple(chain.from_iterable(self.views)))
            except Exception:  # The encoder will meet the same fault, and knows its place.
                unchanged = 0
            keep = min(keep, bisect_right(self.marks, unchanged, key=itemgetter(1)))
        del self.marks[keep:]


class Recent:
    """A cache that lets go of what has not been used for a while, measured by the weight of what was."""

    def __init__(self) -> None:
        self._young: dict[Hashable, tuple[Any, int]] = {}
        self._old: dict[Hashable, tuple[Any, int]] = {}
        self._weight = self._heaviest = 0

    def get(self, key: Hashable) -> Any:
        entry = self._young.get(key)
        if entry is None and (entry := self._old.pop(key, None)):
            self.put(key, *entry)
        return entry and entry[0]

    def pop(self, key: Hashable) -> Any:
        if entry := self._young.pop(key, None):
            self._weight -= entry[1]
        entry = entry or self._old.pop(key, None)
        return entry and entry[0]

    def put(self, key: Hashable, value: Any, weight: int) -> None:
        self._young[key] = value, weight
        self._weight += weight
        if weight > self._heaviest:
            self._heaviest = weight

    def age(self, allowance: int) -> None:
        """Called between saves, so that all which one save used is there for the next."""
        if self._weight > allowance + 2 * self._heaviest:
            self._old, self._young = self._young, {}
            self._weight = self._heaviest = 0
