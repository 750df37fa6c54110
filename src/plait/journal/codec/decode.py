"""The walks from rows: back to a value, to a check that there would be one, and to data for display."""

import json
from base64 import b64encode
from collections.abc import Iterable
from datetime import date, time
from functools import lru_cache
from math import isfinite
from typing import Any

import msgspec

from plait.annotations import checker, show_type
from plait.journal.codec.classes import Classes, Name, field_types
from plait.journal.codec.forms import Fields, Form, Names, form_of, unstorable
from plait.journal.codec.kinds import (
    BY_TAG,
    LONG_TEXT,
    MAX_DEPTH,
    MAX_SIZE,
    NODE_SIZE,
    OBJECT,
    PART_SIZE,
    REF,
    SCALARS,
    SHAPE,
    Absent,
    Kind,
    Node,
    Refusal,
)
from plait.journal.codec.recall import Recent
from plait.journal.codec.table import MALFORMED, Ref, Table, damaged

Shape = tuple[Name, Names, Names, Names]
"""A class, its fields, its extras, and the types of its fields."""

_unpack_shape = msgspec.msgpack.Decoder(tuple[int, str, str, bool, Names, Names, Names]).decode


def read_shape(table: Table, ref: Ref) -> Shape:
    """What a shape's row says."""
    if (shape := _parse_shape(table.body(ref))) is None:
        raise damaged(ref, "does not name a class")
    return shape


@lru_cache(maxsize=1024)  # each of ten thousand recorded items is a load of its own
def _parse_shape(body: bytes) -> Shape | None:
    try:
        tag, qualname, module, contested, fields, extras, types = _unpack_shape(body)
    except MALFORMED:
        return None
    return (Name(qualname, module, contested), fields, extras, types) if tag == SHAPE else None


def reachable(table: Table, refs: Iterable[Ref]) -> set[Ref]:
    """These rows and all that they need. Each row is read once."""
    found = set(refs)
    queue = list(found)
    for ref in queue:
        base, held = table.read(ref)
        nodes = [[REF, base], *(part for _, _, parts in held for part in parts)] if base else [held]
        for node in nodes:
            if type(node) is not list or not node:
                continue
            if node[0] == REF and len(node) == 2:
                table.body(node[1], ref)
                if node[1] not in found:
                    found.add(node[1])
                    queue.append(node[1])
            elif list in set(map(type, node)):
                nodes += node
    return found


class Loader:
    """One load. It trusts nothing about a row but its checksum, and builds only builtins and `classes`."""

    def __init__(self, table: Table, classes: Classes, recent: Recent | None = None) -> None:
        self.table, self.classes, self.recent = table, classes, recent
        self.size = 0
        self.shared: dict[Ref, Any] = {}
        self.forms: dict[Shape, tuple[Form, Fields]] = {}
        """Today's form of each shape, with today's type of each field whose type has changed."""

    def run(self, ref: Ref) -> Any:
        """The value of a row, or one of Plait's errors."""
        try:
            return self.row(ref, 0)
        except Refusal as refusal:
            raise refusal.error("load") from refusal.__cause__

    def row(self, ref: Ref, depth: int) -> Any:
        if ref in self.shared:
            return self.shared[ref]
        # A long sequence of frozen items is made of those that were saved, so the next save need not walk them either.
        if self.recent and (saved := self.recent.get((self.classes, ref))):
            kind, items = saved
            return kind.join(list(items))
        node = self.table.node(ref)
        self.size += len(self.table.bodies[ref]) // 4
        try:
            value = self.decode(node, ref, depth)
        except MALFORMED as error:
            raise damaged(ref, f"is malformed ({type(error).__name__})") from error
        if type(value) in (str, bytes):
            self.shared[ref] = value
        return value

    def decode(self, node: Node, ref: Ref, depth: int) -> Any:
        if type(node) in SCALARS:
            return node
        if type(node) is not list:
            raise TypeError
        if node[0] == REF:
            self.table.body(node[1], ref)
            return self.row(node[1], depth)
        # The limits are looser than when saving, where they are counted differently, so all that was saved loads.
        self.size += NODE_SIZE + PART_SIZE * len(node)
        if depth > MAX_DEPTH + 3 or self.size > 3 * MAX_SIZE:
            raise damaged(ref, "is deeper or larger than any value that Plait saves")
        if node[0] == OBJECT:
            _, shape_ref = node[1]
            self.table.body(shape_ref, ref)
            return self.instance(read_shape(self.table, shape_ref), node[2:], ref, depth)
        kind, parts = BY_TAG[node[0]], node[1:]
        if len(parts) < 8 or not set(map(type, parts)) <= SCALARS:
            for index, part in enumerate(parts):
                if type(part) not in SCALARS:
                    try:
                        parts[index] = self.decode(part, ref, depth + 1)
                    except Refusal as refusal:
                        refusal.place.append(kind.step(parts, index))
                        raise
        if kind.tag == LONG_TEXT and sum(map(len, parts)) > MAX_SIZE:
            raise ValueError
        return self.join(kind, parts)

    def join(self, kind: Kind, parts: list[Any]) -> Any:
        return kind.join(parts)

    def instance(self, shape: Shape, parts: list[Node], ref: Ref, depth: int) -> Any:
        _, field_names, extra_names, _ = shape
        fields: Fields = {}
        for field, part in zip(field_names + extra_names, parts, strict=True):
            try:
                fields[field] = part if type(part) in SCALARS else self.decode(part, ref, depth + 1)
            except Refusal as refusal:
                refusal.place.append(f".{field}")
                raise
        return self.build(shape, fields, {extra: fields.pop(extra) for extra in extra_names})

    def build(self, shape: Shape, fields: Fields, extras: Fields) -> Any:
        form, retyped = self.forms.get(shape) or self.forms.setdefault(shape, self.compare(shape))
        try:
            if misfit := _misfit(form, retyped, fields):
                fields = self.upgrade(form, retyped, fields, misfit)
            return form.build(fields, extras)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"making a {shape[0]} of the stored fields raised {error!r}") from error

    def compare(self, shape: Shape) -> tuple[Form, Fields]:
        cls = self.classes.resolve(shape[0])
        if not (form := form_of(cls)):
            raise Refusal(unstorable(cls))
        return form, _retyped(form, shape)

    def upgrade(self, form: Form, retyped: Fields, fields: Fields, misfit: str) -> Fields:
        name = form.cls.__qualname__
        if not (upgrade := self.classes.upgrades.get(form.cls)):
            raise Refusal(f"the class {name} has changed: {misfit}; convert it with Migration(fields={{{name}: ...}})")
        fields = upgrade(fields)
        if not isinstance(fields, dict):
            raise Refusal(f"the migration of {name} must return a dict of fields, not {type(fields).__name__}")
        if misfit := _misfit(form, retyped, fields):
            raise Refusal(f"the migration of {name} returned fields that do not fit: {misfit}")
        return fields


