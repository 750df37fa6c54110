"""`Runnable`, what can be called in the four forms, and `Component`, the base of those that are not graphs."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, Unpack, overload

from plait.annotations import show_type
from plait.callbacks import Callback
from plait.errors import UsageError, suggest
from plait.graph.compiler import Options, compile_plan
from plait.graph.definition import END, START, Definition, EdgeSpec, In, NodeSpec, Out
from plait.graph.plan import Plan
from plait.runtime.call import Call, call_directly, unobserved_caller
from plait.runtime.call import Settings as Settings
from plait.runtime.nesting import streamed
from plait.runtime.resume import Migration, Resume
from plait.runtime.selectors import Assigned, assigned
from plait.runtime.sync import Sync
from plait.streams import Stream
from plait.streams.tasks import apart

if TYPE_CHECKING:
    from plait.events import Event
    from plait.graph.description import Description
    from plait.journal.store import Store
    from plait.runtime.runs import Runs

    EventFilter = type[Event] | tuple[type[Event], ...] | Callable[[Event], bool] | None


class Binding(TypedDict, total=False):
    """What `bind` can change without compiling again."""

    store: Store | None
    deps: Any
    callbacks: Assigned[Callback] | None
    migrations: Sequence[Migration]


class Runnable(Generic[In, Out]):  # noqa: UP046  (their variance would be inferred too strictly)
    """A compiled graph or a component. Any number of calls may share one.

    Every call takes the keywords in `Settings`, and a `Resume` in place of its input. A call that is made inside a
    node is part of that node's run. To give a graph a class of its own, subclass this, and pass the compiled graph to
    `__init__`.
    """

    kind = "graph"
    _graph: Plan | None = None
    _bound: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, compiled: Runnable[In, Out] | None = None) -> None:
        if compiled is not None:
            self._graph, self._bound = compiled._graph, compiled._bound
            self._plan().as_node.kind = self.kind

    async def invoke(self, input: In | Resume, /, **settings: Unpack[Settings]) -> Out:
        """A value in, a value out."""
        is_direct = self._graph is None and not settings and not self._bound and not isinstance(input, Resume)
        if is_direct and (caller := unobserved_caller()) is not None:
            return await call_directly(caller, self._plan(), input)  # type: ignore[no-any-return]
        return await apart(self._call(input, False, settings).run())  # type: ignore[no-any-return]

    async def collect(self, chunks: AsyncIterable[In] | Iterable[In] | Resume, /, **settings: Unpack[Settings]) -> Out:
        """A stream in, a value out."""
        call = self._call(chunks, True, settings)
        try:
            return await apart(call.run())  # type: ignore[no-any-return]
        finally:
            if call.is_stream:
                await call.given.aclose()

    def stream(self, input: In | Resume, /, **settings: Unpack[Settings]) -> Stream[Out]:
        """A value in, a stream out. The run starts with the first read, and stops when the stream is closed."""
        return Stream(streamed(self._call(input, False, settings).run))

    def transform(
        self, chunks: AsyncIterable[In] | Iterable[In] | Resume, /, **settings: Unpack[Settings]
    ) -> Stream[Out]:
        """A stream in, a stream out."""
        call = self._call(chunks, True, settings)
        return Stream(streamed(call.run), call.given)

    @overload
    def events[E: Event](self, input: In | Resume, /, *, only: type[E], **settings: Unpack[Settings]) -> Stream[E]: ...
    @overload
    def events(
        self, input: In | Resume, /, *, only: EventFilter = None, **settings: Unpack[Settings]
    ) -> Stream[Event]: ...
    def events(self, input: In | Resume, /, *, only: EventFilter = None, **settings: Unpack[Settings]) -> Stream[Any]:
        """All that happens in the run, at every depth, and last its `Result`. `only` is event classes, or a test."""
        return Stream(streamed(partial(self._call(input, False, settings).events, only)))

    async def submit(self, input: In, /, *, run_id: str | None = None, conversation: str | None = None) -> str:
        """Store a new run without starting it, and return its id. `Resume(run_id)` starts it, in any process."""
        return await apart(self._call(input, False, Settings(run_id=run_id, conversation=conversation)).submit())

    @property
    def sync(self) -> Sync[In, Out]:
        """The same calls, for code that is not async."""
        return Sync(self)

    @property
    def store(self) -> Store | None:
        return self._bound.get("store")

    @property
    def runs(self) -> Runs:
        """The runs in its store: to list, inspect, pause, cancel, fork, prune and delete."""
        from plait.runtime.runs import Runs

        if self.store is None:
            raise UsageError("runs are kept only with a store: pass store= to compile() or bind()")
        return Runs(self.store, self)

    def describe(self) -> Description:
        """Its nodes, types, edges and branches, to read or to draw."""
        from plait.graph.description import describe

        return describe(self._plan())

    def __repr__(self) -> str:
        if (plan := self._graph) is None:
            return super().__repr__()
        return f"<{type(self).__name__} {plan.name!r}: {show_type(plan.input_type)} -> {show_type(plan.output_type)}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """A notebook shows a graph as its picture."""
        from plait.draw.notebook import bundle

        return bundle(self.describe()) if self._graph else {}

    def bind(self, **binding: Unpack[Binding]) -> Self:
        """The same graph with other settings, without compiling it again."""
        for name in binding.keys() - Binding.__optional_keys__:
            raise UsageError(f"there is no setting {name!r}: {suggest(name, Binding.__optional_keys__)}")
        if callbacks := binding.get("callbacks"):
            assigned(callbacks, self._plan(), (), deep=True)
        if (store := binding.get("store")) is not None and (isinstance(store, type) or not hasattr(store, "commit")):
            given = "a class" if isinstance(store, type) else type(store).__name__
            raise UsageError(f"store= does not take {given}: pass a store, such as SQLiteStore(path)")
        bound = object.__new__(type(self))
        bound.__dict__.update(self.__dict__)
        bound.__dict__["_bound"] = {
            name: value for name, value in {**self._bound, **binding}.items() if value is not None
        }
        return bound

    def _call(self, given: Any, is_stream: bool, settings: Settings) -> Call:
        if is_stream and not isinstance(given, Resume):
            if isinstance(given, str | bytes | Mapping) or not isinstance(given, AsyncIterable | Iterable):
                raise UsageError(f"this call takes a stream, not {type(given).__name__}; use invoke() or stream()")
            given = Stream(given)
        return Call(self._plan(), self._bound, given, is_stream, settings)

    def _plan(self) -> Plan:
        if self._graph is None:
            raise UsageError(f"{type(self).__name__} has no graph: pass a compiled one to Runnable.__init__")
        return self._graph


class Component(Runnable[In, Out]):
    """A node that can also be called by itself, such as a model or a retriever.

    Define `run(self, value, ctx)`, an async generator `run_stream(self, value, ctx)`, or both. Their annotations give
    its types, unless the attributes `input_type` and `output_type` do. A caller gets its exceptions as they are.
    """

    __plait_component__ = True

    kind = "component"
    """What `options=`, `callbacks=` and `middleware=` know it by."""
    name: str = "Component"
    """Its name in paths when a node calls it. The default is that of its class."""
    attributes: Mapping[str, Any] = MappingProxyType({})
    """Facts for traces, such as a model's name."""
    inner_kinds: Sequence[str] = ()
    """The kinds of the components that it calls."""
    stored_types: Sequence[object] = ()
    """Further types that it gives to `ctx.once`, `ctx.interrupt` or the like, which a stored run must know."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls) and any(cls.name == base.__name__ for base in cls.__mro__):
            cls.name = cls.__name__

    def _plan(self) -> Plan:
        plan: Plan | None = self.__dict__.get("_own_plan")
        if plan is None or plan.nodes[2].spec.body is not self:  # a copy of a component must not run the original
            name, line = self.name, (type(self).__module__, 0)
            definition = Definition(name, None, line)
            definition.nodes = [NodeSpec(name, self, line)]
            definition.edges = [EdgeSpec(START, name, line), EdgeSpec(name, END, line)]
            plan = self.__dict__["_own_plan"] = compile_plan(definition, Options(bare=True))
        return plan
