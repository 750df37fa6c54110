"""`plait chat`: a conversation, in which each line is the input of one run."""

import sys
from collections.abc import Iterator
from typing import Any, TextIO

from plait.annotations import Fit, fit, show_type
from plait.cli.driving import driver_for, new_id
from plait.cli.exits import Exit
from plait.cli.screen import Screen
from plait.cli.targets import load
from plait.draw.text import one_line
from plait.errors import UsageError
from plait.wire import input_type


def chat(out: TextIO, conversation: str | None, **options: Any) -> Exit:
    app = load(options["target"])
    if fit(str, input_type(app)) is Fit.NO:
        raise UsageError(f"{options['target']} takes {show_type(input_type(app))}, not text; use plait run")
    conversation = new_id() if conversation is None else conversation
    with driver_for(app, out, is_chat=True, **options) as driver:
        print(one_line(f"To come back to this chat, pass --conversation {conversation}"), file=sys.stderr)
        for line in _typed(driver.screen) if driver.may_ask else _piped():
            code = driver.drive(line, new_id(), conversation) if line.strip() else Exit.DONE
            # A person can try again after a failure. A script's next line would build on a reply that never came.
            if code in (Exit.PAUSED, Exit.MISUSED) or (code and not driver.may_ask):
                return code
    return Exit.DONE


def _typed(screen: Screen) -> Iterator[str]:
    try:
        while True:
            print(file=sys.stderr)
            yield screen.ask("> ")
    except EOFError:
        print(file=sys.stderr)


def _piped() -> Iterator[str]:
    try:
        yield from (line.decode("utf-8-sig").rstrip("\r\n") for line in sys.stdin.buffer)
    except UnicodeDecodeError:
        raise UsageError("standard input is not UTF-8; save it as UTF-8") from None
