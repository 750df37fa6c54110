"""A worker: a process that takes runs, and placed work, from Temporal's task queues."""

import asyncio
import logging
import signal
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Self, TypedDict, Unpack

from temporalio import activity, worker
from temporalio.client import Client

from plait.errors import UsageError
from plait.runtime.runnable import Runnable
from plait.streams.tasks import stop, wait_out
from plait.temporal.catalog import Catalog, Target
from plait.temporal.channel import Channel
from plait.temporal.connection import DEFAULT_QUEUE, Connection
from plait.temporal.driving import BEATS, Look, refusal
from plait.temporal.following import Fleet
from plait.temporal.remote import check_settings
from plait.temporal.sweeping import Sweeper
from plait.temporal.workflow import DRIVE, Job, RunWorkflow, activity_queue

logger = logging.getLogger("plait")


class Worker:
    """Serves task queues for as long as its `async with` lasts, and then drains.

    `targets` are the compiled graphs that callers may run, each with its store, `deps` and callbacks bound, and the
    functions that a `ctx.map` places on a queue. Of each queue it has up to `concurrency` runs or pieces at once.
    When it drains, runs go to other workers at their next safe point, or after `grace` seconds. A node whose placed
    work has had no worker for `patience` seconds fails. `address` is as for `TemporalRunnable`.
    """

    def __init__(
        self,
        targets: Target | Iterable[Target],
        address: str | Client | None = None,
        *,
        queues: str | Iterable[str] = DEFAULT_QUEUE,
        concurrency: int = 100,
        grace: float = 20,
        patience: float = 60,
    ) -> None:
        self._queues = [queues] if isinstance(queues, str) else list(dict.fromkeys(queues))
        check_settings(self._queues, concurrency=concurrency, grace=grace, patience=patience)
        self._concurrency, self._grace, self._patience = concurrency, grace, patience
        self._catalog = Catalog(targets if isinstance(targets, Iterable) else [targets])
        self._connection = Connection(address)
        stores = [store for each in self._catalog.targets.values() if (store := getattr(each, "store", None))]
        graphs = self._catalog.targets.keys()
        self._sweepers = {
            store: Sweeper(Channel(store), self._connection, graphs, self._queues) for store in stores or [None]
        }

    async def __aenter__(self) -> Self:
        client = await self._connection.client()
        for sweeper in self._sweepers.values():
            await sweeper.channel.identity()  # so that a store which cannot be reached shows now
        self._pollers = [self._poller(client, queue, placed) for queue in self._queues for placed in (False, True)]
        self._tasks = [asyncio.create_task(poller.run()) for poller in self._pollers]
        self._sweeps = [asyncio.create_task(sweeper.run()) for sweeper in self._sweepers.values()]
        logger.info("serving %s on %s", ", ".join(self._catalog.targets), ", ".join(self._queues))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            running = [poller for poller, task in zip(self._pollers, self._tasks, strict=True) if not task.done()]
            await wait_out([*self._tasks, *(asyncio.create_task(poller.shutdown()) for poller in running)])
        finally:
            await stop(self._sweeps)
        for task in self._tasks:
            task.result()

    async def serve(self) -> None:
        """Serve until SIGTERM or Ctrl-C, and drain. A second one ends the process at once."""
        loop = asyncio.get_running_loop()
        signalled = loop.create_future()

        def hear(*_: object) -> None:
            for number in before:
                signal.signal(number, signal.SIG_DFL)
            loop.call_soon_threadsafe(signalled.cancel)

        before = {number: signal.signal(number, hear) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            async with self:
                await asyncio.wait([signalled, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
                logger.info("draining")
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _poller(self, client: Client, queue: str, is_placed: bool) -> worker.Worker:
        lease = min(sweeper.channel.store.lease for sweeper in self._sweepers.values())
        return worker.Worker(
            client,
            task_queue=activity_queue(queue, is_placed),
            workflows=[] if is_placed else [RunWorkflow],
            activities=[self._drive],
            max_concurrent_activities=self._concurrency,
            # A cached workflow's next task would wait ten seconds for this worker, were it to die.
            max_cached_workflows=0,
            # The SDK would hold heartbeats back for four fifths of their timeout, and cancellations come with them.
            max_heartbeat_throttle_interval=timedelta(seconds=lease / BEATS),
            graceful_shutdown_timeout=timedelta(seconds=self._grace + lease),
            build_id="plait",  # or it reads and hashes every loaded module
        )

    @activity.defn(name=DRIVE)
    async def _drive(self, job: Job) -> float | None:
        try:
            app = self._catalog.find(job.graph)
            if not isinstance(app, Runnable) or app.store is None:
                raise UsageError(f"its {job.graph!r} has no store")
            sweeper = self._sweepers[app.store]
            fleet = Fleet(self._connection, sweeper.channel, job.queue, self._patience)
            look = Look(job, app, fleet, self._catalog, self._grace)
            seconds = await look.take()
        except Exception as error:  # a run's own errors do not get here
            raise refusal(job, error) from None
        if look.placer.has_placed:
            sweeper.has_leftovers.set()
        return seconds


class WorkerOptions(TypedDict, total=False):
    queues: str | Iterable[str]
    concurrency: int
    grace: float
    patience: float


def run_worker(
    targets: Target | Iterable[Target], address: str | Client | None = None, **options: Unpack[WorkerOptions]
) -> None:
    """Be a `Worker` until SIGTERM or Ctrl-C, then drain and return."""
    with asyncio.Runner() as runner:
        serving = runner.get_loop().create_task(Worker(targets, address, **options).serve())
        while not serving.done():
            # A node's `sys.exit` fails its run, but also stops the event loop, which all other runs still need.
            with suppress(SystemExit):
                runner.get_loop().run_until_complete(serving)
