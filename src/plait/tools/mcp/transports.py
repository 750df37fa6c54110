"""The two ways to reach an MCP server."""

import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from plait.errors import UsageError

_MAX_EVENT_BYTES = 32 * 2**20  # the SDK's own limit, 1 MiB, is less than a screenshot


class Stdio:
    """A child process. `label` names it without its arguments, which may hold a secret."""

    hint = "What it wrote to stderr may say why."

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str] | None, cwd: str | Path | None) -> None:
        program, *args = map(str, command)
        self.label = Path(program).name
        self._parameters = StdioServerParameters(command=program, args=args, env=dict(env or {}), cwd=cwd)

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """The SDK raises one error for a server that died before a call and during it, so its end is watched here."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(source: Any) -> None:
            with inlet, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                try:
                    async for message in source:
                        await inlet.send(message)
                finally:
                    on_end()

        with inlet, outlet:
            # A notebook's sys.stderr is no file that a child could write to.
            connection = stdio_client(self._parameters, sys.__stderr__ or sys.stderr)
            async with connection as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, read)
                yield outlet, write
                tasks.cancel_scope.cancel()


class Http:
    """A URL. `label` names it by its host alone, since the rest may hold a secret."""

    hint = ""

    def __init__(self, url: str, headers: Mapping[str, str] | None, auth: httpx2.Auth | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError('an MCP server is an http(s) URL, or a command as a list, like ["python", "server.py"]')
        try:
            self.label = httpx2.URL(url).netloc.decode()
        except httpx2.InvalidURL as error:
            raise UsageError(f"the MCP server's URL is not valid: {error}") from None
        self._url, self._headers, self._auth = url, headers, auth

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """A network error fails one request, and leaves the session to the others."""
        self.hint = ""
        async with (
            httpx2.AsyncClient(
                headers=self._headers,
                auth=self._auth,
                timeout=httpx2.Timeout(None, connect=30),  # each tool has a timeout of its own
                event_hooks={"response": [self._note_status]},
            ) as client,
            streamable_http_client(
                self._url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=_MAX_EVENT_BYTES
            ) as streams,
        ):
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK's errors leave the status out, though it tells a wrong key from a wrong path."""
        if response.request.method == "POST":
            self.hint = f"It answered HTTP {response.status_code}." if response.is_error else ""
