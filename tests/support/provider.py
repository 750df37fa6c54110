"""A scripted provider on loopback that speaks both protocols, for what a real model cannot do on demand.

    async def test_retry(provider):
        provider.script(Response(429, headers={"retry-after": "1"}), "Hello there")
        model = provider.model()               # or provider.model("anthropic")
        ...
        assert provider.requests[1].body["messages"] == ...

A reply is a str or a `Message`, written in the protocol and form that the request asks for; `Cut` or `Held` around
one; raw `Events`; a raw `Response`; or a function from the `Request` to any of these.
"""

import json
import re
import select
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import pytest

from plait.messages import Message, ProviderPart, Reasoning, ToolCall, Usage


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: Any


@dataclass
class Response:
    """Exactly this status and body, which is sent as JSON unless it is bytes."""

    status: int = 200
    body: Any = b""
    headers: dict[str, str] = field(default_factory=dict)


class Events:
    """Exactly this stream. A dict or a str is an event's data, and bytes are sent as they are."""

    def __init__(self, *events):
        self.events = events


@dataclass
class Cut:
    """The connection drops after this many of the reply's events. A plain request gets no answer."""

    reply: Any
    after: int = 0


@dataclass
class Held:
    """The reply waits after this many of its events, or before a plain answer, until `release` is set."""

    reply: Any
    after: int = 0
    reached: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)


class Provider(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests: list[Request] = []
        self.connections = 0
        self._replies = deque()
        self._open = set()
        self._changed = threading.Condition()

    def script(self, *replies):
        self._replies.extend(replies)

    def model(self, protocol="openai", **settings):
        from plait.models import AnthropicChat, OpenAIChat

        cls = {"openai": OpenAIChat, "anthropic": AnthropicChat}[protocol]
        return cls("scripted", **{"base_url": self.url, **settings})

    def all_closed(self):
        """Whether the clients close every connection soon."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, timeout=10)

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=[0.005])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, request, client_address):
        with self._changed:
            self.connections += 1
            self._open.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        with self._changed:
            self._open.discard(request)
            self._changed.notify_all()


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.requests.append(request)
        reply = self.server._replies.popleft() if self.server._replies else Response(400, b"the script has run out")
        reply = reply(request) if callable(reply) else reply
        obstacle = reply if isinstance(reply, (Cut, Held)) else None
        reply = _in_protocol(obstacle.reply if obstacle else reply, request)
        if isinstance(reply, Events):
            self._send_events(reply.events, obstacle)
        else:
            self._meet(obstacle)
            content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self._start(
                reply.status, {"content-type": "application/json", "content-length": len(content)} | reply.headers
            )
            self.wfile.write(content)

    def _send_events(self, events, obstacle):
        self._start(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for sent, event in enumerate([*map(event_bytes, events), b""]):
            if obstacle and obstacle.after == sent:
                self._meet(obstacle)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _meet(self, obstacle):
        if isinstance(obstacle, Cut):
            raise ConnectionAbortedError
        if isinstance(obstacle, Held):
            obstacle.reached.set()
            while not obstacle.release.wait(0.005):
                if select.select([self.connection], [], [], 0)[0]:  # readable only once it is closed
                    raise ConnectionAbortedError


def event_bytes(event):
    if isinstance(event, dict):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()
    return event if isinstance(event, bytes) else f"data: {event}\n\n".encode()


def _in_protocol(reply, request):
    if isinstance(reply, (Events, Response)):
        return reply
    message = Message.assistant(reply) if isinstance(reply, str) else reply
    reason = message.finish_reason or ("tool_calls" if message.tool_calls else "stop")
    write = _anthropic if request.path.endswith("/messages") else _openai
    whole, events = write(message, reason, message.usage or Usage())
    return Events(*events) if request.body.get("stream") else Response(200, whole)


def _pieces(text):
    return re.findall(r"\s*\S+|\s+", text)


def delta(finish_reason=None, **fields):
    """One event of Chat Completions."""
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def _openai(message, reason, usage):
    reason = {"filtered": "content_filter"}.get(reason, reason)
    counts = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    events = [delta(role="assistant", content="")]
    events += [delta(reasoning_content=piece) for piece in _pieces(message.reasoning)]
    events += [delta(content=piece) for piece in _pieces(message.text)]
    calls = []
    for index, call in enumerate(message.tool_calls):
        calls.append({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
        fragments = [{**calls[-1], "function": {"name": call.name, "arguments": ""}}]
        fragments += [{"function": {"arguments": piece}} for piece in _pieces(call.arguments)]
        events += [delta(tool_calls=[{"index": index, **fragment}]) for fragment in fragments]
    content = {"content": message.text or None, "reasoning_content": message.reasoning or None, "tool_calls": calls}
    whole = {"choices": [{"index": 0, "message": content, "finish_reason": reason}], "usage": counts}
    return whole, [*events, delta(reason), {"choices": [], "usage": counts}, "[DONE]"]


def _anthropic(message, reason, usage):
    reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "filtered": "refusal"}
    stop = {"stop_reason": reasons.get(reason, reason)}
    read = {
        "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
    }
    written = {
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
    blocks, events = [], [{"type": "message_start", "message": {"usage": {**read, "output_tokens": 1}}}]
    for index, part in enumerate(message.parts):
        block, blanks, changes = _anthropic_block(part)
        blocks.append(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | blanks})
        events += [{"type": "content_block_delta", "index": index, "delta": change} for change in changes]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": written}, {"type": "message_stop"}]
    return {"type": "message", "content": blocks, **stop, "usage": read | written}, events


def _anthropic_block(part):
    """The whole block, the fields that are blank when it starts, and the changes that fill them."""
    match part:
        case ToolCall(id, name, arguments):
            changes = [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *_pieces(arguments)]]
            block = {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments or "{}")}
            return block, {"input": {}}, changes
        case Reasoning(text, _, signature):
            changes = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(text)]
            changes.append({"type": "signature_delta", "signature": signature})
            block = {"type": "thinking", "thinking": text, "signature": signature}
            return block, {"thinking": "", "signature": ""}, changes
        case ProviderPart():
            return json.loads(part.json), {}, []
    return (
        {"type": "text", "text": part},
        {"text": ""},
        [{"type": "text_delta", "text": each} for each in _pieces(part)],
    )
