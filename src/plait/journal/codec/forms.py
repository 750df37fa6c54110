"""How an instance comes apart into fields, and is put together again without running its validators."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, Flag
from functools import cached_property, lru_cache, partial
from itertools import chain
from operator import attrgetter
from types import MemberDescriptorType
from typing import Any, Generic

import msgspec

from plait.errors import UsageError
from plait.journal.codec.kinds import SCALARS, Absent, Refusal, kind_of
from plait.journal.codec.recall import View, Views
from plait.journal.registry import allow

Names = tuple[str, ...]
Fields = dict[str, Any]

_EXTRA, _PRIVATE, _UNSET = "__pydantic_extra__", "__pydantic_private__", "__unset__"
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Form:
    """One storable class. An instance has the class's `fields`, and may have other attributes, its extras."""

    frozen = False

    def __init__(self, cls: Any, fields: Sequence[str]) -> None:
        self.cls = cls
        self.fields = tuple(fields)
        self.defaults: dict[str, Callable[[Fields], Any]] = {}
        """For each field that may be left out, what makes its value from the fields before it."""
        self.usual: Fields = {}
        """Those defaults that are known without running the user's code."""

    def split(self, value: Any) -> tuple[Names, tuple[Any, ...]]:
        """The names of the extras, and the values of the fields and then of the extras."""
        raise NotImplementedError

    def views(self, value: Any) -> Views:
        """Live views that give the very same objects for as long as the instance is not edited."""
        return (View(lambda value: chain(*self.split(value)), value),)

    def join(self, fields: Fields, extras: Fields) -> Any:
        """The instance with these extras and fields, which are all there and in order."""
        raise NotImplementedError

    def misfit(self, fields: Fields) -> str:
        """Why stored fields do not fit the class as it is today, or "" if they do."""
        if tuple(fields) == self.fields:
            return ""
        gone = [f"it no longer has the field {name!r}" for name in fields if name not in self.fields]
        new = [name for name in self.fields if name not in fields and name not in self.defaults]
        return ", and ".join(gone + [f"its new field {name!r} has no default" for name in new])

    def build(self, fields: Fields, extras: Fields) -> Any:
        """The instance with fields that fit, and with defaults for those that are left out."""
        if tuple(fields) == self.fields:
            return self.join(fields, extras)
        whole: Fields = {}
        for name in self.fields:
            whole[name] = fields[name] if name in fields else self.defaults[name](whole)
        return self.join(whole, extras)

    def add_default(self, name: str, missing: object, default: Any, factory: Any) -> None:
        """Let a field be left out, unless both its `default` and its `factory` are `missing`."""
        if factory is not missing:
            self.defaults[name] = lambda _: factory()
            if factory in (list, dict, set, tuple):
                self.usual[name] = factory()
        elif default is not missing:
            self.defaults[name] = lambda _: default
            self.usual[name] = default


class Converted(Form):
    """A class that was registered with `to` and `back`."""

    def __init__(self, cls: type, to: Callable[[Any], Any], back: Callable[[Any], Any], frozen: bool = False) -> None:
        super().__init__(cls, ["value"])
        self.to, self.back, self.frozen = to, back, frozen

    def split(self, value: Any) -> tuple[Names, tuple[Any, ...]]:
        try:
            return (), (self.to(value),)
        except Exception as error:
            raise Refusal(f"the `to` function registered for {self.cls.__qualname__} raised {error!r}") from error

    def join(self, fields: Fields, extras: Fields) -> Any:
        return self.back(fields["value"])


class Member(Form):
    """An enum's member is kept by its name, and a flag, which may be several members, by its number."""

    frozen = True

    def __init__(self, cls: type[Enum]) -> None:
        self.flag = issubclass(cls, Flag)
        super().__init__(cls, ["value" if self.flag else "name"])

    def split(self, value: Any) -> tuple[Names, tuple[Any, ...]]:
        if not self.flag and self.cls.__members__.get(value._name_) is not value:
            raise Refusal(f"{value!r} is not a declared member of its enum; declare it, or store its value")
        return (), (value._value_ if self.flag else value._name_,)

    def misfit(self, fields: Fields) -> str:
        if self.flag or "name" not in fields or fields["name"] in self.cls.__members__:
            return super().misfit(fields)
        return f"it no longer has the member {fields['name']!r}"

    def join(self, fields: Fields, extras: Fields) -> Any:
        return self.cls(fields["value"]) if self.flag else self.cls[fields["name"]]


