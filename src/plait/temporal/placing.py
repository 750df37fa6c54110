"""Handing a node's body or a `map` item to the workers of another queue, and waiting for it.

The work is stored as a run of its own, under an id made from its address and input, so whoever drives the outer run
next finds it again. Its questions are asked as the outer run's, and its answers passed back.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NoReturn

import msgspec

from plait.errors import DispatchError, Paused, RunBusyError, RunExistsError, UnknownRunError, UsageError, show_path
from plait.events import Event
from plait.graph.forms import Form
from plait.graph.plan import Plan
from plait.journal.codec import Classes, Ref
from plait.journal.journal import Journal
from plait.journal.records import Address, Question
from plait.runtime import body, nesting
from plait.runtime.attempts import Attempt
from plait.runtime.call import Settings
from plait.runtime.questions import journal_of, save
from plait.runtime.recording import classes_for
from plait.runtime.resume import Resume
from plait.runtime.runnable import Runnable
from plait.runtime.visit import PauseSignal, Visit
from plait.temporal.catalog import Catalog
from plait.temporal.channel import PLACED, placed_id
from plait.temporal.dispatch import Dispatch, pack_options, relayed
from plait.temporal.following import Fleet
from plait.temporal.packing import pack
from plait.temporal.relaying import Events
from plait.temporal.standing import Order, Site, standing
from plait.temporal.workflow import Job


class Placer:
    """The host of one attempt at a job, whose graph is `app`."""

    is_leaving = False
    """Whether the run is about to change workers. Its placed work then goes on."""
    has_placed = False

    def __init__(
        self, job: Job, app: Runnable[Any, Any], fleet: Fleet, catalog: Catalog, restart: Callable[[], object]
    ) -> None:
        self.job, self.fleet, self.catalog, self.restart = job, fleet, catalog, restart
        self.plan, self.bound = app._plan(), app._bound

    def place(self, visit: Visit, queue: str, form: Form, value: Any) -> Any:
        if self.job.is_placed and queue == self.job.queue:  # to wait for a slot beside its own might be for ever
            return nesting.start(visit, value) if form.style == "graph" else body.start(visit, form, value)
        self.has_placed = True
        work = partial(self._work, visit, queue, form, value)
        if not form.gives_stream:
            return work(None)
        visit.own(chunks := nesting.streamed(work))
        return chunks

    async def _work(self, visit: Visit, queue: str, form: Form, value: Any, outlet: nesting.Outlet | None) -> Any:
        journal, site = journal_of(visit), self._site(visit, form)
        classes = classes_at(visit, form, site)
        given = [chunk async for chunk in value] if form.takes_stream and not site.function else value
        packed = pack(given, classes)
        run_id = placed_id(journal.key(visit.address, journal.fingerprint(given)), site.run_id)
        await journal.lease.write((), ())  # a write is fenced, so an owner that has been replaced places nothing
        piece = _Piece(self, visit, queue, packed, run_id)
        piece.classes, piece.order.site, piece.order.options = classes, site, pack_options(visit.scope, classes)
        try:
            return await piece.run(outlet)
        except Paused:
            _ask(visit, journal_of(piece.visit), classes)

    def _site(self, visit: Visit, form: Form) -> Site:
        forms = {id(each): (i, j) for i, row in enumerate(visit.node.table) for j, each in enumerate(row)}
        function, steps = None, self._steps(visit)
        if id(form) not in forms and (function := self.catalog.name_of(form.fn)) is None:
            name = getattr(form.fn, "__qualname__", repr(form.fn))
            raise UsageError(f"to place a map on a queue, give its function to the workers too, and {name!r} was not")
        if function is None and len(steps) <= visit.scope.depth:
            raise UsageError(
                f"{show_path(visit.path)} is placed on a queue, in a graph that a node calls; give that graph to the"
                " workers too"
            )
        scope, is_redacted = visit.scope, any(isinstance(each, Attempt) and each.veils for each in _ancestry(visit))
        index = forms.get(id(form), (0, 0))
        return Site(scope.run.id, visit.path, steps, function, index, scope.streaming, scope.live, is_redacted)

    def _steps(self, visit: Visit) -> list[tuple[str | None, str]]:
        """The way from the top graph to the visit's node, for as far as another worker can follow it."""
        innermost = [next(visits) for _, visits in groupby(_ancestry(visit), lambda each: each.scope)]
        steps: list[tuple[str | None, str]] = []
        nested: Plan | None = self.plan
        for each in reversed(innermost):
            plan = each.scope.plan
            called = None if plan is nested else self.catalog.name_of(plan)
            if (plan is not nested and called is None) or each.node.name not in plan.named:
                break
            steps.append((called, each.node.name))
            nested = each.node.graph
        return steps


