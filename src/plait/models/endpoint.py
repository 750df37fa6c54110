"""Requests to one endpoint through its provider's SDK: which credentials go there, and what its failures mean."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2

from plait.errors import UsageError
from plait.models.errors import (
    AuthenticationError,
    ContextTooLongError,
    FilteredError,
    ModelError,
    RateLimitError,
    UnavailableError,
    seconds_to_wait,
)
from plait.models.events import EventSplitter
from plait.models.transport import SharedConnections

_STATUS_OF_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}
_TOO_LONG = re.compile(r"context[ _](length|size|window|limit)|(prompt|input) is too long|input token count", re.I)
_FILTERED = re.compile(r"content_filter|content_policy|content filtering|invalid_prompt")


class Endpoint:
    """No error from here shows a key, or is chained to one of the SDK's, whose request and text may hold it."""

    def __init__(
        self,
        sdk: ModuleType,
        make_client: Callable[..., Any],
        base_url: str | None,
        api_key: str | None,
        headers: Mapping[str, str],
        timeout: float | None,
    ) -> None:
        api_key = api_key and api_key.strip()  # as read from a file
        if not all(text.isascii() and text.isprintable() for text in (api_key or "", *headers, *headers.values())):
            raise UsageError("the api_key or a header has a line break or a character that is not ASCII: copy it again")
        only_headers = None
        if base_url is not None:
            base_url = _checked_url(base_url)
            only_headers = httpx2.Headers({"Authorization": f"Bearer {api_key}"} if api_key else {})
            only_headers.update(headers)
        self._sdk = sdk
        self._client = make_client(
            sdk,
            base_url=base_url,
            api_key=api_key if base_url is None else "unused",  # any key stops the SDK from looking for one
            default_headers=headers,
            http_client=SharedConnections(only_headers),
            timeout=httpx2.Timeout(timeout, connect=min(10, timeout or 10)),
            max_retries=0,
        )
        if self._client is None:
            raise AuthenticationError(f"there is no key: pass api_key=, or set {sdk.__name__.upper()}_API_KEY")
        url = self._client.base_url
        self.url = str(url.copy_with(userinfo=b"", query=None)).rstrip("/")
        self._is_keyless = base_url is not None and not only_headers
        found = [getattr(self._client, name, None) for name in ("api_key", "auth_token") if base_url is None]
        self._secrets = [api_key, *found, *headers.values(), unquote(url.password), *url.params.values()]

    async def post(self, path: str, body: bytes) -> AsyncGenerator[tuple[bool, list[bytes]]]:
        """Yield `(True, [body])` for a plain reply, or `(False, events)` each time that more of a stream arrives."""
        try:
            # The SDK's typed methods cost more than all of Plait does, for each message sent and each chunk read.
            response = await self._client.post(path, content=body, cast_to=httpx2.Response, stream=True)
            async with aclosing(response):
                if "event-stream" not in response.headers.get("content-type", ""):
                    yield True, [await response.aread()]
                    return
                splitter = EventSplitter()
                async with aclosing(response.aiter_bytes()) as pieces:
                    async for piece in pieces:
                        yield False, splitter.feed(piece)
                yield False, splitter.feed(b"\n")  # some servers leave out the last blank line
                return
        except self._sdk.APIStatusError as error:
            failure = self.refusal(error.body, error.status_code, error.response.headers)
        except (self._sdk.APIConnectionError, httpx2.RequestError) as error:
            failure = self._unreachable(error)
        raise failure

    @staticmethod
    async def finish(rest: AsyncIterator[object]) -> None:
        """Read to the end of a response whose reply is complete, if that is near, so that its connection is reused."""
        with suppress(TimeoutError, ModelError):
            async with asyncio.timeout(0.25):
                async for _ in rest:
                    pass

    def refusal(self, body: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
        """The error for what the endpoint said, with a failing status or in the middle of a reply."""
        headers = headers or {}
        said, labels, implied_status = _read_error(body)
        code = status or implied_status
        cls, what = _classify(code, f"{labels} {said}")
        if cls is AuthenticationError and self._is_keyless:
            what = "wants a key: pass api_key=, since a base_url gets no key from the environment"
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
        return cls(
            f"{self.url} {what}. It said{f' (HTTP {status})' if status else ''}: {self._quote(said) or 'nothing'}",
            status=status,
            retryable=False if "insufficient_quota" in labels else retryable,
            retry_after=seconds_to_wait(headers),
        )

    def unreadable(self, fault: str, payload: bytes) -> ModelError:
        """The error for a success whose body is not in the protocol's format."""
        shown = self._quote(payload.decode(errors="replace"))
        return ModelError(f"{self.url} sent what is not a model's reply ({fault}); check base_url. It sent: {shown}")

    def _unreachable(self, error: BaseException) -> ModelError:
        cause = error if isinstance(error, httpx2.RequestError) else error.__cause__ or error
        detail = self._quote(str(cause))
        if isinstance(cause, httpx2.LocalProtocolError):
            return ModelError(f"the request to {self.url} cannot be sent; check the key and the proxy settings")
        if isinstance(cause, httpx2.ConnectError):
            return UnavailableError(f"cannot connect to {self.url}; check the address, and that it is up ({detail})")
        if isinstance(cause, httpx2.TimeoutException):
            return UnavailableError(f"{self.url} was silent for longer than the model's timeout")
        return UnavailableError(f"the connection to {self.url} broke before the end of the reply ({detail})")

    def _quote(self, text: str) -> str:
        """Another's text, made fit for an error: short, on one line, and with no secret, even half-masked."""
        for secret in filter(None, self._secrets):
            # A stand-in such as "x", for a server that wants no key, must not be cut out of every word.
            text = re.sub(re.escape(secret) if len(secret) > 5 else rf"\b{re.escape(secret)}\b", "***", text)
        words = ["***" if "***" in word else word for word in text[:400].split()]
        return "".join(filter(str.isprintable, " ".join(words)))


def _checked_url(base_url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(base_url := base_url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and base_url.isprintable():
            return base_url
    raise UsageError("base_url is not an http:// or https:// address, such as http://127.0.0.1:8080/v1")


def _read_error(body: Any) -> tuple[str, str, int]:
    """Its message, its type and code, and the HTTP status that those stand for."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if not isinstance(body, dict):
        return str(body or ""), "", 500
    code, kind = str(body.get("code")), str(body.get("type"))
    named = _STATUS_OF_ERROR_TYPE.get(code) or _STATUS_OF_ERROR_TYPE.get(kind, 500)
    status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else named
    return str(body.get("message") or json.dumps(body)), f"{kind} {code}", status


def _classify(status: int, text: str) -> tuple[type[ModelError], str]:
    if status == 429:
        return RateLimitError, "is limiting this key's rate or quota"
    if status == 413 or _TOO_LONG.search(text):
        return ContextTooLongError, "finds the messages too long: send fewer or shorter ones"
    if _FILTERED.search(text):
        return FilteredError, "filtered the request"
    if status in (401, 403):
        return AuthenticationError, "refused the key"
    if status in (408, 409) or status >= 500:
        return UnavailableError, "is failing or overloaded"
    if status == 404:
        return ModelError, "has no such model or path: check the model's name and base_url"
    if status < 400:
        return ModelError, "redirects, and a key is not sent on: give the final address as base_url"
    return ModelError, "refused the request"
