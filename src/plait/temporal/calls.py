"""The calls that a worker makes: of a whole run, or of the placed work at one site in it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from plait.callbacks import Absent
from plait.errors import ResumeError, show_path
from plait.graph.forms import Form
from plait.graph.plan import Plan, PlanNode
from plait.journal.records import INPUT
from plait.runtime import body, nesting
from plait.runtime.attempts import Attempt, Diverted
from plait.runtime.call import Call, Settings
from plait.runtime.opening import classes_of
from plait.runtime.questions import journal_of
from plait.runtime.recording import declared_types, restored
from plait.runtime.resume import Resume
from plait.runtime.runnable import Runnable
from plait.runtime.scope import CURRENT, Host, Scope
from plait.runtime.selectors import Selector
from plait.runtime.visit import Visit
from plait.streams.feed import Feed, Flow
from plait.temporal.catalog import Catalog
from plait.temporal.packing import unpack
from plait.temporal.placing import classes_at
from plait.temporal.standing import Order, Site


class HostedCall(Call):
    host: Host
    signals = ""
    """What was asked of the run's last owner, who died without acting on it."""

    def __init__(self, app: Runnable[Any, Any], resume: Resume, order: Order) -> None:
        super().__init__(app._plan(), app._bound, resume, False, Settings(max_steps=order.max_steps))
        self.order = order
        self.classes = classes_of(self.plan, self.bound.get("migrations", ()))
        """Those that its chunks and events may have."""

    def _open(self, scope: Scope, caller: Visit | None) -> None:
        super()._open(scope, caller)
        scope.run.host = self.host

    async def drive(self) -> Any:
        if self.signals:
            journal_of(self.visit).lease.hear(self.signals)
            await asyncio.sleep(0.01)  # in which a cancel takes effect, before any node is entered
        return await self._perform()

    async def _perform(self) -> Any:
        self._set_options(self.visit.scope)
        if self.order.is_new and self.visit.scope.watch is not None:  # which is shown what the caller gave
            given = journal_of(self.visit).outputs[INPUT]
            self.given = Absent.STREAMED if given.streamed else restored(given, self.visit)
        return await super().drive()

    def _set_options(self, scope: Scope) -> None:
        if self.order.options:
            scope.options = [(Selector(*where), given) for where, given in unpack(self.order.options, self.classes)]


class PlacedCall(HostedCall):
    """Enters the graphs around the site without running them, so that paths, middleware and privacy are the same."""

    def __init__(self, app: Runnable[Any, Any], resume: Resume, order: Order, site: Site, catalog: Catalog) -> None:
        """Raises `ResumeError` if this worker's graphs have no such site."""
        super().__init__(app, resume, order)
        self.site = site
        self.steps: list[tuple[Plan, Mapping[str, Any], PlanNode]] = []
        plan: Plan | None = self.plan
        owner: object = app
        for called, name in site.steps:
            if called is not None:
                plan = (owner := catalog.find(called))._plan()
            if plan is None or name not in plan.named:
                raise ResumeError(f"the worker's graph has no node {show_path(site.path)}")
            self.steps.append((plan, getattr(owner, "_bound", {}), node := plan.named[name]))
            plan, owner = node.graph, node.spec.body
        if site.function is None:
            self.form = self.steps[-1][2].table[site.form[0]][site.form[1]]
        else:
            function = catalog.find(site.function)
            self.form = Form(getattr(function, "invoke", function))

    def _open(self, scope: Scope, caller: Visit | None) -> None:
        scope.run._id = self.site.run_id  # which its nodes, events and errors must see
        super()._open(scope, caller)

    def as_kept(self, output: Any) -> Any:
        return output

    async def _perform(self) -> Any:
        visit, form = self._enter(), self.form
        value = unpack(restored(journal_of(visit).outputs[INPUT], visit), self.classes)
        if form.takes_stream and self.site.function is None:
            value = visit.read(Flow.of(value))
        token = CURRENT.set(visit)
        try:
            started = nesting.start(visit, value) if form.style == "graph" else body.start(visit, form, value)
            output = await (self._pump(started) if form.gives_stream else started)
        except BaseException as error:
            await visit.end(error)
            raise
        finally:
            CURRENT.reset(token)
        await visit.end()
        return output

    async def _pump(self, chunks: Any) -> Flow[Any]:
        flow: Flow[Any] = Flow(Feed(self.form.output_type))
        if self.outlet is not None:
            self.outlet(flow)
        try:
            async for chunk in chunks:
                await flow.feed.send(chunk)
        finally:
            flow.feed.end()
        return flow

    def _enter(self) -> Visit:
        site, scope, top = self.site, self.visit.scope, self.visit
        if site.is_redacted:
            top.form = self.form
            top = Attempt(top, Diverted(top.context(Any), veil=lambda _: Absent.PRIVATE))
        visit = top
        for plan, bound, node in self.steps:
            kind = "node" if visit is top or visit.node.graph is plan else "call"
            if visit is not top:
                scope = scope.inner(visit.path)
                nesting.enter(scope, plan, visit.piece(None), bound)
                scope.classes = scope.classes.extended(declared_types(plan))
            visit = Visit(scope, node, visit)
            visit.segment = kind, node.name, 0
        if site.function is not None:
            visit = visit.piece(("item", "", 0))
        visit.form, visit._path = self.form, site.path
        scope.streaming, scope.live = site.streaming, site.live
        if scope.watch is not None:
            visit.origin.number = next(scope.run.numbers)
        self.classes = self.visit.scope.classes = classes_at(visit, self.form, site)
        self._set_options(scope)
        return visit
