"""Running the app on uvicorn, behind the checks of Host, Origin and token."""

import socket
import sys
from collections.abc import Callable
from hmac import compare_digest
from ipaddress import ip_address
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from plait.errors import UsageError
from plait.runtime.runnable import Runnable
from plait.serve.app import App, Limits, create_app
from plait.serve.replies import refusal

_SHORTEST_TOKEN = 16
_FORWARDED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


def _announce(url: str) -> None:
    print(f"Serving on {url}, with the inspector at {url}/inspector/", file=sys.stderr, flush=True)


def serve(
    runnable: Runnable[Any, Any],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    limits: Limits = Limits(),  # noqa: B008
    cancel_on_disconnect: bool = False,
    on_ready: Callable[[str], object] = _announce,
) -> None:
    """Serve a graph and its inspector until SIGTERM or Ctrl-C, and then stop its runs at a safe point.

    On loopback, any program on this machine is the operator, and no other site's web page gets in. Any other `host`
    needs a `token`, which requests then send as `Authorization: Bearer TOKEN`; whoever has it is the operator.
    `on_ready` gets the server's URL. Port 0 is any free one.
    """
    if token is None and not _is_loopback(host):
        raise UsageError(f"serving on {host!r} needs a token, since other machines can reach it; or serve on 127.0.0.1")
    if token is not None and not (len(token) >= _SHORTEST_TOKEN and all("!" <= each <= "~" for each in token)):
        raise UsageError(
            f"a token is {_SHORTEST_TOKEN} or more ASCII characters with no spaces: try openssl rand -hex 16"
        )

    def is_operator(request: Request) -> bool:
        # A proxy on this machine makes the whole world look local.
        return token is not None or not any(name in request.headers for name in _FORWARDED)

    app = create_app(runnable, authorize=is_operator, limits=limits, cancel_on_disconnect=cancel_on_disconnect)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error}; choose another address or port") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each chunk waits for an acknowledgement
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            _Guard(app, token), log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=2
        )
        _Server(config, app, lambda: on_ready(url)).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: App, on_ready: Callable[[], object]) -> None:
        super().__init__(config)
        self._app, self._on_ready = app, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._app.aclose()  # first, since uvicorn waits for open streams before it tells the app
        await super().shutdown(sockets)


class _Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fault = self._fault(scope["path"], dict(scope["headers"])) if scope["type"] == "http" else None
        await (self._app if fault is None else refusal(fault))(scope, receive, send)

    def _fault(self, path: str, headers: dict[bytes, bytes]) -> HTTPException | None:
        host, origin = headers.get(b"host", b"").lower(), headers.get(b"origin")
        if origin is not None and origin.lower().partition(b"://")[2] != host:
            return HTTPException(403, "a page of another origin may not call this server")
        if self._token is None:
            name = host[1:].partition(b"]")[0] if host.startswith(b"[") else host.partition(b":")[0]
            # A site can point its own name at 127.0.0.1, and would then be of the same origin.
            return None if _is_loopback(name.decode("latin-1")) else HTTPException(403, "the Host must be localhost")
        if path in ("/", "/health", "/inspector") or path.startswith("/inspector/"):
            return None
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and compare_digest(given.strip(), self._token.encode()):
            return None
        return HTTPException(401, "send the header 'Authorization: Bearer TOKEN'", {"www-authenticate": "Bearer"})


def _is_loopback(host: str) -> bool:
    try:
        return host in ("127.0.0.1", "localhost") or ip_address(host).is_loopback
    except ValueError:
        return False
