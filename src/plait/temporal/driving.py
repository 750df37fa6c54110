"""The activity: one look at a run, which drives it if the store says that it has to be driven.

The lease decides who owns a run, and Temporal only who should try. So an attempt that Temporal has given up may go on,
and one that finds the run owned waits.
"""

import asyncio
import json
import logging
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from plait.errors import (
    DispatchError,
    LeaseLostError,
    Paused,
    PlaitError,
    ResumeError,
    RunBusyError,
    StoreError,
    UnknownRunError,
)
from plait.journal import records
from plait.journal.codec import Classes, Values
from plait.journal.ledger import ledger
from plait.journal.records import Failure, Stopped
from plait.runtime.resume import Resume
from plait.runtime.runnable import Runnable
from plait.runtime.runs import Runs
from plait.streams.tasks import stop
from plait.temporal.calls import HostedCall, PlacedCall
from plait.temporal.catalog import Catalog
from plait.temporal.channel import Place
from plait.temporal.following import Fleet
from plait.temporal.packing import pack_error
from plait.temporal.placing import Placer
from plait.temporal.sending import Sender, run_sending
from plait.temporal.standing import Order, Standing, standing
from plait.temporal.workflow import REFUSED, Job

logger = logging.getLogger("plait")

BEATS = 3
"""Heartbeats in each lease. Every one is a write on the server, and to miss them all costs no work."""
MAX_ATTEMPTS = 10
"""How many workers a run may lose without finishing a step. It may be what kills them."""
_MAX_REFUSALS = 360  # about an hour, in which a deployment may bring a worker that fits
_LONGEST_REASON = 2000


def refusal(job: Job, error: Exception) -> ApplicationError:
    """What has Temporal offer the run again later, as it is. A store that is away is waited for without end."""
    is_known = isinstance(error, PlaitError)
    logger.warning("cannot take run %r: %s", job.run_id, error, exc_info=None if is_known else error)
    reason = str(error)[:_LONGEST_REASON] if is_known else f"it raised {type(error).__name__}; its log says more"
    return ApplicationError(
        f"a worker has refused it, since {reason}",
        type=REFUSED,
        non_retryable=type(error) not in (StoreError, LeaseLostError) and activity.info().attempt >= _MAX_REFUSALS,
        category=ApplicationErrorCategory.BENIGN,  # or the SDK logs it again, with a traceback
    )


