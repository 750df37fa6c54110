"""`plait draw`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from plait.cli.targets import load
from plait.draw import to_dot, to_mermaid, to_png, to_svg
from plait.errors import UsageError

_FORMATS: dict[str, Callable[..., str | bytes]] = {
    "mermaid": to_mermaid,
    "dot": to_dot,
    "svg": to_svg,
    "png": to_png,
    "json": lambda graph, depth: json.dumps(graph.to_dict()) + "\n",
}
_ENDINGS = {f".{name}": name for name in _FORMATS} | {".mmd": "mermaid", ".gv": "dot"}


def draw(out: TextIO, target: str, output: str | None, format: str | None, depth: int | None, as_json: bool) -> None:
    format = "json" if as_json else format or (_ENDINGS.get(Path(output).suffix.lower()) if output else "mermaid")
    if format is None:
        raise UsageError(
            f"the name {output!r} gives no format; end it in one of {', '.join(_ENDINGS)}, or use --format"
        )
    if format == "png" and not output and out.isatty():
        raise UsageError("a PNG needs a file: pass --output")
    picture = _FORMATS[format](load(target).describe(), depth=depth)
    data = picture.encode() if isinstance(picture, str) else picture
    if output:
        Path(output).expanduser().write_bytes(data)
    else:
        out.buffer.write(data)
