"""Turning texts into vectors, on this machine."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from plait.errors import needs_extra, suggest
from plait.retrieval.bases import Embedder
from plait.retrieval.document import RetrievalError, well_formed
from plait.retrieval.resource import Resource
from plait.runtime import Context

if TYPE_CHECKING:
    from fastembed import TextEmbedding

MINILM = "Xenova/all-MiniLM-L6-v2"

_registering = threading.Lock()


class FastEmbedder(Embedder):
    """Runs an embedding model on this machine's processor, with fastembed. The first use downloads it.

    `model` is any that `fastembed.TextEmbedding` lists. The default, all-MiniLM-L6-v2, takes 90 MB and reads English.
    """

    def __init__(self, model: str = MINILM, *, threads: int | None = None) -> None:
        self.model = model
        self._loaded = Resource("FastEmbedder", partial(_load, model, threads))

    @property
    def space(self) -> str:
        return self.model

    async def run(self, texts: list[str], ctx: Context) -> list[list[float]]:
        return await self._loaded.use(lambda model: [each.tolist() for each in model.embed(map(well_formed, texts))])

    async def embed_query(self, query: str) -> list[float]:
        [vector] = await self._loaded.use(lambda model: list(model.query_embed(well_formed(query))))
        return list(vector.tolist())


@contextmanager
def _load(model: str, threads: int | None) -> Iterator[TextEmbedding]:
    with needs_extra("fastembed"):
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        from huggingface_hub.constants import HF_HUB_CACHE

    with _registering:
        known = [each["model"] for each in TextEmbedding.list_supported_models()]
        if MINILM not in known:
            TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    if model.lower() not in map(str.lower, [*known, MINILM]):
        raise RetrievalError(f"fastembed has no model {model!r}: {suggest(model, known)}")
    try:
        # fastembed's own default is the temporary folder, which is emptied, and which other users can write to.
        loaded = TextEmbedding(model, os.environ.get("FASTEMBED_CACHE_PATH", HF_HUB_CACHE), threads)
    except Exception as error:
        raise RetrievalError(f"cannot load {model!r}, whose first use needs huggingface.co: {error}") from error
    yield loaded