class Look:
    """One attempt at the activity."""

    call: HostedCall | None = None

    def __init__(self, job: Job, app: Runnable[Any, Any], fleet: Fleet, catalog: Catalog, grace: float) -> None:
        self.job, self.app, self.fleet, self.catalog, self.grace = job, app, fleet, catalog, grace
        self.book = ledger(fleet.channel.store)
        self.placer = Placer(job, app, fleet, catalog, partial(self._hand_over, 0))

    async def take(self) -> float | None:
        """Returns the seconds until the next look, or None if only a caller can make the run go on."""
        work = asyncio.create_task(self._attend())
        minders = [asyncio.create_task(self._beat()), asyncio.create_task(self._drain())]
        try:
            while True:
                try:
                    return await asyncio.shield(work)
                except asyncio.CancelledError:
                    if work.cancelled() or not await self._goes_on():
                        raise
        finally:
            if not work.done():
                minders.append(asyncio.create_task(self._leave(0)))
                await asyncio.wait([work], timeout=self.job.lease)
            await stop([work, *minders])

    async def _goes_on(self) -> bool:
        """Temporal cancels an activity for several reasons, and only one of them is that somebody wants it stopped."""
        why = activity.cancellation_details()
        if why and why.cancel_requested:
            await Runs(self.fleet.channel.store).cancel(self.job.run_id)
            while await self._is_owned():
                await asyncio.sleep(0.05)
        elif why and (why.timed_out or why.not_found) and self.call is not None:
            with suppress(DispatchError):
                return await self.fleet.connection.is_open(self.job)  # or else it has been terminated
            return True
        return False

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self.job.lease / BEATS)
            activity.heartbeat()

    async def _drain(self) -> None:
        """A run that is being read gets the time to finish, since its next attempt would stream from the start."""
        await activity.wait_for_worker_shutdown()
        if self.call is not None and self.call.order.chunks:
            await asyncio.sleep(self.grace)
            await self._leave(0)
        else:
            await self._leave(self.grace)

    async def _leave(self, grace: float) -> None:
        end = monotonic() + grace
        while not self._hand_over(max(0, end - monotonic())):  # it may be just about to take the run
            await asyncio.sleep(0.05)
        logger.info("handing over run %r", self.job.run_id)

    def _hand_over(self, grace: float) -> bool:
        """Leave the run queued at its next safe point. This goes to our own lease: the run may have a new owner."""
        self.placer.is_leaving = True
        visit = getattr(self.call, "visit", None)
        hear = getattr(getattr(visit and visit.scope.run.journal, "lease", None), "on_signal", None)
        if hear is not None:
            hear(json.dumps({"requeue": True, "grace": grace}).encode())
        return hear is not None

    async def _attend(self) -> float | None:
        if await self.fleet.channel.identity() != self.job.store:
            store = self.fleet.channel.store
            raise ResumeError(f"its store, {store!r}, is not the caller's; callers and workers must share one store")
        while stood := await self._standing():
            if stood.stopped and (stood.deadline is None or stood.deadline > time()):
                return None if stood.deadline is None else max(stood.deadline - time(), 0.05)
            if self.placer.is_leaving:
                return 0
            if stood.info.owned:
                while not self.placer.is_leaving and await self._is_owned():
                    await asyncio.sleep(0.25)
                continue
            try:
                await (self._drive(stood) if stood.attempts < MAX_ATTEMPTS else self._give_up(stood))
            except RunBusyError:
                await asyncio.sleep(0.05)
            finally:
                self.call = None
        return None

    async def _standing(self) -> Standing | None:
        """None if the run has been deleted."""
        with suppress(UnknownRunError):
            if (stood := await standing(self.book, self.job.run_id)).nonce == self.job.nonce:
                return stood
        return None

    async def _is_owned(self) -> bool:
        with suppress(UnknownRunError):
            return (await self.fleet.channel.head(self.job.run_id)).info.owned
        return False

    async def _drive(self, stood: Standing) -> None:
        order = stood.order or Order()
        order = order if stood.is_awaited else order.unwatched()
        # Any resume passes a gate, so this one must not find the run at a gate that another attempt has since reached.
        resume = Resume(self.job.run_id, version=stood.info.version)
        site, app = order.site, self.app
        call = HostedCall(app, resume, order) if site is None else PlacedCall(app, resume, order, site, self.catalog)
        if stood.info.status == "running":
            call.signals = (await self.fleet.channel.head(self.job.run_id)).signals
        self.call, call.host = call, self.placer
        sender = self._sender(order, stood)
        try:
            await run_sending(call, sender)
        except Paused as pause:
            if pause.interrupts and order.streams:  # with none, it has been requeued, and its caller goes on waiting
                await sender.send(("end", b""))
        except Exception as error:
            if isinstance(error, StoreError) or not hasattr(call.visit.scope.run.journal, "lease"):
                raise  # the run has not failed: it has not been taken, or its store has
            await sender.send(("end", pack_error(error)))
        except SystemExit:  # which must not end its caller too
            await sender.send(("end", b""))
        else:
            if order.streams:
                await sender.send(("end", b""))
        finally:
            await sender.flush()

    async def _give_up(self, stood: Standing) -> None:
        text = f"run {self.job.run_id!r} has lost {MAX_ATTEMPTS} workers in one step; does it run out of memory?"
        logger.error("%s", text)
        values = Values((await self.book.read(self.job.run_id)).values)
        stopped = Stopped("failed", time(), failure=Failure(DispatchError.__name__, values.save(text, Classes()), ()))
        lease = await self.book.claim(stood.info)
        await lease.release("failed", [records.encode([stopped])], values.take_new())
        sender = self._sender(stood.order or Order(), stood)
        await sender.send(("end", b""))
        await sender.flush()

    def _sender(self, order: Order, stood: Standing) -> Sender:
        return Sender(self.fleet.channel, self.job.run_id, Place(order.ticket, stood.info.version))
