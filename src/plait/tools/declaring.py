"""`tool`, which makes a tool of a function, a method, a `Runnable` or a bare description."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Unpack, overload

from plait.annotations import Fit, fit, read_signature
from plait.errors import UsageError
from plait.messages import ToolCall
from plait.models import ToolSpec
from plait.runtime import Context, Runnable
from plait.tools.approval import question
from plait.tools.arguments import SchemaArguments, TypedArguments, read_function
from plait.tools.base import StreamingTool, Tool, ToolOptions


@overload
def tool(source: Runnable[Any, Any] | ToolSpec, /, **options: Unpack[ToolOptions]) -> Tool[..., Any]: ...
@overload
def tool[**P, R](source: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(source: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool. It is also a decorator, with or without `ToolOptions`.

    - A function or method, plain or async, returning or yielding: its signature and docstring describe it.
    - A `Runnable`, such as an agent: it gets the one argument `input`, and is part of the calling run.
    - A `ToolSpec`: a call pauses the run, and the answer that resumes it is the result.
    - A tool: a copy with these options changed.
    """
    if source is None:
        return partial(tool, **options)
    given: Any = {key: value for key, value in options.items() if value is not None or key == "timeout"}
    if isinstance(source, Tool):
        return type(source)(source._fn, source._arguments, source._options | given)
    if isinstance(source, Runnable):
        return _of_runnable(source, given)
    if isinstance(source, ToolSpec):
        named = ToolOptions(name=source.name, description=source.description) | given
        return _CallerTool(_elsewhere, SchemaArguments(source.name, source.parameters), named)
    if not callable(source):
        raise UsageError(f"a tool is a function, a Runnable or a ToolSpec, not {source!r:.60}")
    signature = read_signature(source)
    if signature.parameters and signature.parameters[0].name == "self":
        return _Method(source, given)
    name = given.get("name") or _name_of(source)
    description, arguments = read_function(source, name)
    named = ToolOptions(name=name, description=description) | given
    return (StreamingTool if signature.streams else Tool)(source, arguments, named)


def _name_of(fn: Any) -> str:
    return _name_of(fn.func) if isinstance(fn, partial) else getattr(fn, "__name__", type(fn).__name__)


def _of_runnable(runnable: Runnable[Any, Any], options: ToolOptions) -> Tool[..., Any]:
    if not (name := options.get("name")):
        raise UsageError('a model picks a tool by its name: write tool(runnable, name="...", description="...")')

    async def call(input: Any) -> Any:
        return await runnable.invoke(input)

    takes = runnable._plan().input_type
    return Tool(call, TypedArguments(name, {"input": str if fit(str, takes) is Fit.YES else takes}), options)


class _CallerTool(Tool[..., Any]):
    """One that whoever called the run has to carry out."""

    async def _start(self, call: ToolCall, arguments: dict[str, Any], ctx: Context) -> Any:
        return ctx.interrupt(question(call, arguments), public=True)


def _elsewhere(**_: Any) -> Any:
    raise UsageError("this tool is only a description, and has no function to call")


class _Method:
    """A decorated method, which becomes a tool when it is read from an instance."""

    def __init__(self, fn: Callable[..., Any], options: ToolOptions) -> None:
        self.fn, self.options = fn, options

    def __set_name__(self, owner: type, name: str) -> None:
        self.attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.fn
        bound = tool(MethodType(self.fn, instance), **self.options)
        getattr(instance, "__dict__", {})[self.attribute] = bound
        return bound
