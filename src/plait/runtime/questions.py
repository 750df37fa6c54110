"""Asking a person: raising an interrupt, checking an answer against what it expects, and handing the answer back."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from plait.errors import CodecError, InterruptKind, ResumeError, UsageError, show_path
from plait.journal.codec import Classes, Ref, fingerprint
from plait.journal.records import Question
from plait.runtime.visit import PauseSignal, Visit


def save(visit: Visit, value: object, what: str, classes: Classes | None = None) -> Ref:
    """Save a value, or refuse it in the name of the node."""
    journal = visit.scope.run.journal
    assert journal is not None
    try:
        return journal.save(value, classes or visit.scope.classes)
    except CodecError as error:
        whose = show_path(visit.scope.path if visit.node.kind == "start" else visit.path)
        what = "the input" if visit.node.kind == "start" else what
        raise visit.scope.error(CodecError, f"in {what} of {whose}: {error}", visit.path) from None


def pause_at(visit: Visit, kind: InterruptKind) -> None:
    """Raise a question that needs no answer."""
    journal = visit.scope.run.journal
    assert journal is not None
    journal.ask(Question(journal.key(visit.address, kind), visit.address, visit.path, kind))


def interrupt(
    visit: Visit, info: Any, expects: Any, state: Any, public: bool, deadline: Any = None, default: Any = None
) -> Any:
    journal = visit.scope.run.journal
    assert journal is not None
    classes = visit.scope.classes.extended((type(info),))
    shown = save(visit, info, "the info of an interrupt", classes)
    _, digest, nth = visit.count("question", fingerprint(info))
    key = f"{digest}:{nth}"
    if (answer := journal.answers.get((visit.address, key))) is not None:
        value = journal.load(answer, classes)
        try:
            return value if expects is None or isinstance(expects, dict) else _adapter(expects).validate_python(value)
        except ValueError:
            pass  # it fits the schema but not a validator, so the question is asked again
    schema = expects if expects is None or isinstance(expects, dict) else _adapter(expects).json_schema()
    saved = None if state is None else save(visit, state, "the state of an interrupt")
    question_id = journal.key(visit.address, key)
    journal.ask(Question(question_id, visit.address, visit.path, "dynamic", key, shown, saved, schema, public))
    visit.paused = True
    raise PauseSignal


def as_answer(question: Question, answer: Any) -> Any:
    """What to store for an answer. With `expects`, that is JSON data, since the class may not be at hand."""
    if question.expects is None:
        return answer
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from pydantic_core import to_jsonable_python
    from referencing import Registry

    try:
        data = to_jsonable_python(answer)
    except ValueError as error:
        raise ResumeError(f"the answer to {question.id} is not JSON data: {error}", path=question.path) from None
    checks = Draft202012Validator(
        question.expects, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
    )
    if fault := best_match(checks.iter_errors(data)):
        message = f"the answer to {question.id} is not what {show_path(question.path)} expects"
        raise ResumeError(f"{message}: at {fault.json_path}, {fault.message[:200]}", path=question.path)
    return data


@lru_cache(maxsize=256)
def _adapter(expects: Any) -> Any:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(expects)
    except PydanticUserError as error:
        raise UsageError(f"expects={expects!r} has no JSON schema: {error.message}") from None
