"""A diagram as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from plait.draw.diagram import COLOURS, INK, Diagram, Drawable, diagram

_STYLES = {role: f"fill:{fill},stroke:{line},color:{INK}" for role, (fill, line) in COLOURS.items()}
_SHAPES = {"terminal": "([{}])", "function": "({})", "component": "({})", "graph": "[[{}]]"}
# Mermaid reads a label as Markdown, HTML, maths and icons, so all but words and plain separators become entities.
# It also takes any line with "direction LR" in it for that statement, quoted or not.
_SPECIAL = re.compile(r"[^\w ,=|\[\]]|(?<![^\W_])_|_(?![^\W_])|^ | $|(?<=direction) ")


def to_mermaid(graph: Drawable, *, depth: int | None = None) -> str:
    """A compiled graph as a Mermaid flowchart. Nested graphs are opened `depth` levels down, or all the way."""
    styles = [f"  classDef {role}s {style}" for role, style in _STYLES.items()]
    return "\n".join(["flowchart TD", *_lines(diagram(graph, depth), "  "), *styles, ""])


def _lines(drawn: Diagram, indent: str) -> Iterator[str]:
    for box in drawn.boxes:
        if box.inside:
            yield f"{indent}subgraph {box.id} [{_label(f'{box.name} ({box.note})' if box.note else box.name)}]"
            yield f"{indent}  direction TB"
            yield from _lines(box.inside, f"{indent}  ")
            yield f"{indent}end"
            yield f"{indent}style {box.id} {_STYLES[box.role]}"
        else:
            yield f"{indent}{box.id}{_SHAPES[box.role].format(_label(box.name, box.note))}:::{box.role}s"
    for arrow in drawn.arrows:
        label = f"|{_label(*arrow.lines)}|" if any(arrow.lines) else ""
        yield f"{indent}{arrow.source.id} {'-.->' if arrow.conditional else '-->'}{label} {arrow.target.id}"


def _label(*lines: str) -> str:
    text = "<br>".join(_SPECIAL.sub(lambda found: f"#{ord(found[0])};", line) for line in lines if line)
    return f'"{text}"'
