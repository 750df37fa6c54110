"""Tools that a model can call, and the node that runs its calls. MCP servers are in `plait.tools.mcp`."""

from plait.tools.approval import Decision
from plait.tools.base import Tool, ToolOptions
from plait.tools.declaring import tool
from plait.tools.node import Toolset, ToolsNode
from plait.tools.results import ToolError, ToolTimeoutError

__all__ = ["Decision", "Tool", "ToolError", "ToolOptions", "ToolTimeoutError", "ToolsNode", "Toolset", "tool"]
