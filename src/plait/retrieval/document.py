"""The value that every part of retrieval passes on, its stored form, and the errors of retrieval."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from plait.errors import PlaitError, UsageError


class RetrievalError(PlaitError):
    """A source, an embedder or an index cannot be used."""


class LoadError(RetrievalError):
    """One source cannot be read. A loader raises it so that the source is named and the others still load."""


@dataclass(frozen=True, slots=True)
class Document:
    """A text, or a passage of one, and the place that it came from."""

    __plait_stored__ = "plait.Document"

    text: str
    source: str = ""
    """A file's absolute path, a URL, or a key of your own. The passages of a text share it."""
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)
    """JSON values, such as `{"page": 3}`."""
    score: float | None = None
    """Set by a search. Higher is better, on a scale that is the retriever's own."""

    @property
    def id(self) -> str:
        """A digest of all but the score, so a passage that has not changed is never indexed twice."""
        return hashlib.blake2b(to_json(self).encode(), digest_size=16).hexdigest()


def to_json(document: Document) -> str:
    """The form in which an index keeps a document. It is ASCII, so any database returns any text exactly."""
    fields = [document.text, document.source, document.metadata]
    try:
        stored = json.dumps(fields, sort_keys=True, allow_nan=False)
        if document.metadata and json.loads(stored) != fields:
            raise ValueError("a tuple, or a key that is not a string, would come back changed")
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"the metadata of a document from {document.source!r} cannot be indexed ({error}): "
            "use only strings, numbers, booleans, None, lists, and dicts with string keys"
        ) from None
    return stored


def from_json(stored: str, score: float) -> Document:
    """The document that `to_json` stored, as a search found it."""
    text, source, metadata = json.loads(stored)
    return Document(text, source, metadata, score)


def well_formed(text: str) -> str:
    """The text with "?" for each lone surrogate, which libraries in other languages refuse."""
    return text.encode(errors="replace").decode()
