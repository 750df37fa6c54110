"""One call that a worker makes: queueing it in the store, waking its workflow, and ending as a local call would."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from time import time
from typing import Any

from plait import errors
from plait.errors import DispatchError, Paused, PlaitError, RunBusyError, RunCancelledError, RunTimeoutError, UsageError
from plait.events import Discarded, Event, NodeEnd, NodeError, Pause, Result
from plait.graph.plan import Plan
from plait.journal.codec import Classes
from plait.journal.journal import Journal
from plait.journal.ledger import ledger
from plait.journal.records import Stopped
from plait.runtime import body, opening
from plait.runtime.call import Call, Settings
from plait.runtime.listeners import dismiss
from plait.runtime.nesting import Outlet
from plait.runtime.recording import restored
from plait.runtime.runs import Runs
from plait.runtime.scope import CURRENT, Run, Scope
from plait.runtime.selectors import assigned
from plait.runtime.watch import Watch
from plait.streams.feed import Flow
from plait.temporal.following import Fleet, Follower
from plait.temporal.packing import EVENTS, pack, rebuilt
from plait.temporal.relaying import Callbacks, Chunks, Events
from plait.temporal.standing import Order, standing, standing_of
from plait.temporal.workflow import Job


def refuse_workers_own(settings: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if settings.get(name) is not None:
            raise UsageError(f"{name}= cannot travel to a worker; bind it to the graph that the worker is given")


def relayed(wanted: Collection[object]) -> list[str]:
    """The types of event that a worker must send, for a reader who wants these classes."""
    if NodeEnd in wanted or Discarded in wanted:  # to know what a lost worker has left open
        wanted = [*wanted, NodeEnd, NodeError]
    return [name for name, cls in EVENTS.items() if (cls in wanted or Event in wanted) and cls not in (Pause, Result)]


def pack_options(scope: Scope, classes: Classes) -> bytes:
    return pack([(tuple(where), dict(given)) for where, given in scope.options], classes) if scope.options else b""


class Dispatch(Call):
    """All that a local call would refuse is refused here, by the same code, before a worker hears of the run."""

    relay: Events | None = None
    callbacks: Callbacks | None = None
    job: Job | None = None
    """Set once the run is in the store."""

    def __init__(
        self, fleet: Fleet, plan: Plan, bound: Mapping[str, Any], given: Any, is_stream: bool, settings: Settings
    ) -> None:
        refuse_workers_own(settings, "deps")
        # The callbacks that are bound to the graph, like the global ones, are called on the worker.
        bound, settings = {**bound, "callbacks": None}, settings.copy()
        self.listening = assigned(settings.pop("callbacks", None) or [], plan, (), deep=True)
        super().__init__(plan, bound, given, is_stream, settings)
        self.fleet, self.book, self.graph = fleet, ledger(bound["store"]), plan.name
        events = relayed(Callbacks.HEARD if self.listening else ())
        self.order = Order(
            queue=fleet.queue, is_new=not self.resumes, events=events, max_steps=settings.get("max_steps")
        )
        self.classes = opening.classes_of(plan, bound.get("migrations", ()))

    def caller(self) -> None:
        """A remote call is a run of its own, also inside a node."""

    async def run(self, outlet: Outlet | None = None) -> Any:
        self.outlet, self.order.chunks, failure = outlet, outlet is not None, None
        try:
            return await self._run_in_time(self.settings.get("timeout"))
        except BaseException as error:
            failure = None if isinstance(error, Paused) else error
            raise
        finally:
            if self.callbacks is not None:
                self.callbacks.close(failure)
                await dismiss(self.visit.scope.run.listeners)

    async def _run_in_time(self, timeout: float | None) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                await self.start()
                return await self.follow()
        except asyncio.CancelledError:
            await self.withdraw()
            raise
        except TimeoutError:
            if not limit.expired():
                raise
        await self.withdraw()
        raise self.visit.scope.error(RunTimeoutError, f"the top graph timed out after {timeout} s")

    async def events(self, only: Any, outlet: Outlet) -> None:
        wanted = [only] if isinstance(only, type) else only if isinstance(only, tuple | list | set) else [Event]
        self.order.events = sorted({*self.order.events, *relayed(list(wanted))})
        await super().events(only, outlet)

    async def open(self) -> None:
        run_id = self.settings.get("run_id")
        if self.resumes and run_id not in (None, self.given.run_id):
            raise UsageError(f"{self.given!r} was given together with another run_id")
        CURRENT.set(None)
        self._open(scope := Scope(Run(self.given.run_id if self.resumes else run_id)), None)
        scope.classes = self.classes
        if self.sink or self.listening:
            watch = Watch.widened(None, scope.run, self.listening, self.sink)
            self.callbacks = Callbacks(watch, self.graph) if self.listening else None
            self.visit.number = next(scope.run.numbers)
            self.relay = Events(watch, self.visit.number, scope.run.numbers, self.callbacks)
        await self.fleet.connection.client()  # so that with no server nothing is stored
        await self.fleet.channel.identity()  # which makes its tables

    async def start(self) -> str:
        """Leave the run to the workers, and return its id."""
        await self.open()
        run_id = self.visit.scope.run.id
        self.order.options = self.order.options or pack_options(self.visit.scope, self.classes)
        try:
            if await self._can_join() or await self._enqueue():
                await self.wake()
        except DispatchError as error:
            raise self._kept(f"Temporal has not heard of run {run_id!r}: {error}") from None
        return run_id

    async def wake(self) -> None:
        assert self.job is not None
        await self.fleet.connection.wake(self.job)

    async def join(self) -> Any:
        """Wait for a run that another call has started."""
        await self.open()
        stood = await standing(self.book, self.given.run_id)
        await self._take_up((stood.order or Order(queue=self.fleet.queue)).unwatched())
        return await self.follow()

    async def follow(self) -> Any:
        assert self.job is not None
        follower = Follower(self.fleet, self.job, self.order, self.classes)
        follower.events = self.relay
        if self.outlet is None:
            return await body.value_of(self.visit, await self._outcome(follower))
        chunks = follower.chunks = Chunks(self.plan.output_type)
        self.outlet(Flow(chunks.feed))
        try:
            output = await self._outcome(follower)
            stored = output.chunks() if type(output) is Flow else [output]
            if not await chunks.finish(stored, has_ended=follower.has_ended):
                await self.diverged()
        finally:
            chunks.feed.end()

    async def neglected(self, reason: str) -> DispatchError:
        return self._kept(f"nobody drives run {self.visit.scope.run.id!r}: {reason}")

    def _kept(self, trouble: str) -> DispatchError:
        resume = f"Resume({self.visit.scope.run.id!r})"
        remedy = f"The run is kept for the workers: {resume} offers it to them again, and runs.cancel gives it up"
        return self.visit.scope.error(DispatchError, f"{trouble}. {remedy}")

    async def diverged(self) -> None:
        run_id = self.visit.scope.run.id
        raise self.visit.scope.error(
            DispatchError,
            f"run {run_id!r} lost its worker in mid-stream, and the next one's output began differently. The run has"
            f" finished: discard what was streamed, and Resume({run_id!r}) gives the output",
        )

    async def withdraw(self) -> None:
        """A call that is given up stops its run, and waits until that has let go of what it holds."""
        if self.job is None:
            return
        runs = Runs(self.fleet.channel.store)
        with suppress(PlaitError, TimeoutError):
            async with asyncio.timeout(self.job.lease + 2):  # by then a dead owner has lost the run
                while (await runs.info(self.job.run_id)).status in ("queued", "running"):
                    with suppress(RunBusyError):
                        await runs.cancel(self.job.run_id)
                    await asyncio.sleep(0.1)

    async def _can_join(self) -> bool:
        """A bare resume of a run that already waits for a worker must not take it away from its first caller."""
        if not self.resumes or self.given.answers or self.given.states:
            return False
        stood = await standing(self.book, self.given.run_id)
        if self.given.version not in (None, stood.info.version):
            return False
        if stood.info.owned or not (stood.order and stood.is_awaited and stood.order.serves(self.order)):
            return False
        await self._take_up(stood.order)
        return True

    async def _enqueue(self) -> bool:
        """False if the run has already finished."""
        if self.is_stream:
            async with self.given as chunks:
                self.given, self.is_stream = Flow.of([chunk async for chunk in chunks]), False
        journal = await (opening.reopen if self.resumes else opening.begin)(self, self.book)
        if () in journal.outputs:
            await self._take_up(Order())
            return False
        self.order.nonce = journal.nonce
        await self._take_up(self.order)
        journal.add(self.order.noted(journal.notes), Stopped("queued", time()))
        await journal.lease.release("queued", *journal.take())
        return True

    async def _take_up(self, order: Order) -> None:
        self.order, self.job = order, await order.job(self.graph, self.visit.scope.run.id, self.fleet.channel)

    async def _outcome(self, follower: Follower) -> Any:
        """The output as it is stored, or else what the call raises."""
        scope = self.visit.scope
        while True:
            if reason := await follower.wait():
                raise await self.neglected(reason)
            if follower.error is not None:
                raise follower.error
            saved = await self.book.read(scope.run.id)
            info, (past, values) = saved.info, await opening.digest(saved, lambda *read: read)
            if stopped := standing_of(info, past).stopped:
                break
            follower.has_ended = False  # somebody else has already resumed it
        journal = scope.run.journal = Journal(values, past)
        if (output := journal.outputs.get(())) is not None:
            return restored(output, self.visit, classes=self.classes)
        if stopped.status == "paused":
            raise Paused(info.run_id, journal.interrupts(self.classes.shown()))
        if stopped.status == "cancelled" or (failure := stopped.failure) is None:
            raise scope.error(RunCancelledError, f"run {info.run_id!r} was cancelled")
        text = journal.values.plain(failure.message) or f"run {info.run_id!r} has failed"
        names = [f"{errors.__name__}.{name}" for name in (failure.kind, PlaitError.__name__)]
        raise rebuilt(names, text, (text,), {"path": failure.path, "run_id": info.run_id})
