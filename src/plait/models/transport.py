"""HTTP under the SDKs: connections that are shared on each event loop, and the splitting of event streams."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import httpx2

from plait.models.errors import ModelError

MAX_EVENT_BYTES = 64 * 2**20

_PROTOCOL_HEADERS = ("host", "accept", "accept-encoding", "content-type", "content-length", "anthropic-version")
_pools: dict[asyncio.AbstractEventLoop, tuple[httpx2.AsyncClient, object]] = {}


class SharedConnections(httpx2.AsyncClient):
    """The HTTP client that an SDK is given. It owns no connection, so it works on any loop and needs no closing.

    With `only_headers`, a request carries those and the protocol's own. The SDKs add keys, organisations and custom
    headers from the environment, and have no switch to stop that.
    """

    def __init__(self, only_headers: httpx2.Headers | None) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False)
        self._only_headers = only_headers

    async def send(self, request: httpx2.Request, **settings: Any) -> httpx2.Response:
        if self._only_headers is not None:
            kept = {name: request.headers[name] for name in _PROTOCOL_HEADERS if name in request.headers}
            request.headers = httpx2.Headers({**kept, "user-agent": "plait"})
            request.headers.update(self._only_headers)
        return await (await _pool()).send(request, **settings)


async def _pool() -> httpx2.AsyncClient:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for closed in [other for other in list(_pools) if other.is_closed()]:
            _pools.pop(closed, None)
        pool = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100))
        closer = _close_with_loop(loop, pool)
        _pools[loop] = pool, closer
        await anext(closer)
    return _pools[loop][0]


async def _close_with_loop(loop: asyncio.AbstractEventLoop, pool: httpx2.AsyncClient) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished generators as it shuts down, and gives no other notice."""
    try:
        yield
    finally:
        _pools.pop(loop, None)
        await pool.aclose()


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
