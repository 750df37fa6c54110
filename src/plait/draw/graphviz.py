"""A diagram in Graphviz's DOT language, and laid out as an image by the Graphviz in pygraphviz's wheel."""

import html
from collections.abc import Iterator

from plait.draw.diagram import COLOURS, INK, Arrow, Box, Diagram, Drawable, diagram
from plait.errors import needs_extra

_FONT = f'fontname="Helvetica,Arial,sans-serif", fontcolor="{INK}"'
_DEFAULTS = [
    f"  graph [{_FONT}, fontsize=12, labeljust=l, compound=true, nodesep=0.45, ranksep=0.3, pad=0.15]",
    f'  node [{_FONT}, fontsize=12, shape=box, height=0.4, margin="0.18,0.07"]',
    f'  edge [{_FONT}, fontsize=10, color="#868e96", arrowsize=0.7]',
]


def to_dot(graph: Drawable, *, depth: int | None = None) -> str:
    """A compiled graph in the DOT language. Nested graphs are opened `depth` levels down, or all the way."""
    return "\n".join(["digraph plait {", *_DEFAULTS, *_lines(diagram(graph, depth), "  "), "}", ""])


def to_svg(graph: Drawable, *, depth: int | None = None) -> str:
    """A compiled graph as an SVG image. It needs the extra `draw`."""
    svg = _render(to_dot(graph, depth=depth), "svg").decode()
    return svg[svg.index("<svg") :]  # so that it can stand inside a page, and names no DTD to fetch


def to_png(graph: Drawable, *, depth: int | None = None) -> bytes:
    """A compiled graph as a PNG image. It needs the extra `draw`."""
    return _render(to_dot(graph, depth=depth), "png", dpi="144")


def _render(dot: str, format: str, **attributes: str) -> bytes:
    with needs_extra("draw"):
        from pygraphviz import AGraph  # type: ignore[import-untyped]

    with AGraph(string=dot) as graph:
        graph.graph_attr.update(attributes)
        return bytes(graph.draw(format=format, prog="dot"))


def _lines(drawn: Diagram, indent: str) -> Iterator[str]:
    for box in drawn.boxes:
        fill, line = COLOURS[box.role]
        looks = f'label={_label(box)}, style="rounded,filled", fillcolor="{fill}", color="{line}"'
        if box.inside:
            yield f"{indent}subgraph cluster_{box.id} {{"
            yield f"{indent}  graph [{looks}]"
            yield from _lines(box.inside, f"{indent}  ")
            yield f"{indent}}}"
        else:
            yield f"{indent}{box.id} [{looks}]"
    for arrow in drawn.arrows:
        looks = ", ".join(_looks(arrow))
        yield f"{indent}{arrow.source.exit.id} -> {arrow.target.entry.id}{looks and f' [{looks}]'}"


def _looks(arrow: Arrow) -> Iterator[str]:
    if any(arrow.lines):
        yield f"label=< {' <br/> '.join(map(_escape, arrow.lines))} >"
    if arrow.conditional:
        yield "style=dashed"
    if arrow.source.inside:
        yield f"ltail=cluster_{arrow.source.id}"
    if arrow.target.inside:
        yield f"lhead=cluster_{arrow.target.id}"
    if arrow.source.inside or arrow.target.inside:
        yield "minlen=2"  # or the frame's title and margin would leave no room for the arrow


def _label(box: Box) -> str:
    note = f'<font point-size="9" color="#5c636a">{_escape(box.note)}</font>' if box.note else ""
    return f"<{_escape(box.name)}{note and ('  ' if box.inside else '<br/>')}{note}>"


def _escape(text: str) -> str:
    r"""Even in a label of HTML, Graphviz puts names in the place of `\N` and `\G`."""
    return html.escape(text).replace("\\", "\\\\")
