"""Showing text that came from a user, a file or a model, so that it stays text."""

import re

# Control characters, marks that reorder text, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})


def printable(text: str) -> str:
    r"""The text with every character that could command a terminal spelt out, as in `\u001b`. Lines and tabs stay."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: str, width: int | None = None) -> str:
    """The same on one line, cut to `width` characters."""
    line = printable(text.translate(_BREAKS))
    return line if width is None or len(line) <= width else f"{line[: width - 1]}…"


def show_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
