"""HTTP under the SDKs, on connections that all models share on each event loop.

The connections are aiohttp's. Through the SDKs' own transport, a chunk and a request each cost about three times as
much, and a client can be used on only one loop.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from io import BytesIO
from time import monotonic
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2

_PROTOCOL_HEADERS = ("host", "accept", "accept-encoding", "content-type", "content-length", "anthropic-version")
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError)
_UNREAD_S = 2
"""A kept connection that closes later than this, with no answer, may have had its request worked on and billed."""


class SharedConnections(httpx2.AsyncClient):
    """The HTTP client that an SDK is given. It owns no connection, so it works on any loop and needs no closing.

    With `only_headers`, a request carries those and the protocol's own. The SDKs add keys, organisations and custom
    headers from the environment, and have no switch to stop that.
    """

    def __init__(self, only_headers: httpx2.Headers | None) -> None:
        super().__init__(transport=_Transport(), trust_env=False)
        self._only_headers = only_headers

    async def send(self, request: httpx2.Request, **settings: Any) -> httpx2.Response:
        if self._only_headers is not None:
            kept = {name: request.headers[name] for name in _PROTOCOL_HEADERS if name in request.headers}
            request.headers = httpx2.Headers({**kept, "user-agent": "plait"})
            request.headers.update(self._only_headers)
        return await super().send(request, **settings)


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._proxies = getproxies()  # aiohttp's trust_env would also send the passwords in ~/.netrc

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """A server may close a kept connection just as it is used again, as llama.cpp does after each stream."""
        began = monotonic()
        while True:
            reused: list[object] = []
            try:
                response = await self._send(request, reused)
            except (*_FAILURES, ValueError) as error:
                if not (reused and isinstance(error, _CLOSED) and monotonic() < began + _UNREAD_S):
                    raise _translated(error) from None
            else:
                return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def _send(self, request: httpx2.Request, reused: list[object]) -> aiohttp.ClientResponse:
        url, limits = request.url, request.extensions["timeout"]
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        async with aiohttp.ClientSession(
            connector=await _pool(), connector_owner=False, cookie_jar=aiohttp.DummyCookieJar(), trace_configs=[_TRACE]
        ) as session:
            return await session.request(
                request.method,
                str(url.copy_with(userinfo=b"") if url.userinfo else url),  # a password is in a header by now
                headers=request.headers.multi_items(),
                data=BytesIO(request.content),  # aiohttp warns of plain bytes over 1 MiB
                proxy=None if not proxy or proxy_bypass(url.netloc.decode()) else proxy,
                timeout=aiohttp.ClientTimeout(connect=limits["connect"], sock_read=limits["read"]),
                allow_redirects=False,
                auto_decompress=False,
                trace_request_ctx={"reused": reused},
            )


async def _note_reuse(_: aiohttp.ClientSession, context: Any, event: object) -> None:
    context.trace_request_ctx["reused"].append(event)


_TRACE = aiohttp.TraceConfig()
_TRACE.on_connection_reuseconn.append(_note_reuse)


class _Body(httpx2.AsyncByteStream):
    """Not a generator, which httpx2 would leave to the garbage collector when its reader stops early."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            piece = await self._response.content.readany()
        except _FAILURES as error:
            raise _translated(error) from None
        if not piece:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        self._response.release()  # closes the connection, unless the body was read to its end


def _translated(error: Exception) -> httpx2.TransportError:
    """As the SDKs know it. aiohttp's own text is left out, since it may quote a header or a proxy's password."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return httpx2.ConnectError(str(error.os_error))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx2.ConnectError(f"the proxy answered {error.status}")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx2.ConnectError("timed out")
    if isinstance(error, TimeoutError):
        return httpx2.ReadTimeout("timed out")
    return (httpx2.LocalProtocolError if isinstance(error, ValueError) else httpx2.ReadError)(type(error).__name__)


class _Pool(aiohttp.TCPConnector):
    def __del__(self, *_: Any) -> None:
        """A loop that lasts as long as its process, as a notebook's does, is no reason to log an error at exit."""


_pools: dict[asyncio.AbstractEventLoop, tuple[_Pool, AsyncGenerator[None]]] = {}


async def _pool() -> _Pool:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for closed in [other for other in list(_pools) if other.is_closed()]:
            _pools.pop(closed, None)
        # An idle connection is dropped before the five seconds after which many servers drop it.
        pool = _Pool(limit=0, keepalive_timeout=4, ssl=httpx2.create_ssl_context())
        closer = _close_with_loop(loop, pool)
        _pools[loop] = pool, closer
        await anext(closer)
    return _pools[loop][0]


async def _close_with_loop(loop: asyncio.AbstractEventLoop, pool: _Pool) -> AsyncGenerator[None]:
    """A loop closes its unfinished generators as it shuts down, and gives no other notice."""
    try:
        yield
    finally:
        if _pools.pop(loop, None):
            await pool.close()
