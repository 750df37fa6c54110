"""A task that drives or follows a run, and the server-sent events that it has for the request that started it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from plait.serve.glimpse import Glimpse
from plait.serve.outcome import Outcome
from plait.streams.tasks import cancel
from plait.wire import to_json

_BUFFER = 2**16


def frame(event: str, data: Any) -> str:
    return f"event: {event}\ndata: {to_json(data)}\n\n"


class Job:
    """A reader that falls behind holds the run back. Once it has left, events are dropped."""

    def __init__(
        self,
        run_id: str,
        conversation: str | None,
        work: Callable[[Job], Coroutine[Any, Any, Outcome]],
        *,
        outlives_request: bool,
    ) -> None:
        self.run_id, self.conversation = run_id, conversation
        self.outlives_request = outlives_request
        self.has_reader = False
        self.glimpse: Glimpse | None = None
        self.news = asyncio.Event()
        """Set when the run has begun, has events to take, or has ended."""
        self._room = asyncio.Event()
        self._frames: list[str] = []
        self._size = 0
        self.task = asyncio.create_task(work(self))

    def outcome(self, *details: Any, **named: Any) -> Outcome:
        return Outcome(self.run_id, self.conversation, *details, **named)

    async def send(self, event: str, data: Any) -> None:
        if self.has_reader:
            self._frames.append(text := frame(event, data))
            self._size += len(text)
            self.news.set()
            if self._size > _BUFFER:
                self._room.clear()
                await self._room.wait()

    def take(self) -> str:
        """All the events that wait."""
        text, self._frames, self._size = "".join(self._frames), [], 0
        self.news.clear()
        self._room.set()
        return text

    def leave(self) -> None:
        """The request has ended, or its client has gone."""
        if self.has_reader:
            self.has_reader = False
            self.take()
        if not self.outlives_request:
            cancel(self.task)
