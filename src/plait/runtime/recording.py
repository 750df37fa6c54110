"""Recording what a run does, and replaying it.

A resumed run starts from START like any other. Each visit has an address, and one whose output is on record is settled
with that record in place of being run. The channels so come back to where they were, and a value is loaded only when a
node that does run needs it.
"""

import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack, suppress
from functools import lru_cache
from time import time
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from plait.annotations import has_type_vars
from plait.errors import CodecError, InterruptKind, ResumeError, UsageError, show_path
from plait.graph.definition import END
from plait.graph.forms import Form
from plait.graph.plan import Plan
from plait.journal.codec import Classes, require_storable
from plait.journal.journal import Journal
from plait.journal.records import INPUT, Noted, Output, Routed, Segment, StateCalled, StateSaved, prefixes
from plait.journal.shape import annotations_of
from plait.runtime.privacy import is_veiled
from plait.runtime.questions import journal_of, pause_at, save
from plait.runtime.routing import route, route_at_once
from plait.runtime.state import State, at_once, find_state
from plait.runtime.visit import PauseSignal, Visit
from plait.schedule import SINK, SOURCE
from plait.streams.feed import Feed, Flow

if TYPE_CHECKING:
    from plait.runtime.frame import Frame
    from plait.runtime.scope import Run

_annotations: WeakKeyDictionary[Plan, tuple[object, ...]] = WeakKeyDictionary()


def declared_types(plan: Plan) -> tuple[object, ...]:
    if plan not in _annotations:
        _annotations[plan] = tuple({id(each): each for each in annotations_of(plan)}.values())
    return _annotations[plan]


