"""Typed output: the schema that a model is asked to follow, and the reading of its reply."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from plait.errors import UsageError, needs_extra
from plait.messages import Message
from plait.models.errors import InvalidOutputError

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class OutputType[T]:
    """A dataclass, pydantic model or TypedDict as a model's output. Its `schema` is for the option `output_schema`."""

    def __init__(self, cls: type[T]) -> None:
        with needs_extra("openai"):
            import pydantic

        self._name = getattr(cls, "__name__", repr(cls))
        try:
            self._adapter = pydantic.TypeAdapter(cls)
            schema = self._adapter.json_schema()
        except pydantic.PydanticUserError as error:
            raise UsageError(f"{self._name} cannot be a model's output: {error.message}") from error
        if reference := schema.pop("$ref", None):  # a recursive class; providers want an object at the top
            schema |= schema["$defs"][reference.rpartition("/")[2]]
        if schema.get("type") != "object":
            raise UsageError(f"a model's output is an object, and {self._name} is not: make it a field of a dataclass")
        self.schema: Mapping[str, Any] = schema

    def parse(self, reply: Message) -> T:
        """The value in the reply's text. An `InvalidOutputError` says what is wrong, in words for a model too."""
        from pydantic import ValidationError

        text = reply.text.strip()
        if fenced := _FENCED.fullmatch(text):  # from a server that does not enforce the schema
            text = fenced[1]
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, each['loc'])) or 'the text'}: {each['msg']}" for each in error.errors()[:10]]
            message = f"the reply is not a valid {self._name}: {'; '.join(faults)}"
            raise InvalidOutputError(message, partial=reply) from error


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """A JSON schema and every schema in it, for a caller that may edit each as it comes."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [*schema.get("$defs", {}).values(), *schema.get("properties", {}).values(), schema.get("items")]
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        children += schema.get(keyword, ())
    for child in children:
        yield from subschemas(child)


def is_closed(schema: Mapping[str, Any]) -> bool:
    """Whether it names every field and types every value, as providers need in order to enforce it."""
    return not any(
        (each.get("type") == "object" and ("properties" not in each or each.get("additionalProperties")))
        or each.keys().isdisjoint(("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"))
        for each in subschemas(dict(schema))
    )
