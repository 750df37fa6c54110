import asyncio
import json
import threading
from collections.abc import AsyncIterator
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import StatusCode, get_current_span

from plait import Chain, Context, NodeRunError, Paused, Resume
from plait.agents import Agent
from plait.messages import Message, ToolCall, Usage
from plait.middleware import cache, retry
from plait.models import UnavailableError
from plait.otel import Tracing
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from tests.support.watching import forever, wrapped


@pytest.fixture
def receiver():
    """The URL of an OTLP receiver on loopback, and the spans that it has been sent."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        server.shutdown()


def model_of(*replies):
    model = ScriptedModel(replies)
    model.attributes = {"provider": "openai", "model": "small"}
    return model


async def test_exported_spans_form_the_runs_tree_across_tasks_threads_and_streams(receiver, traces):
    url, spans = receiver
    traces.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    tracer, model = traces.provider.get_tracer("app"), model_of(UnavailableError("down"), "a b", "c d")

    def in_thread(text):
        with tracer.start_as_current_span("query"):
            return model.sync.invoke(text).text

    async def streaming(text) -> AsyncIterator[str]:
        yield text
        with tracer.start_as_current_span("between chunks"):
            await asyncio.sleep(0)

    async def mapping(_, ctx: Context):
        return await ctx.map(model, ["hi"])

    inner = Chain().parallel(thread=in_thread, stream=streaming).compile()
    app = Chain("support").then(inner, name="inner").then(mapping).compile(middleware={(..., "model"): retry(delay=0)})
    with tracer.start_as_current_span("request") as request:
        await app.stream("hi", callbacks=Tracing(traces.provider)).join()
        assert get_current_span() is request
    await asyncio.to_thread(traces.provider.shutdown)

    def tree(parent):
        return sorted((span.name, tree(span.span_id)) for span in spans if span.parent_span_id == parent)

    chat = ("chat small", [])
    arms = [("stream", [("between chunks", [])]), ("thread", [("query", [chat, chat])])]
    assert tree(b"") == [("request", [("support", [("inner", arms), ("mapping", [chat])])])]
    assert len({span.trace_id for span in spans}) == 1


async def test_a_span_lasts_until_its_stream_is_cancelled(traces):
    async def stalled(_) -> AsyncIterator[str]:
        yield "a"
        await forever()

    async with wrapped(stalled).stream(0, callbacks=Tracing(traces.provider)) as chunks:
        await anext(chunks)
        assert traces.open == 2
    assert [(span.attributes["plait.outcome"], span.status.is_ok) for span in traces.spans] == [("cancelled", True)] * 2


async def test_a_resumed_run_links_to_the_call_before(traces):
    async def ask(_, ctx: Context):
        return ctx.interrupt()

    app = wrapped(ask, store=MemoryStore())
    with pytest.raises(Paused) as pause:
        await app.invoke(0, callbacks=Tracing(traces.provider))
    answer = Resume(pause.value.run_id, {pause.value.interrupts[0].id: 1})
    await app.invoke(answer, callbacks=Tracing(traces.provider))
    first, second = (span for span in traces.spans if span.parent is None)
    assert (first.attributes["plait.outcome"], list(first.links)) == ("paused", [])
    assert [link.context.span_id for link in second.links] == [first.context.span_id]


async def test_model_spans_and_metrics_follow_the_conventions_and_a_cache_hit_costs_no_tokens(traces):
    reader = InMemoryMetricReader()
    reply = Message.assistant("hi", usage=Usage(10, 3, cached_tokens=4), finish_reason="stop")
    tracing = Tracing(traces.provider, MeterProvider([reader], shutdown_on_exit=False))
    app = wrapped(model_of(UnavailableError("down"), reply), cache(scope="all"), retry(delay=0), callbacks=tracing)
    await app.invoke("hi")
    await app.invoke("hi")

    failed, good, hit = (span for span in traces.spans if span.name == "chat small")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "UnavailableError")
    assert hit.attributes["plait.outcome"] == "answered"
    assert {key.removeprefix("gen_ai."): value for key, value in good.attributes.items() if "gen_ai" in key} == {
        "operation.name": "chat",
        "provider.name": "openai",
        "request.model": "small",
        "response.finish_reasons": ("stop",),
        "usage.input_tokens": 10,
        "usage.output_tokens": 3,
        "usage.cache_read.input_tokens": 4,
    }
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    tokens = {point.attributes["gen_ai.token.type"]: point.sum for point in points["gen_ai.client.token.usage"]}
    assert tokens == {"input": 10, "output": 3}
    assert [point.value for point in points["plait.node.errors"]] == [1]
    assert sum(point.count for point in points["plait.node.duration"]) == 5
    assert sum(point.count for point in points["gen_ai.client.operation.duration"]) == 2


async def test_an_agents_spans_name_its_model_and_tools(traces):
    def double(number: int) -> int:
        return 2 * number

    agent = Agent(model_of(ToolCall("c1", "double", '{"number": 2}'), "four"), tools=[double])
    await agent.invoke("2 + 2?", callbacks=Tracing(traces.provider, content=True))
    spans = {span.attributes.get("gen_ai.operation.name"): span.attributes for span in traces.spans}
    assert spans.keys() - {None} == {"invoke_agent", "chat", "execute_tool"}
    assert (spans["execute_tool"]["gen_ai.tool.name"], spans["execute_tool"]["gen_ai.tool.call.id"]) == ("double", "c1")
    assert [message["parts"][0]["type"] for message in json.loads(spans["chat"]["gen_ai.input.messages"])] == [
        "text",
        "tool_call",
        "tool_call_response",
    ]


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_recorded_only_on_request(content, traces):
    app = Chain().then(model_of("the reply")).then(lambda reply: int(reply.text)).compile()
    with pytest.raises(NodeRunError):
        await app.invoke("the question", callbacks=Tracing(traces.provider, content=content))
    recorded = "".join(span.to_json() for span in traces.spans)
    assert [text in recorded for text in ("the question", "the reply", "invalid literal")] == [content] * 3
