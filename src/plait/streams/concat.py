"""Joining the chunks of a stream into one value."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Annotated, Any, get_args, get_origin

from plait.errors import ConcatError


def concat[T](chunks: Iterable[T], of: object = Any) -> T:
    """Join strings, bytes, lists, dicts (key by key), messages and registered types.

    A single chunk is returned as it is. No chunks give the empty value of the type `of`, if it has one.
    """
    parts = chunks if isinstance(chunks, list) else list(chunks)
    if len(parts) == 1:
        return parts[0]
    if not parts:
        empty: T = _empty(of)
        return empty
    owners = {_owner(cls) for cls in set(map(type, parts))}
    if len(owners) == 1 and (join := _RULES.get(owners.pop())):
        whole: T = join(parts)
        return whole
    names = " and ".join(sorted({type(part).__name__ for part in parts}))
    raise ConcatError(
        f"cannot join {len(parts)} chunks of {names}: read them as a stream, yield lists, "
        "or give the type a rule with plait.streams.register_concat"
    )


def register_concat[T](cls: type[T], join: Callable[[list[T]], T], *, empty: Callable[[], T] | None = None) -> None:
    """Teach `concat` to join chunks of `cls` and its subclasses. `empty` makes the value of a stream with no chunks."""
    _RULES[cls] = join
    if empty is not None:
        _EMPTY[cls] = empty


def _owner(cls: type) -> type:
    """The nearest class that has a rule for `cls`."""
    return next((base for base in cls.__mro__ if base in _RULES), cls)


def _empty(of: Any) -> Any:
    while get_origin(of) is Annotated or hasattr(of, "__supertype__"):
        of = getattr(of, "__supertype__", None) or get_args(of)[0]
    cls = get_origin(of) or of
    if isinstance(cls, type) and (make := _EMPTY.get(_owner(cls))):
        return make()
    raise ConcatError(
        f"the stream had no chunks, and its type, {getattr(of, '__name__', of)}, has no empty value: "
        "yield at least once, or declare it as a stream of str, bytes, list or dict"
    )


def _join_dicts(chunks: list[dict[Any, Any]]) -> dict[Any, Any]:
    columns: dict[Any, list[Any]] = {}
    for chunk in chunks:
        for key, part in chunk.items():
            columns.setdefault(key, []).append(part)
    whole = {}
    for key, parts in columns.items():
        try:
            whole[key] = concat(parts)
        except ConcatError as error:
            raise ConcatError(f"under the key {key!r}, {error}") from None
    return whole


_RULES: dict[type, Callable[[list[Any]], Any]] = {
    str: "".join,
    bytes: b"".join,
    list: lambda chunks: list(chain.from_iterable(chunks)),
    dict: _join_dicts,
}
_EMPTY: dict[type, Callable[[], Any]] = {cls: cls for cls in _RULES}
