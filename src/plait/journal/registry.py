"""The classes that any stored value may have. It imports nothing, so a package can add its own at no cost."""

registered: dict[tuple[str, str], type] = {}
"""By module and name, so that a class which is defined again takes the place of the old one."""


def allow(cls: type) -> None:
    """Let stored values hold instances of a class, even where no annotation names it."""
    registered[cls.__module__, cls.__qualname__] = cls
