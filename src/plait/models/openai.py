"""The Chat Completions protocol, as OpenAI and the many servers that follow it speak it."""

import json
import os
from base64 import b64encode
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from plait.messages import FinishReason, Media, Message, Part, ProviderPart, Reasoning, ToolCall, Usage
from plait.models.options import TOOL_MODES, ModelOptions
from plait.models.output import is_closed, subschemas
from plait.models.remote import Reader, RemoteModel, arguments_of, text_of, unsendable

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length"], "length"),
    **dict.fromkeys(["content_filter", "safety", "recitation", "refusal"], "filtered"),
}
_NOT_STRICT = ("oneOf", "allOf", "not", "prefixItems", "uniqueItems")
_STRICT_FORMATS = (None, "date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3"}


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None
    """Where Gemini puts its signature."""


class _Content(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None
    extra_content: Any = None


class _Choice(Struct):
    index: int | None = None
    delta: _Content | None = None
    message: _Content | None = None
    finish_reason: str | None = None
    error: Any = None


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None

    def counted(self) -> Usage:
        read = self.prompt_tokens_details or _TokenDetails()
        written = self.completion_tokens_details or _TokenDetails()
        return Usage(
            input_tokens=self.prompt_tokens or 0,
            output_tokens=self.completion_tokens or 0,
            cached_tokens=read.cached_tokens or 0,
            cache_write_tokens=read.cache_write_tokens or 0,
            reasoning_tokens=written.reasoning_tokens or 0,
        )


class _Completion(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Completion).decode


class _Reader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._fields_to_return: dict[str, Any] = {}

    def read_whole(self, body: bytes) -> list[Part]:
        parts = self.read_event(body)
        # These calls are whole, whatever indexes the server gave them.
        return [replace(part, index=place) if isinstance(part, ToolCall) else part for place, part in enumerate(parts)]

    def read_event(self, data: bytes) -> list[Part]:
        parts: list[Part] = []
        if data == b"[DONE]":
            self.ended = True
            return parts
        completion = _decode(data)
        self.error = completion.error
        if completion.usage:
            self.usage = completion.usage.counted()  # some servers repeat a running total
        for choice in completion.choices or ():
            if choice.index:
                continue
            self.error = self.error or choice.error
            if content := choice.delta or choice.message:
                self._read_content(content, parts)
            if choice.finish_reason and self.finish_reason in (None, "stop"):
                self.finish_reason = _FINISH_REASONS.get(choice.finish_reason.lower(), "error")
        return parts

    def _read_content(self, content: _Content, parts: list[Part]) -> None:
        if thought := content.reasoning_content or content.reasoning:
            format = "reasoning_content" if content.reasoning_content else "reasoning"
            parts.append(Reasoning(thought, self.origin, format=format))
        if text := content.content:
            if isinstance(text, str):
                parts.append(text)
            else:
                parts += [str(block["text"]) for block in text if block.get("text")]
        if content.refusal:
            self.finish_reason = "filtered"
            parts.append(content.refusal)
        if content.tool_calls:
            parts += map(self._read_call, content.tool_calls)
        if content.reasoning_details:
            self._fields_to_return.setdefault("reasoning_details", []).extend(content.reasoning_details)
        if content.extra_content:
            self._fields_to_return["extra_content"] = content.extra_content

    def _read_call(self, call: _Call) -> ToolCall:
        self.has_calls = True
        function = call.function or _Function()
        arguments = json.dumps(function.arguments) if isinstance(function.arguments, dict) else function.arguments
        signed = (self.origin, json.dumps(call.extra_content)) if call.extra_content else ("", "")
        return ToolCall(call.id or "", function.name or "", arguments or "", call.index, *signed)

    def last_parts(self) -> list[Part]:
        fields = self._fields_to_return
        if "reasoning_details" in fields:
            fields["reasoning_details"] = _join_details(fields["reasoning_details"])
        return [ProviderPart(self.origin, json.dumps(fields))] if fields else []


def _join_details(fragments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams a block of reasoning in pieces, and checks its signature against the whole."""
    details = []
    for (kind, _), group in groupby(fragments, lambda each: (each.get("type"), each.get("index"))):
        pieces = list(group)
        if key := {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(kind)):
            whole = {name: value for piece in pieces for name, value in piece.items() if value not in (None, "")}
            pieces = [whole | {key: "".join(str(piece.get(key) or "") for piece in pieces)}]
        details += pieces
    return details


class OpenAIChat(RemoteModel):
    """A model at OpenAI, or at any `base_url` that speaks Chat Completions. It needs the extra `openai`."""

    _provider = "openai"
    _path = "/chat/completions"
    _reader = _Reader

    @staticmethod
    def _make_client(sdk: ModuleType, **settings: Any) -> Any:
        has_key = settings["api_key"] or (settings["api_key"] is None and os.environ.get("OPENAI_API_KEY"))
        return sdk.AsyncOpenAI(**settings, admin_api_key="") if has_key else None

    def _request(self, messages: list[Message], options: ModelOptions, stream: bool) -> dict[str, Any]:
        # OpenAI's reasoning models refuse max_tokens, and some other servers ignore what replaced it.
        is_openai = (urlsplit(self._endpoint.url).hostname or "").endswith((".openai.com", ".azure.com"))
        body = {
            "messages": self._messages(messages),
            "max_completion_tokens" if is_openai else "max_tokens": options.get("max_tokens"),
            **{name: options.get(name) for name in ("temperature", "top_p", "reasoning_effort")},
            "stop": options.get("stop") or None,
        }
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if schema := options.get("output_schema"):
            body["response_format"] = {"type": "json_schema", "json_schema": _output_format(schema)}
        if tools := options.get("tools"):
            choice: Any = options.get("tool_choice")
            if choice and choice not in TOOL_MODES:
                choice = {"type": "function", "function": {"name": choice}}
            functions = [
                {"name": spec.name, "description": spec.description, "parameters": dict(spec.parameters)}
                for spec in (tool.spec for tool in tools)
            ]
            body |= {
                "tools": [{"type": "function", "function": function} for function in functions],
                "tool_choice": choice,
                "parallel_tool_calls": options.get("parallel_tool_calls"),
            }
        return body

    def _messages(self, messages: list[Message]) -> list[dict[str, Any]]:
        written: list[dict[str, Any]] = []
        for role, group in groupby(messages, lambda message: message.role):
            if role == "tool":
                written += _results(list(group))
            elif role == "assistant":
                written += [self._reply(message) for message in group if message.text or message.tool_calls]
            else:
                written += [{"role": role, "content": _content(message)} for message in group]
        return written

    def _reply(self, message: Message) -> dict[str, Any]:
        reply: dict[str, Any] = {"role": "assistant", "content": message.text or None}
        for part in message.parts:
            if isinstance(part, ToolCall):
                function = {"name": part.name, "arguments": part.arguments if arguments_of(part) else "{}"}
                call = {"id": part.id, "type": "function", "function": function}
                if part.signature and self._gets_back(part.provider):
                    call["extra_content"] = json.loads(part.signature)
                reply.setdefault("tool_calls", []).append(call)
            elif isinstance(part, Reasoning) and self._gets_back(part.provider):
                reply[part.format] = reply.get(part.format, "") + part.text
            elif isinstance(part, ProviderPart) and self._gets_back(part.provider):
                reply |= json.loads(part.json)
        return reply


def _results(results: list[Message]) -> list[dict[str, Any]]:
    """A result can hold only text, and nothing may stand between results: their media follow in a user's message."""
    written: list[dict[str, Any]] = []
    attachments = []
    for result in results:
        text = result.text
        if result.is_error and not text.lower().startswith("error"):
            text = f"Error: {text}"  # the protocol has no flag for it
        if media := [_media(part, result) for part in result.parts if isinstance(part, Media)]:
            attachments += [_text(f"From the result of the call {result.call_id}:"), *media]
            text = text or "The result is attached below."
        written.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
    return [*written, {"role": "user", "content": attachments}] if attachments else written


def _content(message: Message) -> str | list[dict[str, Any]]:
    parts = [part for part in message.parts if isinstance(part, (str, Media))]
    if all(isinstance(part, str) for part in parts):
        return message.text
    return [_text(part) if isinstance(part, str) else _media(part, message) for part in parts]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _media(media: Media, message: Message) -> dict[str, Any]:
    if (text := text_of(media)) is not None:
        return _text(f"{media.name}:\n{text}" if media.name else text)
    encoded = b64encode(media.data).decode()
    url = media.url or f"data:{media.media_type};base64,{encoded}"
    if media.is_image:
        return {"type": "image_url", "image_url": {"url": url}}
    if media.data and (format := _AUDIO_FORMATS.get(media.media_type)):
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": format}}
    if media.data and media.media_type == "application/pdf":
        return {"type": "file", "file": {"filename": media.name or "file.pdf", "file_data": url}}
    return _text(unsendable(media, message))


def _output_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Strict where that is possible: there, every field is required and no object has others."""
    schema = deepcopy(dict(schema))
    is_strict = is_closed(schema) and all(
        each.keys().isdisjoint(_NOT_STRICT) and each.get("format") in _STRICT_FORMATS for each in subschemas(schema)
    )
    if is_strict:
        for each in subschemas(schema):
            each.pop("default", None)
            if "$ref" in each:
                each.pop("description", None)
                each.pop("title", None)
            if "properties" in each:
                each.update(required=list(each["properties"]), additionalProperties=False)
    return {"name": "output", "schema": schema, "strict": is_strict}
