"""Prompt templates: components from variables to messages."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any, Literal, NotRequired, TypedDict, cast

from plait.errors import PlaitError, UsageError, needs_extra, suggest
from plait.messages import Message
from plait.runtime import Component, Context

__all__ = ["History", "Prompt", "PromptError"]

type _Render = Callable[[Mapping[str, Any]], str]
_ROLES = {"system": Message.system, "user": Message.user, "assistant": Message.assistant}


class PromptError(PlaitError):
    """A template is malformed, or cannot be filled with these values."""


@dataclass(frozen=True, slots=True)
class History:
    """The place in a `Prompt` where the list of messages in the variable `name` goes."""

    name: str = "history"
    optional: bool = False


class Prompt(Component[Mapping[str, Any], list[Message]]):
    """Fills templates with variables, and gives the messages. A variable's value is never read as a template.

        Prompt(("system", "Answer in {language}."), History(), "{question}", defaults={"language": "English"})

    Each item is a `(role, template)` pair, the template of a user's message, a `History`, or a `Message`, which is
    passed on as it is. The variables are the fields of the prompt's input, so `compile()` finds a misspelt one.

    Args:
        syntax: `"braces"`, as in `str.format`, or `"jinja"`, which is sandboxed and needs the extra `jinja`.
        defaults: Values for variables that the input may leave out.
    """

    kind = "prompt"

    def __init__(
        self,
        *items: str | tuple[str, str] | History | Message,
        syntax: Literal["braces", "jinja"] = "braces",
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        if syntax not in _SYNTAXES:
            raise UsageError(f"there is no template syntax {syntax!r}; {suggest(syntax, _SYNTAXES)}")
        if not items:
            raise UsageError("a Prompt needs at least one message")
        self._items: list[Message | History | tuple[str, _Render]] = []
        self._defaults = dict(defaults or {})
        types: dict[str, Any] = {}
        for item in items:
            match ("user", item) if isinstance(item, str) else item:
                case (str(role), str(template)):
                    if role not in _ROLES:
                        raise UsageError(f"a template cannot have the role {role!r}; {suggest(role, _ROLES)}")
                    render, names = _SYNTAXES[syntax](template)
                    self._items.append((role, render))
                    types.update({name: Any for name in names if name not in types})
                case History(name, optional) as history:
                    self._items.append(history)
                    types[name] = list[Message]
                    if optional:
                        self._defaults.setdefault(name, [])
                case Message() as message:
                    self._items.append(message)
                case _:
                    raise UsageError(f"a Prompt takes text, (role, text), History and Message, not {item!r:.60}")
        for name in self._defaults.keys() - types.keys():
            raise UsageError(f"the default {name!r} is not a variable of the prompt; {suggest(name, types)}")
        self.variables = tuple(types)
        fields = {name: NotRequired[of] if name in self._defaults else of for name, of in types.items()}
        self.input_type = cast(Any, TypedDict)("PromptVariables", fields)

    def format(self, /, **values: Any) -> list[Message]:
        """The messages for these values. Those that no template uses are ignored."""
        values = self._defaults | values
        if missing := [name for name in self.variables if name not in values]:
            given = ", ".join(map(repr, values)) or "none"
            raise PromptError(f"the prompt has no value for {', '.join(map(repr, missing))}; it was given {given}")
        messages: list[Message] = []
        for item in self._items:
            if isinstance(item, Message):
                messages.append(item)
            elif isinstance(item, History):
                messages += _history(item.name, values[item.name])
            else:
                role, render = item
                try:
                    text = render(values)
                except Exception as error:
                    raise PromptError(
                        f"the {role} template cannot be filled: {type(error).__name__}: {error}"
                    ) from error
                messages.append(_ROLES[role](text))
        return messages

    async def run(self, value: Mapping[str, Any], ctx: Context) -> list[Message]:
        return self.format(**value)


def _history(name: str, messages: Any) -> list[Message]:
    if not isinstance(messages, (list, tuple)) or not all(isinstance(each, Message) for each in messages):
        raise PromptError(f"the prompt's variable {name!r} must be a list of Messages")
    return list(messages)


def _parse_braces(template: str) -> tuple[_Render, list[str]]:
    remedy = "write {name} for a variable, and {{ or }} for a brace"
    try:
        fields = [(field, spec) for _, field, spec, _ in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise PromptError(f"the template {template!r:.60} is malformed ({error}): {remedy}") from None
    for field, spec in fields:
        # Private attributes lead from any object to its module's globals, and a nested field lets a value set a width.
        if not _FIELD.fullmatch(field) or "{" in (spec or ""):
            raise PromptError(f"{{{field:.40}}} in the template {template!r:.60} is not a variable: {remedy}")
    return template.format_map, [re.split(r"[.\[]", field)[0] for field, _ in fields]


def _parse_jinja(template: str) -> tuple[_Render, list[str]]:
    with needs_extra("jinja"):
        from jinja2 import StrictUndefined, TemplateSyntaxError, meta
        from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    try:
        tree = sandbox.parse(template)
        return sandbox.from_string(tree).render, sorted(meta.find_undeclared_variables(tree))
    except TemplateSyntaxError as error:
        raise PromptError(f"the template {template!r:.60} is malformed at line {error.lineno}: {error}") from None


_FIELD = re.compile(r"[^\W\d]\w*(\.[^\W\d_]\w*|\[[^\]]+\])*")
_SYNTAXES = {"braces": _parse_braces, "jinja": _parse_jinja}
