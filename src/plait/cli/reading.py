"""Turning what a user typed, piped in or saved into a graph's input or an answer."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import NoneType
from typing import Any

from plait.annotations import show_type
from plait.errors import Interrupt, UsageError
from plait.wire import MAX_BYTES, InputError, Parser

_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def read_input(annotation: Any, text: str | None, file: str | None) -> Any:
    """The input from the argument, the file or standard input."""
    if text is not None and file is not None:
        raise UsageError("give the input as an argument or with --file, not both")
    if text is not None and text != "-":
        return parse(annotation, text)
    if text is None and file is None and annotation in (None, NoneType):
        return None
    asked_for = text or file
    content = _read(asked_for or "-") if asked_for or not sys.stdin.isatty() else ""
    if not content.strip():
        remedy = "pass it as an argument, with --file or on standard input"
        raise UsageError(f"there is no input, and the graph takes {show_type(annotation)}: {remedy}")
    is_json = file is not None and file.lower().endswith(".json")
    return Parser(annotation).parse(content) if is_json else parse(annotation, content)


def _read(file: str) -> str:
    name = "standard input" if file == "-" else file
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).expanduser().open("rb") as source:
            data = source.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))).rstrip("\n")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 or UTF-16 (at byte {error.start}); save it as UTF-8") from None


def parse(annotation: Any, text: str) -> Any:
    """Text for `str`. Otherwise JSON, in which a string, such as a date or a choice, needs no quotes."""
    if annotation is str:
        return text
    parser = Parser(annotation)
    try:
        return parser.parse(text)
    except InputError as error:
        if _is_meant_as_json(text):
            raise
        with suppress(InputError):
            return parser.convert(text)
        raise InputError(error.field, f"{text!r:.60} is not JSON of the type {show_type(annotation)}") from None


def _is_meant_as_json(text: str) -> bool:
    return text.lstrip(" \t\n'").startswith(("{", "["))


def read_answer(question: Interrupt, text: str) -> Any:
    """The first reading that the question expects: yes or no, JSON, or text."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    word = text.strip().lower()
    if question.expects is None and word in _YES_OR_NO and text.strip() not in ("true", "false"):
        # As text, "no" would be true to a node that wants a bool.
        raise InputError("answer", f'the question has no type, so write true or false, or "{text}" in quotes for text')
    checks = Draft202012Validator(
        question.expects or {}, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
    )
    readings: list[Any] = [_YES_OR_NO[word]] if word in _YES_OR_NO else []
    try:
        readings.append(Parser(Any, "answer").parse(text))
    except InputError:
        if _is_meant_as_json(text) and (question.expects or {}).get("type") != "string":
            raise
    for reading in (readings := [*readings, text]):
        if checks.is_valid(reading):
            return reading
    fault = best_match(checks.iter_errors(readings[0]))
    assert fault is not None
    raise InputError(f"answer{fault.json_path[1:]}", f"{fault.message:.200}; expected {expected(question)}")


def expected(question: Interrupt) -> str:
    """What an answer must be, in a few words."""
    schema = question.expects or {}
    return _in_words(schema, schema.get("$defs", {}), nested=False)


def _in_words(schema: Any, definitions: Mapping[str, Any], *, nested: bool) -> str:
    if not isinstance(schema, Mapping):
        return "JSON"
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return " or ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    if members := schema.get("anyOf"):
        return " or ".join(_in_words(member, definitions, nested=nested) for member in members)
    if (fields := schema.get("properties")) and not nested:
        shown = (f'"{name}": {_in_words(field, definitions, nested=True)}' for name, field in fields.items())
        return f"{{{', '.join(shown)}}}"
    words = {"boolean": "true or false" if nested else "yes or no", "string": "text", "None": "JSON or text"}
    return words.get(kind := str(schema.get("type")), kind)


def read_answers(given: Sequence[str], interrupts: Sequence[Interrupt]) -> dict[str, Any]:
    """Answers that are written as `VALUE` or `ID=VALUE`."""
    questions = {each.id: each for each in interrupts if each.kind == "dynamic"}
    open_ = f"those that are open: {', '.join(questions) or 'none'}"
    answers: dict[str, Any] = {}
    for answer in given:
        # Even half an id is taken for one, so that a slip of the mouse is not sent as the answer's text.
        if named := re.fullmatch(r"([0-9a-f]{8,})=(.*)", answer, re.DOTALL):
            key, text = named.groups()
        elif len(questions) == 1:
            key, text = next(iter(questions)), answer
        else:
            raise UsageError(f"say which question is answered, with --answer ID=VALUE; {open_}")
        if key not in questions:
            raise UsageError(f"the run has no open question {key}; {open_}")
        if key in answers:
            raise UsageError(f"the question {key} is answered twice")
        answers[key] = read_answer(questions[key], text)
    return answers
