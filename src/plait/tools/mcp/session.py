"""One session with an MCP server, on an event loop and a thread of its own.

The SDK's client must be entered and left in one task, while calls come from any run, loop and thread, and a loop of
`sync` stands still between calls. So no caller owns the connection.
"""

import asyncio
import atexit
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

import anyio
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError

from plait.runtime.scope import CURRENT
from plait.tools.mcp.transports import Http, Stdio
from plait.tools.results import ToolError


class MCPConnectionError(ToolError):
    """The server could not be reached, or went away during a call. The next call connects again."""


class Session:
    """Connects at the first request, and again at the first after the connection has ended."""

    def __init__(self, transport: Stdio | Http, connect_timeout: float) -> None:
        self.transport, self.connect_timeout = transport, connect_timeout
        self._lock = threading.Lock()
        self._host: _Host | None = None

    async def ask[T](self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Run a request on the session's loop. Cancelling this cancels it on the server too."""
        # The SDK keeps a request's context for tracing, and through it would keep the caller's whole run alive.
        (context := copy_context()).run(CURRENT.set, None)
        with self._lock:
            if self._host is None or not self._host.is_alive():  # no thread survives a fork
                self._host = Context().run(_Host, self)
            future = context.run(asyncio.run_coroutine_threadsafe, self._host.ask(request), self._host.loop)
        return await asyncio.wrap_future(future)

    def stop(self) -> threading.Thread | None:
        """Start to shut down. The thread that is returned ends once that is done."""
        with self._lock:
            host, self._host = self._host, None
        if host is not None:
            host.stop()
        return host


class _Host(threading.Thread):
    """The thread, and all that happens on its loop."""

    def __init__(self, session: Session) -> None:
        super().__init__(name="plait-mcp", daemon=True)
        self.session = session
        self.loop = asyncio.new_event_loop()
        self.stopping = asyncio.Event()
        self.current: _Connection | None = None
        self.connections: set[_Connection] = set()
        atexit.register(self._stop_and_wait)
        self.start()

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())
        atexit.unregister(self._stop_and_wait)

    def stop(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.stopping.set)

    def _stop_and_wait(self) -> None:
        if self.is_alive():
            self.stop()
            self.join()

    async def _serve(self) -> None:
        await self.stopping.wait()
        for connection in self.connections:
            connection.scope.cancel()
        await asyncio.gather(*(connection.task for connection in self.connections))

    async def ask[T](self, request: Callable[[Client], Awaitable[T]]) -> T:
        transport = self.session.transport
        try:
            try:
                return await self._connection().ask(request)
            except SessionNotFoundError:  # refused unread by a server that has restarted, so safe to send again
                return await self._connection().ask(request)
        except (ConnectionClosedError, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and not self.stopping.is_set():
                raise
            raise MCPConnectionError(
                f"The connection to the MCP server {transport.label} failed, so the outcome is unknown."
            ) from error
        except MCPError as error:
            raise ToolError(f"The MCP server {transport.label} reported an error: {error.message}") from error

    def _connection(self) -> _Connection:
        if self.stopping.is_set():
            raise MCPConnectionError(f"The MCP server {self.session.transport.label} is being closed.")
        if self.current is None or self.current.is_retired:
            self.current = connection = _Connection(self.session)
            self.connections.add(connection)
            connection.task.add_done_callback(lambda _: self.connections.discard(connection))
        return self.current


class _Connection:
    """A client, and the task that holds it open."""

    def __init__(self, session: Session) -> None:
        self.transport = session.transport
        self.scope = anyio.CancelScope(deadline=anyio.current_time() + session.connect_timeout)
        self.settled = asyncio.Event()
        self.client: Client | None = None
        self.failure: BaseException | None = None
        self.is_retired = False
        self.requests = 0
        self.task = asyncio.create_task(self._hold(), context=Context())

    async def _hold(self) -> None:
        try:
            with self.scope:
                # Checking a result against its schema would report a call that has taken effect as failed.
                async with Client(self.transport.open(self.retire), cache=None, validate_tool_results=False) as client:
                    self.client, self.scope.deadline = client, math.inf
                    self.settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self.failure = error
        finally:
            self.is_retired = True
            self.settled.set()

    async def ask[T](self, request: Callable[[Client], Awaitable[T]]) -> T:
        self.requests += 1
        try:
            await self.settled.wait()
            if self.client is None:
                why = f"{_reason(self.failure)}. {self.transport.hint}".strip()
                message = f"Could not connect to the MCP server {self.transport.label}: {why}"
                raise MCPConnectionError(message) from self.failure
            return await request(self.client)
        except SessionNotFoundError:
            self.is_retired = True
            raise
        finally:
            self.requests -= 1
            if self.is_retired:
                self.retire()

    def retire(self) -> None:
        """Take no more requests, and close once those in flight have had their answers."""
        self.is_retired = True
        if not self.requests:
            self.scope.cancel()


def _reason(error: Any) -> str:
    """Why connecting failed, in words that quote neither a URL nor a header."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is None:
        return "it did not answer in time"
    return error.message if isinstance(error, MCPError) else getattr(error, "strerror", None) or type(error).__name__
