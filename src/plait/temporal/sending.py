"""The worker's end of the channel: making a call, and sending its chunks and events as they come."""

import asyncio
import logging
from functools import partial
from typing import Any

from plait.errors import CodecError, StoreError
from plait.events import Event
from plait.runtime.nesting import Outlet, streamed
from plait.runtime.sinks import Sink
from plait.streams.feed import Feed, Flow
from plait.streams.tasks import wait_out
from plait.temporal.calls import HostedCall
from plait.temporal.channel import Batch, Channel, Message, Place
from plait.temporal.packing import EVENTS, pack, pack_events

logger = logging.getLogger("plait")

_BACKLOG = 1 << 20  # bytes that may wait to be written before the run is held back


class Sender:
    """One attempt's messages. Those that come while a batch is being written go out together in the next."""

    def __init__(self, channel: Channel, run_id: str, start: Place) -> None:
        self._channel, self._run_id, self._place = channel, run_id, start
        self._waiting: list[Message] = []
        self._size = 0
        self._task: asyncio.Task[None] | None = None
        self.is_broken = False
        """Whether a message was lost. None follows it, so the caller turns to the stored output."""

    async def send(self, message: Message) -> None:
        if self.is_broken:
            return
        self._waiting.append(message)
        self._size += len(message[1])
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write())
        if self._size > _BACKLOG:
            await self.flush()

    async def flush(self) -> None:
        await wait_out([self._task] if self._task else [])

    async def _write(self) -> None:
        while self._waiting:
            batch, self._waiting, self._size = Batch(self._place, self._waiting), [], 0
            try:
                await self._channel.write(self._run_id, batch)
            except StoreError as error:
                logger.warning("the stream of run %r is cut off: %s", self._run_id, error)
                self.is_broken = True
                return
            self._place = self._place._replace(number=self._place.number + 1)


async def run_sending(call: HostedCall, sender: Sender) -> None:
    """Make the call, and send the chunks and events that its order asks for."""
    work = partial(_send_chunks, call, sender) if call.order.chunks else call.run
    if not call.order.events:
        await work()
        return
    sink = call.sink = Sink(tuple(EVENTS[name] for name in call.order.events if name in EVENTS))
    sending = asyncio.create_task(_send_events(Flow(sink.feed), call, sender))
    try:
        await work()
    finally:
        sink.feed.end()
        await sending


async def _send_events(events: Flow[Event], call: HostedCall, sender: Sender) -> None:
    async def show(outlet: Outlet) -> None:
        outlet(events)

    async for batch in streamed(show, batched=True):
        await sender.send(("events", pack_events(batch, call.classes)))


async def _send_chunks(call: HostedCall, sender: Sender) -> None:
    has_parts = call.order.site is None and any(node.spec.live for node in call.plan.nodes)

    def mark(outlet: Outlet, flow: Flow[Any]) -> None:
        """A part is followed by its own feed, which by then says how it has ended."""
        outlet(flow)
        outlet(Flow.of([flow.feed]))

    async for batch in streamed(lambda out: call.run(partial(mark, out) if has_parts else out), batched=True):
        if isinstance(batch[0], Feed):
            if batch[0].error is None:
                await sender.send(("part", b""))
            continue
        try:
            await sender.send(("chunks", pack(batch, call.classes)))
        except CodecError:
            sender.is_broken = True  # the run itself fails of it, when it records its output
