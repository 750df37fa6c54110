"""Which classes stored data may name, and which class a stored name means today. Nothing here imports a module."""

import sys
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, NewType, TypeVar, Union, get_args, get_origin

from plait.annotations import class_hints, resolve, show_type
from plait.errors import CodecError
from plait.journal.codec.forms import Converted, Fields, Form, Member, Names, form_of, unstorable
from plait.journal.codec.kinds import KINDS, SCALARS, Refusal, kind_of
from plait.journal.registry import registered

_LIBRARIES = sys.stdlib_module_names | {"pydantic", "pydantic_core", "msgspec", "typing_extensions"}


class Name(NamedTuple):
    """What stored data calls a class."""

    qualname: str
    module: str
    contested: bool = False
    """Whether another class had the same short name, in which case the short name alone will never do."""

    @classmethod
    def of(cls, named: type) -> Name:
        if stable := vars(named).get("__plait_stored__"):
            return cls(stable, "")
        module = named.__module__
        if module in ("__main__", "__mp_main__"):
            main = sys.modules.get(module)
            spec = getattr(main, "__spec__", None)
            module = spec.name if spec else PurePath(getattr(main, "__file__", module)).stem
        return cls(named.__qualname__, module)

    @property
    def short(self) -> str:
        return self.qualname.rpartition("<locals>.")[2]

    def __str__(self) -> str:
        return f"{self.module}.{self.qualname}" if self.module else self.qualname


class Classes:
    """The classes that stored data may name: those in `annotations`, in their fields, and their loaded subclasses.

    `upgrades` rewrites the stored fields of an instance whose field names no longer fit its class. `renamed` maps a
    stored name, with or without its module, to today's class. Registered classes are always allowed.
    """

    def __init__(
        self,
        annotations: Iterable[object] = (),
        *,
        upgrades: Mapping[type, Callable[[Fields], Fields]] | None = None,
        renamed: Mapping[str, type] | None = None,
    ) -> None:
        self.upgrades = dict(upgrades or {})
        self._renamed = dict(renamed or {})
        self._annotated = frozenset(_mentioned([*annotations, *self.upgrades, *self._renamed.values()]))
        self._by_short_name: dict[str, dict[Name, list[type]]] = {}
        self._extensions: dict[tuple[object, ...], Classes] = {}
        self._shown: dict[Name, type] = {}

    def extended(self, annotations: Iterable[object]) -> Classes:
        """These classes and those in `annotations`."""
        key = tuple(annotations)
        with suppress(KeyError, TypeError):  # An annotation need not be hashable.
            return self._extensions[key]
        wider = self
        if new := _mentioned(key).keys() - self._annotated:
            wider = Classes([*self._annotated, *new], upgrades=self.upgrades, renamed=self._renamed)
            wider._shown = self._shown
        if len(self._extensions) >= 512:  # Classes that are made anew on each call must not pile up.
            self._extensions.clear()
        with suppress(TypeError):
            self._extensions[key] = wider
        return wider

    def show(self) -> None:
        """Add these classes to the `shown` ones of all that this extends."""
        self._shown.update((Name.of(cls), cls) for cls in self._annotated)

    def shown(self) -> Classes:
        """These classes, and those of the questions that this process has asked with an extension of them."""
        return self.extended(self._shown.values())

    def name_of(self, cls: type) -> Name:
        """The name under which `cls` can be found again."""
        name = Name.of(cls)
        if self._exactly(name) is not cls:
            self._survey()
        found = self._exactly(name)
        if found is None:
            raise Refusal(
                f"no annotation names the class {name}, so it could not be loaded; "
                f"name it in a type annotation, or call plait.stores.register({cls.__name__})"
            )
        if found is not cls or self._renamed.get(str(name), cls) is not cls:
            raise Refusal(_twins(name))
        return name._replace(contested=len(self._by_short_name[name.short]) > 1)

    def resolve(self, name: Name) -> type:
        """The class that a stored name means today."""
        if found := self._renamed.get(str(name)) or self._exactly(name):
            return found
        self._survey()
        if found := self._exactly(name) or self._renamed.get(name.qualname) or self._renamed.get(name.short):
            return found
        namesakes = list(self._by_short_name.get(name.short, ()))
        if len(namesakes) == 1 and not name.contested and not _stayed(name, namesakes[0]):
            return self.resolve(namesakes[0])
        raise Refusal(
            f"its class {name} is gone, or no annotation names it; "
            f"annotate or register it, or name its successor with Migration(classes={{{str(name)!r}: ...}})"
        )

    def _exactly(self, name: Name) -> type | None:
        found = self._by_short_name.get(name.short, {}).get(Name(name.qualname, name.module))
        if found and len(found) > 1:
            raise Refusal(_twins(name))
        return found[0] if found else None

    def _survey(self) -> None:
        """Index what is loaded now. Under one name, annotated beats registered, which beats the newest subclass."""
        known = [*registered.values()]
        index: dict[str, dict[Name, list[type]]] = {}
        for cls in (*_mentioned([*self._annotated, *known], subclasses=True), *known):
            if form_of(cls):
                name = Name.of(cls)
                twins = index.setdefault(name.short, {}).setdefault(name, [])
                annotated = [twin for twin in twins if twin in self._annotated and twin is not cls]
                twins[:] = [*annotated, cls] if cls in self._annotated or not annotated else annotated
        self._by_short_name = index


