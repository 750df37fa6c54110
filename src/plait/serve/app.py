"""The ASGI app: it routes a request, checks who sent it, reads its body, and turns any exception into a refusal."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property
from inspect import isawaitable
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from plait.errors import UsageError
from plait.runtime.runnable import Runnable
from plait.serve.client import Client, credentials
from plait.serve.operations import BODY, Operation, openapi
from plait.serve.operator import Operator
from plait.serve.replies import json_reply, refusal
from plait.serve.runner import Limits, Runner
from plait.wire import Parser, TooLargeError

__all__ = ["App", "Limits", "create_app"]

Authorize = Callable[[Request], bool | Awaitable[bool]]

_PAGE = Path(__file__).with_name("inspector")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def create_app(
    runnable: Runnable[Any, Any],
    *,
    authorize: Authorize | None = None,
    identify: Callable[[Request], str] = credentials,
    limits: Limits = Limits(),  # noqa: B008
    cancel_on_disconnect: bool = False,
) -> App:
    """An ASGI app that serves a graph, an agent or any other `Runnable`. Run it by itself, or mount it.

    `authorize(request)` returns `True` for the operator. Without it, the inspector and all under `/operator` are
    off. `identify(request)` names the caller, whose idempotency keys are kept apart from those of others; by
    default its `Authorization` header does, or else its cookies. A stored run goes on when its client disconnects,
    unless `cancel_on_disconnect` is set. A run with no store is always cancelled then.
    """
    if not isinstance(runnable, Runnable):
        raise UsageError(f"only a Runnable can be served, not {type(runnable).__name__}; did you forget compile()?")
    return App(Runner(runnable, limits, cancel_on_disconnect), authorize, identify)


class App:
    """What `create_app` returns."""

    def __init__(self, runner: Runner, authorize: Authorize | None, identify: Callable[[Request], str]) -> None:
        self._runner = runner
        self._operations = Client(runner, identify).operations()
        routes: list[BaseRoute] = [Route("/openapi.json", self._openapi)]
        if authorize is not None:
            self._operations += Operator(runner).operations()
            routes += [Route("/", _to_inspector), Route("/inspector", _to_inspector)]
            routes.append(Route("/inspector/{name:path}", _page))
        routes[:0] = [
            Route(each.path, _Endpoint(each, runner, authorize), methods=[each.method]) for each in self._operations
        ]
        self._router = Router(routes, redirect_slashes=False, lifespan=self.lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._runner.open()  # an app that is mounted gets no lifespan events
        try:
            await self._router({**scope, "app": scope.get("app", self)}, receive, send)
        except HTTPException as error:  # no such path, or no such method
            await refusal(error)(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Pick up waiting runs on entry, and stop running ones at a safe point on exit.

        When mounting the app, pass this on: `FastAPI(lifespan=app.lifespan)`.
        """
        self._runner.closing = False
        self._runner.open()
        try:
            yield
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        """Refuse new runs, and stop the others at a safe point, from which the next server goes on."""
        await self._runner.close()

    @cached_property
    def _document(self) -> dict[str, Any]:
        offered = [each for each in self._operations if self._runner.has_store or not each.needs_store]
        return openapi(self._runner.graph.name, offered)

    async def _openapi(self, request: Request) -> Response:
        return json_reply(self._document | {"servers": [{"url": request.scope.get("root_path") or "/"}]})


class _Endpoint:
    """One operation as an ASGI app."""

    def __init__(self, operation: Operation, runner: Runner, authorize: Authorize | None) -> None:
        self._operation, self._runner = operation, runner
        self._authorize = authorize if operation.is_for_operator else None
        self._parser = operation.body and Parser(operation.body, "", max_bytes=runner.limits.body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception as error:
            response = refusal(error)
        if scope["method"] != "POST":  # only such a reply can be cached, or be loaded by another site's page
            response.headers.update({"cache-control": "no-store", "x-content-type-options": "nosniff"})
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        operation = self._operation
        if self._authorize is not None:
            verdict = self._authorize(request)
            if (await verdict if isawaitable(verdict) else verdict) is not True:  # a returned error is truthy too
                raise HTTPException(403, "this is for the operator")
        if operation.needs_store and not self._runner.has_store:
            raise HTTPException(404, "this needs a store: pass store= to compile() or bind()")
        if self._parser is None:
            return await operation.handler(request)
        if operation.modes:
            self._runner.check_room()  # before the body costs anything
        request.scope[BODY] = body = await _read(request, self._parser.max_bytes)
        return await operation.handler(request, self._parser.parse(body))


async def _read(request: Request, limit: int) -> bytes:
    # Another site's page may send a form or plain text without asking, and with the user's cookies, but never JSON.
    headers = dict(request.scope["headers"])
    if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
        raise HTTPException(415, "send JSON, with the header 'Content-Type: application/json'")
    body, announced = bytearray(), headers.get(b"content-length", b"")
    if not (announced.isdigit() and int(announced) > limit):
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise TooLargeError("the JSON", f"is larger than the limit of {limit:,} bytes")


async def _to_inspector(request: Request) -> Response:
    return RedirectResponse("inspector/")


async def _page(request: Request) -> Response:
    """The inspector's files hold no data, and a browser cannot send a token for them, so anyone may load them."""
    files = {file.relative_to(_PAGE).as_posix(): file for file in _PAGE.rglob("*") if file.suffix in _MEDIA_TYPES}
    if (file := files.get(request.path_params["name"] or "index.html")) is None:
        return refusal(HTTPException(404))
    return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[file.suffix])
