import asyncio
from contextlib import AsyncExitStack

import pytest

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
        options = {"queues": queues or [self.queue, self.other], "grace": 2} | options
        await stack.enter_async_context(temporal.Worker(targets, self.address, **options))
        return stack

    def remote(self, app, **options):
        return temporal.TemporalRunnable(app, self.address, queue=self.queue, **options)

    async def serve(self, graph, *targets, **options):
        """Compile a graph, start a worker for it, and return it as a remote one."""
        app = graph.compile(store=self.store, **options)
        await self.worker(app, *targets)
        return self.remote(app)


@pytest.fixture
async def cluster(temporal_address, postgres_url, task_queue):
    async with PostgresStore(postgres_url, lease=3) as store:
        cluster = Cluster(temporal_address, store, task_queue)
        yield cluster
        await asyncio.gather(*(worker.aclose() for worker in cluster.workers))