class Recorder:
    """One frame's part of the journal."""

    def __init__(self, frame: Frame, journal: Journal) -> None:
        self.frame, self.journal = frame, journal
        self.base = frame.visit.address
        self.visits: dict[int, int] = {}
        self.undecided: list[Feed[None]] = []
        """Choices that have taken effect and are not yet on record."""
        self.has_replayed = False
        self.is_live = False
        caller = frame.visit.parent
        self.is_in_item = frame.plan.bare and bool(caller and caller.parent and caller.parent.only_maps)
        """Whether it is a component that such an item calls, and so is committed with that item."""
        if frame.visit.is_top:
            record_notes(frame.scope.run, journal)

    def open_state(self, make: Callable[[], Any]) -> State:
        scope, ref = self.frame.scope, self.journal.states.get(self.base)
        state = State(make() if ref is None else self.journal.load(ref, scope.classes), scope, self.base)
        record_state(state, self.frame.visit)  # a loaded one may differ too, if its class has changed
        return state

    def admit(self, visit: Visit) -> bool:
        """Give a ready node its address. False if it need not run, being on record or waiting for an answer."""
        node, journal, frame = visit.node, self.journal, self.frame
        nth = self.visits[node.index] = self.visits.get(node.index, -1) + 1
        address = visit._address = (*self.base, ("node", node.name, nth))
        record = None if journal.has_input and address == INPUT else journal.outputs.get(address)
        if record is None and node.index != SOURCE:
            frame.parked |= address in journal.waiting
            return address not in journal.waiting
        branch = (*self.base, ("branch", node.name, nth))
        self.has_replayed |= node.index != SOURCE
        if branch in journal.waiting:
            frame.parked = True
        elif record is None:
            return True
        elif not node.branches:
            frame.settle(visit, record, ())
        elif branch in journal.routes:
            frame.settle(visit, record, self._indexes(journal.routes[branch]))
        else:
            frame.route(visit, restored(record, visit))
        return False

    def reset_steps(self) -> None:
        """Once the replay has caught up, the call has all of its `max_steps` before it."""
        if self.has_replayed and not self.is_live:
            channels = self.frame.channels
            self.frame.limit += channels.steps - channels.in_step
        self.is_live = True

    def first_of(self, batch: list[Visit]) -> list[Visit]:
        """Nested graphs that were paused at a mark go on before the nodes that waited for them start."""
        if not self.journal.going or len(batch) == 1:
            return batch
        marks = [question.address for question in self.journal.going if question.kind in ("before", "after")]
        inside = {prefix for address in marks for prefix in prefixes(address[:-1])}
        if first := [visit for visit in batch if visit.address in inside]:
            self.frame.deferred = [*self.frame.deferred, *(visit for visit in batch if visit.address not in inside)]
        return first or batch

    def load(self, visit: Visit) -> None:
        if self.journal.outputs and any(type(output) is Output for _, output in visit.arrivals):
            plan = self.frame.plan
            visit.arrivals = [
                (link, restored(output, visit, plan.nodes[plan.topology.links[link].source].output_type))
                if type(output) is Output
                else (link, output)
                for link, output in visit.arrivals
            ]

    def launch(self, visit: Visit) -> None:
        self.journal.enter(visit.address)
        edges = self.frame.plan.edges
        visit.began = time()
        visit.senders = tuple({edges[link].source: None for link, _ in visit.arrivals if edges[link].data})
        visit.after = [*self.frame.visit.after, *visit.sources, *self.undecided]

    def finished(self, visit: Visit, output: Any) -> None:
        """Queue a node's output, together with what its hooks did to the state, and what it edited in place."""
        node, journal, scope = visit.node, self.journal, visit.scope
        record = output_record(visit, output, scope.classes)
        if not (node.pre or node.post or journal.lent):
            journal.add(record)
            return
        hooked = [find_state(visit, hook.state_type) for hook in (node.pre, node.post) if hook]
        with ExitStack() as locks:
            states = [state for state in scope.states if state in hooked or state.address in journal.lent]
            for state in states:
                locks.enter_context(state.lock)
            journal.add(record, *(saved for state in states for saved in snapshot(state, visit)))

    async def choose(self, visit: Visit, router: Visit, output: Any) -> None:
        journal, frame = self.journal, self.frame
        _, name, nth = visit.address[-1]
        router._address = (*self.base, ("branch", name, nth))
        if (known := journal.routes.get(router.address)) is not None:  # of a START whose input is not recorded
            frame.settle(visit, output, self._indexes(known))
            return
        journal.enter(router.address)
        if not visit.node.chooses_at_once:  # one that does is recorded in the same commit as the output
            await journal.flush()
        elif not (type(output) is Flow or frame.visit.after or visit.node.branches[0].condition.wants_context):
            if not isinstance(chosen := route_at_once(frame.scope, visit.node, frame.visit, output), list):
                chosen = await chosen
            await self._record_route(router, chosen)
            frame.settle(visit, output, chosen)
            return
        chosen = await route(router, output)
        unrecorded = [*frame.visit.after, *([output.feed] if type(output) is Flow else [])]
        early = None if all(feed.ended for feed in unrecorded) else Feed[None]()
        try:
            if early is not None:
                self.undecided.append(early)
                frame.settle(visit, output, chosen)
                frame.dispatch()
            for feed in unrecorded:
                await feed.finished()
            await self._record_route(router, chosen)
        except BaseException as error:
            if early is not None:
                early.end(error)
            raise
        if early is None:
            frame.settle(visit, output, chosen)
        else:
            self.undecided.remove(early)
            early.end()

    def _record_route(self, router: Visit, chosen: list[int]) -> Awaitable[None]:
        nodes = self.frame.plan.nodes
        self.journal.add(Routed(router.address, tuple([nodes[index].name for index in chosen])))
        return self.journal.flush()

    def stop(self, visit: Visit, kind: InterruptKind) -> bool:
        """Pause at a mark, unless a resume has gone past it."""
        if kind != "external" and (visit.address, kind) in self.journal.passed:
            return False
        pause_at(visit, kind)
        return True

    def _indexes(self, names: Collection[str]) -> list[int]:
        named = self.frame.plan.named
        for gone in (name for name in names if name not in named and name != END):
            raise self.frame.scope.error(ResumeError, f"a branch chose {gone!r}, and the graph no longer has that node")
        return [SINK if name == END else named[name].index for name in names]


def output_record(visit: Visit, output: Any, classes: Classes) -> Output:
    is_stream = type(output) is Flow
    ref = save(visit, output.chunks() if is_stream else output, "the output", classes)
    now = time()
    micros = int((now - visit.began) * 1e6) if visit.began else 0
    return Output(visit.address, ref, now, micros, visit.senders, is_stream, visit.private_output or is_veiled(visit))


def restored(record: Output, visit: Visit, of: Any = None, classes: Classes | None = None) -> Any:
    """A recorded output, as the value or the flow that it was."""
    journal = journal_of(visit)
    if record.value is None:
        raise visit.scope.error(CodecError, f"{show_path(visit.path)} needs a value that has been pruned", visit.path)
    value = journal.load(record.value, classes or visit.scope.classes)
    return Flow.of(value, of or visit.node.output_type) if record.streamed else value


def snapshot(state: State, visit: Visit) -> list[StateSaved]:
    """The record of the state, if it has changed."""
    journal = journal_of(visit)
    with state.lock:
        ref = save(visit, state.value, "the state", state.scope.classes)
    return [] if journal.states.get(state.address) == ref else [StateSaved(state.address, ref)]


