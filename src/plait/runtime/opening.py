"""Opening the journal of a new or a saved run. All is checked before the claim, so a refusal changes nothing."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import iscoroutinefunction
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from plait.annotations import FieldError, checker, field_type, show_type, updated
from plait.errors import CodecError, Path, ResumeError, RunExistsError, show_path, suggest
from plait.graph.plan import Plan
from plait.journal import records
from plait.journal.codec import Classes, Ref, Values
from plait.journal.journal import Journal
from plait.journal.ledger import CHANGED, DRIVEN, Ledger, Saved, busy
from plait.journal.records import (
    FORMAT,
    INPUT,
    Address,
    Called,
    Record,
    Renamed,
    Started,
    StateSaved,
    is_declared,
    path_of,
    prefixes,
)
from plait.journal.shape import Comparison, Leeway, Shape, shape_of
from plait.journal.store import RunInfo
from plait.runtime.questions import as_answer, journal_of
from plait.runtime.recording import declared_types, output_record
from plait.runtime.resume import Migration, Resume
from plait.runtime.visit import Visit
from plait.schedule import SOURCE

if TYPE_CHECKING:
    from plait.runtime.call import Call


_REMEMBERED = 64
_FEW_ROWS = 200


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


async def digest[T](saved: Saved, work: Callable[[list[Record], Values], T]) -> T:
    """Work on a run's records and values: in a thread, if there are so many that they would hold up the event loop."""

    def run() -> T:
        return work(records.decode(saved.records, saved.info.run_id), Values(saved.values))

    is_small = len(saved.values) + sum(map(len, saved.records)) // 64 < _FEW_ROWS
    return run() if is_small else await asyncio.to_thread(run)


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
        journal.has_input = True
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
        raise busy(last, DRIVEN if last.owned else f"is {last.status}; finish or cancel it first")
    ending = _endings.get(call.plan, {}).pop((id(call.bound["store"]), last.conversation or ""), None)
    if ending is not None and (ending.run_id, ending.version) == (last.run_id, last.version):
        return ending.values, ending.state

    def read(past: list[Record], values: Values) -> tuple[Values, Ref | None]:
        journal = Journal(values, past)
        with _fitting(last.run_id):
            _check_state(journal, (), call.plan, call.visit.scope.classes)
        return values, journal.states.get(())

    return await digest(await book.read(last.run_id), read)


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
    saved = await book.read(resume.run_id)
    if (info := saved.info).owned:
        raise busy(info, DRIVEN)
    if resume.version not in (None, info.version):
        raise busy(info, CHANGED)

    def read(past: list[Record], values: Values) -> Journal:
        journal = Journal(values, past)
        if () not in journal.outputs:
            if INPUT not in journal.outputs:
                raise ResumeError(f"run {info.run_id!r} stopped before its input stream had ended; start a new run")
            journal = _migrated(journal, past, plan, migrations, info.run_id)
        with _fitting(info.run_id):
            _check_values(journal, plan, classes)
        return journal

    journal = scope.run.journal = await digest(saved, read)
    answers = _answers(journal, resume, classes)
    if () in journal.outputs:
        if resume.states:
            raise ResumeError(f"run {info.run_id!r} has finished, so its state cannot be edited")
        return journal
    if info.conversation is not None:
        for newest in await book.runs(conversation=info.conversation, limit=1):
            if newest.run_id != info.run_id:
                raise ResumeError(f"the conversation has gone on from run {info.run_id!r}, with run {newest.run_id!r}")
    edits = [each for path, edit in resume.states.items() for each in _edited(journal, plan, path, edit, classes)]
    journal.resume(answers, journal.save(_about(plan)[0], classes), edits)
    rows, new = journal.take()
    journal.conversation = info.conversation
    journal.lease = await book.claim(info, records=rows, values=new)
    return journal


def _migrated(
    journal: Journal, past: list[Record], plan: Plan, migrations: Sequence[Migration], run_id: str
) -> Journal:
    """The journal as it reads in today's graph, if no change to the graph affects it."""
    old, new = journal.load(journal.shapes[()], Classes()), _about(plan)[0]
    names: dict[Path, str] = {}
    for migration in migrations if old != new else ():
        for was, now in ((_as_path(was), now) for was, now in migration.nodes.items()):
            was = next((first for first, since in names.items() if (*first[:-1], since) == was), was)
            if _has_node(old, was):
                names[was] = now
    if names:
        change = Renamed(tuple(names.items()))
        journal = Journal(journal.values, records.renamed(past, change))
        journal.add(change)
    journal.leeway = Leeway(
        names,
        {_as_path(node) for each in migrations for node in each.accept},
        {name.rpartition(".")[2]: cls.__name__ for each in migrations for name, cls in each.classes.items()},
    )
    if old != new and (faults := _comparison(journal, ()).faults(old, new)):
        raise ResumeError(f"the graph has changed in a way that affects run {run_id!r}: {faults}")
    return journal


def enter_called(visit: Visit, plan: Plan) -> None:
    """Record the shape of a graph that a node calls. What it did on an earlier entry must still fit it."""
    journal, new = journal_of(visit), _about(plan)[0]
    shape, known = journal.save(new, visit.scope.classes), journal.shapes.get(visit.address)
    if known is not None and known != shape:
        old = journal.load(known, visit.scope.classes)
        if faults := _comparison(journal, visit.address).faults(old, new):
            raise visit.scope.error(ResumeError, f"the graph that {show_path(visit.path)} calls has changed: {faults}")
    if known != shape:
        journal.add(Called(visit.address, shape))


