"""What a run is doing just now, which its store cannot tell: the nodes that are running, and their text so far."""

from itertools import islice
from typing import Any

from plait.callbacks import NodeRun
from plait.draw.progress import Outcome, Progress, text_of
from plait.streams import Stream

_TAIL = 4000
_MOST = 100


class Glimpse(Progress):
    def __init__(self) -> None:
        self._texts: dict[NodeRun, str] = {}

    def began(self, node: NodeRun) -> None:
        if node.path:
            self._texts[node] = ""

    def ended(self, node: NodeRun, outcome: Outcome, detail: str) -> None:
        self._texts.pop(node, None)

    async def on_stream_output(self, node: NodeRun, chunks: Stream[Any]) -> None:
        async for chunk in chunks:
            if node in self._texts:
                self._texts[node] = (self._texts[node] + text_of(chunk))[-_TAIL:]

    def shown(self) -> list[dict[str, Any]]:
        # A copy, since a `def` node starts and ends in its own thread.
        return [{"path": node.path, "text": text} for node, text in islice(self._texts.copy().items(), _MOST)]
