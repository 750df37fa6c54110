"""`Runnable.sync`: the call forms for code that is not async."""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack, overload

from plait.graph.definition import In, Out
from plait.runtime import threads
from plait.runtime.call import Call, Settings
from plait.runtime.nesting import Outlet, streamed
from plait.runtime.portal import portal, wait_in_run
from plait.runtime.resume import Resume
from plait.runtime.scope import CURRENT
from plait.streams import Stream

if TYPE_CHECKING:
    from plait.events import Event
    from plait.runtime.runnable import EventFilter, Runnable


class SyncStream[T](Iterator[T]):
    """An iterator whose run is stopped by `close()`, or by leaving its `with`."""

    def __init__(self, chunks: Generator[T]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[T]:
        return self._chunks

    def __next__(self) -> T:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sync(Generic[In, Out]):  # noqa: UP046  (their variance would be inferred too strictly)
    """Each method blocks until it has its result. They work in a script, a `def` node and a notebook alike."""

    def __init__(self, app: Runnable[In, Out]) -> None:
        self._app = app

    def invoke(self, input: In | Resume, /, **settings: Unpack[Settings]) -> Out:
        return _result(self._app._call(input, False, settings))  # type: ignore[no-any-return]

    def collect(self, chunks: Iterable[In] | Resume, /, **settings: Unpack[Settings]) -> Out:
        return _result(self._app._call(_unblocked(chunks), True, settings))  # type: ignore[no-any-return]

    def stream(self, input: In | Resume, /, **settings: Unpack[Settings]) -> SyncStream[Out]:
        call = self._app._call(input, False, settings)
        return SyncStream(_chunks(call, call.run))

    def transform(self, chunks: Iterable[In] | Resume, /, **settings: Unpack[Settings]) -> SyncStream[Out]:
        call = self._app._call(_unblocked(chunks), True, settings)
        return SyncStream(_chunks(call, call.run))

    @overload
    def events[E: Event](
        self, input: In | Resume, /, *, only: type[E], **settings: Unpack[Settings]
    ) -> SyncStream[E]: ...
    @overload
    def events(
        self, input: In | Resume, /, *, only: EventFilter = None, **settings: Unpack[Settings]
    ) -> SyncStream[Event]: ...
    def events(
        self, input: In | Resume, /, *, only: EventFilter = None, **settings: Unpack[Settings]
    ) -> SyncStream[Event]:
        call = self._app._call(input, False, settings)
        return SyncStream(_chunks(call, partial(call.events, only)))


def _unblocked(chunks: Any) -> Any:
    return chunks if isinstance(chunks, Sequence | Resume) else Stream(threads.iterate(lambda: chunks, None))


@contextmanager
def _waiter(call: Call) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    caller = call.caller()
    # Async code that blocks its own loop cannot be joined. Its call is a run of its own, unless it needs a record.
    if caller and (caller.scope.run.journal or asyncio._get_running_loop() is not caller.scope.run.loop):
        yield partial(wait_in_run, caller)
        return
    with portal() as taken:
        if not call.is_stream:
            call.portal = taken

        async def alone(start: Callable[[], Any]) -> Any:
            CURRENT.set(None)
            return await start()

        yield lambda start: taken.wait(partial(alone, start))


def _result(call: Call) -> Any:
    with _waiter(call) as wait:
        return wait(call.run)


def _chunks(call: Call, drive: Callable[[Outlet], Coroutine[Any, Any, Any]]) -> Generator[Any]:
    with _waiter(call) as wait:
        batches, batch = streamed(drive, batched=True), None
        try:
            while (batch := wait(lambda: anext(batches, None))) is not None:
                yield from batch
        finally:
            if batches.ag_frame is not None:  # type: ignore[attr-defined]
                wait(batches.aclose)
