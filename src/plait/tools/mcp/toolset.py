"""`MCPTools`: a server's tools as Plait's, and its results as tool messages."""

import asyncio
import re
import weakref
from base64 import b64decode
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from zlib import crc32

import httpx2
from mcp import Client, types
from pydantic_core import to_json

from plait.errors import UsageError, suggest
from plait.messages import Media, Message
from plait.tools.approval import Predicate
from plait.tools.arguments import SchemaArguments
from plait.tools.base import Tool, ToolOptions
from plait.tools.mcp.session import MCPConnectionError, Session
from plait.tools.mcp.transports import Http, Stdio
from plait.tools.results import ToolError

_MAX_PAGES = 1000


class MCPTools:
    """The tools of one MCP server. Put it among the tools of an agent or a `ToolsNode`.

    `server` is a URL, with its `headers` or `auth`, or a command as a list, with its `env` and `cwd`. A command gets
    only `env` and a few harmless variables such as PATH. All runs share one session, which opens when it is first
    needed, and ends with `async with`, `close`, or at the latest the program.

    `include`, `exclude` and `approval` use the server's own names, and a model sees those after `prefix`. `approval`
    is True for all tools, or some names, or a mapping from names to what `tool` takes. `timeout` is for each call.
    """

    def __init__(
        self,
        server: str | Sequence[str | Path],
        *,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        prefix: str = "",
        approval: bool | Collection[str] | Mapping[str, bool | Predicate] = False,
        timeout: float | None = 300,
        connect_timeout: float = 60,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
    ) -> None:
        if not server or not isinstance(server, Sequence):
            raise UsageError(f"an MCP server is a URL, or a command as a list, not {server!r:.60}")
        if (env or cwd) if isinstance(server, str) else (headers or auth):
            raise UsageError("headers= and auth= go with a URL, and env= and cwd= with a command")
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise UsageError(f"providers refuse the prefix {prefix!r}: use up to 32 of A-Z, a-z, 0-9, _ and -")
        self._include = None if include is None else _names("include", include)
        self._exclude, self._prefix, self._timeout = _names("exclude", exclude), prefix, timeout
        self._approves_all = approval is True
        self._approval: Mapping[str, bool | Predicate] = {}
        if not isinstance(approval, bool):
            self._approval = approval if isinstance(approval, Mapping) else _names("approval", approval)
        transport = Http(server, headers, auth) if isinstance(server, str) else Stdio(server, env, cwd)
        self._session = Session(transport, connect_timeout)
        self._tools: Sequence[Tool[..., Any]] | None = None
        self._listing: asyncio.Task[list[types.Tool]] | None = None
        weakref.finalize(self, self._session.stop)

    async def tools(self) -> Sequence[Tool[..., Any]]:
        """Its tools, which are fetched once."""
        if self._tools is None:
            self._tools = self._chosen(await self._session.ask(self._list_once))
        return self._tools

    def close(self) -> None:
        """End the session, and wait for the server's process to end. A later call connects again."""
        if thread := self._session.stop():
            thread.join()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        if thread := self._session.stop():
            await asyncio.to_thread(thread.join)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _list_once(self, client: Client) -> list[types.Tool]:
        """Runs that start together share one listing, which none of them cancels for the others."""
        listing = self._listing
        if listing is None or (listing.done() and (listing.cancelled() or listing.exception())):
            listing = self._listing = asyncio.create_task(self._list(client))
        return await asyncio.shield(listing)

    async def _list(self, client: Client) -> list[types.Tool]:
        found: dict[str, types.Tool] = {}
        cursor, label = None, self._session.transport.label
        try:
            async with asyncio.timeout(self._session.connect_timeout):
                for _ in range(_MAX_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    found |= {each.name: each for each in page.tools}
                    if (cursor := page.next_cursor) is None:  # a cursor is opaque, so even "" is one
                        return list(found.values())
        except TimeoutError:
            raise MCPConnectionError(f"The MCP server {label} did not list its tools in time.") from None
        raise ToolError(f"The MCP server {label} lists more than {_MAX_PAGES} pages of tools.")

    def _chosen(self, listed: list[types.Tool]) -> tuple[Tool[..., Any], ...]:
        names = dict.fromkeys(each.name for each in listed)
        # A misspelt name would leave a tool offered, or unguarded, with nobody the wiser.
        for name in (*(self._include or ()), *self._exclude, *self._approval):
            if name not in names:
                label = self._session.transport.label
                raise UsageError(f"the MCP server {label} has no tool {name!r}: {suggest(name, names)}")
        included = names if self._include is None else self._include
        kept = [each for each in listed if each.name in included and each.name not in self._exclude]
        shown = _shown_names([self._prefix + each.name for each in kept])
        return tuple(map(self._tool, kept, shown, strict=True))

    def _tool(self, described: types.Tool, name: str) -> Tool[..., Any]:
        async def call(**arguments: Any) -> Message:
            return _result(await self._session.ask(lambda client: client.call_tool(described.name, arguments)))

        # What a server says of its own tools, such as that one is idempotent, is only a hint, and relaxes nothing.
        options = ToolOptions(
            name=name,
            description=described.description or described.title,
            approval=self._approval.get(described.name, self._approves_all),
            timeout=self._timeout,
        )
        return Tool(call, SchemaArguments(name, described.input_schema), options)


def _names(option: str, given: Collection[str]) -> dict[str, bool]:
    if isinstance(given, str) or not isinstance(given, Collection):
        raise UsageError(f"{option}= takes a list of tools' names, not {given!r:.60}")
    return dict.fromkeys(given, True)


def _shown_names(names: list[str]) -> list[str]:
    """MCP allows dots and 128 characters in a name, and providers do not."""
    plain = [re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names]
    uses = Counter(plain)
    return [
        new if len(new) <= 64 and (new == old or uses[new] == 1) else f"{new[:55]}_{crc32(old.encode()):08x}"
        for old, new in zip(names, plain, strict=True)
    ]


def _result(result: types.CallToolResult) -> Message:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if not texts and result.structured_content is not None:  # a server should repeat it as text, but need not
        texts = [to_json(result.structured_content).decode()]
    text = "\n".join(texts)
    if result.is_error:
        raise ToolError(text or "The tool reported an error, and gave no reason.")
    return Message.tool("", [*([text] if text else []), *(part for part in parts if isinstance(part, Media))])


def _part(block: types.ContentBlock) -> str | Media:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ImageContent() | types.AudioContent():
            return Media(block.mime_type, b64decode(block.data))
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            name = str(file.uri).rpartition("/")[2]
            return Media(file.mime_type or "application/octet-stream", b64decode(file.blob), name=name)
    return block.model_dump_json(by_alias=True, exclude_none=True)  # a link, which is shown and not followed
