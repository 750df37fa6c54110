"""The three ways to declare a graph. Each writes the same definition."""

from plait.builders.chain import Chain
from plait.builders.graph import Graph, Workflow

__all__ = ["Chain", "Graph", "Workflow"]
