"""The rows: finding a row by its content, and long sequences kept as edits of earlier ones.

A row's body is one node in msgpack, or a patch: `_PATCH`, then a list of splices that turn
the node of the base row into this row's. A row only ever refers to rows before it.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from typing import NamedTuple
from zlib import crc32

import msgspec

from plait.errors import DamagedStoreError
from plait.journal.codec.identity import identical_prefix
from plait.journal.codec.kinds import SHAPE, Node

Ref = int
Row = tuple[int, bytes]
Splice = tuple[int, int, list[Node]]
"""`node[start:stop] = parts`"""

pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder().decode
_unpack_splices = msgspec.msgpack.Decoder(list[Splice]).decode

_PATCH = struct.Struct(">17sIII")  # Mark and digest of the whole node, base (0 for none), first and last anchor.
_MARK = b"\xc1"  # The one byte that msgpack never uses.
_SHAPE_START = pack([SHAPE, "", "", False, [], [], []])[:2]
_ANCHOR = 3
_LOOK_BACK = 32

MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError),
    *(RecursionError, NotImplementedError, OSError, msgspec.DecodeError),
)
"""What builtins raise when they are given a row that has a good checksum but was not written by Plait."""


class Earlier(NamedTuple):
    """A stored sequence that agrees with a new one up to `start`, and went on with `rest`."""

    ref: Ref
    start: int
    rest: list[Node]


class _Plan(NamedTuple):
    written: int
    waste: int
    base: Ref
    splices: list[Splice]


def damaged(ref: object, fault: str) -> DamagedStoreError:
    """The error for a row that is not as it was written."""
    return DamagedStoreError(f"value row {ref} {fault}; restore the store from a backup, or delete the run")


class Table:
    """Bodies by ref, and refs by content."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.bodies: dict[Ref, bytes] = dict(sorted(rows))
        self.last = self._taken = max(self.bodies, default=0)
        self._waste: dict[Ref, int] = {}
        """For a patch, how many parts its chain holds that are no longer in the sequence."""
        self._reindex()

    def _reindex(self) -> None:
        self._refs: dict[bytes, Ref] = {}
        self._anchors: dict[int, Ref] = {}
        self.shapes: list[Ref] = []
        self._latest: tuple[Ref, list[Node]] = 0, []
        for ref, body in self.bodies.items():
            self._index(ref, body)

    def _index(self, ref: Ref, body: bytes) -> None:
        key = body
        if body.startswith(_MARK):
            if len(body) < _PATCH.size:
                raise damaged(ref, "is cut short")
            key, base, first, last = _PATCH.unpack_from(body)
            if base and not self.body(base, ref).startswith(_MARK):
                raise damaged(ref, "edits a row that is not a sequence")
            self._anchors[first] = self._anchors[last] = ref
        elif body.startswith(_SHAPE_START):
            self.shapes.append(ref)
        self._refs.setdefault(key, ref)

    def _append(self, body: bytes) -> Ref:
        ref = self.last = self.last + 1
        self.bodies[ref] = body
        self._index(ref, body)
        return ref

    def add(self, body: bytes) -> Ref:
        """The row with this body, which is made if there is none."""
        return self._refs.get(body) or self._append(body)

    def add_sequence(self, node: list[Node], digest: bytes, earlier: Earlier | None) -> Ref:
        """The row of a long node. A new one is written as an edit of a similar row, where that is much shorter."""
        key = _MARK + digest[:16]
        if ref := self._refs.get(key):
            return ref
        first, last = _anchor(node, 1), _anchor(node, len(node) - _ANCHOR)
        best = _Plan(len(node) // 2 + 1, 0, 0, [(0, 0, node)])
        if earlier:
            best = self._better(best, node, earlier)
        similar = self._similar(node)
        while (not best.base or best.written > _LOOK_BACK) and (base := next(similar, 0)):
            if not earlier or base != earlier.ref:
                old = self._latest[1] if self._latest[0] == base else self.node(base)
                best = self._better(best, node, Earlier(base, 0, old))
        ref = self._append(_PATCH.pack(key, best.base, first, last) + pack(best.splices))
        self._waste[ref] = best.waste
        if not earlier:
            self._latest = ref, node.copy()
        return ref

    def _similar(self, node: list[Node]) -> Iterator[Ref]:
        """The version before this one probably ended near this one's end, or else began as it does."""
        ends = range(len(node) - _ANCHOR, 0, -1)[:_LOOK_BACK]
        by_end = next(filter(None, (self._anchors.get(_anchor(node, at)) for at in ends)), 0)
        yield from filter(None, dict.fromkeys([by_end, self._anchors.get(_anchor(node, 1))]))

    def _better(self, best: _Plan, node: list[Node], earlier: Earlier) -> _Plan:
        if earlier.ref not in self._waste:
            self.node(earlier.ref)
        splices = _difference(earlier.rest, node[earlier.start :], earlier.start)
        written = sum(len(parts) + 1 for _, _, parts in splices)
        waste = self._waste.get(earlier.ref, 0) + sum(stop - start for start, stop, _ in splices)
        # Bounding the waste keeps loading linear in the sequence, and lets pruning free what was trimmed.
        return _Plan(written, waste, earlier.ref, splices) if written < best.written and waste < len(node) else best

    def take_new(self) -> list[Row]:
        refs, self._taken = range(self._taken + 1, self.last + 1), self.last
        return [(ref, self.bodies[ref]) for ref in refs]

    def roll_back(self, last: Ref) -> None:
        """Forget the rows after `last`."""
        while self.last > last:
            del self.bodies[self.last]
            self._waste.pop(self.last, None)
            self.last -= 1
        self._reindex()

    def body(self, ref: Ref, referrer: Ref | None = None) -> bytes:
        if referrer is not None and not (type(ref) is int and ref < referrer):
            raise damaged(referrer, "refers to a row that is not before it")
        if ref not in self.bodies:
            raise damaged(ref, "is missing")
        return self.bodies[ref]

    def read(self, ref: Ref) -> tuple[Ref, Node]:
        """What a row itself holds: a base and the splices to apply to it, or else 0 and a whole node."""
        body = self.body(ref)
        try:
            if not body.startswith(_MARK):
                return 0, _unpack(body)
            base, splices = _PATCH.unpack_from(body)[1], _unpack_splices(memoryview(body)[_PATCH.size :])
            return (base, splices) if base else (0, splices[0][2])
        except MALFORMED as error:
            raise damaged(ref, "is malformed") from error

    def node(self, ref: Ref) -> Node:
        """The whole node of a row."""
        chain = []
        base, node = self.read(ref)
        while base:
            chain.append(node)
            base, node = self.read(base)
        waste = 0
        for splices in reversed(chain):
            for start, stop, parts in splices:
                node[start:stop] = parts
                waste += stop - start
        if chain:
            self._waste[ref] = waste
        return node


def _anchor(node: list[Node], at: int) -> int:
    return crc32(pack(node[at : at + _ANCHOR]))


def _difference(old: list[Node], new: list[Node], offset: int) -> list[Splice]:
    """Splices that turn `old` into `new`, in linear time. Parts are compared as bytes, because 1 == True == 1.0."""
    if old and new:  # An edit in the middle leaves both ends as they were.
        head = identical_prefix(tuple(old), tuple(new))
        tail = identical_prefix(tuple(old[head:][::-1]), tuple(new[head:][::-1]))
        old, new, offset = old[head : len(old) - tail], new[head : len(new) - tail], offset + head
    if not old or not new:
        return [(offset, offset + len(old), new)]
    before, after = [*map(pack, old), b""], [*map(pack, new), b""]
    # One equal part may be chance, so the two are taken to be in step again only where two in a row are equal.
    places = dict(zip(pairwise(reversed(before)), count(len(old) - 1, -1)))
    splices: list[Splice] = []
    i = j = 0
    while i < len(old) or j < len(new):
        if before[i] == after[j]:
            i, j = i + 1, j + 1
            continue
        found = ((places.get((after[k + 1], after[k]), -1), k) for k in range(j, len(new)))
        next_i, next_j = next((pair for pair in found if pair[0] >= i), (len(old), len(new)))
        splices.append((offset + j, offset + j + next_i - i, new[j:next_j]))
        i, j = next_i, next_j
    return splices
