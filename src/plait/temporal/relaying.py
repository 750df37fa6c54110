"""Passing on a run's chunks and events to its caller, as if the run had never changed workers."""

from collections.abc import Iterator
from typing import Any

from plait.callbacks import Absent, NodeRun
from plait.errors import ConcatError
from plait.events import Answered, Chunk, Discarded, Event, NodeEnd, NodeError, NodeStart
from plait.runtime.watch import Watch
from plait.streams import concat
from plait.streams.feed import Feed


class Chunks:
    """Each attempt streams the output from its start, so what has already been passed on is skipped.

    A graph with a live node streams a part in each lap. A part that is whole is on record, and comes again only as the
    run's output.
    """

    def __init__(self, of: object) -> None:
        self.feed: Feed[Any] = Feed(of)
        self._sent: list[Any] = []
        """The chunks of the latest part."""
        self._seen: int | None = 0
        """How far this attempt has come in it. None once it has said something else than an earlier one."""
        self._is_whole = False
        self._echo: list[Any] | None = None
        """What a new attempt has said, for as long as that may be the whole part again."""

    def restart(self) -> None:
        self._seen, self._echo = 0, [] if self._is_whole else None

    async def take(self, chunks: list[Any]) -> None:
        for chunk in chunks:
            if (echo := self._echo) is None:
                await self._pass_on(chunk)
                continue
            echo.append(chunk)
            if [chunk] != self._sent[len(echo) - 1 : len(echo)] and not self._is_all(echo):
                await self._release()

    def end_part(self) -> None:
        if self._echo is None:
            self._is_whole = self._seen == len(self._sent)
            self._seen = self._seen if self._is_whole else None

    async def finish(self, stored: list[Any], *, has_ended: bool) -> bool:
        """Make up for what is missing from the stored output. False if what was sent is not the start of that."""
        if not has_ended or self._seen != len(self._sent):
            self.restart()
            await self.take(stored)
        if self._echo is not None:
            if not self._is_all(self._echo):
                await self._release()
            return True
        if self._seen == len(self._sent) or self._is_all(stored):  # the same output may have been cut differently
            return True
        sent, whole = self._joined(self._sent), self._joined(stored)
        if isinstance(whole, str | bytes) and whole[: len(sent)] == sent:
            await self.feed.send(whole[len(sent) :])
            return True
        return False

    async def _pass_on(self, chunk: Any) -> None:
        if self._is_whole:
            self._sent, self._seen, self._is_whole = [], 0, False
        if self._seen == len(self._sent):
            self._sent.append(chunk)
            await self.feed.send(chunk)
        if self._seen is not None:
            self._seen = self._seen + 1 if chunk is self._sent[self._seen] or chunk == self._sent[self._seen] else None

    async def _release(self) -> None:
        chunks, self._echo = self._echo or [], None
        await self.take(chunks)

    def _is_all(self, chunks: list[Any]) -> bool:
        return bool(self._joined(chunks) == self._joined(self._sent))

    def _joined(self, chunks: list[Any]) -> Any:
        try:
            return concat(chunks, self.feed.of)
        except ConcatError:
            return chunks


class Events:
    """Each attempt numbers its visits from 1, which is `own`. What a lost one has left open is marked as discarded."""

    def __init__(self, watch: Watch, own: int, numbers: Iterator[int], callbacks: Callbacks | None = None) -> None:
        self._watch, self._own, self._fresh, self._callbacks = watch, own, numbers, callbacks
        self._numbers = {1: own}
        self._open: dict[int, NodeStart] = {}
        self._streaming: dict[int, Chunk] = {}

    async def restart(self) -> None:
        for visit, event in reversed([*(self._open | self._streaming).items()]):
            place = event.run_id, event.path, event.kind, visit
            attempt = self._open[visit].attempt if visit in self._open else 1
            if visit in self._open:
                await self._send(NodeEnd(*place, attempt, Absent.DISCARDED))
            if visit in self._streaming:
                await self._send(Discarded(*place, attempt))
        self._numbers, self._open, self._streaming = {1: self._own}, {}, {}

    async def take(self, batch: list[Event]) -> None:
        for event in batch:
            if event.visit not in self._numbers:
                self._numbers[event.visit] = next(self._fresh)
            event.visit = self._numbers[event.visit]
            if isinstance(event, NodeStart):
                self._open[event.visit] = event
            elif isinstance(event, Chunk):
                self._streaming[event.visit] = event
            elif isinstance(event, NodeEnd | NodeError | Discarded):
                self._open.pop(event.visit, None)
            if isinstance(event, Discarded) or (isinstance(event, NodeEnd) and event.output is not Absent.PAUSED):
                self._streaming.pop(event.visit, None)  # one that was cancelled or has paused will stream again
            await self._send(event)

    async def _send(self, event: Event) -> None:
        if self._callbacks is not None:
            self._callbacks.tell(event)
        if self._watch._put(event):
            await self._watch.make_room()


class Callbacks:
    """Tells a caller's callbacks what the events say. A node's parent is the last to have started above its path."""

    HEARD = NodeStart, NodeEnd, NodeError, Answered

    def __init__(self, watch: Watch, graph: str) -> None:
        self._watch, self._graph = watch, graph
        self._open: dict[int, NodeRun] = {}
        self._latest: dict[tuple[str, ...], NodeRun] = {}

    def tell(self, event: Event) -> None:
        match event:
            case NodeStart():
                node = self._open[event.visit] = self._latest[event.path] = self._describe(event, event.attempt)
                self._call("on_start", node, event.input)
            case Answered():
                self._call("on_answered", self._describe(event, 0), event.output)
            case NodeEnd() if event.visit in self._open:
                self._call("on_end", self._open.pop(event.visit), event.output)
            case NodeError() if event.visit in self._open:
                self._call("on_error", self._open.pop(event.visit), event.error)

    def close(self, error: BaseException | None) -> None:
        """Give every start its end, where the caller has left before hearing of that."""
        while self._open:
            _, node = self._open.popitem()
            self._call(*(("on_error", node, error) if error else ("on_end", node, Absent.DISCARDED)))

    def _describe(self, event: Event, attempt: int) -> NodeRun:
        path = event.path
        is_called = event.kind == "graph" and path in self._latest and self._latest[path].kind != "graph"
        parent = self._latest.get(path if is_called else path[:-1]) if path else None
        return NodeRun(path, path[-1] if path else self._graph, event.kind, event.run_id, attempt, parent, {}, {})

    def _call(self, method: str, node: NodeRun, value: Any) -> None:
        chosen = (each for where, each in self._watch.listeners if not where or where.matches(node.path, node.kind))
        for listener in dict.fromkeys(chosen):
            listener.tell(method, node, value)
