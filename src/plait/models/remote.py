"""A model behind an HTTP endpoint: one exchange for both protocols, and for plain and streamed replies."""

import json
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from types import ModuleType
from typing import Any, ClassVar, Unpack

import msgspec

from plait.errors import UsageError, needs_extra
from plait.messages import FinishReason, Media, Message, Part, ToolCall, Usage, new_message_id
from plait.models.chat import ChatModel
from plait.models.errors import UnavailableError
from plait.models.options import ModelOptions, check_tool_choice, merge_options
from plait.streams import concat


class Reader:
    """Reads one reply in a provider's format."""

    usage: Usage | None = None
    finish_reason: FinishReason | None = None
    error: Any = None
    """What the provider sent in place of the rest of the reply."""
    has_calls = False
    ended = False
    """Whether the provider has marked the end of its stream."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    @abstractmethod
    def read_whole(self, body: bytes) -> list[Part]: ...

    @abstractmethod
    def read_event(self, data: bytes) -> list[Part]: ...

    def last_parts(self) -> list[Part]:
        """What could not be given until the end."""
        return []


class RemoteModel(ChatModel):
    """A subclass knows a provider's format, and nothing about HTTP."""

    _provider: ClassVar[str]
    """The name of the SDK, and of the extra that installs it."""
    _path: ClassVar[str]
    _reader: ClassVar[type[Reader]]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 600,
        send_reasoning: bool = True,
        require_finish_reason: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        """
        Args:
            model: The provider's name for the model.
            base_url: Another endpoint than the provider's own. It gets `api_key` and `headers`, and nothing from the
                environment.
            api_key: Without it and `base_url`, the SDK finds a key in the environment.
            headers: Sent with every request, and kept out of errors as the key is.
            timeout: The seconds for which the endpoint may be silent.
            send_reasoning: Whether the endpoint gets its own reasoning back in later requests.
            require_finish_reason: Whether a reply is cut off if it ends in good order but does not say why.
            options: See `ModelOptions`.
        """
        with needs_extra(self._provider):
            sdk = __import__(self._provider)
            from plait.models.endpoint import Endpoint

        self.model = model
        self.attributes = {"provider": self._provider, "model": model}
        self._options = merge_options({}, options)
        self._send_reasoning = send_reasoning
        self._require_finish_reason = require_finish_reason
        self._endpoint = Endpoint(sdk, self._make_client, base_url, api_key, headers or {}, timeout)
        self._origin = f"{self._provider} {self._endpoint.url}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self._endpoint.url!r})"

    @staticmethod
    @abstractmethod
    def _make_client(sdk: ModuleType, **settings: Any) -> Any:
        """The SDK's async client, or `None` if it finds no key."""

    @abstractmethod
    def _request(self, messages: list[Message], options: ModelOptions, stream: bool) -> dict[str, Any]:
        """The request's body. Fields that are `None` are left out of it."""

    def _gets_back(self, provider: str) -> bool:
        """Whether a part that `provider` made is sent to this endpoint."""
        return self._send_reasoning and provider == self._origin

    async def generate(self, messages: list[Message], options: ModelOptions) -> Message:
        chunks = [chunk async for chunk in self._exchange(messages, options, stream=False)]
        # Joined even if there is one chunk, so that calls get their ids just as they do in a stream.
        return concat([Message.assistant(id=new_message_id()), *chunks])

    def generate_stream(self, messages: list[Message], options: ModelOptions) -> AsyncGenerator[Message]:
        return self._exchange(messages, options, stream=True)

    async def _exchange(self, messages: list[Message], options: ModelOptions, stream: bool) -> AsyncGenerator[Message]:
        endpoint = self._endpoint
        reader = self._reader(self._origin)
        async with aclosing(endpoint.post(self._path, self._encode(messages, options, stream))) as batches:
            async for is_whole, payloads in batches:
                for payload in payloads:
                    try:
                        parts = reader.read_whole(payload) if is_whole else reader.read_event(payload)
                    except (msgspec.DecodeError, UnicodeDecodeError) as error:
                        fault = str(error)
                    else:
                        fault = ""
                    if fault:
                        raise endpoint.unreadable(fault, payload)
                    if reader.error:
                        raise endpoint.refusal(reader.error)
                    if parts:
                        yield Message.assistant(parts)
                if reader.ended or is_whole:
                    await endpoint.finish(batches)
                    break
            else:
                if reader.finish_reason is None:
                    raise UnavailableError(f"{endpoint.url} closed the stream before the end of the reply")
        reason = reader.finish_reason or ("error" if self._require_finish_reason else "stop")
        if reason in ("stop", "tool_calls"):  # servers mix these two up, both ways
            reason = "tool_calls" if reader.has_calls else "stop"
        yield Message.assistant(reader.last_parts(), usage=reader.usage, finish_reason=reason)

    def _encode(self, messages: list[Message], options: ModelOptions, stream: bool) -> bytes:
        if not messages:
            raise UsageError("a model needs at least one message")
        for message in messages:
            if not isinstance(message, Message):
                raise UsageError(f"a model takes Messages, not {type(message).__name__}: use Message.user(text)")
        check_tool_choice(options)
        body = {"model": self.model, **self._request(messages, options, stream), **(options.get("extra_body") or {})}
        try:
            text = json.dumps(without_none(body), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise UsageError(f"a model's options must be JSON: {error}") from error
        return text.encode(errors="replace")  # providers refuse a lone surrogate, as a file's name may hold


def without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Malformed arguments count as none. Servers refuse a history that has them, and the call's result tells why."""
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except ValueError, RecursionError:
        return {}


def text_of(media: Media) -> str | None:
    """The content of a text file, which every provider takes as text."""
    is_text = media.media_type.startswith("text/") or media.media_type in ("application/json", "application/xml")
    return media.data.decode("utf-8-sig", errors="replace") if is_text and not media.url else None


def unsendable(media: Media, message: Message) -> str:
    """What stands for media that a protocol cannot carry. A tool's result stays in the history, so it must not fail."""
    what = f"{media.media_type} {'by URL' if media.url else 'data'}"
    if message.role != "tool":
        raise UsageError(f"this provider does not take {what} in a {message.role} message: send text, or a file's data")
    return f"[The result includes {what}, which cannot be shown here. {media.name or media.url}]"
