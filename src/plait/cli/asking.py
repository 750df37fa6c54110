"""Showing the questions of a paused run, and asking them at the terminal."""

import json
import sys
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from plait.cli.reading import expected, read_answer
from plait.cli.screen import Screen, as_text, local_time
from plait.draw.text import one_line
from plait.errors import Interrupt
from plait.wire import InputError, jsonable


def show_interrupt(interrupt: Interrupt, *, with_id: bool = True) -> str:
    """The question is never cut short, since a person may approve what it says. Its lines cannot pass for ours."""
    place = one_line("/".join(interrupt.path))
    if interrupt.kind == "external":
        return "Paused from outside."
    if interrupt.kind != "dynamic":
        return f"Paused {interrupt.kind} {place}."
    question = indent(as_text(jsonable(interrupt.info), indent=2), "    ")
    how = f"\n  id: {interrupt.id}\n  answer: {one_line(expected(interrupt))}" if with_id else ""
    if interrupt.deadline is not None:
        default = one_line(json.dumps(jsonable(interrupt.default), ensure_ascii=False))
        how += f"\n  default: {default}, from {local_time(interrupt.deadline)}"
    return f"{place} asks:\n{question}{how}"


def ask(screen: Screen, interrupts: Sequence[Interrupt]) -> dict[str, Any] | None:
    """The answers to go on with, or None if the run is to stay paused."""
    if any(each.kind == "external" for each in interrupts):
        return None
    answers = {}
    try:
        for each in interrupts:
            print(f"\n{show_interrupt(each, with_id=False)}", file=sys.stderr)
            if each.kind == "dynamic":
                answers[each.id] = _answer(screen, each, f"Answer ({one_line(expected(each))}): ")
            elif not _answer(screen, each._replace(expects={"type": "boolean"}), "Go on (yes or no)? "):
                return None
    except EOFError, KeyboardInterrupt:
        print(file=sys.stderr)
        return None
    return answers


def _answer(screen: Screen, question: Interrupt, prompt: str) -> Any:
    while True:
        try:
            if (text := screen.ask(prompt)).strip():
                return read_answer(question, text)
        except InputError as error:
            print(one_line(str(error)), file=sys.stderr)
