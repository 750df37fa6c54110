"""Calling a callback's methods so that none of them can break a run, or hold it up."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from inspect import isawaitable
from typing import Any

from plait.callbacks import Callback, NodeRun, methods_of
from plait.errors import StreamClosedError
from plait.runtime.scope import CURRENT
from plait.runtime.visit import PauseSignal
from plait.streams import Stream
from plait.streams.feed import Cursor, Flow
from plait.streams.tasks import stop

logger = logging.getLogger("plait")

QUEUE_LIMIT = 10_000
"""Calls that may wait for an async callback. Past that, it misses the nodes that start."""
_PATIENCE_S = 0.5
_ROUNDS_OF_PATIENCE = 10
_FAULTS = (Exception, asyncio.CancelledError, PauseSignal)


class Listener:
    """One callback in one run, with the tasks that its async methods need."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self.methods = methods_of(callback)
        self.queue: deque[tuple[str, NodeRun, Awaitable[None]]] = deque()
        self.tasks: set[asyncio.Task[None]] = set()
        self.has_missed = False
        self.progress = 0

    def has_room(self) -> bool:
        """Whether it can be told of another node."""
        if len(self.queue) < QUEUE_LIMIT:
            return True
        self.has_missed = True
        return False

    def tell(self, name: str, node: NodeRun, value: Any) -> None:
        if (method := self.methods.get(name)) is None:
            return
        try:
            rest = method(node, value)
        except _FAULTS as error:
            fault = error
        else:
            if rest is not None and isawaitable(rest):
                self.queue.append((name, node, rest))
                if len(self.queue) == 1:
                    self._spawn(self._work)
            return
        self._log(name, node, fault)

    def tap(self, name: str, node: NodeRun, flow: Flow[Any], copy: Callable[[Cursor[Any]], AsyncIterator[Any]]) -> None:
        """Give a stream method its own `copy` of a flow."""
        cursor = Cursor(flow, tap=True)

        async def read() -> None:
            try:
                async with Stream(copy(cursor)) as chunks:
                    await self.methods[name](node, chunks)
            finally:
                cursor.close()

        self._spawn(lambda: self._finish(name, node, read()))

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        async def outside_the_run() -> None:
            CURRENT.set(None)
            await work()

        task = asyncio.create_task(outside_the_run())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _work(self) -> None:
        while self.queue:
            await self._finish(*self.queue[0])
            self.queue.popleft()

    async def _finish(self, name: str, node: NodeRun, call: Awaitable[None]) -> None:
        task: Any = asyncio.current_task()
        try:
            await call
        except StreamClosedError:
            self.has_missed = True
        except _FAULTS as error:
            if not task.cancelling():
                self._log(name, node, error)
        if task.cancelling():
            raise asyncio.CancelledError
        self.progress += 1

    def _log(self, name: str, node: NodeRun, fault: BaseException) -> None:
        """The fault is cut loose from any error that the run was handling, which may quote a private value."""
        link, handled = fault, sys.exception()
        while link.__context__ is not None and link.__context__ is not handled:
            link = link.__context__
        link.__context__ = None
        logger.error("%s.%s failed at %r", type(self.callback).__name__, name, node, exc_info=fault)


def announce(describe: Callable[[], Any], callbacks: Sequence[Callback]) -> None:
    """Show a graph that has just been compiled to the callbacks that ask for that."""
    for callback in {id(each): each for each in callbacks}.values():
        if on_compile := methods_of(callback).get("on_compile"):
            try:
                on_compile(describe())
            except Exception:
                logger.exception("%s.on_compile failed", type(callback).__name__)


async def dismiss(by_id: Mapping[int, Listener]) -> None:
    """At the end of a run, let async callbacks finish for as long as they make progress, within a bound."""
    listeners = by_id.values()
    try:
        for _ in range(_ROUNDS_OF_PATIENCE):
            before = sum(each.progress for each in listeners)
            if tasks := [task for each in listeners for task in each.tasks]:
                await asyncio.wait(tasks, timeout=_PATIENCE_S)
            if sum(each.progress for each in listeners) == before:
                break
    finally:
        for each in listeners:
            if each.has_missed or not all(task.done() for task in each.tasks):
                logger.warning("%s was too slow, and has missed part of the run", type(each.callback).__name__)
        try:
            await stop([task for each in listeners for task in each.tasks])
        finally:
            for _, _, never_run in (call for each in listeners for call in each.queue):
                if asyncio.iscoroutine(never_run):
                    never_run.close()
