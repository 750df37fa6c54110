"""One call of a `Runnable`, in any form: a new run, a resumed one, or a part of the run that it is made in."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypedDict

from plait.callbacks import GLOBAL, Callback
from plait.errors import NodeRunError, Paused, RunTimeoutError, UsageError, show_path, suggest
from plait.graph.plan import Plan
from plait.runtime import body, nesting, pieces
from plait.runtime.frame import Frame
from plait.runtime.inputs import verify
from plait.runtime.nesting import Outlet
from plait.runtime.resume import Resume
from plait.runtime.scope import CURRENT, Run, Scope, current_visit
from plait.runtime.selectors import Assigned, Key, select
from plait.runtime.stepping import isolated
from plait.runtime.visit import PauseSignal, Visit
from plait.streams import Stream
from plait.streams.feed import Flow

if TYPE_CHECKING:
    from plait.runtime.portal import Portal
    from plait.runtime.sinks import Sink
    from plait.runtime.watch import Watch


class Settings(TypedDict, total=False):
    """What every call takes."""

    run_id: str | None
    """The run's name in the store. With none, one is made."""
    conversation: str | None
    """Start from the state in which the last run of this conversation ended."""
    deps: Any
    """Objects for the nodes, as `ctx.deps`. They are never stored."""
    timeout: float | None
    """Seconds after which the call fails with `RunTimeoutError`."""
    max_steps: int | None
    callbacks: Assigned[Callback] | None
    options: Mapping[Key, Mapping[str, Any]] | None
    """For each kind, name or path of node, what it finds in `ctx.options`."""