def _comparison(journal: Journal, base: Address) -> Comparison:
    asked = [question.address for question in (*journal.questions(), *journal.going)]
    begun = [*journal.outputs, *journal.states, *journal.state_calls, *asked]
    return Comparison(base, begun, journal.outputs, journal.leeway)


def _as_path(node: str | Path) -> Path:
    return (node,) if isinstance(node, str) else node


def _has_node(shape: Shape | None, path: Path) -> bool:
    for name in path:
        if not shape or name not in shape["nodes"]:
            return False
        shape = shape["nodes"][name][1]
    return True


def _graph_at(plan: Plan, path: Path) -> Plan | None:
    graph: Plan | None = plan
    for name in path:
        graph = graph.named[name].graph if graph and name in graph.named else None
    return graph


def _is_live(journal: Journal, address: Address) -> bool:
    return journal.outputs.keys().isdisjoint(prefixes(address))


@contextmanager
def _fitting(run_id: str) -> Iterator[None]:
    try:
        yield
    except CodecError as error:
        raise ResumeError(f"a value of run {run_id!r} no longer fits the graph: {error}") from error


def _check_values(journal: Journal, plan: Plan, classes: Classes) -> None:
    """Whether the values load, of those whose classes are known before a node has called anything."""
    if (finished := journal.outputs.get(())) is not None:
        journal.values.check([finished.value] if finished.value else [], classes)
        return
    calls = ((address[:-1], call.result) for address, call in journal.state_calls.items())
    held = [*journal.saved.items(), *calls]
    refs = [
        *(record.value for address, record in journal.outputs.items() if is_declared(address)),
        *(ref for address, ref in held if is_declared(address) and _is_live(journal, address)),
    ]
    journal.values.check(filter(None, refs), classes)
    for address in journal.states:
        if is_declared(address) and _is_live(journal, address):
            _check_state(journal, address, _graph_at(plan, path_of(address)), classes)


def _check_state(journal: Journal, address: Address, graph: Plan | None, classes: Classes) -> None:
    if graph is None or graph.state is None or address not in journal.states:
        return
    state = journal.load(journal.states[address], classes)
    if (check := checker(graph.state_type)) and (actual := check(state)):
        raise CodecError(f"the state of {show_path(path_of(address))} is {actual}, not {show_type(graph.state_type)}")


def _answers(journal: Journal, resume: Resume, classes: Classes) -> dict[str, Ref]:
    """The answers that were given, and the defaults of the other questions whose deadline has passed."""
    open_, now = {question.id: question for question in journal.questions()}, time()
    answers = {q.id: q.default for q in open_.values() if q.default and q.deadline is not None and q.deadline <= now}
    for key, answer in resume.answers.items():
        if (question := open_.get(key)) is None:
            pending = ", ".join(open_) or "none"
            raise ResumeError(f"run {resume.run_id!r} has no open interrupt {key!r}; those that are open: {pending}")
        try:
            answers[key] = journal.save(as_answer(answer, journal.shown(question.expects, classes)), classes)
        except (ValueError, RecursionError, CodecError) as error:
            message = f"the answer to {key} is not what {show_path(question.path)} expects: {error}"
            raise ResumeError(message, path=question.path) from None
    return answers


def _edited(journal: Journal, plan: Plan, path: Path, edit: Any, classes: Classes) -> list[StateSaved]:
    """The edited states of the unfinished graphs at a path."""
    live = [address for address in journal.states if _is_live(journal, address)]
    path = _as_path(path)
    if not (chosen := [address for address in live if path_of(address) == path]):
        known = suggest("/".join(path), ["/".join(path_of(address)) for address in live])
        raise ResumeError(f"{show_path(path)} has no state to edit: {known}", path=path)
    graph = _graph_at(plan, path)
    try:
        states = [_apply(edit, journal.load(journal.states[address], classes), graph) for address in chosen]
        return [
            StateSaved(address, journal.save(state, classes)) for address, state in zip(chosen, states, strict=True)
        ]
    except (FieldError, CodecError) as error:
        fault = f"{error.message}: {error.remedy}" if isinstance(error, FieldError) else error
        raise ResumeError(f"in the edit of the state of {show_path(path)}, {fault}", path=path) from error.__cause__


def _apply(edit: Any, state: Any, graph: Plan | None) -> Any:
    if callable(edit) and not iscoroutinefunction(edit):
        try:
            result = edit(state)
        except Exception as error:
            raise FieldError(f"the function raised {error!r}", "correct it") from error
        return result if isinstance(result, type(state)) else state
    if not isinstance(edit, Mapping):
        if not isinstance(edit, type(state)):
            raise FieldError(f"this {type(edit).__name__} is no edit", "pass a dict of fields, or a plain `def`")
        return edit
    for name, value in edit.items():
        expected = field_type(graph.state_type if graph and isinstance(state, dict) else type(state), (name,))
        if (check := checker(expected)) and (actual := check(value)):
            raise FieldError(f"{name!r} is {show_type(expected)}, not {actual}", "pass a value of that type")
    return updated(state, edit)