class _Record(Form):
    """A class whose instances are nothing but their slots and `__dict__`. Both are read and written directly."""

    def __init__(self, cls: Any, fields: Sequence[str], frozen: bool, new: Callable[[Any], Any]) -> None:
        super().__init__(cls, fields)
        self.frozen, self.new = frozen, new
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        self.slots = {
            name: member
            for name, member in members.items()
            if isinstance(member, MemberDescriptorType) and not name.startswith("__msgspec")
        }
        self.derived = {"__orig_class__", *(name for name in members if isinstance(members[name], cached_property))}
        self.has_dict = bool(cls.__dictoffset__)
        only_slots = not self.has_dict and len(fields) > 1 and self.slots.keys() == set(fields)
        self.read_all = attrgetter(*fields) if only_slots else None
        self.read_holders = attrgetter("__class__", "__dict__" if self.has_dict else "__class__", *self.slots)

    def views(self, value: Any) -> Views:
        try:
            self.read_holders(value)
        except AttributeError:  # A slot is empty.
            return super().views(value)
        holders = View(self.read_holders, value)
        return (holders, vars(value), vars(value).values()) if self.has_dict else (holders,)

    def attributes(self, value: Any) -> Fields:
        found = dict(vars(value)) if self.has_dict else {}
        for name, slot in self.slots.items():
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
        return found

    def split(self, value: Any) -> tuple[Names, tuple[Any, ...]]:
        if self.read_all:
            try:
                return (), self.read_all(value)
            except AttributeError:
                pass
        found = self.attributes(value)
        if tuple(found) == self.fields:
            return (), tuple(found.values())
        values = [found.pop(name, Absent) for name in self.fields]
        extras = tuple(sorted(found.keys() - self.derived)) if found else ()
        return extras, (*values, *map(found.get, extras))

    def join(self, fields: Fields, extras: Fields) -> Any:
        return self.fill(self.new(self.cls), fields | extras)

    def fill(self, instance: Any, attributes: Fields) -> Any:
        for name, value in attributes.items():
            if value is Absent or name == _UNSET:
                continue
            if name in self.slots:
                self.slots[name].__set__(instance, value)
            elif self.has_dict:
                vars(instance)[name] = value
            else:
                raise Refusal(f"{self.cls.__qualname__} has no place for the stored attribute {name!r}; add the slot")
        return instance


class _NamedTuple(_Record):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls._fields, not cls.__dictoffset__, tuple.__new__)
        for name, default in cls._field_defaults.items():
            self.add_default(name, Absent, default, Absent)

    def attributes(self, value: Any) -> Fields:
        return super().attributes(value) | dict(zip(self.fields, value, strict=True))

    def join(self, fields: Fields, extras: Fields) -> Any:
        return self.fill(tuple.__new__(self.cls, fields.values()), extras)


class _Model(_Record):
    """A pydantic model. Its bookkeeping is stored as extras, and left out where it is as usual."""

    def __init__(self, cls: Any) -> None:
        frozen = bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
        super().__init__(cls, list(cls.model_fields), frozen, object.__new__)
        for name, field in cls.model_fields.items():
            if not field.is_required():
                self.add_default(name, None, field.default, field.default_factory)
                if field.default is None:
                    self.usual[name] = None
                self.defaults[name] = partial(self._default, field)

    @staticmethod
    def _default(field: Any, earlier: Fields) -> Any:
        return field.get_default(call_default_factory=True, validated_data=earlier)

    def views(self, value: Any) -> Views:
        return (*super().views(value), value.__pydantic_fields_set__)

    def attributes(self, value: Any) -> Fields:
        found = dict(vars(value))
        for name in (_EXTRA, _PRIVATE):
            if (held := getattr(value, name, None)) is not None:
                found[name] = held
        if unset := value.__pydantic_fields_set__ ^ {*self.fields, *found.get(_EXTRA, ())}:
            found[_UNSET] = tuple(sorted(unset))
        return found

    def build(self, fields: Fields, extras: Fields) -> Any:
        extra = extras.get(_EXTRA, {} if self.cls.model_config.get("extra") == "allow" else None)
        given = {*fields, *(extra or ())} ^ {*extras.get(_UNSET, ())}
        given &= {*fields, *(extra or ()), *extras}
        private: Any = extras.get(_PRIVATE, {} if self.cls.__private_attributes__ else None)
        for name, attribute in self.cls.__private_attributes__.items():
            if name not in private and attribute.default_factory:
                private[name] = attribute.default_factory()
            elif name not in private and attribute.default is not sys.modules["pydantic_core"].PydanticUndefined:
                private[name] = attribute.get_default()
        books = {"__pydantic_fields_set__": given, _EXTRA: extra, _PRIVATE: private}
        # A RootModel lacks two of the slots.
        return super().build(fields, extras | {k: v for k, v in books.items() if v is not None or k in self.slots})