class Call:
    portal: Portal | None = None
    sink: Sink | None = None
    outlet: Outlet | None = None

    def __init__(self, plan: Plan, bound: Mapping[str, Any], given: Any, is_stream: bool, settings: Settings) -> None:
        """`bound` is what `compile` and `bind` have set."""
        for name in settings.keys() - Settings.__optional_keys__ if settings else ():
            raise UsageError(f"a call has no setting {name!r}: {suggest(name, Settings.__optional_keys__)}")
        self.plan, self.bound, self.given, self.settings = plan, bound, given, settings
        self.resumes = isinstance(given, Resume)
        self.is_stream = is_stream and not self.resumes

    def caller(self) -> Visit | None:
        """The visit that this call joins. A call that names a run or a conversation is a run of its own."""
        visit = current_visit()
        if visit is None or self.resumes or self.settings.get("run_id") or self.settings.get("conversation"):
            return None
        if visit.cancelled:
            visit.check_open()
        return None if visit.closed else visit

    def run(self, outlet: Outlet | None = None) -> Coroutine[Any, Any, Any]:
        """Make the call. It must have its task to itself."""
        self.outlet = outlet
        caller = self.caller()
        return self._run_alone() if caller is None else self._join(caller)

    async def events(self, only: object, outlet: Outlet) -> None:
        from plait.runtime.sinks import Sink

        self.sink = sink = Sink(only)
        outlet(Flow(sink.feed))
        try:
            output = await self.run()
            sink.finish(self.visit, output)
        except Paused as pause:
            sink.pause(self.visit, pause)
            raise
        finally:
            sink.feed.end()

    async def submit(self) -> str:
        from plait.runtime.durable import submit

        if self.bound.get("store") is None:
            raise UsageError(f"submit needs a store: {_ADD_A_STORE}")
        run = Run(self.settings.get("run_id"))
        self._open(Scope(run), None)
        await submit(self)
        return run.id

    async def _run_alone(self) -> Any:
        given, settings = self.given, self.settings
        if self.resumes and settings.get("run_id") not in (None, given.run_id):
            raise UsageError(f"{given!r} was given together with another run_id")
        run = Run(given.run_id if self.resumes else settings.get("run_id"))
        if self.portal is not None and settings.get("timeout") is None:
            run.portal = self.portal
        if CURRENT.get() is not None:
            CURRENT.set(None)
        try:
            self._open(Scope(run), None)
            if self.bound.get("store") is not None:
                from plait.runtime.durable import drive_durably

                return await drive_durably(self)
            if self.resumes or settings.get("conversation") is not None:
                raise UsageError(f"{'Resume' if self.resumes else 'conversation='} needs a store: {_ADD_A_STORE}")
            return await self.drive()
        except NodeRunError as error:
            failure = self._as_raised(error)
        except PauseSignal:
            raise self.visit.scope.error(
                UsageError, f"the run has to pause, and has no store: {_ADD_A_STORE}"
            ) from None
        finally:
            if run.listeners:
                from plait.runtime.listeners import dismiss

                await dismiss(run.listeners)
        raise failure

    async def _join(self, caller: Visit) -> Any:
        task = asyncio.current_task()
        caller.own(task)
        try:
            self._open(caller.scope.inner(caller.path), caller)
            if caller.scope.run.journal is None:
                return await self.drive()
            from plait.runtime.durable import drive_recorded

            return await drive_recorded(self, caller)
        except NodeRunError as error:
            failure = self._as_raised(error)
        except PauseSignal:
            caller.paused = True
            raise
        finally:
            caller.disown(task)
        raise failure

    def _as_raised(self, error: NodeRunError) -> BaseException:
        """A component that is called by itself raises its own errors."""
        if self.plan.bare and error.__cause__ is not None and len(error.path) == len(self.visit.path) + 1:
            return error.__cause__
        return error.with_traceback(None)

    def _open(self, scope: Scope, caller: Visit | None) -> None:
        plan, settings = self.plan, self.settings
        self.visit = visit = Visit(scope, plan.as_node, caller)
        visit._path = scope.path
        if caller is None:
            visit._address = ()
        nesting.enter(scope, plan, caller, self.bound)
        if settings or self.sink or (GLOBAL and caller is None):
            self._apply_settings(scope, caller)
        scope.live = self.outlet is not None
        scope.streaming = scope.live or bool(scope.watch and scope.watch.sinks)
        if plan.expects is not None and not self.resumes:
            self._check_input()

    def _apply_settings(self, scope: Scope, caller: Visit | None) -> None:
        plan, settings = self.plan, self.settings
        if settings.get("deps") is not None:
            scope.deps = settings["deps"]
        if (steps := settings.get("max_steps")) is not None and steps < 1:
            raise UsageError(f"max_steps must be at least 1, not {steps}")
        if not isinstance(timeout := settings.get("timeout"), int | float | None):
            raise UsageError(f"timeout is a number of seconds, not {type(timeout).__name__}")
        if options := settings.get("options"):
            if plan.bare and plan.nodes[2].kind not in options and plan.nodes[2].name not in options:
                options = {plan.nodes[2].name: options}  # type: ignore[dict-item]
            chosen = [(select(plan, scope.path, key, deep=None), given) for key, given in options.items()]
            chosen.sort(key=lambda pair: (len(pair[0].prefix), pair[0].last in plan.named))  # the most specific last
            scope.options = [*scope.options, *chosen]
        everywhere = GLOBAL if caller is None else []
        if settings.get("callbacks") or everywhere or self.sink:
            from plait.runtime.selectors import assigned
            from plait.runtime.watch import Watch

            callbacks = assigned(settings.get("callbacks") or [], plan, scope.path, deep=True)
            scope.watch = Watch.widened(
                scope.watch, scope.run, [*((None, c) for c in everywhere), *callbacks], self.sink
            )

    def _check_input(self) -> None:
        visit, expects = self.visit, self.plan.expects
        assert expects is not None
        if not self.is_stream:
            verify(visit, expects, self.given, "the call")
        elif expects.chunk is not None:
            self.given = self.given.map(lambda chunk: verify(visit, expects, chunk, "the call", chunk=True))

    def drive(self) -> Coroutine[Any, Any, Any]:
        """Drive the graph to its end."""
        frame = Frame(self.visit.scope, self.visit, self.outlet, self.settings.get("max_steps"))
        watch, timeout = None if self.plan.bare else self.visit.scope.watch, self.settings.get("timeout")
        if watch is None and timeout is None:
            return frame.drive(self.given, self.is_stream)
        return self._supervise(frame, watch, timeout)

    async def _supervise(self, frame: Frame, watch: Watch | None, timeout: float | None) -> Any:
        """Drive it in view of the callbacks, and within the timeout."""
        visit = self.visit
        try:
            try:
                async with asyncio.timeout(timeout) as limit:
                    visit.scope.limits = (*visit.scope.limits, limit)
                    if watch is not None:
                        visit.attempts = 1
                        await watch.started(visit, self.given)
                    output = await frame.drive(self.given, self.is_stream)
            except TimeoutError:
                if not limit.expired():
                    raise
                raise visit.scope.error(
                    RunTimeoutError, f"{show_path(visit.path)} timed out after {timeout} s"
                ) from None
        except BaseException as error:
            if watch is not None:
                watch.failed(visit, error)
            raise
        if watch is not None:
            watch.ended(visit, self.as_kept(output))
        return output

    def as_kept(self, output: Any) -> Any:
        """The output as it is recorded and shown: joined, if the graph does not stream by nature."""
        if type(output) is Flow and self.plan.as_node.has_plain_form:
            return body.join(self.visit, output.chunks(), output.feed.of)
        return output


def unobserved_caller() -> Visit | None:
    """The visit that is calling, if nothing would record, watch or wrap what it calls."""
    visit = current_visit()
    if visit is None or visit.closed:
        return None
    scope = visit.scope
    return None if scope.run.journal or scope.watch or (scope.wiring and scope.wiring.rules) else visit


async def call_directly(caller: Visit, plan: Plan, value: Any) -> Any:
    """`invoke` a component for an unobserved caller. That needs no frame and no task."""
    node, scope = plan.nodes[2], caller.scope.inner(caller.path)
    nesting.enter(scope, plan, caller, {})
    visit, context = Visit(scope, node, caller), copy_context()
    visit.segment = caller.count("call", node.name)
    if plan.expects is not None:
        verify(visit, plan.expects, value, "the call")
    context.run(CURRENT.set, visit)
    form = node.table[False][False]
    try:
        return await isolated(
            pieces.perform(visit, form, Stream([value]) if form.takes_stream else value, None), context
        )
    finally:
        caller.paused |= visit.paused


_ADD_A_STORE = "pass store=SQLiteStore(path), or another of plait.stores, to compile() or bind()"
