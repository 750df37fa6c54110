"""Pieces of a node's work that are recorded on their own: `once` calls and `map` items."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from plait.errors import UsageError, show_path
from plait.graph.forms import Form
from plait.runtime import body
from plait.runtime.scope import CURRENT
from plait.runtime.stepping import carry_on
from plait.runtime.visit import PauseSignal, Visit
from plait.streams.tasks import cancel, wait_out

if TYPE_CHECKING:
    from plait.journal.codec import Classes

_INLINE_ITEMS = 16


def idempotency_key(visit: Visit) -> str:
    from hashlib import blake2b

    journal = visit.scope.run.journal
    address = [segment for segment in visit.address if segment[0] != "attempt"]
    return blake2b(repr((journal and journal.nonce, address)).encode(), digest_size=16).hexdigest()


async def once(visit: Visit, name: str, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not callable(fn):
        raise UsageError(f"once takes a function and then its arguments, not {type(fn).__name__}; do not call it")
    segment = visit.count("once", name)
    if segment[2]:
        raise UsageError(f"{show_path(visit.path)} uses the name {name!r} for two `once` calls; give each its own")
    piece = visit.piece(segment)
    piece._address = (*(visit.base or visit).address, segment)  # the same for every attempt
    origin = visit.origin
    if origin.results is not None and piece.address in origin.results:
        return origin.results[piece.address]
    form = Form(partial(fn, *args, **kwargs))
    if form.required:
        raise UsageError(f"the `once` call {name!r} lacks the argument {form.required[0].name!r}")
    form = Form(form.fn, by_name=True)
    token = CURRENT.set(piece)
    try:
        result = await perform(piece, form, {}, _classes(visit, form, fn))
    finally:
        CURRENT.reset(token)
        visit.paused |= piece.paused
    if visit.scope.run.journal is None:
        origin.results = origin.results or {}
        origin.results[piece.address] = result
    return result


def _classes(visit: Visit, form: Form, fn: Any) -> Classes | None:
    if visit.scope.run.journal is None:
        return None
    from plait.runtime.recording import classes_for

    return classes_for(visit, form, fn)


async def perform(piece: Visit, form: Form, value: Any, classes: Classes | None, queue: str | None = None) -> Any:
    if classes is not None:
        from plait.runtime.recording import perform_once

        return await perform_once(piece, classes, lambda: perform(piece, form, value, None, queue))
    try:
        if queue and (host := piece.scope.run.host) is not None:
            result = await body.whole(piece, form, host.place(piece, queue, form, value))
        elif form.native and not form.gives_stream:  # every tool call comes this way
            result = await form.call(value, piece.context(form.state_type) if form.wants_context else None)
        else:
            result = await body.whole(piece, form, body.start(piece, form, value))
    except BaseException as error:
        await piece.end(error)
        raise
    if piece.owned or piece.paused:
        await piece.end()
    piece.closed = True
    return result


class FanOut:
    """One `ctx.map`. Items run in the calling task for as long as none of them waits, and in tasks from then on."""

    def __init__(self, visit: Visit, fn: Any, given: Iterable[Any], limit: int | None, queue: str | None) -> None:
        if limit is not None and limit < 1:
            raise UsageError(f"the limit of a map must be at least 1, not {limit}")
        form = visit.node.mapped
        if form is None or form.fn != fn:
            if not callable(fn := getattr(fn, "invoke", fn)):
                raise UsageError(f"map first takes a function or a compiled graph, not {type(fn).__name__}")
            form = Form(fn)
            if getattr(fn, "__self__", visit) is visit.node.spec.body:  # which keeps nothing of this run alive
                visit.node.mapped = form
        items = list(given)
        self.visit, self.items, self.form = visit, items, form
        self.limit, self.queue = limit or len(items), queue
        self.classes = _classes(visit, self.form, fn)
        self.segment: Callable[[int], Any]
        if self.classes is None:
            _, name, nth = visit.count("map", "")
            name = str(nth)
            self.segment = lambda index: ("item", name, index)
        else:
            from plait.runtime.recording import call_segment

            self.segment = [
                call_segment(visit, "item", getattr(fn, "__name__", ""), item) for item in items
            ].__getitem__
        self.context = copy_context()
        self.results: list[Any] = [None] * len(items)
        self.started = 0
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.caller: asyncio.Task[Any] | None = None
        """The calling task, while an item is suspended in it."""
        self.idle: asyncio.Future[None] | None = None
        self.error: BaseException | None = None
        self.paused = False

    async def run(self) -> list[Any]:
        try:
            await self._run_inline()
            if self.started < len(self.items):
                self._fill(self.limit)
            if self.tasks and self.error is None:
                self.idle = self.visit.scope.run.loop.create_future()
                await self.idle
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            if self.tasks:
                await wait_out(list(self.tasks.values()))
        if self.error is not None:
            raise self.error
        if self.paused:
            self.visit.paused = True
            raise PauseSignal
        return self.results

    async def _run_inline(self) -> None:
        while self.started < _INLINE_ITEMS and self._may_start():
            self.started += 1
            work, context = self._item(self.started - 1), self.context.copy()
            try:
                signal = context.run(work.send, None)
            except StopIteration:
                continue
            self.caller = caller = asyncio.current_task()
            assert caller is not None
            before = caller.cancelling()
            self._fill(self.limit - 1)
            try:
                await carry_on(work, context, signal)
            finally:
                if self.caller is None:  # a failed item has cancelled this task, to reach the item that runs in it
                    caller.uncancel()
                self.caller = None
            if not isinstance(self.error, asyncio.CancelledError):
                self.visit.scope.check_cancel(before)
            return

    def _may_start(self) -> bool:
        if self.error is not None or self.started == len(self.items):
            return False
        if self.visit.scope.run.pausing:
            from plait.runtime.questions import pause_at

            pause_at(self.visit, "external")
            self.paused = True
            return False
        return True

    def _fill(self, limit: int) -> None:
        loop, tasks = self.visit.scope.run.loop, self.tasks
        while len(tasks) < limit and self._may_start():
            tasks[self.started] = asyncio.Task(self._item(self.started), loop=loop, context=self.context.copy())
            self.started += 1

    async def _item(self, index: int) -> None:
        piece = self.visit.piece(self.segment(index))
        CURRENT.set(piece)
        try:
            self.results[index] = await perform(piece, self.form, self.items[index], self.classes, self.queue)
        except PauseSignal:
            self.paused = True
        except BaseException as error:
            self.tasks.pop(index, None)
            if self.error is None and len(self.items) > 1 and isinstance(error, Exception):
                self._name_item(error, index)
            self._fail(error)
            return
        if self.tasks.pop(index, None) is not None:
            if self.started < len(self.items):
                self._fill(self.limit - (self.caller is not None))
            if not self.tasks and self.idle is not None and not self.idle.done():
                self.idle.set_result(None)

    def _name_item(self, error: Exception, index: int) -> None:
        note = f"in item {index} of a map of {len(self.items)}"
        if self.visit.scope.run.owns(error):  # from a graph: it goes up as it is, so its message must say it
            error.args = (f"{error} ({note})",)
        elif note not in (notes := vars(error).setdefault("__notes__", [])):  # a frozen dataclass refuses `add_note`
            notes.append(note)

    def _fail(self, error: BaseException) -> None:
        if self.error is not None:
            return
        self.error = error
        for task in self.tasks.values():
            cancel(task)
        if self.caller is not None and self.caller is not asyncio.current_task():
            self.caller.cancel()
            self.caller = None
        if self.idle is not None and not self.idle.done():
            self.idle.set_result(None)
