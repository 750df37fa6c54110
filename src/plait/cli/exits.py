"""How the command ends: its exit codes, and how it prints an error."""

import os
import re
import sys
import threading
from enum import IntEnum
from pathlib import Path
from typing import NoReturn

import click

from plait.errors import CompileError, MissingExtraError, NodeRunError, PlaitError, ResumeError, UsageError

_GRACE_S = 2
_PASSWORD = re.compile(r"(?P<user>://[^:/\s]*:).*(?=@)|(?P<key>password\s*=\s*).*", re.IGNORECASE)


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    MISUSED = 2
    PAUSED = 3
    INTERRUPTED = 130


def leave(code: Exit) -> NoReturn:
    last_resort = threading.Timer(_GRACE_S, _abandon_threads, [code])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(int(code))


def _abandon_threads(code: Exit) -> None:
    """Python would wait without end for a `def` node that was cancelled and is still running."""
    from traceback import walk_stack

    from plait.runtime.threads import guarded

    if any(frame.f_code is guarded.__code__ for top in sys._current_frames().values() for frame, _ in walk_stack(top)):
        os._exit(code)


def exit_for(error: BaseException) -> Exit:
    is_misuse = isinstance(error, UsageError | ResumeError | CompileError | MissingExtraError)
    return Exit.MISUSED if is_misuse else Exit.FAILED


def report(error: Exception) -> None:
    from traceback import format_exception

    from plait.callbacks import loggable
    from plait.draw.text import one_line, printable

    shown = loggable(error)
    kind = "" if isinstance(error, PlaitError) or shown is not error else f"{type(error).__name__}: "
    place = raised_at(error.__cause__) if isinstance(error, NodeRunError) else ""
    message = without_password(f"Error: {kind}{shown}{place}")
    if click.get_current_context().meta.get("traceback"):
        print(printable(without_password("".join(format_exception(error)))), file=sys.stderr)
    print(printable(message) if isinstance(error, CompileError) else one_line(message, 2000), file=sys.stderr)


def keep_logs_printable() -> None:
    """A logged exception may quote a client or a model. A target that sets up logging keeps its own."""
    import logging

    from plait.draw.text import printable

    class Printable(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(without_password(super().format(record)))

    if logging.lastResort is not None:
        logging.lastResort.setFormatter(Printable("%(asctime)s %(levelname)s %(message)s"))


def raised_at(error: BaseException | None) -> str:
    """The innermost line of the user's own code that an exception passed, as a remark."""
    from traceback import extract_tb

    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    frames = [each for each in extract_tb(error.__traceback__ if error else None) if each.filename]
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""


def without_password(text: str) -> str:
    """A store's URL that was typed in the wrong place comes back in the message that says so."""
    return _PASSWORD.sub(r"\g<user>\g<key>***", text)
