"""The walk from a value to its node, within the limits."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import not_
from typing import Any

from plait.journal.codec.forms import Form, Names, form_of, unstorable
from plait.journal.codec.kinds import (
    ABSENT,
    BIG_INT,
    KINDS,
    LONG_TEXT,
    MAX_DEPTH,
    MAX_SIZE,
    NODE_SIZE,
    OBJECT,
    ODD_TEXT,
    PART_SIZE,
    SCALARS,
    Absent,
    Kind,
    Node,
    Refusal,
    kind_of,
)
from plait.journal.codec.table import pack

# These choose between ways to write a value that all load alike, so they are not part of the format.
SHORT_TEXT = 128
"""Text shorter than this stays in its container's row."""
PAGE = 4096
"""Longer text is cut into pages, so that a text which grows shares the full ones with its earlier versions."""

_OWN_NODES = frozenset({type(None), bool, float})
_NUMBERS = _OWN_NODES | {int}
_FLAT = _NUMBERS | {str}


class Encoder:
    """One walk over one value. A subclass says where large nodes go."""

    def __init__(self) -> None:
        self.size = 0
        self.deepest = 0
        self.open: set[int] = set()
        """The containers that the walk is inside."""
        self.met: dict[Any, Any] = {}
        """The large containers walked so far, since a value that holds one many times over is soon enormous."""

    def place(self, node: Node) -> Node:
        """The node itself if it is small, and otherwise a reference to it."""
        raise NotImplementedError

    def shape(self, form: Form, extras: Names) -> Node:
        """The node that names a class and its fields."""
        raise NotImplementedError

    def run(self, value: Any, verb: str) -> Node:
        """The node of the whole value, or a `CodecError`."""
        try:
            node = self.encode(value)
            self.count(0, 0)
        except Refusal as refusal:
            raise refusal.error(verb) from refusal.__cause__
        except RecursionError:
            raise Refusal("it is nested too deeply for what is left of the stack; flatten it").error(verb) from None
        return node

    def encode(self, value: Any, short: int = SHORT_TEXT) -> Node:
        cls = type(value)
        if cls is str:
            if len(value) >= short or not value.isascii():
                return self.text(value, short)
            self.size += len(value)
            return value
        if cls in _NUMBERS:
            if cls is not int or -(1 << 63) <= value < 1 << 64:
                return value
            self.count(NODE_SIZE, 0)
            return [BIG_INT, self.encode(value.to_bytes(value.bit_length() // 8 + 1, signed=True))]
        if cls is bytes:
            return self.text(value, short)
        return [ABSENT] if value is Absent else self.container(value)

    def text(self, value: str | bytes, short: int) -> Node:
        self.count(len(value), 0)
        if len(value) > PAGE and isinstance(value, str):
            pages = [self.page(value[start : start + PAGE], 0) for start in range(0, len(value), PAGE)]
            return self.sequence([LONG_TEXT, *pages])
        return self.page(value, short)

    def page(self, value: str | bytes, short: int) -> Node:
        node: Node = value
        if isinstance(value, str) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                self.count(NODE_SIZE, 0)
                node = [ODD_TEXT, value.encode("utf-8", "surrogatepass")]
        return node if len(value) < short else self.place(node)

    def count(self, size: int, height: int) -> None:
        """Add to the value's size, note that it goes `height` levels below here, and refuse it past a limit."""
        self.size += size
        if self.size > MAX_SIZE:
            raise Refusal(f"the value is larger than {MAX_SIZE >> 20} MiB; keep the data in a file, and store its path")
        if (depth := len(self.open) + height) > self.deepest:
            self.deepest = depth
            if depth > MAX_DEPTH:
                raise Refusal(f"it is nested more than {MAX_DEPTH} levels deep; flatten it")

    def container(self, value: Any) -> Node:
        if known := self.met.get(id(value)):
            self.count(known[2], known[3])
            return known[1]
        node, size, height = self.measure(value)
        if size > PAGE:
            self.met[id(value)] = value, node, size, height
        return node

    def measure(self, value: Any) -> tuple[Node, int, int]:
        """Walk a container. Returns its node, size and height."""
        if id(value) in self.open:
            raise Refusal("the value contains itself; refer to the outer value by an id or a key instead")
        size, deepest, self.deepest = self.size, self.deepest, 0
        self.open.add(id(value))
        cls: type = type(value)
        if kind := KINDS.get(cls):
            node = self.builtin(value, kind)
        elif form := form_of(cls):
            node = self.instance(value, form)
        elif kind := kind_of(cls):
            node = self.builtin(value, kind)
        else:
            raise Refusal(unstorable(cls))
        self.open.remove(id(value))
        height = self.deepest - len(self.open)
        if deepest > self.deepest:
            self.deepest = deepest
        return node, self.size - size, height

    def instance(self, value: Any, form: Form) -> Node:
        extras, parts = form.split(value)
        self.count(NODE_SIZE + PART_SIZE * len(parts), 0)
        node = [OBJECT, self.shape(form, extras)]
        return self.place(self.extend(node, parts, lambda index: "." + (form.fields + extras)[index]))

    def builtin(self, value: Any, kind: Kind) -> Node:
        parts = tuple(kind.split(value))
        self.count(NODE_SIZE + PART_SIZE * len(parts), 0)
        if self.size + NODE_SIZE * len(parts) > MAX_SIZE:
            # Millions of containers would take long to walk, only to be refused, so their least size is tried first.
            least = NODE_SIZE * sum(map(not_, map(SCALARS.__contains__, map(type, parts))))
            self.count(least, 0)
            self.size -= least
        return self.contents(value, kind, parts)

    def contents(self, value: Any, kind: Kind, parts: tuple[Any, ...]) -> Node:
        if len(parts) < long(kind):
            node = self.extend([kind.tag], parts, partial(kind.step, parts))
        elif self.flat(parts):
            node = [kind.tag, *parts]
        else:
            node = self.extend([kind.tag], parts, partial(kind.step, parts), PAGE)
        self.order(value, kind, node)
        return self.place(node) if len(parts) < long(kind) else self.sequence(node)

    def order(self, value: Any, kind: Kind, node: list[Node]) -> None:
        """Put the parts in an order that does not depend on hashes."""
        if kind.layout == "set":
            node[1:] = sorted(node[1:], key=pack)

    def sequence(self, node: list[Node]) -> Node:
        """Like `place`, for a node with many parts."""
        return self.place(node)

    def extend(
        self, node: list[Node], parts: Sequence[Any], step: Callable[[int], str], short: int = SHORT_TEXT
    ) -> list[Node]:
        start = len(node)
        try:
            for part in parts:
                node.append(part if type(part) in _OWN_NODES else self.encode(part, short))
        except Refusal as refusal:
            refusal.place.append(step(len(node) - start))
            raise
        return node

    def flat(self, parts: tuple[Any, ...]) -> bytes | None:
        """The parts in msgpack, if each is its own node. No Python code runs for each part."""
        if not parts or type(parts[0]) not in _FLAT or not (types := set(map(type, parts))) <= _FLAT:
            return None
        size = 0
        if str in types:
            lengths = list(map(len, parts if len(types) == 1 else filter(str.__instancecheck__, parts)))
            size = sum(lengths)
            if max(lengths) >= PAGE:
                return None
            if size > MAX_SIZE:
                self.count(size, 0)
        try:
            packed = pack(parts)
        except OverflowError, UnicodeEncodeError:
            return None
        self.count(size, 0)
        return packed


def long(kind: Kind) -> int:
    """From how many parts on a container is worth storing as an edit. A small dict is more of a record."""
    return 64 if kind.layout == "pairs" else 8
