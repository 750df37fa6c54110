"""A tool's arguments: the schema that a model is shown, and the check of what it sends."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Annotated, Any, Protocol, TypedDict

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import from_json, to_jsonable_python

from plait.annotations import read_signature
from plait.annotations.resolving import Scope
from plait.errors import UsageError

_FAULTS_SHOWN = 10
_PARAMETER_SECTIONS = re.compile(
    r"""^(Args|Arguments|Parameters|Params):(\n[ ].*|\n$)*\n?   # Google
      | ^:(param|type)[ ].*(\n[ ].*)*\n?                        # Sphinx
      | ^Parameters\n-+(\n(?!.+\n-+$).*)*\n?                    # NumPy""",
    re.MULTILINE | re.VERBOSE,
)


class ArgumentsError(ValueError):
    """Says what is wrong with a call's arguments, in words for the model."""

    def __init__(self, faults: Iterable[tuple[Iterable[object], str]]) -> None:
        shown = islice(faults, _FAULTS_SHOWN)
        super().__init__(
            "; ".join(f"{'.'.join(map(str, at)) or 'the arguments':.100}: {why:.300}" for at, why in shown)
        )


class Arguments(Protocol):
    schema: Mapping[str, Any]

    def parse(self, text: str) -> dict[str, Any]:
        """The checked arguments in a JSON object, or an `ArgumentsError`."""

    def complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Parsed arguments with every default that is known."""


class TypedArguments:
    """Those of a Python function, checked and converted by pydantic."""

    def __init__(self, name: str, fields: Mapping[str, Any], module: str = __name__, *, is_open: bool = False) -> None:
        record: Any = TypedDict("Arguments", fields)  # type: ignore[misc]
        record.__module__ = module  # where pydantic looks for the names in quoted types
        config = ConfigDict(extra="allow" if is_open else "forbid", allow_inf_nan=False)
        try:
            adapter = TypeAdapter[Any](with_config(config)(record))
            schema = adapter.json_schema(schema_generator=_Untitled)
        except PydanticUserError as error:
            raise UsageError(
                f"a model cannot write the arguments of the tool {name!r}: {error.message.partition('. ')[0]}. "
                "Use JSON types, dataclasses or pydantic models, and pass other objects in ctx.deps"
            ) from error
        del schema["title"]
        self.schema: Mapping[str, Any] = schema
        self._validate = adapter.validator.validate_json

    def parse(self, text: str) -> dict[str, Any]:
        try:
            return self._validate(text)  # type: ignore[no-any-return]
        except ValidationError as error:
            if _is_empty(text):
                return self.parse("{}")
            raise ArgumentsError((each["loc"], each["msg"]) for each in error.errors()) from None

    def complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments


class SchemaArguments:
    """Those that only a JSON schema describes. They stay JSON data."""

    def __init__(self, name: str, schema: Mapping[str, Any]) -> None:
        from jsonschema import Draft202012Validator
        from jsonschema.validators import extend, validator_for
        from referencing import Registry

        self.schema: Mapping[str, Any] = {"type": "object", "properties": {}, **schema}
        if self.schema["type"] != "object":
            raise UsageError(f"the parameters of the tool {name!r} must be the JSON schema of an object")
        dialect = extend(validator_for(self.schema, Draft202012Validator), {"pattern": _pattern})  # type: ignore[no-untyped-call]
        # With an empty registry, a `$ref` to a URL is never fetched.
        self._validator = dialect(self.schema, registry=Registry())

    def parse(self, text: str) -> dict[str, Any]:
        try:
            arguments: dict[str, Any] = {} if _is_empty(text) else from_json(text, allow_inf_nan=False)
        except (ValueError, TypeError) as error:
            raise ArgumentsError([((), f"Invalid JSON: {error}")]) from None
        if faults := list(islice(self._validator.iter_errors(arguments), _FAULTS_SHOWN)):
            raise ArgumentsError((each.absolute_path, each.message) for each in faults)
        return arguments

    def complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        described = self.schema["properties"].items()
        return {k: v["default"] for k, v in described if isinstance(v, Mapping) and "default" in v} | arguments


def as_json_data(arguments: dict[str, Any]) -> dict[str, Any]:
    return to_jsonable_python(arguments, fallback=repr)  # type: ignore[no-any-return]


def read_function(fn: Callable[..., Any], name: str) -> tuple[str, TypedArguments]:
    """A function's description and arguments, from its docstring and signature."""
    from docstring_parser import parse

    signature, written = read_signature(fn), inspect.signature(fn, annotation_format=Format.FORWARDREF).parameters
    fixed: set[str] = set()  # what a partial has filled in is not the model's to change
    while isinstance(fn, partial):
        fixed, fn = fixed | fn.keywords.keys(), fn.func
    doc = inspect.getdoc(fn) or ""
    described = {each.arg_name: each.description for each in parse(doc).params}
    owner = inspect.unwrap(getattr(fn, "__func__", fn))
    fields = {}
    for each in signature.parameters:
        if each.name in written and each.name not in fixed:
            try:
                fields[each.name] = _field(written[each.name], described.get(each.name), owner)
            except NameError as error:
                raise UsageError(
                    f"the type of {each.name!r} in the tool {name!r} is needed at run time, but {error}: import it"
                ) from None
    # The parser's own description leaves out sections that it does not know, such as a warning.
    description = _PARAMETER_SECTIONS.sub("", doc).strip() if described else doc
    module = getattr(owner, "__module__", None) or __name__
    return description, TypedArguments(name, fields, module, is_open=signature.var_keyword and not fixed)


def _field(parameter: inspect.Parameter, description: str | None, owner: Any) -> Any:
    """A parameter's type as it was written, since a resolved one has lost the constraints in its `Annotated`."""
    field = Any if parameter.annotation is parameter.empty else parameter.annotation
    while isinstance(text := getattr(field, "__forward_arg__", field), str):
        field = eval(text, {}, Scope(owner))  # type: ignore[arg-type]
    if description:
        field = Annotated[field, Field(description=description)]
    if (default := parameter.default) is not parameter.empty:
        field = Annotated[field, default if isinstance(default, FieldInfo) else Field(default=default)]
    return field


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Any]:
    """A schema's patterns are JavaScript's. One that Python cannot read is left to whoever runs the tool."""
    from jsonschema import Draft202012Validator

    with suppress(re.error):
        yield from Draft202012Validator.VALIDATORS["pattern"](validator, pattern, instance, schema)


class _Untitled(GenerateJsonSchema):
    """A field's title only repeats its name, and is paid for in every request."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _is_empty(text: str) -> bool:
    """What models send for a tool that needs no arguments."""
    return text.strip() in ("", "null")
