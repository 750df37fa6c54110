"""A real MCP server for the tests: `python mcp_server.py ERA [SOCKET]`, on stdio or on an inherited listening socket.

In the era "handshake" it refuses `server/discover`, as a server from before that method does, and so keeps sessions.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

PAGE = 3
seen = {"count": 0, "listings": 0}
cancelled = anyio.Event()


async def gate(ctx, next):
    if ctx.method == "server/discover" and sys.argv[1] == "handshake":
        raise MCPError(types.METHOD_NOT_FOUND, "Method not found")
    return await next(ctx)


class PagedServer(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        start = int((params and params.cursor) or 0)
        seen["listings"] += not start
        tools = await self.list_tools()
        cursor = str(start + PAGE) if start + PAGE < len(tools) else None
        return types.ListToolsResult(tools=tools[start : start + PAGE], next_cursor=cursor)


server = PagedServer("test", log_level="CRITICAL", middleware=[gate])


@server.tool()
async def count() -> int:
    """Count one up."""
    seen["count"] += 1
    return seen["count"]


@server.tool()
async def facts() -> dict:
    return {**seen, "pid": os.getpid(), "given": os.environ.get("GIVEN"), "secret": os.environ.get("SECRET")}


@server.tool()
async def pay(amount: int = 1000) -> str:
    return f"paid {amount}"


@server.tool()
async def fail() -> str:
    raise ToolError("No such order.")


@server.tool()
async def crash(log: str) -> str:
    with Path(log).open("a") as file:
        file.write("called\n")
    os.kill(os.getpid(), signal.SIGKILL)


@server.tool()
async def hang(started: str) -> str:
    Path(started).touch()
    try:
        await anyio.sleep_forever()
    finally:
        cancelled.set()


@server.tool()
async def await_cancel() -> str:
    await cancelled.wait()
    return "cancelled"


@server.tool(name="content.echo")
async def echo(result: dict, times: int = 1) -> types.CallToolResult:
    return types.CallToolResult.model_validate(result | {"content": result["content"] * times})


server.add_tool(count, name="content_echo")
server.add_tool(count, name="files.read")
server.add_tool(count, name="long" * 30)


async def guarded(scope, receive, send):
    if scope["type"] == "http" and (b"authorization", b"Bearer key") not in scope["headers"]:
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})
    return await app(scope, receive, send)


if len(sys.argv) == 2:
    if sys.argv[1] == "handshake":  # on stdio, the SDK would settle on an era as soon as it saw the request
        request = json.loads(sys.stdin.buffer.raw.readline())
        error = {"code": types.METHOD_NOT_FOUND, "message": "Method not found"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error}), flush=True)
    server.run()
else:
    app = server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([socket.socket(fileno=int(sys.argv[2]))])
