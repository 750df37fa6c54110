"""`cache`: answer with an earlier output for the same input."""

import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from copy import deepcopy
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Any

from plait.errors import CodecError, UsageError
from plait.messages import Message, ToolCall
from plait.middleware.checks import check_count, check_function, check_seconds
from plait.middleware.replay import Replay, reads_streams
from plait.runtime import Context, body
from plait.runtime.attempts import stand_in_of, streams
from plait.runtime.endpoints import Endpoint, Middleware

Scope = str | Callable[[Context[Any, Any]], Hashable]


def cache(
    *, scope: Scope, key: Callable[[Any], Any] | None = None, size: int = 1024, ttl: float | None = None
) -> Middleware:
    """Keep the `size` most recently used outputs in memory, each for at most `ttl` seconds.

    An output is used again only for the same node, `scope`, input and `options=` of the call. `scope` says who may
    share it: a function of the context, such as `lambda ctx: ctx.deps.user_id`, or any string to share with everyone.
    `key` gives the part of the input that matters. An error or an unfinished stream is never kept, and each hit is a
    fresh copy.
    """
    if not isinstance(scope, str):
        check_function("cache's scope, unless it is a string,", scope)
    if key is not None:
        check_function("cache's key", key)
    check_count("cache's size", size)
    if ttl is not None:
        check_seconds("cache's ttl", ttl)
    outputs = _Outputs(size, ttl or inf)
    return lambda next: _Cached(outputs, scope, key or _essence, next)


class _Outputs:
    """The chunks of each output. One that is not streamed is one chunk."""

    def __init__(self, size: int, ttl: float) -> None:
        self._size, self._ttl = size, ttl
        self._entries: OrderedDict[Hashable, tuple[float, list[Any]]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> list[Any] | None:
        with self._lock:
            expiry, chunks = self._entries.pop(key, (-inf, []))
            if expiry <= monotonic():
                return None
            self._entries[key] = expiry, chunks
        return deepcopy(chunks)

    def put(self, key: Hashable, chunks: list[Any]) -> None:
        if any(isinstance(chunk, Message) and chunk.is_error for chunk in chunks):  # how a tool fails, or is refused
            return
        with self._lock:
            self._entries[key] = monotonic() + self._ttl, chunks
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)


class _Cached:
    """The endpoint of one node."""

    def __init__(self, outputs: _Outputs, scope: Scope, key: Callable[[Any], Any], next: Endpoint) -> None:
        self._outputs, self._scope, self._key, self._next = outputs, scope, key, next

    def __call__(self, value: Any, ctx: Context[Any, Any]) -> Any:
        return (self._chunks if streams(ctx) else self._whole)(value, ctx)

    async def _whole(self, value: Any, ctx: Context[Any, Any]) -> Any:
        key, value = await self._identify(value, ctx)
        if (chunks := self._outputs.get(key)) is not None:
            return body.join(ctx._visit, _addressed(chunks, value), ctx._visit.form.output_type)
        output = await self._next(value, ctx)
        self._outputs.put(key, [_copied(output)])
        return output

    async def _chunks(self, value: Any, ctx: Context[Any, Any]) -> AsyncIterator[Any]:
        key, value = await self._identify(value, ctx)
        if (chunks := self._outputs.get(key)) is not None:
            for chunk in _addressed(chunks, value):
                yield chunk
            return
        chunks = []
        async for chunk in self._next(value, ctx):
            chunks.append(_copied(chunk))
            yield chunk
        self._outputs.put(key, chunks)

    async def _identify(self, value: Any, ctx: Context[Any, Any]) -> tuple[Hashable, Any]:
        """The key, and the input with any streams back at their start."""
        from plait.journal.codec import fingerprint

        whole = value
        if reads_streams(ctx._visit.form):
            replay = Replay(ctx._visit, value)
            whole, value = await replay.whole(), await replay.again()
        scope = self._scope if isinstance(self._scope, str) else self._scope(ctx)
        if scope is None:
            raise UsageError("the cache's scope is None, which every such caller would share: return who is calling")
        if not isinstance(scope, Hashable):
            raise UsageError(f"the cache's scope must be hashable, such as a user's id, not {type(scope).__name__}")
        options = [
            (*selector, {name: _specs(option) if name == "tools" else option for name, option in given.items()})
            for selector, given in ctx._visit.scope.options
            if selector.may_reach(ctx.path)
        ]
        try:
            digest = fingerprint((self._key(whole), options))
        except CodecError as error:
            raise UsageError(f"the cache cannot compare this input or these options ({error}): pass key=") from None
        stand_in = stand_in_of(ctx)
        return (self, stand_in and stand_in.name, scope, digest), value


def _copied(output: Any) -> Any:
    try:
        return deepcopy(output)
    except TypeError as error:
        raise UsageError(f"the cache cannot copy this output, so callers would share it ({error})") from None


def _essence(value: Any) -> Any:
    """Each call of a tool has a new id."""
    return (value.name, value.arguments) if isinstance(value, ToolCall) else value


def _addressed(chunks: list[Any], input: Any) -> list[Any]:
    """A tool's result must name the call that it answers now."""
    if not isinstance(input, ToolCall):
        return chunks
    return [replace(each, call_id=input.id) if isinstance(each, Message) and each.call_id else each for each in chunks]


def _specs(tools: Any) -> Any:
    """A model sees only the spec of a tool."""
    return [getattr(tool, "spec", tool) for tool in tools] if isinstance(tools, list | tuple) else tools
