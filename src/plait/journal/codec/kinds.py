"""The vocabulary of format 1: what a node is, and how each builtin type comes apart into one.

A node is a msgpack scalar, or a list `[tag, *parts]` whose parts are nodes. A tag never changes its meaning.
"""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from reprlib import repr as brief
from types import MappingProxyType
from typing import Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from plait.errors import CodecError

Node = Any

REF, SHAPE, OBJECT, ABSENT, BIG_INT, ODD_TEXT, LONG_TEXT = range(7)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})

MAX_DEPTH = 100
MAX_SIZE = 256 << 20
"""In bytes, counting text by its length, `PART_SIZE` for each item and `NODE_SIZE` for each container."""
PART_SIZE, NODE_SIZE = 8, 64


class Refusal(Exception):
    """Why a value cannot be saved or loaded. Each container that it passes on its way out adds a step to `place`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.place: list[str] = []

    def error(self, verb: str) -> CodecError:
        place = "".join(self.place[:-21:-1]) + ("..." if len(self.place) > 20 else "")
        return CodecError(f"cannot {verb} the value{' at ' if place else ''}{place}: {self.reason}")


class Kind(NamedTuple):
    """How values of one exact type become parts, and parts become a value."""

    tag: int
    split: Callable[[Any], Iterable[Any]]
    join: Callable[[list[Any]], Any]
    layout: Literal["atom", "items", "set", "pairs"] = "atom"
    mutable: bool = False
    head: int = 0
    """How many parts, such as a deque's `maxlen`, come before the content."""

    def step(self, parts: Sequence[Any], index: int) -> str:
        """The way from a container to one of its parts, as an error shows it."""
        if self.layout == "atom" or index < self.head:
            return ""
        if self.layout == "pairs":
            return f"[{brief(parts[index - 1])}]" if (index - self.head) % 2 else "<key>"
        return f"[{index - self.head}]" if self.layout == "items" else "<member>"


def _flatten(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    parts: list[Any] = [None, None] * len(mapping)
    parts[::2], parts[1::2] = mapping, mapping.values()
    return parts


def _pair(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


_FACTORIES = {None: None} | {each.__name__: each for each in (list, dict, set, tuple, int, float, str, bool, Counter)}


def _split_defaultdict(value: defaultdict[Any, Any]) -> Iterable[Any]:
    name = getattr(value.default_factory, "__name__", None)
    if _FACTORIES.get(name) is not value.default_factory:
        raise Refusal("a defaultdict's factory must be a builtin type such as list or int; use a dict instead")
    return chain([name], _flatten(value))


def _zone_key(key: str | None) -> str:
    if key is None or not re.fullmatch(r"[\w+-]+(/[\w+-]+)*", key, re.ASCII):
        raise Refusal("the time zone has no IANA name; make it like ZoneInfo('Europe/Paris')")
    return key


def _join_zone(parts: list[Any]) -> ZoneInfo:
    try:
        return ZoneInfo(_zone_key(*parts))
    except KeyError:
        raise Refusal(f"this machine does not know the time zone {parts[0]!r}; run: pip install tzdata") from None


def _join_pydantic_zone(parts: list[Any]) -> Any:
    try:
        from pydantic_core import TzInfo
    except ImportError:
        raise Refusal("its time zone is one of pydantic's; run: pip install pydantic") from None
    return TzInfo(*parts)


def _clock(tag: int, cls: type[time] | type[datetime]) -> Kind:
    return Kind(
        tag,
        lambda value: (value.replace(tzinfo=None).isoformat(), value.fold, value.tzinfo),
        lambda parts: cls.fromisoformat(parts[0]).replace(fold=parts[1], tzinfo=parts[2]),
    )


def _called(tag: int, cls: Callable[..., Any], arguments: Callable[[Any], Iterable[Any]]) -> Kind:
    return Kind(tag, arguments, lambda parts: cls(*parts))


def _spelt(tag: int, parse: Callable[[str], Any]) -> Kind:
    return _called(tag, parse, lambda value: (str(value),))


KINDS: dict[type, Kind] = {
    list: Kind(10, tuple, list, "items", True),
    tuple: Kind(11, tuple, tuple, "items"),
    dict: Kind(12, _flatten, _pair, "pairs", True),
    set: Kind(13, tuple, set, "set", True),
    frozenset: Kind(14, tuple, frozenset, "set"),
    deque: Kind(15, lambda value: (value.maxlen, *value), lambda parts: deque(parts[1:], parts[0]), "items", True, 1),
    OrderedDict: Kind(16, _flatten, lambda parts: OrderedDict(_pair(parts)), "pairs", True),
    defaultdict: Kind(
        17, _split_defaultdict, lambda parts: defaultdict(_FACTORIES[parts[0]], _pair(parts[1:])), "pairs", True, 1
    ),
    Counter: Kind(18, _flatten, lambda parts: Counter(_pair(parts)), "pairs", True),
    MappingProxyType: Kind(19, _flatten, lambda parts: MappingProxyType(_pair(parts)), "pairs", True),
    bytearray: Kind(20, lambda value: (bytes(value),), lambda parts: bytearray().join(parts), mutable=True),
    complex: _called(21, complex, lambda value: (value.real, value.imag)),
    Decimal: _spelt(22, Decimal),
    Fraction: Kind(23, Fraction.as_integer_ratio, lambda parts: Fraction(parts[0], int(parts[1]))),
    range: _called(24, range, lambda value: (value.start, value.stop, value.step)),
    UUID: Kind(25, lambda value: (value.bytes,), lambda parts: UUID(bytes=parts[0])),
    date: _spelt(26, date.fromisoformat),
    time: _clock(27, time),
    datetime: _clock(28, datetime),
    timedelta: _called(29, timedelta, lambda value: (value.days, value.seconds, value.microseconds)),
    timezone: _called(30, timezone, lambda value: value.__getinitargs__()),
    ZoneInfo: Kind(31, lambda value: (_zone_key(value.key),), _join_zone),
    PurePosixPath: _spelt(32, PurePosixPath),
    PureWindowsPath: _spelt(33, PureWindowsPath),
    PosixPath: _spelt(34, PosixPath),
    WindowsPath: _spelt(35, WindowsPath),
}
_PYDANTIC_ZONE = Kind(36, lambda value: (value.utcoffset(None).total_seconds(),), _join_pydantic_zone)


class Absent:
    """Stands for a field that has no value. The class itself is the marker."""


BY_TAG = {
    kind.tag: kind
    for kind in (
        *KINDS.values(),
        _PYDANTIC_ZONE,
        # These have no type of their own: the encoder writes them for what msgpack has no scalar for.
        Kind(ABSENT, tuple, lambda parts: Absent),
        Kind(BIG_INT, tuple, lambda parts: int.from_bytes(parts[0], signed=True)),
        Kind(ODD_TEXT, tuple, lambda parts: parts[0].decode("utf-8", "surrogatepass")),
        Kind(LONG_TEXT, tuple, "".join),
    )
}


def kind_of(cls: type) -> Kind | None:
    """The kind of exactly this class, if it has one."""
    if cls.__name__ == "TzInfo" and cls.__module__.startswith("pydantic_core"):
        return _PYDANTIC_ZONE
    return KINDS.get(cls)
