"""What a run looks like from the command line: its output on standard output, and its progress on standard error."""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import datetime
from time import monotonic
from typing import Any, Literal, TextIO

from plait.callbacks import Callback, NodeRun
from plait.draw.progress import MARKS, Outcome, Progress
from plait.draw.text import one_line, printable, show_seconds
from plait.errors import MissingExtraError
from plait.messages import Message
from plait.wire import to_json

Detail = Literal["nodes", "tools", "nothing"]


def as_text(data: Any, *, indent: int | None = None) -> str:
    """JSON data for a person to read."""
    return printable(data if isinstance(data, str) else json.dumps(data, indent=indent, ensure_ascii=False))


def local_time(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ")[:19]


class Screen(Progress):
    """A terminal gets the output as printable text, and a file or a pipe gets it exactly."""

    def __init__(self, out: TextIO, detail: Detail) -> None:
        self.out, self._detail, self._is_terminal = out, detail, out.isatty()
        self._encoder = json.JSONEncoder(indent=2 if self._is_terminal else None, ensure_ascii=False, allow_nan=False)
        self._write: Callable[[str], None] = self._write_plainly
        self._in_mid_line = False
        self._held_notes: list[str] = []
        self._began: dict[NodeRun, float] = {}
        self._message_id: str | None = None
        self._written: list[str] = []
        self._seen, self._repeated = "", 0

    @contextmanager
    def watching(self, *, resumed: bool) -> Iterator[list[Callback]]:
        """Show one call, and give the callbacks that it needs. `resumed` says that it goes on with the one before."""
        self._seen, self._repeated = "".join(self._written) if resumed else "", 0
        self._written, self._message_id = [], None
        with self._progress() as callbacks:
            try:
                yield callbacks
            finally:
                self._end_line()

    @contextmanager
    def _progress(self) -> Iterator[list[Callback]]:
        tree = None
        # What is piped on may come back to the terminal, in the middle of the tree.
        if self._detail == "nodes" and sys.stderr.isatty() and not stat.S_ISFIFO(os.fstat(self.out.fileno()).st_mode):
            with suppress(MissingExtraError):
                from plait.draw import LiveTree

                tree = LiveTree(output=self.out)
        if tree is None:
            yield [] if self._detail == "nothing" else [self]
            return
        with tree:
            self._write = tree.write
            try:
                yield [tree]
            finally:
                self._write = self._write_plainly

    def show(self, chunk: Any) -> None:
        """Text and a message's text run on. Any other chunk is JSON, with a line break after it."""
        if isinstance(chunk, Message):
            if text := chunk.text:
                is_next = self._written and chunk.id != self._message_id
                self._message_id = chunk.id
                self._add(f"\n{text}" if is_next and not self._written[-1].endswith("\n") else text)
        elif isinstance(chunk, str):
            self._add(chunk)
        elif isinstance(chunk, bytes) and not self._is_terminal:
            self.out.buffer.write(chunk)
            self.out.flush()
        else:
            self._add(to_json(chunk, self._encoder) + "\n")

    def _add(self, text: str) -> None:
        """A resumed stream starts from its beginning, so what has been written before the pause is passed over."""
        if not text:
            return
        self._written.append(text)
        if self._seen:
            old = self._seen[self._repeated : self._repeated + len(text)]
            self._repeated += len(old)
            if not text.startswith(old):
                text, self._seen = "".join(self._written), ""
            elif not (text := text[len(old) :]):
                return
        self._write(text)
        self._in_mid_line = not text.endswith("\n")
        self._release_notes()

    def _end_line(self) -> None:
        if self._in_mid_line:
            self._in_mid_line = False
            self._write("\n")
        self._release_notes()

    def _write_plainly(self, text: str) -> None:
        self.out.write(printable(text) if self._is_terminal else text)
        self.out.flush()

    def began(self, node: NodeRun) -> None:
        self._began[node] = monotonic()

    def ended(self, node: NodeRun, outcome: Outcome, detail: str) -> None:
        seconds = monotonic() - self._began.pop(node)
        if node.path and (self._detail == "nodes" or node.kind == "tool"):
            name = "/".join(node.path) if self._detail == "nodes" else node.name
            facts = show_seconds(seconds) if outcome == "done" else f"{show_seconds(seconds)}, {outcome}"
            self._held_notes.append(one_line(f"{MARKS[outcome]} {name}  {facts}"))
            self._release_notes()

    def _release_notes(self) -> None:
        """Both streams may go to one place, so progress waits for the end of a line of output."""
        if self._held_notes and not self._in_mid_line:
            print(*self._held_notes, sep="\n", file=sys.stderr)
            self._held_notes.clear()

    def ask(self, prompt: str) -> str:
        """Read a line at the terminal. Raises `EOFError` for Ctrl-D."""
        if not self._is_terminal:
            return input(printable(prompt))
        with suppress(ImportError):
            import readline  # noqa: F401  # lets the line be edited, and be of any length
        with redirect_stdout(self.out):
            return input(printable(prompt))
