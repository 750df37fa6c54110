"""Telling callbacks, and the readers of `events()`, what the nodes of a run do."""

import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import count
from types import MappingProxyType
from typing import Any

from plait.callbacks import Absent, Callback, NodeRun, PrivateError
from plait.errors import Path
from plait.events import Answered, Chunk, Discarded, Emitted, Event, NodeEnd, NodeError, NodeStart
from plait.runtime.attempts import Attempt, Veil
from plait.runtime.listeners import Listener
from plait.runtime.privacy import shown, shown_error
from plait.runtime.scope import Run
from plait.runtime.selectors import Chooser, Selector
from plait.runtime.sinks import Sink
from plait.runtime.visit import PauseSignal, Visit
from plait.streams import Stream
from plait.streams.feed import Cursor, Flow

_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})


class _Watched(NodeRun):
    """A `NodeRun`, with what is needed to report the rest of it."""

    _listeners: Sequence[Listener] = ()
    """Those that were told of its start."""
    _veils: Sequence[Veil] = ()
    """The redactions that its values have yet to pass, further out."""
    _inner_veils: Sequence[Veil] = ()
    """Those, and the node's own."""
    _is_discarded = False


class Watch:
    """All who watch one part of a run."""

    def __init__(self, listeners: Sequence[tuple[Selector | None, Listener]], sinks: Sequence[Sink]) -> None:
        self.listeners, self.sinks = listeners, sinks
        self._choose = Chooser(listeners) if any(selector for selector, _ in listeners) else None
        self._all = list(dict.fromkeys(listener for _, listener in listeners))
        self._taps = any(name.startswith("on_stream") for each in self._all for name in each.methods)

    @staticmethod
    def widened(
        watch: Watch | None, run: Run, callbacks: Sequence[tuple[Selector | None, Callback]], sink: Sink | None = None
    ) -> Watch:
        if not hasattr(run, "numbers"):
            run.numbers, run.notes, run.listeners = count(1), {}, {}
        listeners = list(watch.listeners if watch else ())
        for selector, callback in callbacks:
            if id(callback) not in run.listeners:
                run.listeners[id(callback)] = Listener(callback)
            listeners.append((selector, run.listeners[id(callback)]))
        return Watch(listeners, [*(watch.sinks if watch else ()), *([sink] if sink else ())])

    async def started(self, visit: Visit, value: Any, attempt: Attempt | None = None) -> None:
        if visit.watched is not None:  # middleware has called the node again
            self._close(visit, visit.failure, Absent.DISCARDED)
        node = visit.watched = self._describe(visit, visit.attempts)
        if attempt is not None:
            node._inner_veils = (*attempt.veils, *node._veils)
            if attempt.stand_in:
                node.attributes = getattr(attempt.stand_in.body, "attributes", _NO_ATTRIBUTES)
        input = shown(value, visit.private_input, node._veils)
        for listener in node._listeners:
            listener.tell("on_start", node, input)
        if self._taps and not node._veils:
            self._tap(visit, node, value)
        if self.sinks and self._put(NodeStart(node.run_id, node.path, node.kind, _number(visit), node.attempt, input)):
            await self.make_room()

    def ended(self, visit: Visit, output: Any) -> None:
        node: Any = visit.watched
        if node is not None and visit.failure is None:
            self._end(visit, node, shown(output, visit.private_output, node._veils))
            return
        self._close(visit, visit.failure, None)
        node = self._describe(visit, 0)
        output = shown(output, visit.private_output, node._veils)
        for listener in node._listeners:
            listener.tell("on_answered", node, output)
        if self.sinks:
            self._put(Answered(*_place(visit), output))

    def failed(self, visit: Visit, error: BaseException) -> None:
        if visit.watched is None:  # a hook or middleware raised it, and the graph around will report it
            shown_error(error, visit, False)
        self._close(visit, error, None)

    async def discarded(self, visit: Visit, error: BaseException | None) -> None:
        if visit.watched is not None:
            self._open(visit)._is_discarded = True
        self._close(visit, error, Absent.DISCARDED)
        if self.sinks and self._put(Discarded(*_place(visit), visit.attempts)):
            await self.make_room()

    def shows_chunks(self, visit: Visit) -> bool:
        """No redaction can judge a chunk by itself, so those inside a redacted node are not shown."""
        return bool(self.sinks) and not visit.private_output and not self._describe(visit, 0)._veils

    def chunk(self, visit: Visit, chunk: Any) -> bool:
        """True means that the caller must now `await make_room()`."""
        return self._put(Chunk(*_place(visit), chunk))

    async def emitted(self, visit: Visit, value: Any) -> None:
        if self.sinks and self._put(Emitted(*_place(visit), shown(value, False, self._open(visit)._inner_veils))):
            await self.make_room()

    async def make_room(self) -> None:
        for sink in self.sinks:
            if sink.is_full:
                await sink.make_room()

    def _put(self, event: Event) -> bool:
        """An end or an error cannot wait for the reader. The next start makes up for it, even if that is not sent."""
        is_full = False
        for sink in self.sinks:
            sink.put(event)
            is_full |= sink.is_full
        return is_full

    def _close(self, visit: Visit, error: BaseException | None, output: Any) -> None:
        """End the open attempt, if there is one."""
        if visit.watched is None:
            return
        node, visit.watched, visit.failure = self._open(visit), None, None
        if error is None or isinstance(error, PauseSignal):
            self._end(visit, node, output if error is None else Absent.PAUSED)
        elif isinstance(error := shown_error(error, visit, bool(node._inner_veils)), PrivateError) and sys.exception():
            try:
                raise error  # so that it, and not the real one, is what `logger.exception` finds in a callback
            except PrivateError:
                error.__context__ = error.__traceback__ = None
                self._report(visit, node, error)
        else:
            self._report(visit, node, error)

    def _end(self, visit: Visit, node: _Watched, output: Any) -> None:
        visit.watched = None
        for listener in node._listeners:
            listener.tell("on_end", node, output)
        if self.sinks:
            self._put(NodeEnd(node.run_id, node.path, node.kind, _number(visit), node.attempt, output))

    def _report(self, visit: Visit, node: _Watched, error: BaseException) -> None:
        for listener in node._listeners:
            listener.tell("on_error", node, error)
        if self.sinks:
            self._put(NodeError(*_place(visit), node.attempt, error))

    def _tap(self, visit: Visit, node: _Watched, value: Any) -> None:
        async def copy(cursor: Cursor[Any]) -> AsyncIterator[Any]:
            """It just ends where the stream fails: `on_error` says why, as far as that may be known."""
            feed = cursor.feed
            try:
                async for chunk in cursor:
                    if node._is_discarded and feed is visit.feed:  # what follows is the next attempt's
                        return
                    yield chunk
            except BaseException as error:
                if error is not feed.error:
                    raise

        source = aiter(value) if isinstance(value, Stream) else None
        for listener in node._listeners:
            if "on_stream_input" in listener.methods and isinstance(source, Cursor) and not visit.private_input:
                listener.tap("on_stream_input", node, source.rest(), copy)
            if "on_stream_output" in listener.methods and visit.feed is not None and not visit.private_output:
                listener.tap("on_stream_output", node, Flow(visit.feed), copy)

    def _open(self, visit: Visit) -> _Watched:
        """The attempt that is running, or else a description of the visit."""
        return visit.watched or self._describe(visit, 0)  # type: ignore[return-value]

    def _describe(self, visit: Visit, attempt: int) -> _Watched:
        above = visit.parent
        veils: Sequence[Veil] = ()
        while above is not None and above.watched is None:
            if type(above) is Attempt:
                veils = (*veils, *above.veils)
            above = above.parent
        parent: Any = above and above.watched
        path, plan_node, run = visit.path, visit.node, visit.scope.run
        attributes = getattr(plan_node.spec.body, "attributes", _NO_ATTRIBUTES)
        node = _Watched(path, plan_node.name, plan_node.kind, run.id, attempt, parent, attributes, run.notes)
        if veils or (parent and parent._veils):
            node._veils = node._inner_veils = (*veils, *(parent._veils if parent else ()))
        if self.listeners:
            chosen = dict.fromkeys(self._choose(path, node.kind)) if self._choose else self._all
            node._listeners = [listener for listener in chosen if not listener.queue or listener.has_room()]
        return node


def _number(visit: Visit) -> int:
    if not visit.number:
        visit.number = next(visit.scope.run.numbers)
    return visit.number


def _place(visit: Visit) -> tuple[str, Path, str, int]:
    return visit.scope.run.id, visit.path, visit.node.kind, visit.number or _number(visit)
