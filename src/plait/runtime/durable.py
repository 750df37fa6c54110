"""The life of a stored run: taking it, driving it as its one owner, and leaving it with how it ended."""

import asyncio
import json
from time import time
from typing import TYPE_CHECKING, Any

from plait.callbacks import loggable
from plait.errors import Paused, PlaitError, RunCancelledError, StoreError
from plait.journal.journal import Journal
from plait.journal.ledger import ledger
from plait.journal.records import Failure, Stopped
from plait.journal.store import Status
from plait.runtime import body, opening
from plait.runtime.questions import pause_at
from plait.runtime.recording import (
    call_segment,
    declared_types,
    output_record,
    perform_once,
    record_notes,
    restored,
    snapshot,
)
from plait.runtime.visit import PauseSignal, Visit
from plait.streams.feed import Flow

if TYPE_CHECKING:
    from plait.runtime.call import Call

_LONGEST_FAILURE = 100_000


async def drive_durably(call: Call) -> Any:
    visit, book = call.visit, ledger(call.bound["store"])
    journal = await (opening.reopen(call, book) if call.resumes else opening.begin(call, book))
    if (finished := journal.outputs.get(())) is not None:
        return await _deliver(call, restored(finished, visit))
    run = visit.scope.run
    if run.listeners:
        run.notes.update(journal.notes)
    visit.began = time()
    owner = _Owner(call, journal)
    try:
        output = await owner.drive()
        states = [saved for state in visit.scope.states for saved in snapshot(state, visit)]
        journal.add(output_record(visit, call.as_kept(output), visit.scope.classes), *states)
    except PauseSignal:
        await _leave(call, Stopped("queued", time()) if owner.requeue else journal.pause())
        raise Paused(run.id, () if owner.requeue else journal.interrupts(visit.scope.classes.shown())) from None
    except BaseException as error:
        await _leave_after(call, journal, error)
        raise
    await _leave(call, Stopped("done", time()))
    return output


async def submit(call: Call) -> None:
    """Store a new run, for whoever resumes it to start."""
    await opening.begin(call, ledger(call.bound["store"]))
    await _leave(call, Stopped("queued", time()))


async def drive_recorded(call: Call, caller: Visit) -> Any:
    """A call inside a node is recorded like a `once` call, under its name, input and occurrence."""
    visit, plan = call.visit, call.plan
    # A retry asks a model again, since its reply may be why the attempt failed. Anything else is not done twice.
    counter = (caller.base or caller) if plan.bare and plan.nodes[2].kind == "model" else caller
    visit.segment = call_segment(counter, "call", plan.name, None if call.is_stream else call.given)
    visit.scope.classes = visit.scope.classes.extended(declared_types(plan))
    if plan.bare:  # its one node has the record
        return await call.drive()
    driven = []

    async def drive() -> Any:
        opening.enter_called(visit, plan)
        driven.append(await call.drive())
        return call.as_kept(driven[0])

    output = await perform_once(visit, visit.scope.classes, drive)
    return driven[0] if driven else await _deliver(call, output)


async def _deliver(call: Call, output: Any) -> Any:
    if call.outlet is None:
        return await body.value_of(call.visit, output)
    return call.outlet(output if type(output) is Flow else Flow.of([output]))


async def _leave_after(call: Call, journal: Journal, error: BaseException) -> None:
    status: Status = "cancelled" if isinstance(error, asyncio.CancelledError | RunCancelledError) else "failed"
    text = str(loggable(error))[:_LONGEST_FAILURE]
    path = error.path if isinstance(error, PlaitError) else ()
    failure = Failure(type(error).__name__, journal.save(text, call.visit.scope.classes), path)
    try:
        await _leave(call, Stopped(status, time(), failure=failure))
    except StoreError as later:
        if not isinstance(error, StoreError):
            error.add_note(f"The run's end could not be stored: {later}")


async def _leave(call: Call, stopped: Stopped) -> None:
    run = call.visit.scope.run
    journal = run.journal
    assert journal is not None
    record_notes(run, journal)
    journal.add(stopped)
    try:
        await journal.lease.release(stopped.status, *journal.take())
    except StoreError as error:
        error.run_id = run.id
        raise
    opening.remember(call, journal)


class _Owner:
    """Drives a run while it listens for requests from outside, and for the loss of its lease."""

    def __init__(self, call: Call, journal: Journal) -> None:
        self.call, self.journal = call, journal
        self.run = call.visit.scope.run
        self.reason: BaseException | None = None
        self.requeue: bool | None = None
        """Whether all who asked for a pause want the run to go on elsewhere."""
        self.stop = asyncio.timeout(None)

    async def drive(self) -> Any:
        lease = self.journal.lease
        try:
            async with self.stop:
                self.call.visit.scope.limits = (self.stop,)
                lease.on_signal, lease.on_lost = self._hear, self._lose
                try:
                    return await self.call.drive()
                finally:
                    lease.on_signal = lease.on_lost = None
        except TimeoutError:
            if not self.stop.expired():
                raise
        if self.reason is not None:
            raise self.reason
        pause_at(self.call.visit, "external")
        raise PauseSignal

    def _hear(self, signal: bytes) -> None:
        request = json.loads(signal)
        self.requeue = bool(request.get("requeue")) and self.requeue is not False
        if request.get("cancel"):
            self.reason = self.call.visit.scope.error(RunCancelledError, f"run {self.run.id!r} was cancelled")
        elif request.get("after"):
            self.run.pause_after = request["after"]
        else:
            self.run.pausing = True
        if request.get("grace") is not None:
            self._stop_in(request["grace"])

    def _lose(self, error: StoreError) -> None:
        error.run_id, self.reason = self.run.id, error
        self._stop_in(0)

    def _stop_in(self, seconds: float) -> None:
        when, planned = self.run.loop.time() + seconds, self.stop.when()
        if not self.stop.expired() and (planned is None or when < planned):
            self.stop.reschedule(when)