@lru_cache(maxsize=1024)
def _retyped(form: Form, shape: Shape) -> Fields:
    """A value that did not fit its annotation when it was saved must still load, so only changed types are checked."""
    hints, stored = field_types(form.cls), zip(shape[1], shape[3], strict=True)
    return {name: hints[name] for name, was in stored if name in hints and show_type(hints[name]) != was}


def _misfit(form: Form, retyped: Fields, fields: Fields) -> str:
    for name, hint in retyped.items():
        if fields.get(name, Absent) is not Absent and (check := checker(hint)) and (actual := check(fields[name])):
            return f"its field {name!r} is now {show_type(hint)}, and holds {actual}"
    return form.misfit(fields)


class Skimmer(Loader):
    """Builds each row once, in order, and lets the base of a patch stand in for it. The values are of no use."""

    def row(self, ref: Ref, depth: int) -> Any:
        if ref not in self.shared:
            self.size = 0
            base, held = self.table.read(ref)
            if base:
                try:
                    for _, _, parts in held:
                        for part in parts:
                            self.decode(part, ref, depth)
                except MALFORMED as error:
                    raise damaged(ref, "is malformed") from error
            self.shared[ref] = self.row(base, depth) if base else super().row(ref, depth)
        return self.shared[ref]


class Displayer(Loader):
    """Builds dicts in place of instances, and lists in place of sets, so it needs no classes."""

    def join(self, kind: Kind, parts: list[Any]) -> Any:
        if kind.layout == "atom":
            return kind.join(parts)
        parts = [*map(showable, parts[kind.head :])]
        if kind.layout != "pairs":
            return parts
        keys = [key if isinstance(key, str) else json.dumps(key) for key in parts[::2]]
        return dict(zip(keys, parts[1::2], strict=True))

    def build(self, shape: Shape, fields: Fields, extras: Fields) -> Any:
        shown = {name: showable(value) for name, value in fields.items() if value is not Absent}
        return shown | extras.get("__pydantic_extra__", {})


def showable(value: Any) -> Any:
    """A scalar as JSON can hold it. A list or a dict is left as it is."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, int):
        return value if value.bit_length() < 4096 else hex(value)
    if value is None or isinstance(value, list | dict) or (isinstance(value, float) and isfinite(value)):
        return value
    if isinstance(value, bytes | bytearray):
        return b64encode(value).decode()
    try:
        return value.isoformat() if isinstance(value, date | time) else showable(str(value))
    except ValueError:  # It holds an int with more digits than Python prints.
        return f"<{type(value).__name__}>"
