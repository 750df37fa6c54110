"""Pictures of graphs and of their runs. None needs a network or a system program."""

from typing import TYPE_CHECKING, Any

from plait.draw.graphviz import to_dot, to_png, to_svg
from plait.draw.mermaid import to_mermaid
from plait.draw.text import printable

if TYPE_CHECKING:
    from plait.draw.live import LiveTree

__all__ = ["LiveTree", "printable", "to_dot", "to_mermaid", "to_png", "to_svg"]


def __getattr__(name: str) -> Any:
    if name != "LiveTree":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from plait.draw.live import LiveTree  # which alone needs rich

    return LiveTree
