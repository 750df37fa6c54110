"""Going on with runs that nobody will ask for: those whose server has gone, and those past a question's deadline."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, time
from typing import Any

from starlette.exceptions import HTTPException

from plait.errors import DamagedStoreError, ResumeError, RunBusyError
from plait.journal.store import RunInfo, Status
from plait.runtime.runs import Runs
from plait.serve.faults import logger
from plait.serve.ids import is_served

_SHORTEST_REST_S, _LONGEST_REST_S = 2.0, 60.0
_ALL = 2**31

Version = tuple[str, int]


class Sweeper:
    """`resume` starts to drive a run, if it has not changed. Runs that no server started are left alone."""

    def __init__(self, runs: Runs, graph: str, resume: Callable[[RunInfo], asyncio.Task[Any]]) -> None:
        self._runs, self._graph, self._resume = runs, graph, resume
        self._refused: set[Version] = set()
        self._deadlines: dict[Version, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(_repeat(self._find_orphans))
            group.create_task(_repeat(self._find_overdue))

    async def _find_orphans(self) -> None:
        for info in [*await self._waiting("running"), *await self._waiting("queued")]:
            self._pick_up(info)

    async def _find_overdue(self) -> None:
        deadlines = {}
        for info in await self._waiting("paused"):
            key = info.run_id, info.version
            deadlines[key] = self._deadlines.get(key) or await self._deadline(info)
            if deadlines[key] <= time():
                self._pick_up(info)
        self._deadlines = deadlines

    async def _deadline(self, info: RunInfo) -> float:
        try:
            interrupts = (await self._runs.inspect(info.run_id)).interrupts
        except ResumeError, DamagedStoreError:  # one run that is gone or unreadable must not hold up the rest
            return inf
        if any(each.kind != "dynamic" for each in interrupts):  # a resume would go past the operator's pause
            return inf
        return min((each.deadline.timestamp() for each in interrupts if each.deadline), default=inf)

    async def _waiting(self, status: Status) -> list[RunInfo]:
        """Oldest first."""
        found = await self._runs.list(status=status, graph=self._graph, limit=_ALL)
        return [info for info in reversed(found) if not info.owned and is_served("run", info.run_id)]

    def _pick_up(self, info: RunInfo) -> None:
        if (info.run_id, info.version) not in self._refused:
            with suppress(HTTPException, RunBusyError):  # the next sweep tries again
                self._resume(info).add_done_callback(partial(self._note_refusal, info))

    def _note_refusal(self, info: RunInfo, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ResumeError) and not isinstance(error, RunBusyError):
            self._refused.add((info.run_id, info.version))
            logger.warning("cannot pick up run %s: %s", info.run_id, error)


async def _repeat(sweep: Callable[[], Awaitable[None]]) -> None:
    """A long sweep is followed by a long rest, so that a large backlog does not take up the server."""
    while True:
        began = monotonic()
        try:
            await sweep()
        except Exception as error:
            logger.warning("cannot look for runs to pick up: %s", error)
        await asyncio.sleep(min(max(_SHORTEST_REST_S, 20 * (monotonic() - began)), _LONGEST_REST_S))
