"""A digest of a value's content, by which a call, an item or a question is found again in another process."""

from collections import OrderedDict
from enum import Enum
from hashlib import sha256
from typing import Any

from plait.journal.codec.classes import Name
from plait.journal.codec.encode import PAGE, Encoder
from plait.journal.codec.forms import Form, Names
from plait.journal.codec.kinds import OBJECT, REF, SCALARS, Absent, Kind, Node
from plait.journal.codec.recall import Recent
from plait.journal.codec.table import pack


def fingerprint(value: object, recent: Recent | None = None) -> str:
    """A short digest. The order of a set or a dict makes no difference, nor does a new field that has its default."""
    return sha256(pack(_Fingerprinter(recent or Recent()).run(value, "fingerprint"))).hexdigest()[:32]


class _Fingerprinter(Encoder):
    def __init__(self, recent: Recent) -> None:
        super().__init__()
        self.recent = recent
        """The frozen instances of earlier walks, such as the messages of a history."""
        self.mutables = 0

    def place(self, node: Node) -> Node:
        return [REF, sha256(pack(node)).digest()]

    def shape(self, form: Form, extras: Names) -> Node:
        return Name.of(form.cls).short

    def container(self, value: Any) -> Node:
        if known := self.recent.get(id(value)):
            self.count(known[2], 0)
            return known[1]
        self.mutables += id(value) in self.met
        mutables, size = self.mutables, self.size
        node = super().container(value)
        if self.mutables == mutables and not isinstance(value, tuple | frozenset):
            self.recent.put(id(value), (value, node, self.size - size), min(self.size - size, PAGE))
        return node

    def builtin(self, value: Any, kind: Kind) -> Node:
        self.mutables += kind.mutable
        return super().builtin(value, kind)

    def instance(self, value: Any, form: Form) -> Node:
        self.mutables += not form.frozen
        extras, parts = form.split(value)
        fields = {}
        for name, part in zip(form.fields + extras, parts, strict=True):
            if _is_default(part, form.usual.get(name, Absent)):
                self.mutables += isinstance(part, list | dict | set)
            elif name != "__unset__":
                fields[name] = part
        names = sorted(fields)
        node = [OBJECT, self.shape(form, extras), names]
        return self.place(self.extend(node, [fields[name] for name in names], lambda index: f".{names[index]}"))

    def order(self, value: Any, kind: Kind, node: list[Node]) -> None:
        super().order(value, kind, node)
        if kind.layout == "pairs" and type(value) is not OrderedDict:
            start = 1 + kind.head
            node[start:] = sorted(map(pack, zip(node[start::2], node[start + 1 :: 2], strict=True)))


def _is_default(value: Any, default: Any) -> bool:
    if type(value) is not type(default):
        return False
    if type(value) in (list, dict, set, tuple):
        return not value and not default
    return (type(value) in SCALARS or isinstance(value, Enum)) and bool(value == default)
