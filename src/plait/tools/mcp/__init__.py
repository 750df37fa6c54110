"""The tools of an MCP server, over stdio or streamable HTTP. Importing this package imports the MCP SDK."""

from plait.errors import needs_extra

with needs_extra("mcp"):
    from plait.tools.mcp.session import MCPConnectionError
    from plait.tools.mcp.toolset import MCPTools

__all__ = ["MCPConnectionError", "MCPTools"]
