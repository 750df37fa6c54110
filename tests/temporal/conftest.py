import asyncio
from contextlib import AsyncExitStack

import pytest

from plait.journal.ledger import ledger
from plait.stores import PostgresStore

temporal = pytest.importorskip("plait.temporal", reason='needs: pip install ".[temporal]"', exc_type=ImportError)


class Cluster:
    """Workers in the test's own process, so that a test can see into its nodes."""

    def __init__(self, address, store, queue):
        self.address, self.store, self.queue, self.workers = address, store, queue, []
        self.other = f"{queue}-other"

    async def worker(self, *targets, queues=None, **options):
        """Start a worker. Closing what this returns drains it."""
        stack = AsyncExitStack()
        self.workers.append(stack)
        options = {"queues": queues or self.queue, "grace": 2} | options
        await stack.enter_async_context(temporal.Worker(targets, self.address, **options))
        return stack

    def remote(self, app, **options):
        return temporal.TemporalRunnable(app, self.address, **{"queue": self.queue} | options)

    async def serve(self, graph, **options):
        """Compile a graph, start a worker for it, and return it as a remote one."""
        app = graph.compile(store=self.store, **options)
        await self.worker(app)
        return self.remote(app)

    async def spread(self, graph, *targets, **options):
        """The same, with a second worker for the other queue. A node finds its worker's name in `ctx.deps`."""
        app = graph.compile(store=self.store, **options)
        await self.worker(app.bind(deps="main"), *targets)
        await self.worker(app.bind(deps="other"), *targets, queues=self.other)
        return self.remote(app)

    async def workflow(self, remote, run_id):
        """The handle of the workflow of a run that waits, or has finished."""
        stood = await temporal.standing.standing(ledger(self.store), run_id)
        job = await stood.order.job(stood.info.graph, run_id, remote._fleet.channel)
        return (await remote._fleet.connection.client()).get_workflow_handle(job.workflow_id)


@pytest.fixture
async def cluster(temporal_address, postgres_url, task_queue):
    async with PostgresStore(postgres_url, lease=3) as store:
        cluster = Cluster(temporal_address, store, task_queue)
        yield cluster
        await asyncio.gather(*(worker.aclose() for worker in cluster.workers))
