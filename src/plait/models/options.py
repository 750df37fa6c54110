"""What can be set for a model, for good or for one call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict, cast

from plait.errors import UsageError, suggest


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it. `parameters` is the JSON schema of an object: its arguments."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}}, hash=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(f"providers refuse the tool name {self.name!r}: use 1 to 64 of A-Z, a-z, 0-9, _ and -")

    @property
    def spec(self) -> ToolSpec:
        """Itself, so that it can stand wherever a tool is offered to a model."""
        return self


class HasSpec(Protocol):
    """A tool, or a `ToolSpec`."""

    @property
    def spec(self) -> ToolSpec: ...


class ModelOptions(TypedDict, total=False):
    """A model's options. `None` unsets one, which leaves the choice to the provider."""

    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    stop: Sequence[str] | None
    reasoning_effort: str | None
    tools: Sequence[HasSpec] | None
    tool_choice: str | None
    """`"auto"`, `"none"`, `"required"`, or the name of the tool to call."""
    parallel_tool_calls: bool | None
    output_schema: Mapping[str, Any] | None
    """The JSON schema that the reply's text must follow."""
    allow_cut_off: bool | None
    """Return text that reached `max_tokens`, marked incomplete, and do not raise `CutOffError`."""
    extra_body: Mapping[str, Any] | None
    """Fields of the provider's own, which are set in the request last. `None` removes a field."""


TOOL_MODES = ("auto", "none", "required")
_NAMES = ModelOptions.__annotations__


def merge_options(base: ModelOptions, changes: Mapping[str, Any]) -> ModelOptions:
    """A copy of `base` with the changes checked and made. In it, no option is `None` and every tool is a ToolSpec."""
    merged: dict[str, Any] = {**base}
    for name, value in changes.items():
        if name not in _NAMES:
            raise UsageError(
                f"a model has no option {name!r}; {suggest(name, _NAMES)} (a provider's own fields go in extra_body)"
            )
        if value is None:
            merged.pop(name, None)
        elif name == "tools":
            merged[name] = _specs(value)
        elif name == "stop":
            merged[name] = (value,) if isinstance(value, str) else tuple(value)
        else:
            merged[name] = value
    return cast(ModelOptions, merged)


def check_tool_choice(options: ModelOptions) -> None:
    """Tools and the choice among them may be set at different times, so they are compared only at the call."""
    choice = options.get("tool_choice")
    names = [tool.spec.name for tool in options.get("tools") or ()]
    if choice == "required" and not names:
        raise UsageError('tool_choice is "required", but the model has no tools: pass tools=')
    if choice is not None and choice not in (known := [*names, *TOOL_MODES]):
        raise UsageError(f"tool_choice {choice!r} is not one of the model's tools; {suggest(str(choice), known)}")


def _specs(tools: Sequence[HasSpec]) -> tuple[ToolSpec, ...]:
    specs: dict[str, ToolSpec] = {}
    for tool in tools:
        spec = getattr(tool, "spec", None)
        if not isinstance(spec, ToolSpec):
            raise UsageError(f"{tool!r:.80} is not a tool: wrap a function with plait.tools.tool, or give a ToolSpec")
        if spec.name in specs:
            raise UsageError(f"two tools are named {spec.name!r}: rename one")
        specs[spec.name] = spec
    return tuple(specs.values())
