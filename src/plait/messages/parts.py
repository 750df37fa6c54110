"""What a message holds besides text. Stores keep these field by field, so a field is never renamed or removed."""

import os
from dataclasses import dataclass, field

from plait.errors import UsageError


@dataclass(frozen=True, slots=True)
class Media:
    """An image, a PDF or another file: its bytes, or a URL that the provider fetches.

    `Media("image/png", data)`, `Media("image/png", url="https://...")` or `Media.read("chart.png")`.
    """

    __plait_stored__ = "plait.Media"

    media_type: str
    data: bytes = field(default=b"", repr=False)
    url: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.media_type, str) or "/" not in self.media_type:
            raise UsageError(f"a media type is like 'image/png', not {self.media_type!r:.60}")
        if not isinstance(self.data, bytes):
            raise UsageError(f"a Media's data is bytes, not {type(self.data).__name__}; decode base64 text first")
        if self.data and self.url:
            raise UsageError("give a Media its data or its url, not both")

    @classmethod
    def read(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Media:
        """The file at `path`. Its extension gives its type, unless `media_type` does."""
        from mimetypes import guess_type
        from pathlib import Path

        file = Path(path)
        media_type = media_type or guess_type(file.name)[0]
        if media_type is None:
            raise UsageError(f"the name {file.name!r} does not say what kind of file it is; pass media_type=")
        return cls(media_type, file.read_bytes(), name=file.name)

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is JSON text as the model wrote it, and so may be malformed.

    In a chunk it is a fragment: any field may be empty, and `index` says which call it continues.
    """

    __plait_stored__ = "plait.ToolCall"

    id: str = ""
    name: str = ""
    arguments: str = ""
    index: int | None = field(default=None, compare=False, repr=False)
    provider: str = field(default="", repr=False)
    signature: str = field(default="", repr=False)
    """What `provider` attached to the call, and wants back with it."""

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, str):
            raise UsageError(
                f"a ToolCall's arguments are JSON text, not {type(self.arguments).__name__}: use json.dumps"
            )


@dataclass(frozen=True, slots=True)
class Reasoning:
    """What a model thought before it answered. It is sent back only to the `provider` that made it."""

    __plait_stored__ = "plait.Reasoning"

    text: str
    provider: str = ""
    signature: str = field(default="", repr=False)
    format: str = field(default="", repr=False)
    """The provider's own name for it, under which it goes back."""


@dataclass(frozen=True, slots=True)
class ProviderPart:
    """A piece of a reply that only its `provider` understands, such as encrypted reasoning. It goes back unchanged."""

    __plait_stored__ = "plait.ProviderPart"

    provider: str
    json: str = field(repr=False)


Part = str | Media | ToolCall | Reasoning | ProviderPart
