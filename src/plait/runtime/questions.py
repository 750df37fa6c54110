"""Asking a person: raising an interrupt, checking an answer against what it expects, and handing the answer back."""

import json
from datetime import timedelta
from functools import lru_cache
from time import time
from typing import Any

from plait.errors import CodecError, InterruptKind, UsageError, show_path
from plait.journal.codec import Classes, Ref
from plait.journal.journal import Journal
from plait.journal.records import Question
from plait.runtime.visit import PauseSignal, Visit

_LONGEST_WAIT = timedelta(days=36_500).total_seconds()


def journal_of(visit: Visit) -> Journal:
    journal = visit.scope.run.journal
    assert journal is not None
    return journal


def save(visit: Visit, value: object, what: str, classes: Classes | None = None) -> Ref:
    """Save a value, or refuse it in the name of the node."""
    try:
        return journal_of(visit).save(value, classes or visit.scope.classes)
    except CodecError as error:
        whose = show_path(visit.scope.path if visit.node.kind == "start" else visit.path)
        what = "the input" if visit.node.kind == "start" else what
        raise visit.scope.error(CodecError, f"in {what} of {whose}: {error}", visit.path) from None


def pause_at(visit: Visit, kind: InterruptKind) -> None:
    """Raise a question that needs no answer."""
    journal = journal_of(visit)
    journal.ask(Question(journal.key(visit.address, kind), visit.address, visit.path, kind))


def interrupt(visit: Visit, info: Any, expects: Any, state: Any, public: bool, deadline: Any, default: Any) -> Any:
    journal = journal_of(visit)
    classes = visit.scope.classes.extended((type(info),))
    shown = save(visit, info, "the info of an interrupt", classes)
    _, digest, nth = visit.count("question", journal.fingerprint(info))
    key = f"{digest}:{nth}"
    if (answer := journal.answers.get((visit.address, key))) is not None:
        value = journal.load(answer, visit.scope.classes)
        try:
            return _as_expected(value, expects)
        except ValueError:
            pass  # it fits the schema but not a validator, so the question is asked again
    question = Question(journal.key(visit.address, key), visit.address, visit.path, "dynamic", key, shown)
    question.public = bool(public)
    if state is not None:
        question.saved = save(visit, state, "the state of an interrupt")
    if (schema := _schema(expects)) is not None:
        question.expects = save(visit, schema, "the schema of an interrupt")
    if deadline is not None:
        question.deadline = time() + _seconds(deadline)
        try:
            _as_expected(default := as_answer(default, schema), expects)
        except ValueError as error:
            raise UsageError(f"the default of an interrupt is not what it expects: {error}") from None
        question.default = save(visit, default, "the default of an interrupt")
    elif default is not None:
        raise UsageError("the default of an interrupt applies only after a deadline; pass deadline= too")
    classes.show()
    journal.ask(question)
    visit.paused = True
    raise PauseSignal


def as_answer(answer: Any, schema: dict[str, Any] | None) -> Any:
    """What to store for an answer, or `ValueError`. With a schema it is JSON data: the class may not be at hand."""
    if schema is None:
        return answer
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from pydantic_core import to_jsonable_python
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    data = to_jsonable_python(answer)
    # With an empty registry, a `$ref` to elsewhere is never fetched.
    checks = Draft202012Validator(schema, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        fault = best_match(checks.iter_errors(data))
    except Unresolvable as error:
        raise ValueError(f"its schema refers to {error.ref!r}, which is no part of it") from None
    if fault:
        raise ValueError(_explained(fault))
    return data


def _explained(fault: Any) -> str:
    """jsonschema's own sentence for a union does not say what its members are."""
    message, members = fault.message[:200], fault.context
    if members and all(each.validator == "type" and not each.path for each in members):
        types = dict.fromkeys(repr(each.validator_value) for each in members)
        message = f"{fault.instance!r:.100} is not of type {' or '.join(types)}"
    return f"at {fault.json_path}, {message}" if fault.absolute_path else message


def _as_expected(data: Any, expects: Any) -> Any:
    if expects is None or isinstance(expects, dict):
        return data
    return _adapter(expects)[0].validate_python(data, strict=False)  # the schema was strict, and this is JSON data


def _schema(expects: Any) -> Any:
    if not isinstance(expects, dict):
        return None if expects is None else _adapter(expects)[1]
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema := json.loads(json.dumps(expects)))
    except (SchemaError, TypeError, ValueError) as error:
        fault = getattr(error, "message", error)
        raise UsageError(f"expects= takes a type or a JSON schema, and this dict is neither: {fault}") from None
    return schema


def _seconds(deadline: Any) -> float:
    seconds = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
    if not isinstance(seconds, int | float) or not 0 <= seconds <= _LONGEST_WAIT:
        raise UsageError(f"a deadline is a timedelta or a number of seconds, from 0 to 100 years, not {deadline!r}")
    return seconds


@lru_cache(maxsize=256)
def _adapter(expects: Any) -> tuple[Any, dict[str, Any]]:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        adapter = TypeAdapter(expects)
        return adapter, adapter.json_schema()
    except PydanticUserError as error:
        raise UsageError(f"expects={expects!r} has no JSON schema: {error.message}") from None