def _twins(name: Name) -> str:
    return f"two different classes are called {name}; rename one, or give each a `__plait_stored__` name of its own"


def _stayed(name: Name, namesake: Name) -> bool:
    """Whether the stored class is still in its module, so that a namesake elsewhere is a different class."""
    outermost = getattr(sys.modules.get(name.module), "__dict__", {}).get(name.qualname.partition(".")[0])
    return name.module != namesake.module and getattr(outermost, "__module__", None) == name.module


def _mentioned(annotations: Iterable[object], subclasses: bool = False) -> dict[type, str]:
    """Each class that the annotations lead to, with the field through which it was first reached."""
    found: dict[type, str] = {}
    seen: dict[int, object] = {}
    queue = [(resolve(annotation), "") for annotation in annotations]
    for annotation, field in queue:
        if id(annotation) in seen:
            continue
        seen[id(annotation)] = annotation
        if not isinstance(annotation, type) or get_origin(annotation):
            queue += [(inner, field) for inner in _inside(annotation)]
            continue
        found[annotation] = field
        queue += [(hint, f"{annotation.__name__}.{name}") for name, hint in field_types(annotation).items()]
        if generic := getattr(annotation, "__pydantic_generic_metadata__", None):
            queue.append((generic["origin"], field))
        if subclasses and not _from_library(annotation):
            queue += [(subclass, field) for subclass in _subclasses(annotation)]
    return found


def _inside(annotation: Any) -> Iterable[object]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return map(type, arguments)
    if origin is not None:
        return arguments if origin is Union else (origin, *arguments)
    if isinstance(annotation, TypeVar):
        return map(resolve, (annotation.__bound__, *annotation.__constraints__))
    return [resolve(annotation.__supertype__)] if isinstance(annotation, NewType) else []


def _is_typed_dict(cls: type) -> bool:
    return hasattr(cls, "__required_keys__")


@lru_cache(maxsize=4096)
def field_types(cls: Any) -> dict[str, Any]:
    """The annotations of a class that is stored field by field."""
    form = form_of(cls)
    if isinstance(form, Converted | Member) or not (form or _is_typed_dict(cls)):
        return {}
    return class_hints(cls)


def type_names(form: Form) -> Names:
    """The annotation of each field, as text."""
    return tuple(show_type(field_types(form.cls).get(field, Any)) for field in form.fields)


def _subclasses(cls: type) -> list[type]:
    return type.__subclasses__(cls)  # Unbound, since `cls` may be a metaclass.


def _from_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def _may_be_stored(cls: type) -> bool:
    """Whether any instance of this class, or of a subclass, can be stored."""
    if cls in SCALARS or cls is Any or kind_of(cls) or form_of(cls) or _is_typed_dict(cls):
        return True
    if issubclass(cls, type):
        return False
    if cls.__module__ == "collections.abc":
        return cls.__name__ != "Callable" and not issubclass(cls, abc.Iterator | abc.AsyncIterable | abc.Awaitable)
    if getattr(cls, "_is_protocol", False) or cls.__module__ in ("numbers", "os"):
        return True
    return any(cls in kind.__mro__ for kind in KINDS) or any(map(_may_be_stored, _subclasses(cls)))


def require_storable(annotation: object) -> None:
    """Raise `CodecError` if the annotation names a class of which no instance can be stored."""
    for cls, field in _mentioned([annotation]).items():
        if not _may_be_stored(cls):
            raise CodecError(f"in the field {field}, {unstorable(cls)}" if field else unstorable(cls))
