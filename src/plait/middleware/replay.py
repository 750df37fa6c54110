"""Keeping the streams in a node's input, so that middleware can read them ahead of the node, or more than once."""

import asyncio
from collections.abc import AsyncIterable, Callable
from typing import Any

from plait.graph.forms import Form
from plait.runtime.visit import Visit
from plait.streams import Stream
from plait.streams.feed import Feed, Flow
from plait.streams.stream import pour


def reads_streams(form: Form) -> bool:
    return form.takes_stream or (form.by_name and any(each.streams for each in form.signature.parameters))


class Replay:
    def __init__(self, visit: Visit, value: Any) -> None:
        self._visit = visit
        self._value = Stream(value) if isinstance(value, AsyncIterable) else value
        self._flows: dict[Stream[Any], Flow[Any]] = {}
        self._open: list[Stream[Any]] = []

    @property
    def has_failed(self) -> bool:
        """Whether a stream has ended in an error, which every attempt would meet."""
        return any(flow.feed.error for flow in self._flows.values())

    async def whole(self) -> Any:
        """The input with each stream read to its end, as a list of its chunks."""
        _map_streams(self._value, self._flow)
        for flow in self._flows.values():
            await flow.feed.finished()
        return _map_streams(self._value, lambda stream: self._flow(stream).chunks())

    async def again(self) -> Any:
        """The input with each stream at its start. Those that were given before are closed."""
        while self._open:
            await self._open.pop().aclose()
        return _map_streams(self._value, self._from_start)

    def _from_start(self, stream: Stream[Any]) -> Stream[Any]:
        self._open.append(self._visit.read(self._flow(stream)))
        return self._open[-1]

    def _flow(self, stream: Stream[Any]) -> Flow[Any]:
        if stream not in self._flows:
            self._flows[stream] = flow = Flow[Any](Feed())
            # In a task of its own, the source outlives an attempt that is cancelled while it reads.
            self._visit.own(asyncio.create_task(_keep(stream, flow.feed)))
        return self._flows[stream]


def _map_streams(value: Any, change: Callable[[Stream[Any]], Any]) -> Any:
    """A node's input is a stream, or has streams among its fields."""
    if type(value) is dict:
        return {name: change(field) if isinstance(field, Stream) else field for name, field in value.items()}
    return change(value) if isinstance(value, Stream) else value


async def _keep(source: Stream[Any], feed: Feed[Any]) -> None:
    try:
        await pour(source, feed)
    except BaseException as error:
        feed.end(error)
    else:
        feed.end()
