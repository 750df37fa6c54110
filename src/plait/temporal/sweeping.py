"""What every worker does on the side: deleting what finished runs have left, and starting runs that were missed."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from plait.errors import PlaitError, ResumeError, UnknownRunError
from plait.journal.ledger import ledger
from plait.runtime.runs import Runs
from plait.temporal.channel import Channel
from plait.temporal.connection import Connection
from plait.temporal.standing import standing

logger = logging.getLogger("plait")

_ROUND_S = 30
_PAGE = 100  # queued runs that a round looks at


class Sweeper:
    """Looks after the runs of one store, if they are of these graphs and on these queues."""

    def __init__(
        self, channel: Channel, connection: Connection, graphs: Collection[str], queues: Collection[str]
    ) -> None:
        self.channel, self._connection, self._graphs, self._queues = channel, connection, graphs, queues
        self._book, self._runs = ledger(channel.store), Runs(channel.store)
        self._after: str | None = None
        self.has_leftovers = asyncio.Event()
        """Set this to have placed work deleted before the next round."""

    async def run(self) -> None:
        due = 0.0
        while True:
            self.has_leftovers.clear()
            try:
                await self._delete_spent()
                if monotonic() >= due:
                    due = monotonic() + _ROUND_S
                    await self.channel.forget()
                    await self._start_missed()
            except PlaitError as error:
                logger.warning("cannot tidy up %r: %s", self.channel.store, error)
            await asyncio.sleep(1)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_S):
                    await self.has_leftovers.wait()

    async def _delete_spent(self) -> None:
        for run_id in await self.channel.spent():
            with suppress(ResumeError):  # another worker sweeps too
                await self._runs.delete(run_id)

    async def _start_missed(self) -> None:
        """A caller stores a run and then wakes its workflow, and may die, or lose the server, in between."""
        after, self._after = self._after, None
        with suppress(UnknownRunError):  # one has been deleted meanwhile, so the next round starts afresh
            page = await self._runs.list(status="queued", after=after, limit=_PAGE)
            for info in (info for info in page if info.graph in self._graphs):
                stood = await standing(self._book, info.run_id)
                if stood.order and stood.is_awaited and stood.order.queue in self._queues:
                    job = await stood.order.job(info.graph, info.run_id, self.channel)
                    if await self._connection.has_missed(job):
                        await self._connection.wake(job)
            self._after = page[-1].run_id if len(page) == _PAGE else None