def record_notes(run: Run, journal: Journal) -> None:
    if run.listeners and run.notes != journal.notes:
        journal.add(Noted(dict(run.notes)))


def record_state(state: State, visit: Visit) -> None:
    with state.lock:
        journal_of(visit).add(*snapshot(state, visit))


def call_state(state: State, fn: Callable[[Any], Any], visit: Visit, site: str | None) -> Any:
    """Make a call and record it, unless it is on record. The caller holds the state's lock."""
    journal = journal_of(visit)
    address = (*visit.address, visit.count("state", site or _site(fn)))
    if (known := journal.state_calls.get(address)) is not None:
        return journal.load(known.result, visit.scope.classes)
    try:
        result = at_once(fn(state.value))
        ref = save(visit, result, "the result of a state call")
        changes = snapshot(state, visit)
    except BaseException:
        _undo(state, visit)
        raise
    journal.add(StateCalled(address, ref, bool(changes)), *changes)
    if site is None and not isinstance(result, str | int | float | bytes | None):
        journal.lent.add(state.address)
    return result


def _undo(state: State, visit: Visit) -> None:
    """A call that raised will be made again, so the half of its change must not get into a later record."""
    with suppress(CodecError):
        if not snapshot(state, visit):
            return
    journal = journal_of(visit)
    state.value = journal.load(journal.states[state.address], state.scope.classes)


def _site(fn: Callable[[Any], Any]) -> str:
    """A call site is known by the names that its function mentions, which edits elsewhere in the node do not change."""
    if (code := getattr(fn, "__code__", None)) is None:
        return getattr(fn, "__name__", "")
    site = _wording(code)
    frame: FrameType | None = sys._getframe(4)  # past call_state, State.call and Context.state
    for _ in range(3):
        if frame is None:
            break
        if (rank := _ranks(frame.f_code).get(code)) is not None:
            return f"{site} {rank}" if rank else site
        frame = frame.f_back
    return site


@lru_cache(maxsize=1024)
def _wording(code: CodeType) -> str:
    """Inner code counts too, so it makes no difference which parts a version of Python compiles apart."""
    parts = [code]
    for part in parts:
        parts += [inner for inner in part.co_consts if isinstance(inner, CodeType)]
    return " ".join([code.co_name, *sorted({name for part in parts for name in part.co_names})])


@lru_cache(maxsize=1024)
def _ranks(outer: CodeType) -> dict[CodeType, int]:
    """For each function that is written inside another, how many before it there mention the same names."""
    seen: Counter[str] = Counter()
    ranks = {}
    for code in outer.co_consts:
        if isinstance(code, CodeType):
            ranks[code] = seen[_wording(code)]
            seen[_wording(code)] += 1
    return ranks


def call_segment(visit: Visit, kind: str, name: str, value: Any) -> Segment:
    """Work is known by its input where that can be read, so that it is found again in another order."""
    try:
        digest = journal_of(visit).fingerprint(value)
    except CodecError:
        digest = ""
    return visit.count(kind, f"{name}:{digest}")


def classes_for(visit: Visit, form: Form, fn: Any) -> Classes:
    """The classes for the result of a `once` call or an item. One that cannot be stored is refused before the call."""
    if hasattr(runnable := getattr(fn, "__self__", None), "_plan"):
        return visit.scope.classes.extended(declared_types(runnable._plan()))  # type: ignore[union-attr]
    if not has_type_vars(form.output_type):
        try:
            require_storable(form.output_type)
        except CodecError as error:
            raise visit.scope.error(CodecError, f"in {show_path(visit.path)}, {error}", visit.path) from None
    return visit.scope.classes.extended((form.output_type,))


async def perform_once(piece: Visit, classes: Classes, perform: Callable[[], Awaitable[Any]]) -> Any:
    """Do a piece of work and record its result, unless it is on record."""
    journal = journal_of(piece)
    if not isinstance(name := piece.address[-1][1], str) or name != name.encode(errors="replace").decode():
        raise UsageError(f"the name of a `once` call must be a str with no lone surrogate, not {name!r}")
    if (record := journal.outputs.get(piece.address)) is not None:
        await journal.flush()  # an earlier attempt may have ended before its record was durable
        return restored(record, piece, classes=classes)
    if not journal.enter(piece.address):
        piece.paused = True
        raise PauseSignal
    piece.began = time()
    result = await perform()
    journal.add(output_record(piece, result, classes))
    if piece.parent is not None and piece.parent.only_maps:
        journal.flush_soon()
    else:
        await journal.flush()
    return result
