"""OpenTelemetry spans and metrics for runs: `add_global_callback(Tracing())`, or pass it as any other callback."""

import asyncio
import json
from time import perf_counter
from typing import Any, NamedTuple

from plait.callbacks import Absent, Callback, NodeRun, PrivateError
from plait.errors import NodeRunError, needs_extra
from plait.events import jsonable
from plait.messages import Media, Message, Part, Reasoning, ToolCall

with needs_extra("otel"):
    from opentelemetry import context, metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

__all__ = ["Tracing"]

_OPERATIONS = {
    "model": ("chat", "gen_ai.request.model"),
    "embedder": ("embeddings", "gen_ai.request.model"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "agent": ("invoke_agent", "gen_ai.agent.name"),
}
"""For a kind of node, its operation in the GenAI conventions, and the attribute that names what does it."""
_CONTENT_KEYS = {
    "model": ("gen_ai.input.messages", "gen_ai.output.messages"),
    "tool": ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result"),
}
_SECONDS = [0.001, 0.005, *(0.01 * 2**power for power in range(14))]
_TOKENS = [4**power for power in range(14)]
_PROPAGATOR = TraceContextTextMapPropagator()


class _Open(NamedTuple):
    span: trace.Span
    outside: context.Context
    began: float
    labels: dict[str, str]
    """Those of its attributes that have few values, and so suit a metric."""


class Tracing(Callback):
    """A span for the run and for each attempt at a node, and metrics of durations, errors and tokens.

    A node's span is current while its code runs, so spans that the code starts lie under it. The span of a resumed run
    links to that of the call before. Inputs, outputs and the texts of errors are recorded only with `content=True`,
    and those of private nodes never. The providers default to OpenTelemetry's global ones.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("plait", tracer_provider=tracer_provider)
        self._content = content
        self._open: dict[NodeRun, _Open] = {}
        meter = metrics.get_meter("plait", meter_provider=meter_provider)

        def histogram(name: str, unit: str, description: str) -> metrics.Histogram:
            bounds = _SECONDS if unit == "s" else _TOKENS
            return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=bounds)

        self._durations = histogram("plait.node.duration", "s", "How long an attempt at a node, or a run, took")
        self._model_durations = histogram("gen_ai.client.operation.duration", "s", "How long a model took")
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", "Tokens that a model read or wrote")
        self._errors = meter.create_counter("plait.node.errors", "{error}", "Attempts and runs that failed")

    def on_start(self, node: NodeRun, input: Any) -> None:
        name, labels = _identity(node)
        outside, is_run = context.get_current(), node.parent is None
        before = trace.get_current_span(_PROPAGATOR.extract(node.notes)).get_span_context() if is_run else None
        span = self._tracer.start_span(
            name,
            kind=trace.SpanKind.CLIENT if "gen_ai.provider.name" in labels else trace.SpanKind.INTERNAL,
            attributes={**labels, "plait.run_id": node.run_id, "plait.attempt": node.attempt},
            links=[trace.Link(before)] if before and before.is_valid else None,
        )
        self._open[node] = _Open(span, outside, perf_counter(), labels)
        context.attach(trace.set_span_in_context(span, outside))
        if is_run:
            _PROPAGATOR.inject(node.notes)
        if isinstance(input, ToolCall):
            span.set_attribute("gen_ai.tool.call.id", input.id)
        self._record_content(span, node, 0, input)

    def on_end(self, node: NodeRun, output: Any) -> None:
        span, _, _, labels = self._open[node]
        try:
            self._record_content(span, node, 1, output)
            if node.kind == "model" and node.attempt and isinstance(output, Message):
                self._record_reply(span, labels, output)
        finally:
            outcome = output.value if output is Absent.PAUSED or output is Absent.DISCARDED else "ok"
            self._end(node, {"plait.outcome": outcome if node.attempt else "answered"})

    def on_answered(self, node: NodeRun, output: Any) -> None:
        self.on_start(node, Absent.DISCARDED)
        self.on_end(node, output)

    def on_error(self, node: NodeRun, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._end(node, {"plait.outcome": "cancelled"})
            return
        span, _, _, labels = self._open[node]
        cause = (error.__cause__ if isinstance(error, NodeRunError) else None) or error
        outcome = {"plait.outcome": "error", "error.type": type(cause).__name__}
        if isinstance(error, PrivateError):
            outcome["error.type"] = error.kind
        try:
            self._errors.add(1, labels | outcome)
            span.set_status(trace.StatusCode.ERROR, str(error) if self._content else None)
            if self._content:
                span.record_exception(error)
        finally:
            self._end(node, outcome)

    def _end(self, node: NodeRun, outcome: dict[str, str]) -> None:
        span, outside, began, labels = self._open.pop(node)
        span.set_attributes(outcome)
        span.end()
        context.attach(outside)  # `detach` works only in the very task that attached
        seconds = perf_counter() - began
        self._durations.record(seconds, labels | outcome)
        if node.kind in ("model", "embedder") and node.attempt:
            self._model_durations.record(seconds, labels | outcome)

    def _record_reply(self, span: trace.Span, labels: dict[str, str], reply: Message) -> None:
        if reply.finish_reason:
            span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
        if (usage := reply.usage) is None:
            return
        for side, tokens in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            span.set_attribute(f"gen_ai.usage.{side}_tokens", tokens)
            self._tokens.record(tokens, labels | {"gen_ai.token.type": side})
        details = {
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }
        span.set_attributes({name: tokens for name, tokens in details.items() if tokens})

    def _record_content(self, span: trace.Span, node: NodeRun, side: int, value: Any) -> None:
        if self._content and span.is_recording() and not isinstance(value, Absent):
            key = _CONTENT_KEYS.get(node.kind, ("plait.input", "plait.output"))[side]
            if node.kind == "model":
                value = [_as_message(each, side) for each in (value if isinstance(value, list | tuple) else [value])]
            is_call = node.kind == "tool" and isinstance(value, ToolCall)
            span.set_attribute(key, value.arguments if is_call else json.dumps(jsonable(value)))


def _identity(node: NodeRun) -> tuple[str, dict[str, str]]:
    """The span's name, and its labels."""
    labels = {"plait.path": "/".join(node.path), "plait.kind": node.kind}
    if node.kind not in _OPERATIONS:
        return node.name, labels
    operation, key = _OPERATIONS[node.kind]
    labels |= {"gen_ai.operation.name": operation, key: str(node.attributes.get("model", node.name))}
    if provider := node.attributes.get("provider"):
        labels["gen_ai.provider.name"] = provider
    return f"{operation} {labels[key]}", labels


def _as_message(value: Any, is_reply: int) -> dict[str, Any]:
    """A message in the shape that the GenAI conventions give."""
    if not isinstance(value, Message):
        text = value if isinstance(value, str) else json.dumps(jsonable(value))
        value = Message.assistant(text) if is_reply else Message.user(text)
    if value.role == "tool":
        return {"role": "tool", "parts": [{"type": "tool_call_response", "id": value.call_id, "response": value.text}]}
    message = {"role": value.role, "parts": [_as_part(part) for part in value.parts]}
    return message | {"finish_reason": value.finish_reason or "stop"} if is_reply else message


def _as_part(part: Part) -> dict[str, Any]:
    match part:
        case str():
            return {"type": "text", "content": part}
        case Reasoning():
            return {"type": "reasoning", "content": part.text}
        case ToolCall():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
        case Media():
            return {"type": "media", "mime_type": part.media_type}
    return {"type": "opaque"}
