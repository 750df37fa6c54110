"""The runs that one server drives: starting them, following those of others, and stopping them to shut down."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from starlette.exceptions import HTTPException

from plait.callbacks import loggable
from plait.errors import (
    CodecError,
    DispatchError,
    Paused,
    ResumeError,
    RunBusyError,
    RunCancelledError,
    StoreError,
    UnknownRunError,
    UsageError,
)
from plait.events import NodeStart
from plait.graph.definition import START
from plait.journal.store import RunInfo
from plait.runtime.call import Settings
from plait.runtime.resume import Resume
from plait.runtime.runnable import Runnable
from plait.serve.faults import logger
from plait.serve.glimpse import Glimpse
from plait.serve.job import Job
from plait.serve.outcome import UNKNOWN, Outcome
from plait.serve.speech import NOTHING, heard_chunk
from plait.serve.sweeper import Sweeper
from plait.streams.tasks import stop
from plait.wire import MAX_BYTES, InputError, stored_value

Mode = Literal["wait", "stream", "background"]
"""How a request is answered: when the run has stopped, with events as it goes, or as soon as it has begun."""

_ATTENTION_S = 30.0


class Limits(NamedTuple):
    """What one server process takes on."""

    runs: int = 2000
    """How many runs it drives or follows at once. Past that, a request gets 429."""
    body: int = MAX_BYTES
    """The bytes in a request. Past that, it gets 413."""
    timeout: float | None = None
    """The seconds after which a run fails, counted from its start or its last resume."""
    grace: float = 20.0
    """The seconds that running nodes get to finish when the server shuts down."""


@runtime_checkable
class Remote(Protocol):
    """A runnable whose runs other processes drive and take over, such as a `TemporalRunnable`."""

    async def start(self, input: Any, /, **settings: Any) -> str: ...
    def detach(self, run_id: str) -> bool: ...


class Runner:
    def __init__(self, runnable: Runnable[Any, Any], limits: Limits, cancel_on_disconnect: bool) -> None:
        self.runnable, self.limits = runnable, limits
        self.graph = runnable.describe()
        self.has_store = runnable.store is not None
        self.closing = False
        self._remote = runnable if isinstance(runnable, Remote) else None
        self._keeps_going = self.has_store and not cancel_on_disconnect
        self._driven: dict[str, Job] = {}
        self._attended_until = 0.0
        self._followers: set[Job] = set()
        self._sweeper: asyncio.Task[None] | None = None

    def check_room(self) -> None:
        if self.closing:
            raise HTTPException(503, "the server is shutting down; try again")
        if len(self._driven) + len(self._followers) >= self.limits.runs:
            raise HTTPException(429, f"the server is at its limit of {self.limits.runs} runs at once; try again")

    def start(self, given: Any, run_id: str, conversation: str | None, mode: Mode, *, events: bool = False) -> Job:
        """Drive a run from an input or a `Resume`. With `events`, its stream has all that happens inside."""
        self.check_room()
        if run_id in self._driven:
            raise RunBusyError(f"run {run_id!r} is being driven by another caller")
        call = self._watch if events or mode == "background" else self._stream if mode == "stream" else self._invoke
        if self._remote and mode == "background" and self.limits.timeout is None:
            call = partial(self._send_off, self._remote)
        outlives_request = self._keeps_going or mode == "background"
        job = Job(run_id, conversation, partial(self._drive, call, given), outlives_request=outlives_request)
        job.has_reader, self._driven[run_id] = mode == "stream", job
        job.task.add_done_callback(partial(self._forget, job))
        return job

    def follow(self, run_id: str, conversation: str | None) -> Job:
        """Wait until a run stops, whichever process drives it."""
        self.check_room()
        self._followers.add(job := Job(run_id, conversation, self._poll, outlives_request=False))
        job.task.add_done_callback(partial(self._forget, job))
        return job

    def attend(self) -> None:
        """The operator is looking. Watching slows a run, so only those that start soon after this are watched."""
        self._attended_until = monotonic() + _ATTENTION_S

    def running_nodes(self, run_id: str) -> list[dict[str, Any]]:
        job = self._driven.get(run_id)
        return job.glimpse.shown() if job and job.glimpse else []

    async def find(self, run_id: str) -> RunInfo:
        """A run of this graph. The store may hold those of others."""
        with suppress(UsageError):  # from an id that no run can have
            if (info := await self.runnable.runs.info(run_id)).graph == self.graph.name:
                return info
        raise UnknownRunError(f"there is no run {run_id!r}")

    async def knows(self, run_id: str) -> bool:
        with suppress(UnknownRunError):
            return run_id in self._driven or bool(await self.find(run_id))
        return False

    async def outcome(self, info: RunInfo) -> Outcome:
        if info.status in ("running", "queued"):
            return Outcome(info.run_id, info.conversation, info.status)
        run = await self.runnable.runs.inspect(info.run_id)
        output = UNKNOWN if run.output is None else stored_value(run.output)
        cause = run.failure.kind if run.failure else ""
        return Outcome(info.run_id, info.conversation, run.info.status, output, run.interrupts, cause)

    def open(self) -> None:
        """Start looking for runs to pick up, unless that has been done. A remote graph's workers see to their own."""
        is_ours = self.has_store and not self._remote
        if is_ours and not self.closing and (self._sweeper is None or self._sweeper.done()):
            sweeper = Sweeper(self.runnable.runs, self.graph.name, self._pick_up)
            self._sweeper = asyncio.create_task(sweeper.run(), context=Context())

    async def close(self) -> None:
        """Take no more runs. Stored ones stop at a safe point and are queued for the next server."""
        self.closing = True
        await stop([self._sweeper] if self._sweeper else [])
        jobs = [*self._driven.values(), *self._followers]
        with suppress(TimeoutError):
            async with asyncio.timeout(self.limits.grace + (5 if self.has_store else 0)):
                await asyncio.gather(*map(self._wind_down, jobs))
        await stop([job.task for job in jobs])

    async def _wind_down(self, job: Job) -> None:
        if self.has_store and job not in self._followers:
            while not job.task.done():
                with suppress(UnknownRunError, StoreError):  # it may be just about to begin
                    if await self._let_go(job.run_id):
                        break
                await asyncio.wait([job.task], timeout=0.05)
        await asyncio.wait([job.task])

    async def _let_go(self, run_id: str) -> bool:
        if self._remote:
            return self._remote.detach(run_id)
        return await self.runnable.runs.pause(run_id, grace=self.limits.grace, requeue=True)

    def _forget(self, job: Job, task: asyncio.Task[Outcome]) -> None:
        if self._driven.get(job.run_id) is job:
            del self._driven[job.run_id]
        self._followers.discard(job)
        job.news.set()
        if not task.cancelled():
            task.exception()  # a refusal is for the request, which may have gone

    async def _drive(self, call: Callable[..., Coroutine[Any, Any, Any]], given: Any, job: Job) -> Outcome:
        settings = Settings(run_id=job.run_id, timeout=self.limits.timeout)
        if not isinstance(given, Resume):
            settings["conversation"] = job.conversation
        if self._attended_until > monotonic() and not self._remote:
            job.glimpse = Glimpse()
            settings["callbacks"] = [job.glimpse]
        try:
            return job.outcome("done", await call(job, given, settings))
        except Paused as pause:
            return job.outcome("paused", interrupts=pause.interrupts) if pause.interrupts else job.outcome("queued")
        except RunCancelledError:
            return job.outcome("cancelled")
        except ResumeError, StoreError:
            raise
        except DispatchError as error:
            logger.warning("%s", error)
            if error.run_id is None:
                raise HTTPException(503, "the workers cannot be reached; try again") from None
            return await self.outcome(await self.find(job.run_id))
        except Exception as error:
            if isinstance(error, CodecError) and error.path == (START,):
                raise InputError("input", f"cannot be stored: {error}") from None
            logger.error("run %s failed", job.run_id, exc_info=loggable(error))
            return job.outcome("failed", cause=type(error).__name__)

    async def _send_off(self, remote: Remote, job: Job, given: Any, settings: Settings) -> Any:
        raise Paused(await remote.start(given, **settings), ())  # as for any run that is left queued

    async def _invoke(self, job: Job, given: Any, settings: Settings) -> Any:
        if type(self.runnable).invoke is Runnable.invoke:  # which would only add a second task to the job's own
            return await self.runnable._call(given, False, settings).run()
        return await self.runnable.invoke(given, **settings)

    async def _stream(self, job: Job, given: Any, settings: Settings) -> Any:
        async with self.runnable.stream(given, **settings) as chunks:
            async for chunk in chunks:
                if (shown := heard_chunk(chunk)) is not NOTHING:
                    await job.send("chunk", shown)
        # Chunks need not add up to the output: a live node sends some in every lap.
        return (await self.outcome(await self.find(job.run_id))).output if self.has_store else UNKNOWN

    async def _watch(self, job: Job, given: Any, settings: Settings) -> Any:
        """The first event says that the run has been accepted, which a plain call would not."""
        async with self.runnable.events(given, only=None if job.has_reader else NodeStart, **settings) as events:
            async for event in events:
                job.news.set()
                if job.has_reader:
                    await job.send(event.type, event.to_dict())
        return UNKNOWN

    async def _poll(self, job: Job) -> Outcome:
        pause = 0.02
        while not self.closing:
            if driver := self._driven.get(job.run_id):
                await asyncio.wait([driver.task])
            outcome = await self.outcome(await self.find(job.run_id))
            if outcome.status not in ("running", "queued"):
                return outcome
            await asyncio.sleep(pause := min(pause * 1.5, 0.5))
        return job.outcome("running")

    def _pick_up(self, info: RunInfo) -> asyncio.Task[Outcome]:
        return self.start(Resume(info.run_id, version=info.version), info.run_id, info.conversation, "background").task
