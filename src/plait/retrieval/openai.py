"""Turning texts into vectors, at an OpenAI-compatible endpoint."""

import json
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

import msgspec

from plait.errors import needs_extra
from plait.models import OpenAIChat
from plait.retrieval.bases import Embedder, positive
from plait.retrieval.document import well_formed
from plait.runtime import Context


class OpenAIEmbedder(Embedder):
    """Asks OpenAI, or any server with its `/embeddings`, for vectors. It fails with the `ModelError`s of a chat model.

    Args:
        model: The provider's name for the model.
        base_url: Another endpoint than OpenAI's. It gets `api_key` and `headers`, and nothing from the environment.
        api_key: Without it and `base_url`, the key is `OPENAI_API_KEY`.
        headers: Sent with every request.
        dimensions: Asks for shorter vectors, from a model that can give them.
        batch_size: The texts in one request. The default keeps even the longest within OpenAI's 300,000 tokens.
        timeout: The seconds for which the endpoint may be silent.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        dimensions: int | None = None,
        batch_size: int = 32,
        timeout: float | None = 120,
    ) -> None:
        with needs_extra("openai"):
            import openai

            from plait.models.endpoint import Endpoint

        self.model = model
        self.dimensions = dimensions
        self.batch_size = positive("batch_size", batch_size)
        self._endpoint = Endpoint(openai, OpenAIChat._make_client, base_url, api_key, headers or {}, timeout)

    @property
    def space(self) -> str:
        return f"{self.model}-{self.dimensions}" if self.dimensions else self.model

    async def run(self, texts: list[str], ctx: Context) -> list[list[float]]:
        vectors: list[list[float]] = []
        for start in range(0, len(texts), self.batch_size):
            vectors += await self._embed(texts[start : start + self.batch_size])
        return vectors

    async def _embed(self, texts: list[str]) -> list[list[float]]:
        # The protocol refuses an empty string, which would fail its whole batch.
        request = {
            "model": self.model,
            "input": [well_formed(text) or " " for text in texts],
            "encoding_format": "float",
        }
        body = json.dumps(request | {"dimensions": self.dimensions} if self.dimensions else request).encode()
        async with aclosing(self._endpoint.post("/embeddings", body)) as parts:
            payload = b"".join([piece async for _, pieces in parts for piece in pieces])
        try:
            reply = msgspec.json.decode(payload, type=_Reply)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._endpoint.unreadable(str(error), payload) from None
        if reply.error:
            raise self._endpoint.refusal(reply.error)
        rows = sorted(reply.data, key=lambda row: row.index)
        if [row.index for row in rows] != list(range(len(texts))) or not all(row.embedding for row in rows):
            raise self._endpoint.unreadable(f"it lacks one vector for each of {len(texts)} texts", payload)
        return [row.embedding for row in rows]


class _Row(msgspec.Struct):
    embedding: list[float]
    index: int = 0
    """Servers that are built on protocol buffers leave out a zero."""


class _Reply(msgspec.Struct):
    data: list[_Row] = msgspec.field(default_factory=list)
    error: Any = None
