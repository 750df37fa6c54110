"""What Plait asks of a Temporal server: to wake a run's workflow, and to say why a run is not being driven."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from time import time
from typing import NamedTuple

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from plait.errors import DispatchError, UsageError
from plait.temporal.workflow import REFUSED, Job, RunWorkflow

DEFAULT_QUEUE = "plait"

_PATIENCE_S = 10
_LONG_POLL_S = 75  # a live worker asks for work at least once a minute, and the server lists a dead one for five


class Trouble(NamedTuple):
    reason: str
    is_final: bool = False


class Connection:
    """A Temporal client, made on first use. What `address` leaves open comes from Temporal's own settings."""

    def __init__(self, address: str | Client | None) -> None:
        if not isinstance(address, str | Client | None):
            raise UsageError(f"the address of Temporal must be 'host:port' or a Client, not {type(address).__name__}")
        self._client = address if isinstance(address, Client) else None
        self._address = address.service_client.config.target_host if isinstance(address, Client) else address
        self._gate: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    async def client(self) -> Client:
        if self._client is not None:
            return self._client
        if self._gate is None or self._gate[0] is not asyncio.get_running_loop():
            self._gate = asyncio.get_running_loop(), asyncio.Lock()
        async with self._asking(), self._gate[1]:  # many first calls at once make one connection
            self._client = self._client or await self._connect()
        return self._client

    async def _connect(self) -> Client:
        settings = ClientConfig.load_client_connect_config()
        self._address = settings["target_host"] = self._address or settings.get("target_host") or "localhost:7233"
        client = await Client.connect(**settings)
        # A wrong namespace or key shows only in a request.
        await client.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=client.namespace), retry=True
        )
        return client

    async def wake(self, job: Job) -> None:
        """Start the run's workflow, or tell the one that is open. The server does either in one step."""
        client = await self.client()
        async with self._asking():
            await client.start_workflow(
                RunWorkflow.run,
                job,
                id=job.workflow_id,
                task_queue=job.queue,
                start_signal="wake",
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,  # it closes at each pause
                task_timeout=timedelta(seconds=min(job.lease, 10)),  # how long a dead worker can sit on its task
            )

    async def is_open(self, job: Job) -> bool:
        found = await self._describe(job)
        return found is not None and found.status is WorkflowExecutionStatus.RUNNING

    async def has_missed(self, job: Job) -> bool:
        """Whether it has no workflow, other than because an operator or a refusal has ended one."""
        found = await self._describe(job)
        return found is None or found.status is WorkflowExecutionStatus.COMPLETED

    async def trouble(self, job: Job) -> Trouble | None:
        """Why no worker has the run, unless they are merely busy."""
        if (found := await self._describe(job)) is None:
            return Trouble("it has not been started on this server")
        if found.status is WorkflowExecutionStatus.FAILED:
            try:
                async with self._asking():
                    await (await self.client()).get_workflow_handle(job.workflow_id, run_id=found.run_id).result()
            except WorkflowFailureError as failure:
                return Trouble(getattr(failure.cause.__cause__, "message", str(failure.cause)), is_final=True)
        if found.status is not WorkflowExecutionStatus.RUNNING:
            return Trouble(f"its workflow is {found.status.name.lower() if found.status else 'closed'}")
        for pending in found.raw_description.pending_activities:
            if pending.last_failure.application_failure_info.type == REFUSED:
                return Trouble(pending.last_failure.message)
        if not await self._has_workers(job.queue):
            return Trouble(f"no worker serves the queue {job.queue!r}; start one with `plait worker`")
        return None

    async def _describe(self, job: Job) -> WorkflowExecutionDescription | None:
        handle = (await self.client()).get_workflow_handle(job.workflow_id)
        async with self._asking():
            try:
                return await handle.describe()
            except RPCError as error:
                if error.status is not RPCStatusCode.NOT_FOUND:
                    raise
                return None

    async def _has_workers(self, queue: str) -> bool:
        client = await self.client()
        # A worker with no free slot stops asking for activities, but never for workflow tasks.
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        async with self._asking():
            pollers = (await client.workflow_service.describe_task_queue(request, retry=True)).pollers
        return any(time() - poller.last_access_time.seconds < _LONG_POLL_S for poller in pollers)

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        """The SDK raises `RuntimeError` for a bad address, setting or certificate, and may retry for long."""
        try:
            async with asyncio.timeout(_PATIENCE_S):
                yield
        except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
            reason = str(error) or f"no answer within {_PATIENCE_S} seconds"
            raise DispatchError(
                f"Temporal at {self._address!r} cannot be used: {reason}. Check that it runs, and check the address,"
                " TEMPORAL_NAMESPACE, TEMPORAL_API_KEY and the TEMPORAL_TLS settings"
            ) from None
