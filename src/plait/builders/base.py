"""What the builders share: a definition, and `compile`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, get_args

from plait.annotations import bind, resolve
from plait.callbacks import GLOBAL
from plait.errors import CompileError, Problem, UsageError, suggest
from plait.graph.compiler import Options, compile_plan
from plait.graph.definition import Definition, Line, Node, NodeSpec, declaring_line, name_of
from plait.graph.forms import CALL_METHODS
from plait.runtime import Context, Middleware, Runnable
from plait.runtime.runnable import Binding
from plait.runtime.selectors import Assigned, assigned
from plait.runtime.wiring import wiring_of
from plait.schedule import Mode

_CALLS = {*CALL_METHODS, "events", "sync", "submit", "runs", "bind", "describe"}

NodeRef = str | Node[Any, Any]

type Made[B] = Awaitable[B] | AsyncIterator[B] | Iterator[B]
type Takes[A, B] = Callable[[A], B] | Callable[[A, Context[Any, Any]], B]


class SameTypes(TypedDict, total=False):
    """The options of a node that leave its types as they are."""

    inline: bool
    """Run a cheap `def` on the event loop, not in a thread."""
    private: bool
    """Keep its input and output out of events, callbacks and traces, also where they are a neighbour's."""
    live: bool
    """Send its chunks to a caller that streams, in every lap, as an agent does those of its model."""
    queue: str
    """On Temporal, run it on the workers of this task queue. Anywhere else, it runs in place."""
    middleware: Sequence[Middleware]
    """The first is outermost."""


class NodeOptions(SameTypes, total=False):
    update: bool
    """The node returns only the fields that it changes, and its output is a copy of its input with those replaced."""
    merge: Callable[[list[Any]], Any]
    """Makes one input of the values that arrive together, which it gets in the order of their edges."""
    static: Mapping[str, Any]
    """Fields of its input that are fixed."""
    pre: Callable[..., Any]
    """A hook of `(value, state)` or `(stream, state)`, which returns the input to use."""
    post: Callable[..., Any]
    """The same for the output."""


class Builder[I = Any, O = Any]:
    def __init__(self, name: str = "graph", *, state: Callable[[], Any] | None = None) -> None:
        """`state` is called once in each run, to make that run's state."""
        self._definition = Definition(name, state, declaring_line())
        if not isinstance(name, str):
            remedy = "give its types as in Graph[In, Out](), and a state as state="
            self._refuse("", f"a graph's first argument is its name, not {name!r}", remedy, self._definition.line)
        if state is not None and not callable(state):
            self._refuse("", "state= must make the state, once for each run", "pass its class", self._definition.line)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            remedy = f"; compile it first, as in .compile().{name}" if name in _CALLS else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{remedy}")

    def compile(
        self,
        *,
        mode: Literal["auto", "dag", "pregel"] | Mode | None = None,
        eager: bool = True,
        max_steps: int | None = None,
        interrupt_before: Iterable[NodeRef] = (),
        interrupt_after: Iterable[NodeRef] = (),
        middleware: Assigned[Middleware] | None = None,
        **binding: Unpack[Binding],
    ) -> Runnable[I, O]:
        """Check the graph, and return it ready to run. Raises one `CompileError` with all of its problems.

        `mode` says when a node runs, and `eager=False` puts a barrier between the steps of a DAG. `max_steps` bounds
        the laps or supersteps of one call. `middleware` wraps every node, or is a mapping from kinds, names or paths.
        `store`, `deps`, `callbacks` and `migrations` are as for `Runnable.bind`.
        """
        definition = self._define()
        if definition.mode == "dag" and mode not in (None, "dag"):
            self._refuse("", "a Workflow is always a DAG", "use a Graph for another mode", definition.line)
        options = Options(mode, eager, max_steps, _names(interrupt_before), _names(interrupt_after), middleware)
        app: Runnable[I, O] = Runnable()
        app._graph = plan = compile_plan(definition, options)
        try:
            wiring_of(plan)
            app = app.bind(**binding) if binding else app
        except UsageError as error:
            fault, _, remedy = str(error).partition(": ")
            raise self._error("", fault, remedy or "correct it", declaring_line()) from None
        if GLOBAL or binding.get("callbacks"):
            from plait.runtime.listeners import announce

            announce(
                app.describe,
                [*GLOBAL, *(each for _, each in assigned(binding.get("callbacks") or [], plan, (), deep=True))],
            )
        return app

    def _define(self) -> Definition:
        definition = self._definition
        if types := get_args(getattr(self, "__orig_class__", None)):
            definition.input_type, definition.output_type = (bind(Any, Any, resolve(t, Builder)) for t in types)
        return definition

    def _add(self, name: str, body: object, options: Mapping[str, Any], line: Line) -> Node[Any, Any]:
        spec = NodeSpec(name, body, line)
        for option, value in options.items():
            if option not in NodeOptions.__optional_keys__:
                self._refuse(
                    name, f"a node has no option {option!r}", suggest(option, NodeOptions.__optional_keys__), line
                )
            setattr(spec, option, value)
        self._definition.nodes.append(spec)
        return Node(name)

    def _refuse(self, node: str, message: str, remedy: str, line: Line) -> None:
        raise self._error(node, message, remedy, line)

    @staticmethod
    def _error(node: str, message: str, remedy: str, line: Line) -> CompileError:
        return CompileError([Problem(node, message, remedy, f"{line[0]}:{line[1]}")])


def _names(nodes: Iterable[NodeRef] | NodeRef) -> list[str]:
    return [name_of(node) for node in ([nodes] if isinstance(nodes, str | Node) else nodes)]
