"""`Context`, a node's view of its run."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from plait.annotations import checker
from plait.errors import Path
from plait.runtime import pieces
from plait.runtime.portal import wait_in_run
from plait.runtime.scope import CURRENT, current_visit
from plait.runtime.state import find_state
from plait.runtime.visit import PauseSignal, Visit

if TYPE_CHECKING:
    from datetime import timedelta

    from plait.runtime.runnable import Runnable

    class Asking(TypedDict, total=False):
        state: Any
        public: bool
        deadline: float | timedelta | None
        default: Any


type Unstated = Any  # mypy finds `add_node` ambiguous for a function with a bare Any, but not with an alias


_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})


class Context[State = Unstated, Deps = Unstated]:
    """Given to any parameter that is annotated `Context`, `Context[State]` or `Context[State, Deps]`."""

    __plait_context__ = True
    __slots__ = ("_state_type", "_visit")

    def __init__(self, visit: Visit, state_type: Any = Any) -> None:
        self._visit = visit
        self._state_type = state_type

    @property
    def deps(self) -> Deps:
        """The objects that the call was given as `deps=`. They are never stored."""
        return self._visit.scope.deps  # type: ignore[no-any-return]

    @property
    def run_id(self) -> str:
        return self._visit.scope.run.id

    @property
    def is_stored(self) -> bool:
        """Whether the run has a store."""
        return self._visit.scope.run.journal is not None

    @property
    def path(self) -> Path:
        """The names of the nodes from the top graph down to this one."""
        return self._visit.path

    @property
    def kind(self) -> str:
        """The node's kind, such as `"function"` or `"model"`."""
        return self._visit.node.kind

    @property
    def attempt(self) -> int:
        """Which attempt this is, counted from 1, where middleware makes several."""
        return self._visit.origin.attempts or 1

    @property
    def options(self) -> Mapping[str, Any]:
        """What the call's `options=` gave to this node, by its kind, name or path. The most specific wins."""
        visit = self._visit
        if not visit.scope.options:
            return _NO_OPTIONS
        given = [options for selector, options in visit.scope.options if selector.matches(visit.path, visit.node.kind)]
        return MappingProxyType({name: value for options in given for name, value in options.items()})

    @property
    def idempotency_key(self) -> str:
        """A key for this visit, `once` call or item, which stays the same when it is retried or resumed."""
        return pieces.idempotency_key(self._here())

    @property
    def saved(self) -> Any:
        """What an earlier entry passed to `interrupt(state=)`, or None."""
        visit = self._here()
        journal = visit.scope.run.journal
        ref = journal.saved.get(visit.address) if journal else None
        return journal.load(ref, visit.scope.classes) if journal and ref is not None else None

    @property
    def sync(self) -> SyncContext:
        """`emit`, `map` and `once` for a `def` node or tool."""
        return SyncContext(self)

    def state[T](self, fn: Callable[[State], T]) -> T:
        """Call `fn(state)` under the state's lock, and return its result. With a store, a change is applied once."""
        visit = self._visit
        if visit.closed or CURRENT.get() is not visit:
            visit = self._here()
        return find_state(visit, self._state_type).call(fn, visit)  # type: ignore[no-any-return]

    def states[T](self, fn: Callable[[State], T]) -> list[T]:
        """Like `state`, for every state of that type around the node, the nearest first."""
        visit, check = self._here(), checker(self._state_type)
        return [each.call(fn, visit) for each in visit.scope.states if check is None or check(each.value) is None]

    @overload
    def interrupt[T](self, info: Any = None, *, expects: type[T], **how: Unpack[Asking]) -> T: ...
    @overload
    def interrupt(self, info: Any = None, *, expects: Any = None, **how: Unpack[Asking]) -> Any: ...
    def interrupt(
        self,
        info: Any = None,
        *,
        expects: Any = None,
        state: Any = None,
        public: bool = False,
        deadline: float | timedelta | None = None,
        default: Any = None,
    ) -> Any:
        """Pause the run to ask `info`. Once a `Resume` answers, the node runs again, and this returns the answer.

        `expects` is the answer's type, or its JSON schema. `state` comes back as `saved`. A `public` question may be
        answered by the run's own client over HTTP, and any other only by the operator. `deadline` is in seconds from
        when it is first asked, and a later `Resume` that does not answer it gives it the answer `default`.
        """
        visit = self._here()
        if visit.scope.run.journal is None:
            visit.paused = True
            raise PauseSignal
        from plait.runtime.questions import interrupt

        return interrupt(visit, info, expects, state, public, deadline, default)

    async def emit(self, value: Any) -> None:
        """Send a value to whoever reads `events()`."""
        visit = self._here()
        if visit.scope.watch is not None:
            await visit.scope.watch.emitted(visit.origin, value)

    @overload
    async def once[T](self, name: str, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def once[T](self, name: str, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    async def once(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn`, and record its result. When the node is entered again, that is returned and `fn` is not called."""
        return await pieces.once(self._here(), name, fn, args, kwargs)

    @overload
    async def map[T](
        self, fn: Runnable[Any, T], items: Iterable[Any], *, limit: int | None = None, queue: str | None = None
    ) -> list[T]: ...
    @overload
    async def map[T](
        self,
        fn: Callable[..., Awaitable[T]],
        items: Iterable[Any],
        *,
        limit: int | None = None,
        queue: str | None = None,
    ) -> list[T]: ...
    @overload
    async def map[T](
        self, fn: Callable[..., T], items: Iterable[Any], *, limit: int | None = None, queue: str | None = None
    ) -> list[T]: ...
    async def map(
        self, fn: Any, items: Iterable[Any], *, limit: int | None = None, queue: str | None = None
    ) -> list[Any]:
        """Run `fn` on every item, at most `limit` at a time, and return the results in order.

        Each item is recorded, and may pause, on its own. One that fails cancels the others. On Temporal, `queue`
        spreads the items over the workers of that task queue, which must have been given `fn`.
        """
        return await pieces.FanOut(self._here(), fn, items, limit, queue).run()

    def _here(self) -> Visit:
        """The piece of this node's work that is calling: a `map` item may well use the context of its node."""
        own, visit = self._visit, current_visit()
        while visit is not None and (visit.node is not own.node or visit.scope is not own.scope):
            visit = visit.parent
        if visit is None or (visit is not own and visit.origin is not own.origin):
            visit = own
        visit.check_open()
        return visit


class SyncContext:
    """The context's async methods, for code that runs in a thread."""

    def __init__(self, context: Context[Any, Any]) -> None:
        self._context = context

    def emit(self, value: Any) -> None:
        self._wait(lambda: self._context.emit(value))

    def once(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._wait(lambda: self._context.once(name, fn, *args, **kwargs))

    def map(self, fn: Any, items: Iterable[Any], *, limit: int | None = None, queue: str | None = None) -> list[Any]:
        listed = list(items)
        return self._wait(lambda: self._context.map(fn, listed, limit=limit, queue=queue))

    def _wait[T](self, start: Callable[[], Awaitable[T]]) -> T:
        return wait_in_run(self._context._here(), start)
