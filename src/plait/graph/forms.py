"""The forms of a callable: whether it takes and gives a value or a stream, and how its arguments are passed."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from typing import Any, get_args, get_origin

from plait.annotations import Parameter, read_signature

Call = Callable[[Any, Any], Any]
"""Calls a user's function with an input and a context."""

CALL_METHODS = {"invoke": (False, False), "stream": (False, True), "collect": (True, False), "transform": (True, True)}
"""For each call form, whether it takes a stream and whether it gives one."""


class Form:
    """One way to run a node, or a condition, converter or hook."""

    def __init__(self, fn: Any, *, by_name: bool = False, hook: bool = False, method: bool = False) -> None:
        """With `by_name`, the input's fields fill the parameters. A `hook` is called with `(value, state)`.

        A component's `method` takes `(value, ctx)`, whether or not it is annotated.
        """
        self.fn = fn
        signature = read_signature(fn)
        if method and signature.context is None and len(signature.parameters) == 2:
            value, context = signature.parameters
            if context.type is Any:
                signature = signature._replace(parameters=(value,), context=context, context_position=1)
        self.signature = signature
        parameters = signature.parameters
        self.required = [each for each in parameters if each.required]
        self.by_name = by_name or (not hook and len(self.required) > 1) or (not parameters and signature.var_keyword)
        self.main = None if self.by_name else next(iter(parameters if hook else self.required or parameters), None)
        """The parameter that takes the whole input."""
        self.input_type = self.main.type if self.main else Any
        self.output_type = signature.returns
        self.takes_stream = bool(self.main and self.main.streams)
        self.gives_stream = signature.streams
        self.style: str = signature.style
        self.wants_context = signature.context is not None
        self.state_type = _state_type(signature.context)
        self.positional = (
            not hook and self.main is not None and self.main.positional and self.main is parameters[0]
        ) and signature.context_position != 0
        """Whether the input is simply the first argument."""
        self.call = self._binder(hook)
        self._flags = getattr(getattr(fn, "__code__", None), "co_flags", 0)

    @cached_property
    def native(self) -> bool:
        """Whether calling it runs no code yet, and gives the very coroutine or async generator that is promised."""
        return type(self._flags) is int and bool(
            self._flags & (CO_ASYNC_GENERATOR if self.gives_stream else CO_COROUTINE)
        )

    @cached_property
    def is_simple(self) -> bool:
        """Whether it is a plain `async def` or `def` of one value."""
        is_known = self.native or self.style == "function"
        return is_known and self.is_plain and self.positional and not self.wants_context

    @property
    def is_plain(self) -> bool:
        return not self.takes_stream and not self.gives_stream

    @property
    def ignores_input(self) -> bool:
        return self.main is None and not self.by_name

    def _binder(self, hook: bool) -> Call:
        fn: Callable[..., Any] = self.fn
        signature, main, by_name = self.signature, self.main, self.by_name
        if self.positional and signature.context_position == 1:
            return fn
        if self.positional and not signature.context:
            return lambda value, _: fn(value)
        if hook and len(signature.parameters) == 2 and all(each.positional for each in signature.parameters):
            if not signature.context:
                return lambda pair, _: fn(*pair)
            if signature.context_position == 2:
                return lambda pair, context: fn(*pair, context)
        names = [each.name for each in signature.parameters]
        leading = [each.name for each in signature.parameters if not each.keyword]
        if signature.context and not signature.context.keyword:
            leading.insert(signature.context_position, signature.context.name)

        def call(value: Any, context: Any) -> Any:
            if by_name:
                given = spread(value, None if signature.var_keyword and isinstance(value, Mapping) else names)
            else:
                given = dict(zip(names, value, strict=False)) if hook else {main.name: value} if main else {}
            if signature.context:
                given[signature.context.name] = context
            return fn(*[given.pop(name) for name in leading if name in given], **given)

        return call


class GraphForm(Form):
    """A nested graph, which the runtime drives itself."""

    def __init__(self, takes_stream: bool, gives_stream: bool) -> None:
        super().__init__(_same)
        self.takes_stream, self.gives_stream, self.style = takes_stream, gives_stream, "graph"
        self.native = False


Table = tuple[tuple[Form, Form], tuple[Form, Form]]
"""The form to use, by whether the input is a stream, and then by whether the caller reads the output as one."""


def table(forms: Collection[Form]) -> Table:
    """For each case, the form that needs the least adapting."""

    def best(takes: bool, gives: bool) -> Form:
        # A stream that is wanted matters most, since joining it would hold every chunk back.
        return max(forms, key=lambda f: (gives and f.gives_stream, f.takes_stream == takes, f.gives_stream == gives))

    return (best(False, False), best(False, True)), (best(True, False), best(True, True))


def forms_of(body: Any) -> list[Form]:
    """The forms of a component, of an object with some of the four call methods, or of a callable."""
    if getattr(body, "__plait_component__", False) is True:
        methods = {name: (None, name == "run_stream") for name in ("run", "run_stream")}
    elif isinstance(body, type) or hasattr(body, "__code__"):
        methods = {}
    else:
        methods = dict(CALL_METHODS)  # type: ignore[arg-type]
    forms = []
    for name, (takes_stream, gives_stream) in methods.items():
        if getattr(type(body), name, None) is not None:
            forms.append(form := Form(getattr(body, name), method=takes_stream is None))
            form.takes_stream |= bool(takes_stream)
            form.gives_stream |= gives_stream
    return forms or ([Form(body)] if callable(body) else [])


def spread(value: Any, names: Collection[str] | None) -> dict[str, Any]:
    """Those of the named fields that a value has. None stands for all of a mapping's."""
    if isinstance(value, Mapping):
        return dict(value) if names is None else {name: value[name] for name in names if name in value}
    return {name: getattr(value, name) for name in names or () if hasattr(value, name)}


def _state_type(context: Parameter | None) -> Any:
    annotation = context.type if context else Any
    while (args := get_args(annotation)) and not getattr(get_origin(annotation), "__plait_context__", False):
        annotation = args[0]  # Context[...] | None
    return args[0] if args else Any


async def _same(value: Any) -> Any:
    return value


def _same_stream(chunks: Any) -> Any:
    return chunks


def passthrough() -> Table:
    plain, streamed = Form(_same), Form(_same_stream)
    streamed.takes_stream = streamed.gives_stream = True
    return (plain, plain), (streamed, streamed)
