"""Telling callbacks, and the readers of `events()`, what the nodes of a run do."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from inspect import iscoroutinefunction
from itertools import count
from typing import TYPE_CHECKING, Any

from plait.callbacks import Absent, Callback, NodeRun
from plait.errors import Path, PlaitError, UsageError
from plait.runtime.scope import CURRENT, Run
from plait.runtime.selectors import Selector
from plait.runtime.visit import PauseSignal, Visit
from plait.streams import Stream
from plait.streams.feed import Cursor, Feed, Flow
from plait.streams.tasks import stop

if TYPE_CHECKING:
    from plait.events import Event

logger = logging.getLogger("plait")

QUEUE_LIMIT = 10_000
"""Calls that may wait for an async callback. Past that, it misses the nodes that start."""
_PATIENCE_S = 0.5
_ROUNDS_OF_PATIENCE = 10
_METHODS = [name for name in vars(Callback) if name.startswith("on_")]


class Listener:
    """One callback in one run, with the tasks that its async methods need."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        found = {name: getattr(callback, name, None) for name in _METHODS}
        self.methods: dict[str, Callable[..., Any]] = {
            name: method
            for name, method in found.items()
            if method and getattr(method, "__func__", None) is not vars(Callback)[name]
        }
        if not isinstance(callback, Callback) and (not self.methods or isinstance(callback, type)):
            raise UsageError(f"a callback must be an instance of a subclass of Callback, not {callback!r}")
        self.queued = {name for name, method in self.methods.items() if iscoroutinefunction(method)}
        self.queue: deque[tuple[str, NodeRun, Any]] = deque()
        self.missed: set[NodeRun] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self.progress = 0

    def tell(self, name: str, node: NodeRun, value: Any) -> None:
        if name in ("on_start", "on_answered") and len(self.queue) >= QUEUE_LIMIT:
            self.missed.update([node] if name == "on_start" else [])
        elif node in self.missed:
            self.missed.remove(node)
        elif name in self.queued:
            self.queue.append((name, node, value))
            if len(self.queue) == 1:
                self._spawn(self._work)
        elif name in self.methods:
            try:
                self.methods[name](node, value)
            except Exception:
                self._log(name, node)

    def tap(self, name: str, node: NodeRun, flow: Flow[Any]) -> None:
        if name in self.methods and node not in self.missed:
            chunks = Stream(Cursor(flow, tap=True))

            async def read() -> None:
                async with chunks:
                    await self._call(name, node, chunks)

            self._spawn(read)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        async def outside_the_run() -> None:
            CURRENT.set(None)
            await work()

        task = asyncio.create_task(outside_the_run())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _work(self) -> None:
        while self.queue:
            await self._call(*self.queue[0])
            self.queue.popleft()

    async def _call(self, name: str, node: NodeRun, value: Any) -> None:
        try:
            await self.methods[name](node, value)
        except (PlaitError, PauseSignal) as error:
            if getattr(error, "run_id", node.run_id) != node.run_id:  # and not just the stream's own end
                self._log(name, node)
        except Exception:
            self._log(name, node)
        self.progress += 1

    def _log(self, name: str, node: NodeRun) -> None:
        logger.exception("%s.%s failed at %r", type(self.callback).__name__, name, node)


def announce(describe: Callable[[], Any], callbacks: Sequence[Callback]) -> None:
    """Show a graph that has just been compiled to the callbacks that ask for that."""
    for listener in map(Listener, callbacks):
        if "on_compile" in listener.methods:
            try:
                listener.methods["on_compile"](describe())
            except Exception:
                logger.exception("%s.on_compile failed", type(listener.callback).__name__)


async def dismiss(listeners: Sequence[Listener]) -> None:
    """At the end of a run, let async callbacks finish for as long as they make progress, within a bound."""
    try:
        for _ in range(_ROUNDS_OF_PATIENCE):
            before = sum(each.progress for each in listeners)
            if tasks := [task for each in listeners for task in each.tasks]:
                await asyncio.wait(tasks, timeout=_PATIENCE_S)
            if sum(each.progress for each in listeners) == before:
                break
    finally:
        for each in listeners:
            if each.tasks or each.missed:
                logger.warning("%s was too slow, and has missed part of the run", type(each.callback).__name__)
        await stop([task for each in listeners for task in each.tasks])


class Sink:
    """One reader of `events()`, which wants `only` those of some classes, or those that pass a test."""

    def __init__(self, only: Any) -> None:
        self.feed: Feed[Event] = Feed()
        self.keep = (lambda event: isinstance(event, only)) if isinstance(only, type | tuple) else only

    def put(self, event: Event) -> bool:
        return (self.keep is None or self.keep(event)) and self.feed.put(event)


