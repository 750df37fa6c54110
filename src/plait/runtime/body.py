"""Calling a user's function, whatever its style, and getting from it a value or a stream."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterator
from inspect import isawaitable
from types import AsyncGeneratorType
from typing import Any

from plait.errors import ConcatError, show_path
from plait.graph.forms import Form
from plait.runtime import threads
from plait.runtime.visit import Visit
from plait.streams import Stream, concat
from plait.streams.feed import Flow

Started = Any
"""An async iterator if the form gives a stream, and otherwise an awaitable."""

_PLAIN = {str, int, float, dict, list, tuple, bool}


def start(visit: Visit, form: Form, value: Any, *, inline: bool = False) -> Started:
    """With `inline`, a `def` runs on the event loop, and otherwise in a thread."""
    context = visit.context(form.state_type) if form.wants_context else None
    if form.native:
        started = form.call(value, context)
    elif form.gives_stream:
        started = _chunks(visit, form, value, context, inline)
    else:
        return _value(visit, form, value, context, inline)
    if form.gives_stream:
        visit.own(started)
    return started


def whole(visit: Visit, form: Form, started: Started) -> Awaitable[Any]:
    """The value that was started, joined if it is a stream."""
    return joined(visit, started, form.output_type) if form.gives_stream else started


async def apply(visit: Visit, form: Form, source: Any) -> Any:
    """The result of a condition, converter or merge, which runs on the event loop, on a value or a flow."""
    value = visit.read(source) if form.takes_stream else await value_of(visit, source)
    return await whole(visit, form, start(visit, form, value, inline=True))


async def value_of(visit: Visit, source: Any) -> Any:
    """A value as it is, or a flow joined."""
    if type(source) is not Flow:
        return source
    await source.feed.finished()
    return join(visit, source.chunks(), source.feed.of)


def join(visit: Visit, chunks: list[Any], of: object) -> Any:
    try:
        return concat(chunks, of)
    except ConcatError as error:
        place = "the output" if visit.node.kind == "end" else f"a stream at {show_path(visit.path)}"
        path = visit.scope.path if visit.node.kind == "end" else visit.path
        raise visit.scope.error(ConcatError, f"{place} is needed whole, but Plait {error}", path) from None


def is_unfinished(result: Any) -> bool:
    return type(result) not in _PLAIN and (isinstance(result, AsyncGeneratorType | Stream) or isawaitable(result))


async def finish(visit: Visit, result: Any) -> Any:
    """What a function with no annotation returned: a lambda may hand back a coroutine or a stream."""
    if isawaitable(result):
        result = await result
    if isinstance(result, AsyncGeneratorType | Stream):
        visit.own(result)
        return await joined(visit, result, Any)
    return result


async def joined(visit: Visit, chunks: AsyncIterable[Any], of: object) -> Any:
    return join(visit, [chunk async for chunk in chunks], of)


async def _returned(visit: Visit, form: Form, value: Any, context: Any, inline: bool) -> Any:
    if form.style == "function" and not inline:
        return await threads.call(lambda: form.call(value, context), visit)
    return form.call(value, context)


async def _value(visit: Visit, form: Form, value: Any, context: Any, inline: bool) -> Any:
    result = form.call(value, context) if inline else await _returned(visit, form, value, context, inline)
    return await finish(visit, result) if is_unfinished(result) else result


async def _chunks(visit: Visit, form: Form, value: Any, context: Any, inline: bool) -> AsyncIterator[Any]:
    if form.style == "generator" and not inline:
        source: Any = threads.iterate(lambda: form.call(value, context), visit)
    else:
        source = await _returned(visit, form, value, context, inline or form.takes_stream)
        source = await source if isawaitable(source) and not isinstance(source, AsyncIterable) else source
    if isinstance(source, Iterator) and not inline:
        source = threads.iterate(lambda made=source: made, visit)  # type: ignore[misc]
    stream = Stream(source)
    visit.own(stream)
    async for chunk in stream:
        yield chunk
