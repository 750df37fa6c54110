"""A run as a tree in the terminal, which changes as the run goes."""

import sys
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Self, TextIO

from plait.callbacks import NodeRun
from plait.draw.progress import MARKS, Outcome, Progress, text_of
from plait.draw.text import one_line, printable, show_seconds
from plait.errors import Path, needs_extra
from plait.streams import Stream

with needs_extra("cli"):
    from rich.cells import cell_len
    from rich.console import Console, ConsoleOptions, RenderResult
    from rich.live import Live
    from rich.text import Text
    from rich.tree import Tree

_STYLES: dict[Outcome, str] = {"done": "green", "paused": "yellow", "cancelled": "dim", "failed": "red"}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TAIL = 240


@dataclass
class _Row:
    """All the visits of one path: a node's laps, or the items of a `ctx.map`."""

    name: str
    visits: int = 0
    attempt: int = 1
    running: int = 0
    outcome: Outcome = "done"
    seconds: float = 0
    changed: float = field(default_factory=monotonic)
    """When it last began or ceased to run."""
    text: str = ""
    speaker: NodeRun | None = None
    """The one visit whose chunks are shown."""

    def line(self, width: int) -> Text:
        now = monotonic()
        mark = (_SPINNER[int(now * 10) % 10], "cyan") if self.running else (MARKS[self.outcome], _STYLES[self.outcome])
        facts = [show_seconds(self.seconds + (now - self.changed if self.running else 0))]
        facts += [f"{self.visits} times"] if self.visits > 1 else []
        facts += [f"attempt {self.attempt}"] if self.attempt > 1 else []
        facts += [] if self.running or self.outcome == "done" else [self.outcome]
        line = Text.assemble(mark, " ", (one_line(self.name), "bold"), "  ", (", ".join(facts), "dim"), "  ")
        text = printable(" ".join(self.text.split()))
        if self.speaker:  # of a stream, the newest words matter
            while len(text) > 1 and cell_len(text) > width - line.cell_len:
                text = f"…{text[2:]}"
        line.append(text, "red" if self.outcome == "failed" and not self.running else "italic")
        line.truncate(width, overflow="ellipsis")
        line.no_wrap = True
        return line


class LiveTree(Progress):
    """A callback that shows each node's status, time and newest text on standard error. It needs the extra `cli`.

        with LiveTree() as tree:
            for text in app.sync.stream(question, callbacks=[tree]):
                tree.write(text)

    Where standard error is no terminal, the tree is printed once, at the end.
    """

    def __init__(self, *, output: TextIO | None = None, console: Console | None = None) -> None:
        """`output` is where `write` writes, by default standard output. The tree goes to `console`."""
        self._output = output or sys.stdout
        self._console = console or Console(file=sys.stderr)
        self._shares_screen = self._console.is_interactive and self._output.isatty()
        self._rows: dict[Path, _Row] = {}
        self._open_line = ""
        self._live = Live(self, console=self._console, refresh_per_second=12, redirect_stdout=self._shares_screen)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._open_line:
            self.write("\n")
        self._live.stop()
        if self._rows and not self._console.is_terminal:
            self._console.line()

    def write(self, text: str) -> None:
        """Write a piece of the run's output. On the tree's terminal it appears above the tree, made printable."""
        if not self._shares_screen:
            self._output.write(printable(text) if self._output.isatty() else text)
            self._output.flush()
            return
        lines, newline, self._open_line = (self._open_line + text).rpartition("\n")
        if newline:
            self._console.print(Text(printable(lines + newline)), end="", soft_wrap=True)

    def began(self, node: NodeRun) -> None:
        row = self._rows.get(node.path) or self._rows.setdefault(node.path, _Row(node.name))
        if not row.running:
            row.changed, row.outcome, row.text = monotonic(), "done", ""
        row.running += 1
        row.visits += node.attempt <= 1
        row.attempt = node.attempt

    def ended(self, node: NodeRun, outcome: Outcome, detail: str) -> None:
        row = self._rows[node.path]
        row.running -= 1
        if row.outcome == "done" or outcome == "failed":
            row.outcome = outcome
            if detail and (node.path or outcome != "done"):
                row.text, row.speaker = detail[:_TAIL], None
        if not row.running:
            now = monotonic()
            row.seconds, row.changed = row.seconds + now - row.changed, now

    async def on_stream_output(self, node: NodeRun, chunks: Stream[Any]) -> None:
        if not node.path or (row := self._rows.get(node.path)) is None or row.outcome == "failed":
            return
        row.speaker = node
        async for chunk in chunks:
            if row.speaker is node:
                row.text = (row.text + text_of(chunk))[-_TAIL:]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = self._rows.copy()  # rich draws from a thread of its own
        height = console.height - 2 if console.is_interactive else len(rows)
        if self._open_line:
            lines = Text(printable(self._open_line[-height * options.max_width :])).wrap(console, options.max_width)
            yield from lines[-max(height // 2, 1) :]
            height -= min(len(lines), height // 2)
        if not rows:
            return
        shown = _most_telling(rows, height)
        root = Tree("", guide_style="dim", hide_root=() not in shown)
        branches: dict[Path, tuple[Tree, int]] = {}
        for path in filter(shown.__contains__, rows):
            above = next((path[:n] for n in reversed(range(len(path))) if path[:n] in branches), None)
            parent, level = (root, 0) if above is None else branches[above]
            line = rows[path].line(options.max_width - 4 * level)
            if not path:
                root.label = line
            branches[path] = parent.add(line) if path else root, level + 1
        yield Text()
        yield root
        if hidden := len(rows) - len(shown):
            yield Text(f"and {hidden:,} more", "dim")


def _most_telling(rows: dict[Path, _Row], height: int) -> set[Path]:
    """As many paths as fit, with those above them: first what is running or went wrong, and then the newest."""
    if len(rows) <= height:
        return set(rows)
    shown: set[Path] = set()
    for path in sorted(rows, key=lambda p: (rows[p].outcome != "done", rows[p].running > 0, rows[p].changed))[::-1]:
        needed = {path[:n] for n in range(len(path) + 1)} & rows.keys()
        if shown and len(shown | needed) >= height:
            break
        shown |= needed
    return shown
