"""The workflow of a run. It knows nothing but the run's name, so its history holds no values and no user's code."""

from asyncio import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

DRIVE = "plait.drive"
REFUSED = "Refused"
"""The type of the failure with which a worker turns a run down."""

_HISTORY = 100  # events; every workflow task replays them, since no worker keeps a workflow in memory
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=10))


@dataclass(frozen=True)
class Job:
    graph: str
    run_id: str
    nonce: str
    """Tells the run from one of the same id in another store, or from one that was deleted."""
    store: str
    """The identity of the store that has it."""
    lease: float
    """A silent worker is given up when its lease has run out too."""
    queue: str
    is_placed: bool

    @property
    def workflow_id(self) -> str:
        """It has the queue, since a workflow cannot leave one that nobody serves. The server takes 1,000 bytes."""
        return f"{self.run_id[:100]}#{self.nonce}@{self.queue}"


def activity_queue(queue: str, is_placed: bool) -> str:
    """Placed work has slots of its own, or the runs that wait for it could take them all."""
    return f"{queue}/placed" if is_placed else queue


@workflow.defn(name="PlaitRun", sandboxed=False)
class RunWorkflow:
    """Has a worker look at the run until nothing is left to do. A look that finds nothing to do is harmless."""

    woken = False

    @workflow.signal
    def wake(self) -> None:
        self.woken = True

    @workflow.run
    async def run(self, job: Job) -> None:
        try:
            while await self._look(job):
                if workflow.info().get_current_history_length() > _HISTORY:
                    workflow.continue_as_new(job)
        except ActivityError, CancelledError:
            if self.woken:  # a caller has resumed the run while this workflow was on its way out
                workflow.continue_as_new(job)
            raise

    async def _look(self, job: Job) -> bool:
        """Returns whether another look is due."""
        self.woken = False
        seconds: float | None = await workflow.execute_activity(
            DRIVE,
            job,
            task_queue=activity_queue(job.queue, job.is_placed),
            heartbeat_timeout=timedelta(seconds=job.lease),
            start_to_close_timeout=timedelta(days=3650),  # one is required, and a run may take any time
            retry_policy=_RETRIES,
            # Otherwise the workflow would close first, and the worker hear only that its task is gone.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        if seconds and not self.woken:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self.woken, timeout=seconds)
        return seconds is not None or self.woken
