"""Cutting documents into passages that are small enough to embed and to quote."""

from collections.abc import Iterator

from plait.errors import UsageError, needs_extra
from plait.retrieval.bases import Splitter, positive
from plait.retrieval.document import Document, well_formed
from plait.retrieval.files import MARKDOWN_SUFFIXES
from plait.runtime import Context

# The library's time grows with the square of a text's length, so it is shown this many passages' worth at a time.
PASSAGES_IN_WINDOW = 50


class TextSplitter(Splitter):
    """Cuts at the largest boundary that gives passages of at most `size` characters: paragraph, sentence, then word.

    In Markdown files it goes by headings and code blocks first. Neighbours share up to `overlap` characters, by
    default a tenth of `size`.
    """

    def __init__(self, size: int = 1000, *, overlap: int | None = None) -> None:
        with needs_extra("retrieval"):
            import semantic_text_splitter

        self.size = positive("size", size)
        self.overlap = size // 10 if overlap is None else overlap
        if not 0 <= self.overlap < size:
            raise UsageError(f"overlap must be at least 0 and less than size, which is {size}, not {overlap!r}")
        self._plain = semantic_text_splitter.TextSplitter(size, self.overlap)
        self._markdown = semantic_text_splitter.MarkdownSplitter(size, self.overlap)

    def run(self, documents: list[Document], ctx: Context) -> list[Document]:
        return [
            Document(passage, document.source, dict(document.metadata))
            for document in documents
            for passage in self._passages(document)
        ]

    def _passages(self, document: Document) -> Iterator[str]:
        is_markdown = document.source.lower().endswith(MARKDOWN_SUFFIXES)
        splitter = self._markdown if is_markdown else self._plain
        text, start, window = well_formed(document.text), 0, self.size * PASSAGES_IN_WINDOW
        while start + window < len(text):
            passages = splitter.chunk_indices(text[start : start + window])
            # The window's edge may have cut the last passage short, so the next window starts with it.
            start += passages.pop()[0] if passages and passages[-1][0] else window - self.size
            yield from (passage for _, passage in passages)
        yield from splitter.chunks(text[start:])