def _dataclass(cls: Any) -> Form:
    fields = dataclasses.fields(cls)
    # A plain subclass of a frozen dataclass lets new attributes be set.
    frozen = "__dataclass_params__" in vars(cls) and cls.__dataclass_params__.frozen
    form = _Record(cls, [field.name for field in fields], frozen, object.__new__)
    for field in fields:
        form.add_default(field.name, dataclasses.MISSING, field.default, field.default_factory)
    return form


class _Struct(_Record):
    """A msgspec Struct with no `__post_init__`, since msgspec has no way to an instance that does not run that."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, cls.__struct_fields__, cls.__struct_config__.frozen, cls)
        for name, default in zip(reversed(self.fields), reversed(cls.__struct_defaults__), strict=False):
            factory = default.factory if isinstance(default, msgspec._core.Factory) else msgspec.NODEFAULT
            self.add_default(name, msgspec.NODEFAULT, default, factory)

    def join(self, fields: Fields, extras: Fields) -> Any:
        instance = self.cls(**fields)
        for name in (name for name, value in fields.items() if value is Absent):
            delattr(instance, name)
        return self.fill(instance, extras)


def _derives(cls: type, module: str, name: str) -> bool:
    """Whether `cls` derives from a class of an optional library, which it cannot unless that is loaded."""
    return getattr(sys.modules.get(module), name, None) in cls.__mro__


@lru_cache(maxsize=4096)
def form_of(cls: type) -> Form | None:
    """The form of exactly this class, or None if its instances would not come back exactly."""
    if converted := _converted.get(cls):
        return converted
    if issubclass(cls, Enum):
        return Member(cls)
    if issubclass(cls, msgspec.Struct):
        return None if hasattr(cls, "__post_init__") else _Struct(cls)
    hidden_state = [base for base in cls.__mro__ if base.__flags__ & _WRITTEN_IN_C and base not in (object, Generic)]
    if hidden_state:
        return _NamedTuple(cls) if hidden_state == [tuple] and hasattr(cls, "_field_defaults") else None
    if _derives(cls, "pydantic.main", "BaseModel"):
        return _Model(cls)
    if _derives(cls, "pydantic.networks", "AnyUrl"):
        return Converted(cls, str, cls, frozen=True)
    return _dataclass(cls) if dataclasses.is_dataclass(cls) else None


def unstorable(cls: type) -> str:
    """What to tell the user of a class that has no form."""
    why = ", being a Struct with __post_init__" if issubclass(cls, msgspec.Struct) else ""
    return (
        f"{cls.__module__}.{cls.__qualname__} cannot be stored{why}; use a dataclass, a pydantic model or builtin "
        f"types, or call plait.stores.register({cls.__name__}, to=..., back=...)"
    )


_converted: dict[type, Form] = {}


def register[C: type](cls: C, *, to: Callable[[Any], Any] | None = None, back: Callable[[Any], Any] | None = None) -> C:
    """Let stored values hold instances of `cls`, even where no annotation names it. Also works as a decorator.

    A class that is not a dataclass, pydantic model, msgspec Struct, named tuple or enum needs `to`, which turns an
    instance into a storable value, and `back`, which turns that value into an instance.
    """
    if not isinstance(cls, type) or cls in SCALARS or kind_of(cls):
        raise UsageError(f"register() takes a class that Plait does not store already, not {cls!r}")
    if callable(to) and callable(back):
        _converted[cls] = Converted(cls, to, back)
        form_of.cache_clear()
    elif to is not None or back is not None:
        raise UsageError(f"register({cls.__name__}) needs both `to` and `back` to be functions, or neither")
    elif form_of(cls) is None:
        raise UsageError(unstorable(cls))
    allow(cls)
    return cls
