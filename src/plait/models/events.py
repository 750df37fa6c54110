"""Server-sent events."""

from plait.models.errors import ModelError

MAX_EVENT_BYTES = 64 * 2**20


class EventSplitter:
    """Cuts server-sent events' data out of bytes as they arrive.

    httpx2's EventSource leaves its inner generators to the garbage collector when a reader stops early, and a run
    must leave nothing behind.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        self._size += len(piece)
        if self._size > MAX_EVENT_BYTES:
            raise ModelError(f"the endpoint sent an event of more than {MAX_EVENT_BYTES >> 20} MiB")
        *lines, rest = piece.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line or line == b"\r":
                if data := b"\n".join(self._data).strip():
                    events.append(data)
                self._data.clear()
                self._size = 0
        return events
