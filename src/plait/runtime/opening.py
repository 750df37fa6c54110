"""Opening the journal of a new or a saved run. All is checked before the claim, so a refusal changes nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from plait.annotations import FieldError, checker, field_type, show_type, updated
from plait.errors import CodecError, Path, ResumeError, RunBusyError, RunExistsError, show_path, suggest
from plait.graph.definition import START
from plait.graph.plan import Plan
from plait.journal import records
from plait.journal.codec import Classes, Ref, Values
from plait.journal.journal import Journal
from plait.journal.ledger import Ledger
from plait.journal.records import FORMAT, Address, Record, Renamed, Resumed, Started, StateSaved, path_of, prefixes
from plait.journal.shape import Comparison, Shape, shape_of
from plait.journal.store import RunInfo
from plait.runtime.questions import as_answer
from plait.runtime.recording import declared_types, output_record
from plait.runtime.resume import Migration, Resume
from plait.runtime.visit import Visit
from plait.schedule import SOURCE

if TYPE_CHECKING:
    from plait.runtime.call import Call

INPUT: Address = (("node", START, 0),)
_REMEMBERED = 64


class _Ending(NamedTuple):
    """How a conversation stood after one of its runs, which spares the next from reading its whole history."""

    run_id: str
    version: int
    values: Values
    state: Ref | None


_endings: WeakKeyDictionary[Plan, dict[tuple[int, str], _Ending]] = WeakKeyDictionary()
_known: WeakKeyDictionary[Plan, tuple[Shape, Classes]] = WeakKeyDictionary()


def classes_of(plan: Plan, migrations: Sequence[Migration] = ()) -> Classes:
    if not migrations:
        return _about(plan)[1]
    upgrades = {cls: upgrade for migration in migrations for cls, upgrade in migration.fields.items()}
    renamed = {name: cls for migration in migrations for name, cls in migration.classes.items()}
    return Classes(declared_types(plan), upgrades=upgrades, renamed=renamed)


def _about(plan: Plan) -> tuple[Shape, Classes]:
    if plan not in _known:
        _known[plan] = shape_of(plan), Classes(declared_types(plan))
    return _known[plan]


async def begin(call: Call, book: Ledger) -> Journal:
    visit, plan, conversation = call.visit, call.plan, call.settings.get("conversation")
    scope, run = visit.scope, visit.scope.run
    classes = scope.classes = classes_of(plan, call.bound.get("migrations", ()))
    last = None if conversation is None else next(iter(await book.runs(conversation=conversation, limit=1)), None)
    values, state = (Values(), None) if last is None else await _carried_over(call, book, last)
    journal = run.journal = Journal(values)
    journal.add(Started(FORMAT, time(), os.urandom(8).hex(), journal.save(_about(plan)[0], classes)))
    if state is not None:
        journal.add(StateSaved((), state))
    if not call.is_stream:
        start = Visit(scope, plan.nodes[SOURCE], visit)
        start._address = INPUT
        journal.add(output_record(start, call.given, classes))
    rows, new = journal.take()
    journal.conversation = conversation
    journal.lease = await book.begin(
        run.id, graph=plan.name, conversation=conversation, follows=last, records=rows, values=new
    )
    return journal


async def _carried_over(call: Call, book: Ledger, last: RunInfo) -> tuple[Values, Ref | None]:
    if last.run_id == call.visit.scope.run.id:
        raise RunExistsError(f"the run id {last.run_id!r} is in use; choose another, or go on with Resume")
    if last.owned or last.status in ("paused", "queued"):
        how = "being driven" if last.owned else last.status
        error = RunBusyError(f"run {last.run_id!r} of the conversation {last.conversation!r} is {how}; finish it first")
        error.run_id = last.run_id
        raise error
    ending = _endings.get(call.plan, {}).pop((id(call.bound["store"]), last.conversation or ""), None)
    if ending is not None and (ending.run_id, ending.version) == (last.run_id, last.version):
        return ending.values, ending.state
    saved = await book.read(last.run_id)
    journal = Journal(Values(saved.values), records.decode(saved.records, last.run_id))
    if (state := journal.states.get(())) is not None and call.plan.state is not None:
        _check_state(call.plan, _load(journal, state, call.visit.scope.classes, last.run_id), last.run_id)
    return journal.values, state


def remember(call: Call, journal: Journal) -> None:
    if journal.conversation is not None:
        endings, lease = _endings.setdefault(call.plan, {}), journal.lease
        key = id(call.bound["store"]), journal.conversation
        endings.pop(key, None)
        endings[key] = _Ending(lease.run_id, lease.version, journal.values, journal.states.get(()))
        if len(endings) > _REMEMBERED:
            endings.pop(next(iter(endings)), None)


async def reopen(call: Call, book: Ledger) -> Journal:
    """Claim a saved run, unless it has finished."""
    resume: Resume = call.given
    plan, scope, migrations = call.plan, call.visit.scope, call.bound.get("migrations", ())
    classes = scope.classes = classes_of(plan, migrations)
    info, rows, value_rows = await book.read(resume.run_id)
    if info.owned:
        raise RunBusyError(f"run {info.run_id!r} is being driven by another caller")
    past, values = records.decode(rows, info.run_id), Values(value_rows)
    journal = scope.run.journal = Journal(values, past)
    if () in journal.outputs:
        _answers(journal, resume, classes)
        if resume.states:
            raise ResumeError(f"run {info.run_id!r} has finished, so its state cannot be edited")
        return journal
    if INPUT not in journal.outputs:
        raise ResumeError(f"run {info.run_id!r} stopped before its input stream had ended; start a new run")
    if info.conversation is not None:
        (newest,) = await book.runs(conversation=info.conversation, limit=1)
        if newest.run_id != info.run_id:
            raise ResumeError(f"the conversation has gone on from run {info.run_id!r}, with run {newest.run_id!r}")
    shape = journal.save(_about(plan)[0], classes)
    if shape != journal.shape:
        journal = scope.run.journal = _migrated(journal, past, plan, migrations, info.run_id)
    _check_values(journal, plan, classes, info.run_id)
    answers = _answers(journal, resume, classes)
    edits = [saved for path, edit in resume.states.items() for saved in _edited(journal, plan, path, edit, classes)]
    journal.add(*edits, Resumed(time(), shape, answers, bool(edits)))
    rows, new = journal.take()
    journal.conversation = info.conversation
    journal.lease = await book.claim(info, records=rows, values=new)
    return journal


def _migrated(
    journal: Journal, past: list[Record], plan: Plan, migrations: Sequence[Migration], run_id: str
) -> Journal:
    """The journal as it reads in a graph of another shape, if no change to the graph affects it."""
    old = journal.load(journal.shape, Classes())
    names: dict[Path, str] = {}
    for migration in migrations:
        for was, now in ((_as_path(was), now) for was, now in migration.nodes.items()):
            was = next((first for first, since in names.items() if (*first[:-1], since) == was), was)
            if _has_node(old, was):
                names[was] = now
    if names:
        change = Renamed(tuple(names.items()))
        journal = Journal(journal.values, records.renamed(past, change))
        journal.add(change)
    begun = [*journal.outputs, *journal.states, *journal.state_calls, *(q.address for q in journal.questions())]
    entered = {path_of(prefix) for address in set(begun) for prefix in prefixes(_own_part(address))}
    finished = {path_of(address) for address in journal.outputs if _own_part(address) == address}
    finished |= {(*path, START) for path in entered}
    accepted = {_as_path(node) for migration in migrations for node in migration.accept}
    changes = Comparison(entered, finished, names).changes(old, _about(plan)[0])
    has_new_names = any(migration.classes for migration in migrations)
    found = [text for path, text in changes if path not in accepted and not (has_new_names and " gave " in text)]
    if found:
        remedy = "resume it with the graph that saved it, or pass migrations=[Migration(...)] to compile() or bind()"
        raise ResumeError(
            f"the graph has changed in a way that affects run {run_id!r}: {'; '.join(found)}. To go on, {remedy}"
        )
    return journal


def _as_path(node: str | Path) -> Path:
    return (node,) if isinstance(node, str) else node


def _has_node(shape: Shape | None, path: Path) -> bool:
    for name in path:
        if not shape or name not in shape["nodes"]:
            return False
        shape = shape["nodes"][name][1]
    return True


def _own_part(address: Address) -> Address:
    """The part of an address that lies in the graph itself, and not in something that a node has called."""
    return address[: next((i for i, (kind, _, _) in enumerate(address) if kind not in ("node", "branch")), None)]


def _check_values(journal: Journal, plan: Plan, classes: Classes, run_id: str) -> None:
    own: Iterable[Ref | None] = [
        *(record.value for address, record in journal.outputs.items() if _own_part(address) == address),
        *(ref for address, ref in journal.states.items() if _own_part(address) == address),
    ]
    try:
        journal.values.check([ref for ref in own if ref is not None], classes)
    except CodecError as error:
        raise _unfit(run_id, error) from error
    if () in journal.states and plan.state is not None:
        _check_state(plan, journal.load(journal.states[()], classes), run_id)


def _load(journal: Journal, ref: Ref, classes: Classes, run_id: str) -> Any:
    try:
        return journal.load(ref, classes)
    except CodecError as error:
        raise _unfit(run_id, error) from error


def _unfit(run_id: str, error: CodecError) -> ResumeError:
    return ResumeError(f"a value of run {run_id!r} no longer fits the graph: {error}")


def _check_state(plan: Plan, state: Any, run_id: str) -> None:
    if (check := checker(plan.state_type)) and (actual := check(state)):
        raise ResumeError(f"the state of run {run_id!r} is {actual}, and this graph's is {show_type(plan.state_type)}")


def _answers(journal: Journal, resume: Resume, classes: Classes) -> dict[str, Ref]:
    open_ = {} if () in journal.outputs else {question.id: question for question in journal.questions()}
    for unknown in resume.answers.keys() - open_.keys():
        pending = ", ".join(open_) or "none"
        raise ResumeError(f"run {resume.run_id!r} has no open interrupt {unknown!r}; those that are open: {pending}")
    try:
        return {key: journal.save(as_answer(open_[key], answer), classes) for key, answer in resume.answers.items()}
    except CodecError as error:
        raise ResumeError(f"an answer cannot be stored: {error}") from error


def _edited(journal: Journal, plan: Plan, path: Path, edit: Any, classes: Classes) -> list[StateSaved]:
    """The edited states of the unfinished graphs at a path."""
    live = [address for address in journal.states if journal.outputs.keys().isdisjoint(prefixes(address))]
    path = _as_path(path)
    if not (chosen := [address for address in live if path_of(address) == path]):
        known = suggest("/".join(path), ["/".join(path_of(address)) for address in live])
        raise ResumeError(f"{show_path(path)} has no state to edit: {known}", path=path)
    graph: Plan | None = plan
    for name in path:
        graph = graph.named[name].graph if graph and name in graph.named else None
    try:
        states = [_apply(edit, journal.load(journal.states[address], classes), graph) for address in chosen]
        return [
            StateSaved(address, journal.save(state, classes)) for address, state in zip(chosen, states, strict=True)
        ]
    except (FieldError, CodecError) as error:
        fault = f"{error.message}: {error.remedy}" if isinstance(error, FieldError) else error
        raise ResumeError(f"in the edit of the state of {show_path(path)}, {fault}", path=path) from None


def _apply(edit: Any, state: Any, graph: Plan | None) -> Any:
    if not isinstance(edit, Mapping):
        result = edit(state) if callable(edit) else edit
        if not callable(edit) and not isinstance(edit, type(state)):
            raise FieldError(f"{type(edit).__name__} is no edit", "pass a dict of fields, or a function")
        return result if isinstance(result, type(state)) else state
    for name, value in edit.items():
        expected = field_type(graph.state_type if graph and isinstance(state, dict) else type(state), (name,))
        if (check := checker(expected)) and (actual := check(value)):
            raise FieldError(f"{name!r} is {show_type(expected)}, not {actual}", "pass a value of that type")
    return updated(state, edit)
