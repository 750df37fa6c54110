"""Loading the text, Markdown and PDF files of a folder."""

import asyncio
import io
import os
import re
import stat
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from plait.errors import needs_extra
from plait.retrieval.bases import Loader, positive
from plait.retrieval.document import Document, LoadError, RetrievalError

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")


class FileLoader(Loader):
    """Loads one file, or the files in a folder and below it whose names end in one of `suffixes`.

    A text file gives one document, in whatever encoding it was saved. A PDF gives one for each page with text, and
    `metadata["page"]`. A document's `source` is its file's absolute path.

    Names that start with a dot are passed over. A file larger than `max_bytes` cannot be loaded, nor can a link that
    leads out of the folder, since a folder from someone else could otherwise send any of your files to a model.
    """

    def __init__(
        self, *, suffixes: Iterable[str] = (*MARKDOWN_SUFFIXES, ".txt", ".rst", ".pdf"), max_bytes: int = 50_000_000
    ) -> None:
        self.suffixes = tuple(suffix.lower() for suffix in ([suffixes] if isinstance(suffixes, str) else suffixes))
        self.max_bytes = positive("max_bytes", max_bytes)

    async def sources(self, location: str | Path) -> list[str]:
        return await asyncio.to_thread(lambda: sorted(map(str, self._walk(_root(location)))))

    async def load(self, source: str, location: str | Path) -> list[Document]:
        return await asyncio.to_thread(self._load, Path(source), location)

    async def gone(self, sources: Collection[str], location: str | Path) -> list[str]:
        return await asyncio.to_thread(_deleted, sources, location)

    def _walk(self, root: Path) -> Iterator[Path]:
        """The files to load, and the folders that cannot be entered, so that loading names them with the reason."""
        if not root.is_dir():
            yield root
            return
        folders = [root]
        while folders:
            folder = folders.pop()
            try:
                entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
            except OSError:
                yield folder
                continue
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry))
                elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112 (Path.is_dir can raise)
                    # A folder inside the root is reached by its own name, so no link is followed and none can loop.
                    if not _inside(Path(entry), root):
                        yield Path(entry)
                elif entry.name.lower().endswith(self.suffixes):
                    yield Path(entry)

    def _load(self, path: Path, location: str | Path) -> list[Document]:
        if not _inside(path, _root(location)):
            raise LoadError("it is a link that leads out of the folder; index the place that it leads to")
        try:
            data = self._read(path)
        except OSError as error:
            raise LoadError(f"it cannot be read ({error.strerror})") from error
        if path.suffix.lower() == ".pdf" and data:
            pages = [(text, {"page": number}) for number, text in enumerate(_pdf_pages(data), 1)]
        else:
            pages = [(_decode(data), {})]
        return [Document(_tidy(text), str(path), metadata) for text, metadata in pages if text.strip()]

    def _read(self, path: Path) -> bytes:
        info = path.stat()
        if stat.S_ISDIR(info.st_mode):
            raise LoadError("it is a folder that cannot be listed; check its permissions")
        if not stat.S_ISREG(info.st_mode):  # Reading a pipe or a device might never end.
            raise LoadError("it is not a regular file")
        if info.st_size > self.max_bytes:
            raise LoadError(f"it has {info.st_size:,} bytes; to load it, raise max_bytes from {self.max_bytes:,}")
        return path.read_bytes()


def _root(location: str | Path) -> Path:
    if location == "":  # It would mean the current folder, but is far more often a variable that was not set.
        raise RetrievalError("the location is empty: name a file or a folder, or '.' for the current one")
    try:
        return Path(os.path.realpath(Path(location).expanduser(), strict=True))
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise RetrievalError(f"cannot open {str(location)!r} ({reason}): name a file or a folder") from error


def _inside(path: Path, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)


def _deleted(sources: Collection[str], location: str | Path) -> list[str]:
    """The sources below `location` that are known not to exist. One in a folder that cannot be listed may still."""
    root = _root(location)

    # Listing tells "a.md" from "A.md" after a rename, where a file system that ignores case would find both.
    @cache
    def listing_of(folder: Path) -> dict[str, bool] | None:
        try:
            return {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(folder)}
        except OSError:
            return None

    def is_deleted(path: Path) -> bool:
        folder = root
        for name in path.relative_to(root).parts:
            if (listing := listing_of(folder)) is None:
                return False
            folder /= name
            if listing.get(name) != (folder != path):  # It is missing, or a file and a folder have changed places.
                return True
        return False

    return [source for source in sources if Path(source).is_relative_to(root) and is_deleted(Path(source))]


def _decode(data: bytes) -> str:
    with needs_extra("retrieval"):
        import chardet

    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, no_match_encoding=None)["encoding"]
    if encoding is None:
        raise LoadError("it is not text; if it should be, save it as UTF-8")
    return data.decode(encoding, errors="replace")


def _pdf_pages(data: bytes) -> list[str]:
    with needs_extra("retrieval"):
        import pypdf

    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError as error:
        raise LoadError("the PDF needs a password; save a copy without one") from error
    except Exception as error:  # A damaged file makes pypdf raise errors of any class.
        raise LoadError(f"it cannot be read as a PDF ({error!r})") from error
    if not any(map(str.strip, pages)):
        raise LoadError("the PDF has no text; if it is a scan, run OCR on it first")
    return pages


def _tidy(text: str) -> str:
    """The same text whichever system saved it, and without a terminal's colour codes, which stick to words."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
