"""`TurnLoop`: answers the messages in a conversation's inbox, one run each, in order."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, get_args

from plait.agents.inbox import Inbox, Letter
from plait.errors import (
    Interrupt,
    MappingError,
    Paused,
    PlaitError,
    RunBusyError,
    RunCancelledError,
    RunExistsError,
    StoreError,
    UnknownRunError,
    UsageError,
    suggest,
)
from plait.events import Event, Result
from plait.runtime import Resume, Runnable, Settings
from plait.stores import RunInfo

When = Literal["idle", "turn", "safe_point", "now"]
"""When a loop stops, from the latest to the soonest."""

_POLL_S = 0.25
"""How often the store is asked what other processes have done."""
_NOT_ITS_FAULT = ("CancelledError", "StoreError", "LeaseLostError")


@dataclass(frozen=True)
class Turn[In, Out]:
    """How a turn ended. One that is `"paused"` comes again once somebody has resumed its run."""

    run_id: str
    input: In
    status: Literal["done", "paused", "preempted", "cancelled", "failed"]
    output: Out | None = None
    error: Exception | None = None
    interrupts: tuple[Interrupt, ...] = ()


@dataclass(frozen=True)
class _Wish:
    """That a turn should pause at a safe point, or else after `grace` seconds."""

    grace: float | None


class TurnLoop[In, Out]:
    """A durable inbox for one conversation of any `Runnable` that has a store. `async for turn in loop` works it off.

    Any number of processes may push and iterate. Each message is answered by one run, which goes on where it was if
    its process dies. At most `capacity` messages wait. A safe point is the end of a node with a name or kind in
    `safe_points`, or else of any node; a preempted turn that reaches none in `grace` seconds is cut off. `on_event` is
    awaited with each event of the turns that this loop runs.
    """

    def __init__(
        self,
        app: Runnable[In, Out],
        conversation: str,
        *,
        capacity: int = 100,
        safe_points: Collection[str] = (),
        grace: float | None = None,
        on_event: Callable[[Event], Awaitable[object]] | None = None,
    ) -> None:
        if not isinstance(conversation, str) or not conversation:
            raise UsageError(f"a conversation's id is a str that is not empty, not {conversation!r}")
        _check_seconds("grace", grace)
        if capacity < 1:
            raise UsageError(f"an inbox's capacity must be at least 1, not {capacity}")
        self._app, self._runs, self._conversation = app, app.runs, conversation
        self._safe_points, self._grace, self._on_event = safe_points, grace, on_event
        self._inbox = Inbox(app, conversation, capacity)
        self._news = asyncio.Event()
        self._stops: dict[When, float | None] = {}
        self._reported: RunInfo | None = None
        """The paused turn that waits for somebody, as it stood when that was reported."""
        self._spared: str | None = None

    async def push(self, message: In, *, id: str | None = None, preempt: bool = False) -> str:
        """Store a message, and return the id of the run that will answer it. This never waits for a turn.

        A second push with one `id` does nothing. With `preempt`, the turn that is under way ends at its next safe
        point. Raises `InboxFullError` if there is no room.
        """
        run_id = await self._inbox.put(message, id, preempt)
        self._news.set()
        return run_id

    def stop(self, when: When = "turn", seconds: float | None = None) -> None:
        """End the iteration: after this turn, at its next safe point, now, or once there is nothing to do.

        `seconds` is the longest wait for a safe point, or how long to be idle first. Of several stops, the soonest
        counts. The next iteration, in any process, goes on with the turn that was stopped and the waiting messages.
        """
        if when not in get_args(When):
            raise UsageError(f"a loop cannot stop {when!r}: {suggest(str(when), get_args(When))}")
        _check_seconds("seconds", seconds)
        self._stops[when] = _least(0 if when == "now" else seconds, self._stops.get(when))
        self._news.set()

    async def __aiter__(self) -> AsyncIterator[Turn[In, Out]]:
        worked = monotonic()
        while self._stops.keys() <= {"idle"}:
            self._news.clear()
            try:
                turn = await self._next()
            except RunBusyError, RunExistsError, UnknownRunError:  # another process has it, or died a moment ago
                turn, worked = None, monotonic()
            else:
                if turn is not None:
                    yield turn
                    worked = monotonic()
                    continue
                if "idle" in self._stops and monotonic() - worked >= (self._stops["idle"] or 0):
                    break
            await self._wait()
        self._stops = {}

    async def _next(self) -> Turn[In, Out] | None:
        """Take the oldest message as far as it goes. None means that there is nothing to do."""
        letter = next(iter(await self._inbox.letters()), None)
        if letter is None:
            return None
        info = await self._inbox.turn(letter.run_id)
        if info is not None and info.owned:
            raise RunBusyError(f"run {info.run_id!r} is being driven by another caller")
        if info is not None and info == self._reported and not await self._is_preempted(letter.run_id):
            return None
        message = await self._inbox.read(letter)
        turn = None if info is None else await self._as_left(info, message)
        turn = turn or await self._drive(letter, message, is_new=info is None)
        if turn.status == "paused":
            turn = await self._settle_pause(letter, turn)
        if turn.status != "paused":
            await self._inbox.remove(letter)
        return turn

    async def _as_left(self, info: RunInfo, message: In) -> Turn[In, Out] | None:
        """How an earlier owner ended the turn, or None if it is to be resumed."""
        if info.status == "done":
            return None  # which gives the stored output
        if (await self._runs.list(conversation=self._conversation, limit=1))[0].run_id != info.run_id:
            return Turn(info.run_id, message, "cancelled")  # a call from outside the loop has gone on without it
        details = await self._runs.inspect(info.run_id)
        failure, interrupts = details.failure, tuple(details.interrupts)
        if info.status == "paused" and (info == self._reported or not _are_external(interrupts)):
            return Turn(info.run_id, message, "paused", interrupts=interrupts)
        if info.status == "cancelled" and (failure.kind not in _NOT_ITS_FAULT if failure else interrupts):
            return Turn(info.run_id, message, "cancelled")
        if info.status == "failed" and failure and failure.kind not in _NOT_ITS_FAULT:
            return Turn(info.run_id, message, "failed", error=PlaitError(failure.message, path=failure.path))
        return None

    async def _settle_pause(self, letter: Letter, turn: Turn[In, Out]) -> Turn[In, Out]:
        if self._stop_wish():
            return turn
        if not await self._is_preempted(turn.run_id):
            self._reported = await self._runs.info(turn.run_id)
            return turn
        if _are_external(turn.interrupts):
            steps = (await self._runs.inspect(turn.run_id)).steps
            if not any(step.kind == "node" for step in steps):  # its message would leave no trace in the state
                self._spared = turn.run_id
                turn = await self._drive(letter, turn.input, is_new=False)
                return await self._settle_pause(letter, turn) if turn.status == "paused" else turn
        await self._runs.cancel(turn.run_id)
        return Turn(turn.run_id, turn.input, "preempted")

    async def _drive(self, letter: Letter, message: In, *, is_new: bool) -> Turn[In, Out]:
        """Run a turn, and meanwhile ask it to pause when that is called for."""
        run_id, asked = letter.run_id, None
        settings = Settings(run_id=run_id, conversation=self._conversation) if is_new else Settings()
        task = asyncio.create_task(self._call(message if is_new else Resume(run_id), settings))
        task.add_done_callback(lambda _: self._news.set())
        try:
            while not task.done():
                await self._wait()
                if task.done():
                    break
                wish = self._stop_wish() or (await self._is_preempted(run_id) and _Wish(self._grace))
                if wish and wish != asked:
                    with suppress(UnknownRunError):
                        is_heard = await self._runs.pause(run_id, after=self._safe_points, grace=wish.grace)
                        asked = wish if is_heard else None
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        try:
            return Turn(run_id, message, "done", task.result())
        except Paused as pause:
            return Turn(run_id, message, "paused", interrupts=pause.interrupts)
        except RunCancelledError:
            return Turn(run_id, message, "cancelled")
        except Exception as error:
            # If it is not the turn that failed, the message must stay. One of the wrong type must not block the rest.
            info = await self._inbox.turn(run_id)
            has_failed = isinstance(error, MappingError) if info is None else info.status == "failed"
            if isinstance(error, StoreError) or not has_failed:
                raise
            return Turn(run_id, message, "failed", error=error)

    async def _call(self, given: In | Resume, settings: Settings) -> Any:
        if self._on_event is None:
            return await self._app.invoke(given, **settings)
        async with self._app.events(given, **settings) as events:
            async for event in events:
                await self._on_event(event)
        assert isinstance(event, Result)
        return event.output

    def _stop_wish(self) -> _Wish | None:
        graces = [grace for when, grace in self._stops.items() if when in ("safe_point", "now")]
        return _Wish(_least(*graces)) if graces else None

    async def _is_preempted(self, run_id: str) -> bool:
        """Whether a preempting message has come since the turn began. It does not touch a later turn."""
        came = [letter.came for letter in await self._inbox.letters() if letter.preempts and letter.run_id != run_id]
        info = await self._inbox.turn(run_id) if came and run_id != self._spared else None
        return info is not None and max(came) >= info.created

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S):
                await self._news.wait()
        self._news.clear()


def _are_external(interrupts: Collection[Interrupt]) -> bool:
    return all(each.kind == "external" for each in interrupts)


def _check_seconds(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise UsageError(f"{name}= takes a number of seconds, 0 or more, not {value!r}")


def _least(*seconds: float | None) -> float | None:
    return min((each for each in seconds if each is not None), default=None)
