"""Values, events and exceptions as bytes, by the journal's codec. Reading them imports nothing."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

import msgspec

from plait import events
from plait.callbacks import Absent
from plait.errors import CodecError, PlaitError
from plait.events import Event
from plait.journal.codec import Classes, Values
from plait.journal.codec.classes import Name
from plait.messages import Message

EVENTS = {cls.type: cls for cls in Event.__subclasses__() if cls.__module__ == events.__name__}

_CAUSES = 8
_PLAIN = Classes()


def pack(value: object, classes: Classes) -> bytes:
    values = Values()
    return msgspec.msgpack.encode((values.save(value, classes), values.take_new()))


def unpack(data: bytes, classes: Classes) -> Any:
    ref, rows = msgspec.msgpack.decode(data)
    return Values(map(tuple, rows)).load(ref, classes)


def pack_events(batch: Iterable[Event], classes: Classes) -> bytes:
    """A value that cannot be stored goes as it would in JSON: to watch a run must not fail it."""
    values, classes = Values(), classes.extended((Message,))

    def field(value: Any) -> tuple[str, Any]:
        if isinstance(value, Absent):
            return "absent", value.value
        if isinstance(value, BaseException):
            return "error", pack_error(value)
        try:
            return "value", values.save(value, classes)
        except CodecError:
            return "value", values.save(events.jsonable(value), classes)

    packed = [(event.type, [field(getattr(event, each.name)) for each in fields(event)]) for event in batch]
    return msgspec.msgpack.encode((packed, values.take_new()))


def unpack_events(data: bytes, classes: Classes) -> list[Event]:
    packed, rows = msgspec.msgpack.decode(data)
    values, classes = Values(map(tuple, rows)), classes.extended((Message,))

    def field(kind: str, content: Any) -> Any:
        if kind != "value":
            return Absent(content) if kind == "absent" else unpack_error(content)
        try:
            return values.load(content, classes)
        except CodecError:
            return values.plain(content)

    return [EVENTS[name](*(field(*each) for each in given)) for name, given in packed]


def pack_error(error: BaseException) -> bytes:
    """An exception and its causes: their classes' names, their text, and those attributes that are plain data."""
    chain: list[Any] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _CAUSES:
        names = [str(Name.of(cls)) for cls in type(link).__mro__ if issubclass(cls, BaseException)]
        attributes = {name: value for name, value in vars(link).items() if _is_plain(value)}
        if not isinstance(link, PlaitError) and (trace := "".join(traceback.format_tb(link.__traceback__))):
            attributes["__notes__"] = [*attributes.get("__notes__", ()), f"On the worker:\n{trace.rstrip()}"]
        chain.append((names, str(link), link.args if _is_plain(link.args) else (str(link),), attributes))
        link = link.__cause__
    return pack(chain, _PLAIN)


def unpack_error(data: bytes) -> BaseException:
    cause = None
    for link in reversed(unpack(data, _PLAIN)):
        error = rebuilt(*link)
        error.__cause__, cause = cause, error
    assert cause is not None
    return cause


def rebuilt(names: list[str], text: str, args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    """An exception of the class that is named first, made without its constructor.

    If that class is not loaded here, or would not give the same text, a subclass of the nearest one stands in for it.
    """

    def make(cls: type[BaseException]) -> BaseException:
        builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        error: BaseException = builtin.__new__(cls, *args)
        builtin.__init__(error, *args)
        vars(error).update(attributes)
        return error

    loaded = {str(Name.of(cls)): cls for cls in _subclasses(BaseException)}
    with suppress(Exception):
        if str(error := make(loaded[names[0]])) == text:
            return error
    members = {"__str__": lambda _: text, "__module__": __name__}
    for base in (loaded[name] for name in names if name in loaded):
        with suppress(Exception):
            return make(type(names[0].rpartition(".")[2], (base,), members))
    return Exception(text)


def _subclasses(cls: type[BaseException]) -> Iterator[type[BaseException]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)


def _is_plain(value: object) -> bool:
    try:
        pack(value, _PLAIN)
    except CodecError:
        return False
    return True
