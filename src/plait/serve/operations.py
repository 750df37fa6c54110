"""An operation of the API, declared once for both the router and the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from starlette.responses import Response
from starlette.routing import compile_path

from plait.serve.faults import Fault
from plait.wire import Parser

BODY = "plait.body"
"""Where a request's scope has its body, as bytes."""

_STREAM = {
    "description": "Server-sent events, each with JSON as its data: `run`, any `chunk`s, and `outcome` or `refused`.",
    "type": "object",
    "properties": {"event": {"type": "string"}, "data": {"type": "string", "contentMediaType": "application/json"}},
}
_REFUSALS = {
    "404": "There is no such run or conversation.",
    "409": "The run is busy, or an answer is spent.",
    "413": "The body is too large, or nested too deeply.",
    "422": "The request does not fit; `field` says where.",
    "429": "The server is at its limit.",
    "4XX": "The request is not allowed.",
    "503": "The server is shutting down, or cannot reach its store.",
}


class Operation(NamedTuple):
    """Its handler's name and docstring are those in the document. The handler takes the request, and its `body`."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Response]]
    reply: Any = dict[str, Any]
    body: Any = None
    modes: Sequence[str] = ()
    """The ways in which it answers with a run."""
    parameters: Mapping[tuple[str, str], Mapping[str, Any]] = {}
    """The schema of each optional parameter, by its place and name."""
    needs_store: bool = True

    @property
    def is_for_operator(self) -> bool:
        return self.path.startswith("/operator/")


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> dict[str, Any]:
        return {}  # a class that pydantic does not know may stand in an output

    def emit_warning(self, kind: object, detail: str) -> None:
        pass


def openapi(title: str, operations: Sequence[Operation]) -> dict[str, Any]:
    """The OpenAPI 3.1 document."""
    wanted: list[tuple[Any, JsonSchemaMode, Any]] = [("fault", "serialization", Fault)]
    wanted += [(index, "serialization", each.reply) for index, each in enumerate(operations)]
    wanted += [(index, "validation", each.body) for index, each in enumerate(operations) if each.body]
    schemas, shared = _Lenient(ref_template="#/components/schemas/{model}").generate_definitions(
        [(key, mode, Parser(annotation).adapter.core_schema) for key, mode, annotation in wanted]
    )
    paths: dict[str, dict[str, Any]] = {}
    for index, each in enumerate(operations):
        _, path, names = compile_path(each.path)
        places = [{"in": "path", "name": name, "required": True, "schema": {"type": "string"}} for name in names]
        places += [{"in": place, "name": name, "schema": schema} for (place, name), schema in each.parameters.items()]
        described = paths.setdefault(path, {})[each.method.lower()] = {
            "operationId": "operator_" * each.is_for_operator + each.handler.__name__,
            "summary": each.handler.__doc__,
            "tags": ["operator" if each.is_for_operator else "client"],
            "parameters": places,
            "responses": _responses(each, schemas[index, "serialization"], schemas["fault", "serialization"]),
        }
        if each.body:
            described["requestBody"] = {"required": True, "content": _json(schemas[index, "validation"])}
    info = {"title": title, "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": shared}}


def _responses(operation: Operation, reply: Any, fault: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "wait" in operation.modes or not operation.modes:
        found["200"] = {"description": "The reply.", "content": _json(reply)}
    if "stream" in operation.modes:
        content = found.setdefault("200", {"description": "The reply.", "content": {}})["content"]
        content["text/event-stream"] = {"schema": _STREAM}
    if {"wait", "background"}.intersection(operation.modes):
        found["202"] = {"description": "The run goes on.", "content": _json(reply)}
    found |= {status: {"description": text, "content": _json(fault)} for status, text in _REFUSALS.items()}
    found["500"] = {"description": "The run or the server failed.", "content": _json({"anyOf": [reply, fault]})}
    return found


def _json(schema: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