class _Piece(Dispatch):
    def __init__(self, placer: Placer, holder: Visit, queue: str, packed: bytes, run_id: str) -> None:
        fleet = replace(placer.fleet, queue=queue)
        super().__init__(fleet, _as_placed(placer.plan), placer.bound, packed, False, Settings(run_id=run_id))
        self.placer, self.holder, self.run_id, self.graph = placer, holder, run_id, placer.plan.name
        if (watch := holder.scope.watch) is not None and watch.sinks:
            self.order.events = relayed([Event])
            self.relay = Events(watch, holder.origin.number, holder.scope.run.numbers)

    async def start(self) -> str:
        while True:
            with suppress(RunBusyError, RunExistsError):  # a worker or an earlier owner was quicker
                return await self._start()
            await asyncio.sleep(0.05)

    async def _start(self) -> str:
        try:
            stood = await standing(self.book, self.run_id)
        except UnknownRunError:
            return await super().start()
        answers = _answers(self.holder, stood.questions, self.classes)
        self.given, self.resumes = Resume(self.run_id, answers, version=stood.info.version), True
        if stood.stopped and answers is not None:
            return await super().start()
        await self.open()
        unwatched = Order(nonce=stood.nonce, queue=self.fleet.queue, site=self.order.site)
        await self._take_up(stood.order if stood.order and stood.is_awaited else unwatched)
        if not stood.stopped:
            await self.wake()  # whoever stored it may have died before it could
        return self.run_id

    async def wake(self) -> None:
        """The run that waits is safe while the server is away, so it must not fail of that."""
        while True:
            with suppress(DispatchError):
                return await super().wake()
            await asyncio.sleep(1)

    async def neglected(self, reason: str) -> DispatchError:
        await self.withdraw()
        return DispatchError(f"nobody takes the work that is placed on {self.fleet.queue!r}: {reason}")

    async def diverged(self) -> None:
        """What has read the lost chunks starts again, as after a crash, and then finds the whole output stored."""
        self.placer.restart()
        await asyncio.Event().wait()

    async def withdraw(self) -> None:
        if journal_of(self.holder).lease.error is None and not self.placer.is_leaving:
            await super().withdraw()


def classes_at(visit: Visit, form: Form, site: Site) -> Classes:
    if site.function is None:
        return visit.scope.classes
    return classes_for(visit, form, form.fn).extended(each.type for each in form.signature.parameters)


@lru_cache(maxsize=256)
def _as_placed(plan: Plan) -> Plan:
    """Placed work has the shape of its whole graph, but must not be listed among that graph's runs."""
    placed = copy(plan)
    placed.name, placed.expects = PLACED, None
    return placed


def _ancestry(visit: Visit | None) -> Iterator[Visit]:
    while visit is not None:
        yield visit
        visit = visit.parent


def _address(visit: Visit, question: Question) -> Address:
    """A gate is known by its address alone, so each needs its own."""
    return visit.address if question.kind == "dynamic" else (*visit.address, ("gate", question.id, 0))


def _ask(visit: Visit, inner: Journal, classes: Classes) -> NoReturn:
    def moved(ref: Ref | None) -> Ref | None:
        return None if ref is None else save(visit, inner.shown(ref, classes), "an interrupt", classes)

    for question in inner.questions():
        values = {field: moved(getattr(question, field)) for field in ("info", "expects", "default")}
        place = {"address": _address(visit, question), "key": question.id, "saved": None}
        journal_of(visit).ask(msgspec.structs.replace(question, **values, **place))
    visit.paused = True
    raise PauseSignal


def _answers(visit: Visit, questions: list[Question], classes: Classes) -> dict[str, Any] | None:
    """What the outer run has been told in answer. None if that gives placed work no reason to go on."""
    journal = journal_of(visit)
    refs = {question.id: journal.answers.get((visit.address, question.id)) for question in questions}
    answers = {key: journal.load(ref, classes) for key, ref in refs.items() if ref is not None}
    gates = [(_address(visit, each), each.kind) in journal.passed for each in questions if each.kind != "dynamic"]
    return answers if all(gates) and (answers or gates or not questions) else None
