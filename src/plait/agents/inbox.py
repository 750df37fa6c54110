"""The messages that wait for a turn of one conversation.

A letter is a queued run of a graph that is never started and is named after the conversation. So it is durable, in
order and visible to every process, and its id is free only once, with nothing new in the store.
"""

import asyncio
import os
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from plait import Chain
from plait.errors import PlaitError, RunExistsError, UnknownRunError, UsageError
from plait.runtime import Resume, Runnable
from plait.stores import RunInfo

_WAITS, _PREEMPTS = "inbox:", "inbox!"


class InboxFullError(PlaitError):
    """The conversation has as many messages waiting as it may. The new one was not taken."""


class Letter(NamedTuple):
    id: str
    came: datetime

    @property
    def run_id(self) -> str:
        """That of the turn which answers it."""
        return self.id[len(_WAITS) :]

    @property
    def preempts(self) -> bool:
        return self.id.startswith(_PREEMPTS)


class Inbox[In]:
    def __init__(self, app: Runnable[In, Any], conversation: str, capacity: int) -> None:
        self._turns, self._conversation, self._capacity = app.runs, conversation, capacity
        self._name = _WAITS + conversation
        # With the app as its node, the graph can store the classes that the app can.
        self._graph = Chain[Any, Any](self._name).then(app).compile(store=app.store)
        self._letters = self._graph.runs
        self._lock = asyncio.Lock()

    async def put(self, message: In, id: str | None, preempts: bool) -> str:
        if isinstance(message, Resume):
            raise UsageError("an inbox takes new messages: to answer a question, pass the Resume to the app itself")
        # Quoted, so that no id in one conversation gives the run id of another's.
        run_id = f"{self._conversation}:{os.urandom(8).hex() if id is None else quote(str(id), safe='')}"
        async with self._lock:
            # In this order, since a letter is removed only after its turn has been stored.
            letters = await self.letters()
            if any(letter.run_id == run_id for letter in letters) or await self.turn(run_id):
                return run_id
            if len(letters) >= self._capacity:
                raise InboxFullError(
                    f"the inbox of {self._conversation!r} is full, with {len(letters)} messages, so this one was not "
                    "taken: push it again later, or raise capacity="
                )
            with suppress(RunExistsError):
                await self._graph.submit(message, run_id=(_PREEMPTS if preempts else _WAITS) + run_id)
        return run_id

    async def letters(self) -> list[Letter]:
        """Oldest first."""
        runs = await self._letters.list(graph=self._name, limit=sys.maxsize)
        return [Letter(run.run_id, run.created) for run in reversed(runs)]

    async def turn(self, run_id: str) -> RunInfo | None:
        try:
            return await self._turns.info(run_id)
        except UnknownRunError:
            return None

    async def read(self, letter: Letter) -> In:
        stored = (await self._letters.inspect(letter.id)).input
        assert stored is not None
        return stored.value  # type: ignore[no-any-return]

    async def remove(self, letter: Letter) -> None:
        """Of several processes that try this, all but one get a `ResumeError`."""
        await self._letters.delete(letter.id)
