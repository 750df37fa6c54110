"""Saving: the encoder that writes rows, and walks only what is new since the last save."""

from contextlib import suppress
from hashlib import sha256
from itertools import chain
from typing import Any

from plait.journal.codec.classes import Classes, type_names
from plait.journal.codec.decode import read_shape
from plait.journal.codec.encode import PAGE, Encoder, long
from plait.journal.codec.forms import Form, Names
from plait.journal.codec.kinds import PART_SIZE, REF, SHAPE, Kind, Node, Refusal
from plait.journal.codec.recall import END, Recent, Trail, View, Watch
from plait.journal.codec.table import Earlier, Table, pack

_INLINE = 64
"""A node of fewer bytes stays in its container's row."""
_WORTH_REMEMBERING = 96
"""The size of an instance with four fields."""
_ENTRY = 256
"""What it weighs to remember anything."""


class Saver(Encoder):
    """One save. What is remembered is keyed by `classes` too, since other classes may refuse the same value."""

    def __init__(self, table: Table, recent: Recent, classes: Classes) -> None:
        super().__init__()
        self.table, self.recent, self.classes = table, recent, classes
        self.watches: list[Watch] = []
        """Grows with each mutable container, so a value that adds nothing here is frozen all the way down."""

    def place(self, node: Node) -> Node:
        body = pack(node)
        return node if len(body) < _INLINE else [REF, self.table.add(body)]

    def sequence(self, node: list[Node]) -> Node:
        return self._place_long(node, sha256(_content(pack(node), len(node))), None)

    def _place_long(self, node: list[Node], digest: Any, earlier: Earlier | None) -> Node:
        if len(node) < _INLINE and len(pack(node)) < _INLINE:
            return node.copy()
        return [REF, self.table.add_sequence(node, digest.digest(), earlier)]

    def shape(self, form: Form, extras: Names) -> Node:
        key = self.classes, form, extras
        if not (node := self.recent.get(key)):
            node = [REF, self._shape_row(form, extras)]
            self.recent.put(key, node, _ENTRY)
        return node

    def _shape_row(self, form: Form, extras: Names) -> int:
        name, layout = self.classes.name_of(form.cls), [form.fields, extras, type_names(form)]
        # A class that has moved keeps its old row, or every value that holds it would seem to have changed.
        for ref in self.table.shapes:
            stored, *names = read_shape(self.table, ref)
            with suppress(Refusal):
                alike = stored.qualname == name.qualname and names == layout
                if alike and self.classes.resolve(stored) is form.cls:
                    return ref
        return self.table.add(pack([SHAPE, *name, *layout]))

    def text(self, value: str | bytes, short: int) -> Node:
        if len(value) <= PAGE:
            return super().text(value, short)
        if known := self.recent.get(id(value)):
            self.count(len(value), 0)
            return known[1]
        node = super().text(value, short)
        self.recent.put(id(value), (value, node), len(value))
        return node

    def container(self, value: Any) -> Node:
        key = id(value), self.classes
        if known := self.recent.get(key) or self.met.get(key):
            _, node, size, height, watches = known
            self.count(size, height)
            self.watches += watches
            return node
        watched = len(self.watches)
        node, size, height = self.measure(value)
        if len(self.watches) > watched:
            if size > PAGE:
                self.met[key] = value, node, size, height, self.watches[watched:]
        elif size > _WORTH_REMEMBERING:
            # The entry holds the value, so that no other can take its id. Large parts have entries of their own.
            weight = min(size, PAGE) + (PART_SIZE * len(value) if type(value) in (tuple, frozenset) else 0)
            self.recent.put(key, (value, node, size, height, ()), _ENTRY + weight)
        return node

    def instance(self, value: Any, form: Form) -> Node:
        if not form.frozen:
            views = *form.views(value), END
            self.watches.append((views, tuple(chain.from_iterable(views))))
        return super().instance(value, form)

    def contents(self, value: Any, kind: Kind, parts: tuple[Any, ...]) -> Node:
        is_long = len(parts) >= long(kind)
        if type(value) is dict:
            self.watches.append(((value, value.values(), END), (*value, *value.values(), *END)))
        elif kind.mutable:
            self.watches.append(((value if type(value) in (list, set) else View(kind.split, value),), parts))
            self.watches.append(((END,), END))
        if is_long and kind.layout != "set":
            return self._follow(kind, parts)
        if is_long and set(map(type, parts)) in ({str}, {int}):
            return self._follow(kind, tuple(sorted(parts)))
        return super().contents(value, kind, parts)

    def _follow(self, kind: Kind, items: tuple[Any, ...]) -> Node:
        """Encode a long sequence, going on from the last one that began with the same objects."""
        key = self.classes, kind.tag, *map(id, items[:8])
        trail: Trail = self.recent.get(key) or Trail([kind.tag])
        trail.rewind(items)
        if trail.marks[-1][0] == len(items) == len(trail.items):
            self.count(*trail.marks[-1][3:])
            self.watches += [(trail.views, trail.seen)] if trail.views else []
            self.recent.get((self.classes, trail.ref))  # which keeps it from ageing
            return [REF, trail.ref]
        self.recent.pop(key)
        self.recent.pop((self.classes, trail.ref))
        kept = trail.marks[-1][0] + 1
        earlier = Earlier(trail.ref, kept, trail.node[kept:]) if trail.ref else None
        if not earlier or earlier.rest:
            del trail.node[kept:]
            trail.digest = sha256(_content(pack(trail.node), kept))
        added = self._advance(trail, kind, items)
        trail.digest.update(_content(added, len(trail.node) - kept))
        if trail.views:
            self.watches.append((trail.views, trail.seen))
        node = self._place_long(trail.node, trail.digest, earlier)
        if node[0] == REF:
            trail.items, trail.ref = items, node[1]
            weight = 3 * PART_SIZE * (len(items) + len(trail.seen)) + min(trail.marks[-1][3], len(added) + PAGE)
            self.recent.put(key, trail, weight)
            if not trail.views:
                self.recent.put((self.classes, trail.ref), (kind, items), 0)  # for `Loader.row`
        return node

    def _advance(self, trail: Trail, kind: Kind, items: tuple[Any, ...]) -> bytes:
        """Add the items after the trail's last mark to it. Returns their nodes, packed."""
        kept, seen_count, view_count, size, height = trail.marks[-1]
        origin = self.size
        self.count(size, height)
        rest, watched = items[kept:], len(self.watches)
        views, seen = trail.views[:view_count], trail.seen[:seen_count]
        if packed := self.flat(rest):
            trail.node += rest
            trail.marks.append((len(items), seen_count, view_count, self.size - origin, height))
        else:
            for index, item in enumerate(rest, kept):
                before = len(self.watches)
                try:
                    trail.node.append(self.encode(item, PAGE))
                except Refusal as refusal:
                    refusal.place.append(kind.step(items, index))
                    raise
                for more_views, more_seen in self.watches[before:]:
                    view_count += len(more_views)
                    seen_count += len(more_seen)
                height = self.deepest - len(self.open)
                trail.marks.append((index + 1, seen_count, view_count, self.size - origin, height))
            packed = pack(trail.node[kept + 1 :])
        if new := self.watches[watched:]:
            del self.watches[watched:]
            views += tuple(chain.from_iterable(watch[0] for watch in new))
            seen += tuple(chain.from_iterable(watch[1] for watch in new))
        trail.views, trail.seen = views, seen
        return packed


def _content(packed: bytes, length: int) -> memoryview:
    """A msgpack array without its header. A digest of this can be carried on when the array grows."""
    return memoryview(packed)[1 if length < 16 else 3 if length < 1 << 16 else 5 :]
