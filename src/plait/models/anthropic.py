"""Anthropic's Messages protocol."""

import json
import re
from base64 import b64encode
from types import ModuleType
from typing import Any

import msgspec
from msgspec import Struct

from plait.errors import UsageError
from plait.messages import FinishReason, Media, Message, Part, ProviderPart, Reasoning, ToolCall, Usage
from plait.models.options import ModelOptions
from plait.models.output import is_closed
from plait.models.remote import Reader, RemoteModel, arguments_of, text_of, unsendable, without_none

DEFAULT_MAX_TOKENS = 8192
_LONGEST_PLAIN_REPLY = 21_000
"""In tokens. A longer one may take ten minutes, and Anthropic asks that it be streamed."""

_FINISH_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "filtered",
}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


class _Block(Struct):
    """The fields of any content block, or of any change to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct):
    """The fields of any event, or of a whole message."""

    type: str = ""
    index: int = 0
    delta: _Block | None = None
    content_block: dict[str, Any] | None = None
    message: _Event | str | None = None
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _OutputDetails(Struct):
    thinking_tokens: int = 0


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens_details: _OutputDetails = msgspec.field(default_factory=_OutputDetails)


_decode = msgspec.json.Decoder(_Event).decode


class _Reader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._counts: dict[str, Any] = {}
        self._open: dict[int, tuple[dict[str, Any], list[str]]] = {}
        """Blocks that may get their input in pieces, with the pieces so far."""

    def read_whole(self, body: bytes) -> list[Part]:
        message = _decode(body)
        self.error = message.error
        self._note(message.stop_reason, message.usage)
        parts: list[Part] = []
        for index, block in enumerate(message.content or ()):
            parts += self._start(index, block) + self._stop(index)
        return parts

    def read_event(self, data: bytes) -> list[Part]:
        if data == b"[DONE]":  # added by some gateways
            return []
        event = _decode(data)
        match event.type:
            case "content_block_delta" if event.delta:
                return self._continue(event.index, event.delta)
            case "content_block_start" if event.content_block:
                return self._start(event.index, event.content_block)
            case "content_block_stop":
                return self._stop(event.index)
            case "message_start" if isinstance(event.message, _Event):
                self._note(None, event.message.usage)
            case "message_delta":
                self._note(event.delta.stop_reason if event.delta else None, event.usage)
            case "message_stop":
                self.ended = True
        self.error = event.error
        return []

    def _start(self, index: int, fields: dict[str, Any]) -> list[Part]:
        block = msgspec.convert(fields, _Block)
        if block.type in ("text", "thinking", ""):
            return self._continue(index, block)
        self._open[index] = fields, []
        if block.type != "tool_use":
            return []
        self.has_calls = True
        return [ToolCall(block.id or "", block.name or "", index=index)]

    def _continue(self, index: int, delta: _Block) -> list[Part]:
        if delta.text:
            return [delta.text]
        if delta.thinking or delta.signature:
            return [Reasoning(delta.thinking or "", self.origin, delta.signature or "")]
        if delta.partial_json and index in self._open:
            fields, pieces = self._open[index]
            pieces.append(delta.partial_json)
            if fields["type"] == "tool_use":
                return [ToolCall(arguments=delta.partial_json, index=index)]
        return []

    def _stop(self, index: int) -> list[Part]:
        if index not in self._open:
            return []
        fields, pieces = self._open.pop(index)
        if fields["type"] == "tool_use":
            whole = json.dumps(fields.get("input") or {}, ensure_ascii=False)
            return [] if pieces else [ToolCall(arguments=whole, index=index)]
        if pieces:
            fields["input"] = arguments_of(ToolCall(arguments="".join(pieces)))
        return [ProviderPart(self.origin, json.dumps(fields))]

    def _note(self, stop_reason: str | None, counts: dict[str, Any] | None) -> None:
        if stop_reason:
            self.finish_reason = _FINISH_REASONS.get(stop_reason, "error")
        if counts:
            self._counts |= without_none(counts)  # running totals, of which an event may give only some
            usage = msgspec.convert(self._counts, _Usage)
            read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
            thought = usage.output_tokens_details.thinking_tokens
            self.usage = Usage(usage.input_tokens + read + written, usage.output_tokens, read, written, thought)


class AnthropicChat(RemoteModel):
    """A model at Anthropic, or at any `base_url` that speaks Messages. It needs the extra `anthropic`."""

    _provider = "anthropic"
    _path = "/v1/messages"
    _reader = _Reader

    @staticmethod
    def _make_client(sdk: ModuleType, **settings: Any) -> Any:
        if settings["base_url"]:  # servers that speak both protocols publish one address, which ends in /v1
            settings["base_url"] = settings["base_url"].rstrip("/").removesuffix("/v1")
        client = sdk.AsyncAnthropic(**settings, open_telemetry=False)
        return client if client.api_key or client.auth_token or client.credentials else None

    def _request(self, messages: list[Message], options: ModelOptions, stream: bool) -> dict[str, Any]:
        max_tokens = options.get("max_tokens") or DEFAULT_MAX_TOKENS
        system = [block for each in messages if each.role == "system" for block in self._blocks(each, _CallIds())]
        body = {
            "system": system or None,
            "messages": self._turns(messages),
            "max_tokens": max_tokens,
            "stream": stream or max_tokens > _LONGEST_PLAIN_REPLY or None,
            "temperature": options.get("temperature"),
            "top_p": options.get("top_p"),
            "stop_sequences": options.get("stop") or None,
            "output_config": _output_config(options) or None,
        }
        if tools := options.get("tools"):
            body["tools"] = [
                {"name": spec.name, "description": spec.description, "input_schema": dict(spec.parameters)}
                for spec in (tool.spec for tool in tools)
            ]
            body["tool_choice"] = _tool_choice(options)
        return body

    def _turns(self, messages: list[Message]) -> list[dict[str, Any]]:
        turns: list[dict[str, Any]] = []
        ids = _CallIds()
        for message in messages:
            if message.role == "system":
                continue
            blocks = self._blocks(message, ids)
            role = "assistant" if message.role == "assistant" else "user"
            if message.role == "tool":
                result = {"type": "tool_result", "tool_use_id": ids.of(message.call_id), "is_error": message.is_error}
                blocks = [{**result, "content": blocks or [_text("(no output)")]}]
            elif not blocks and role == "user":  # left out, it would make the reply before it one to be continued
                blocks = [_text("(empty)")]
            elif blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):  # refused as a last block
                blocks.append(_text("(cut off)"))
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return turns

    def _blocks(self, message: Message, ids: _CallIds) -> list[dict[str, Any]]:
        blocks = []
        for part in message.parts:
            match part:
                case str() if part.strip():  # blank text is refused
                    blocks.append(_text(part))
                case Media():
                    blocks.append(_media(part, message))
                case ToolCall():
                    id = ids.new(part.id)
                    blocks.append({"type": "tool_use", "id": id, "name": part.name, "input": arguments_of(part)})
                case Reasoning() if part.signature and self._gets_back(part.provider):
                    blocks.append({"type": "thinking", "thinking": part.text, "signature": part.signature})
                case ProviderPart() if self._gets_back(part.provider):
                    blocks.append(json.loads(part.json))
        if all(block["type"] in ("text", "tool_use") for block in blocks):  # with thinking, the order must stand
            blocks.sort(key=lambda block: block["type"] == "tool_use")  # others write text after a call; it is refused
        return blocks


class _CallIds:
    """Ids as Anthropic wants them. Another provider's may have other characters, or recur in a later turn."""

    def __init__(self) -> None:
        self._latest: dict[str | None, str] = {}
        self._used: set[str] = set()

    def new(self, id: str) -> str:
        sent = re.sub(r"[^A-Za-z0-9_-]", "_", id)
        while not sent or sent in self._used:
            sent = f"{sent}_{len(self._used)}"
        self._used.add(sent)
        self._latest[id] = sent
        return sent

    def of(self, id: str | None) -> str | None:
        return self._latest.get(id, id)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _media(media: Media, message: Message) -> dict[str, Any]:
    if (text := text_of(media)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    elif media.media_type not in (*_IMAGE_TYPES, "application/pdf"):
        return _text(unsendable(media, message))
    elif media.url:
        source = {"type": "url", "url": media.url}
    else:
        source = {"type": "base64", "media_type": media.media_type, "data": b64encode(media.data).decode()}
    if media.is_image:
        return {"type": "image", "source": source}
    return without_none({"type": "document", "source": source, "title": media.name or None})


def _tool_choice(options: ModelOptions) -> dict[str, Any]:
    choice = options.get("tool_choice") or "auto"
    mode = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
    written: dict[str, Any] = {"type": mode} if mode else {"type": "tool", "name": choice}
    if options.get("parallel_tool_calls") is False and choice != "none":
        written["disable_parallel_tool_use"] = True
    return written


def _output_config(options: ModelOptions) -> dict[str, Any]:
    config: dict[str, Any] = without_none({"effort": options.get("reasoning_effort")})
    if schema := options.get("output_schema"):
        from anthropic import transform_schema

        if not is_closed(schema):  # transform_schema would turn a dict into an object that can only be empty
            raise UsageError("Anthropic cannot fill an output that has a dict or Any in it: use a list of dataclasses")
        config["format"] = {"type": "json_schema", "schema": transform_schema(dict(schema))}
    return config