class Watch:
    """All who watch one part of a run."""

    def __init__(self, listeners: Sequence[tuple[Selector | None, Listener]], sinks: Sequence[Sink]) -> None:
        self.listeners, self.sinks = listeners, sinks
        if sinks:
            from plait import events

            self.events = events

    @staticmethod
    def widened(
        watch: Watch | None, run: Run, callbacks: Sequence[tuple[Selector | None, Callback]], sink: Sink | None = None
    ) -> Watch:
        if not hasattr(run, "numbers"):
            run.numbers, run.notes = count(1), {}
        listeners = list(watch.listeners if watch else ())
        for selector, callback in callbacks:
            listener = next((each for each in run.listeners if each.callback is callback), None)
            if listener is None:
                run.listeners = [*run.listeners, listener := Listener(callback)]
            listeners.append((selector, listener))
        return Watch(listeners, [*(watch.sinks if watch else ()), *([sink] if sink else ())])

    async def started(self, visit: Visit, value: Any, stand_in: object = None) -> None:
        self._close(visit, visit.failure, Absent.DISCARDED)
        node = visit.watched = self._describe(visit, visit.attempts)
        if stand_in is not None:
            node.attributes = getattr(stand_in, "attributes", {})
        shown = Absent.PRIVATE if visit.private_input else _shown(value)
        for listener in self._of(node.path, node.kind):
            listener.tell("on_start", node, shown)
            if shown is Absent.STREAMED and isinstance(
                cursor := aiter(value) if isinstance(value, Stream) else None, Cursor
            ):
                listener.tap("on_stream_input", node, cursor.rest())
            if visit.feed is not None and visit.attempts == 1 and not visit.private_output:
                listener.tap("on_stream_output", node, Flow(visit.feed))
        if self.sinks:
            await self._send(self.events.NodeStart(*self._place(visit), node.attempt, shown))

    def ended(self, visit: Visit, output: Any) -> None:
        shown = Absent.PRIVATE if visit.private_output else _shown(output)
        ran = visit.watched is not None and visit.failure is None
        self._close(visit, visit.failure, shown)
        if not ran:
            node = self._describe(visit, 0)
            for listener in self._of(node.path, node.kind):
                listener.tell("on_answered", node, shown)
            if self.sinks:
                self.put(self.events.Answered(*self._place(visit), shown))

    def failed(self, visit: Visit, error: BaseException) -> None:
        self._close(visit, error, None)

    async def discarded(self, visit: Visit, error: BaseException | None) -> None:
        self._close(visit, error, Absent.DISCARDED)
        if self.sinks:
            await self._send(self.events.Discarded(*self._place(visit), visit.attempts))

    async def chunk(self, visit: Visit, chunk: Any) -> None:
        if self.sinks and not visit.private_output:
            await self._send(self.events.Chunk(*self._place(visit), chunk))

    async def emitted(self, visit: Visit, value: Any) -> None:
        if self.sinks:
            await self._send(self.events.Emitted(*self._place(visit), value))

    def put(self, event: Event) -> None:
        """Send an event that must not wait. The next one that can makes up for it."""
        for sink in self.sinks:
            sink.put(event)

    async def _send(self, event: Event) -> None:
        for sink in self.sinks:
            if sink.put(event):
                await sink.feed.make_room()

    def _close(self, visit: Visit, error: BaseException | None, output: Any) -> None:
        """End the open attempt, if there is one."""
        node, visit.watched, visit.failure = visit.watched, None, None
        if node is None:
            return
        if isinstance(error, PauseSignal):
            error, output = None, Absent.PAUSED
        elif error is not None and (visit.scope.plan.has_secrets or visit.private_input):
            error = _without_secrets(visit, error)
        for listener in self._of(node.path, node.kind):
            listener.tell(*(("on_end", node, output) if error is None else ("on_error", node, error)))
        if self.sinks:
            kind = self.events.NodeEnd if error is None else self.events.NodeError
            self.put(kind(*self._place(visit), node.attempt, output if error is None else error))

    def _of(self, path: Path, kind: str) -> list[Listener]:
        chosen = [each for selector, each in self.listeners if selector is None or selector.matches(path, kind)]
        return chosen if len(chosen) < 2 else list(dict.fromkeys(chosen))

    @staticmethod
    def _place(visit: Visit) -> tuple[str, Path, str, int]:
        run = visit.scope.run
        visit.number = visit.number or next(run.numbers)
        return run.id, visit.path, visit.node.kind, visit.number

    @staticmethod
    def _describe(visit: Visit, attempt: int) -> NodeRun:
        above = visit.parent
        while above is not None and above.watched is None:
            above = above.parent
        node, run, parent = visit.node, visit.scope.run, above.watched if above else None
        attributes = getattr(node.spec.body, "attributes", {})
        return NodeRun(visit.path, node.name, node.kind, run.id, attempt, parent, attributes, run.notes)


def _shown(value: Any) -> Any:
    has_stream = type(value) is dict and any(isinstance(field, Stream) for field in value.values())
    return Absent.STREAMED if has_stream or isinstance(value, Stream | Flow) else value


def _without_secrets(visit: Visit, error: BaseException) -> BaseException:
    """An exception's text, and its cause's, may quote a private value."""
    if isinstance(error, Exception) and (visit.private_input or visit.private_output or error.__cause__):
        return PlaitError(
            f"{type(error).__name__} (the details may be private)", path=getattr(error, "path", visit.path)
        )
    return error
