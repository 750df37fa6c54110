"""What a notebook shows for a compiled graph."""

from plait.draw.graphviz import to_svg
from plait.draw.mermaid import to_mermaid
from plait.errors import MissingExtraError
from plait.graph.description import Description

MAX_NODES = 300
"""Nobody can read a larger picture, and its layout would hold the cell up."""


def bundle(graph: Description) -> dict[str, str]:
    """An image, or without the extra `draw` Mermaid, which JupyterLab draws by itself. Keys are media types."""
    if len(graph.nodes) > MAX_NODES:
        return {}
    depth, level, total = 0, graph.nodes, len(graph.nodes)
    while level := tuple(inner for node in level if node.graph for inner in node.graph.nodes):
        if (total := total + len(level)) > MAX_NODES:
            break
        depth += 1
    try:
        return {"image/svg+xml": to_svg(graph, depth=depth)}
    except MissingExtraError as error:
        return {"text/vnd.mermaid": to_mermaid(graph, depth=depth), "text/plain": f"For a picture here: {error}"}
