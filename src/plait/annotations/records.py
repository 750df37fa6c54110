"""What a class declares: its fields, and the arguments that it gives to its generic bases."""

from collections import Counter, abc
from typing import Any, Literal, NamedTuple, NewType, TypeVar

from plait.annotations.forms import cached, split, substitute, union, variables
from plait.annotations.resolving import Scope, resolve, written_annotations

Kind = Literal["typeddict", "pydantic", "dataclass", "attrs", "struct", "namedtuple"]

_MARKS: dict[str, Kind] = {
    "__required_keys__": "typeddict",
    "__dataclass_fields__": "dataclass",
    "__pydantic_fields__": "pydantic",
    "__attrs_attrs__": "attrs",
    "__struct_fields__": "struct",
    "_field_defaults": "namedtuple",
}


class Field(NamedTuple):
    """One field of a record: a class that is made from its fields."""

    type: Any
    required: bool
    argument: str | None
    """The name under which the constructor takes it, if it does."""
    stored: bool = True
    """False for an `InitVar`, which can be written and not read."""


@cached
def kind_of(cls: Any) -> Kind | None:
    """Which kind of record a class is, if any."""
    if not isinstance(cls, type) or issubclass(cls, type):
        return None
    return next((kind for mark, kind in _MARKS.items() if hasattr(cls, mark)), None)


def class_hints(cls: Any) -> dict[str, Any]:
    """The resolved types of a class's fields, inherited ones included. `Page[int]` has its type variables filled."""
    fields = fields_of(cls)
    return {name: each[0] for name, each in (_declared(cls) if fields is None else fields).items()}


@cached
def _declared(t: Any) -> dict[str, tuple[Any, set[str]]]:
    """The type and the qualifiers of each annotated attribute."""
    cls = split(t)[0]
    found: dict[str, tuple[Any, set[str]]] = {}
    for base in reversed(cls.__mro__ if isinstance(cls, type) else ()):
        if written := written_annotations(base):
            scope, solved = Scope(base), _solved(t, base)
            for name, annotation in written.items():
                qualifiers: set[str] = set()
                hint = substitute(scope.read(annotation, (), qualifiers), solved)
                found[name] = hint, qualifiers
    if kind_of(cls) == "typeddict":  # Its bases are not in its MRO, and their type variables are not its own.
        for base in _bases(t):
            if kind_of(split(base)[0]):
                found |= {k: v for k, v in _declared(base).items() if k in found and split(base)[1]}
    return {name: each for name, each in found.items() if "ClassVar" not in each[1]}


@cached
def fields_of(t: Any) -> dict[str, Field] | None:
    """The fields of a record, or None for any other type."""
    cls = split(t)[0]
    kind = kind_of(cls)
    if kind is None:
        return None
    if kind == "pydantic":
        solved = _solved(t, cls)
        return {
            name: Field(substitute(resolve(f.annotation, cls), solved), f.is_required(), _alias(f) or name)
            for name, f in cls.__pydantic_fields__.items()
        }
    declared = _declared(t)
    fields = {}
    for name, required, argument in _constructor(cls, kind, declared):
        hint, qualifiers = declared.get(name, (Any, set()))
        # A TypedDict does not see these two in postponed annotations.
        required = "Required" in qualifiers or (required and "NotRequired" not in qualifiers)
        fields[name] = Field(hint, required and argument is not None, argument, "InitVar" not in qualifiers)
    return fields


def _alias(field: Any) -> str | None:
    return field.validation_alias if isinstance(field.validation_alias, str) else None


def _constructor(cls: Any, kind: Kind, declared: abc.Collection[str]) -> list[tuple[str, bool, str | None]]:
    """For each field: its name, whether it lacks a default, and the constructor's name for it."""
    if kind == "dataclass":
        from dataclasses import MISSING

        fields = [f for f in cls.__dataclass_fields__.values() if f.name in declared]
        return [(f.name, f.default is f.default_factory is MISSING, f.name if f.init else None) for f in fields]
    if kind == "attrs":
        return [(a.name, _is_no_default(a.default), a.alias if a.init else None) for a in cls.__attrs_attrs__]
    if kind == "struct":
        defaults = zip(reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False)
        optional = {name for name, default in defaults if not _is_no_default(default)}
        return [(name, name not in optional, name) for name in cls.__struct_fields__]
    if kind == "namedtuple":
        return [(name, name not in cls._field_defaults, name) for name in cls._fields]
    return [(name, name in cls.__required_keys__, name) for name in declared]


def _is_no_default(default: Any) -> bool:
    return type(default).__name__ in ("_Nothing", "NoDefaultType")


def allows_extras(cls: Any) -> bool:
    """Whether a record takes fields that it does not declare."""
    return kind_of(cls) == "pydantic" and cls.model_config.get("extra") == "allow"


def may_have(cls: type, name: str) -> bool:
    """Whether a value may have an attribute that its class does not declare: the class's code or a subclass adds it."""
    if any(name in vars(each) or name in class_hints(each) for each in _descendants(cls)):
        return True
    if allows_extras(cls):
        return True
    signs = {name} if kind_of(cls) else {name, "setattr", "__setattr__", "__dict__", "vars"}
    for base in cls.__mro__:
        if base.__module__ == "pydantic.main":
            continue
        if "__getattr__" in vars(base) or base.__name__ in ("SimpleNamespace", "Namespace"):
            return True
        for key, method in vars(base).items():
            code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
            if code and not key.startswith("__annotate") and not signs.isdisjoint(code.co_names + code.co_consts):
                return True
    return False


def _descendants(cls: type) -> abc.Iterator[type]:
    children: list[type] = [] if cls.__module__ == "builtins" else type.__subclasses__(cls)
    for child in children:
        yield child
        yield from _descendants(child)


def defines(cls: type, name: str) -> bool:
    """Whether a class or one of its bases, and not just its metaclass, has this attribute."""
    return any(name in vars(base) for base in cls.__mro__)


@cached
def protocol_members(cls: type) -> frozenset[str] | None:
    """The attributes that a protocol asks for, or None if the class is not a protocol."""
    if not vars(cls).get("_is_protocol"):
        return None
    found: set[str] = set()
    for base in cls.__mro__:
        if base.__name__ not in ("object", "Protocol", "Generic"):
            found.update(written_annotations(base))
            found.update(name for name, value in vars(base).items() if _is_member(name, value))
    return frozenset(found)


def _is_member(name: str, value: Any) -> bool:
    if name.startswith("__"):
        return callable(value) and not name.startswith(("__init", "__annotate", "__subclasshook", "__class_getitem"))
    return not name.startswith(("_abc_", "_is_protocol", "_is_runtime_protocol"))


def widen(t: Any) -> Any:
    """The type behind a NewType, or the most that a type variable can stand for."""
    while isinstance(t, NewType | TypeVar):
        if isinstance(t, NewType):
            t = resolve(t.__supertype__, t)
        else:
            t = union(resolve(limit, t) for limit in t.__constraints__ or (t.__bound__ or Any,))
    return t


def tuple_items(t: Any) -> tuple[Any, ...]:
    """The arguments of any tuple type: `(int, str)`, or `(int, ...)` for any length."""
    origin, args = split(t)
    if origin is tuple and t is not tuple:
        return args
    if kind_of(origin) == "namedtuple":
        return tuple(class_hints(t).values())
    return next((tuple_items(base) for base in _bases(t) if issubclass(split(base)[0], tuple)), (Any, ...))


def arguments_as(t: Any, base: type) -> tuple[Any, ...]:
    """The arguments that `t` gives to one of its bases, as far as they are known: `str` is a `Sequence` of `(str,)`."""
    origin, args = split(t)
    if origin is base:
        return args
    if kind_of(origin) == "typeddict":
        return str, Any
    if origin.__module__ in ("builtins", "collections", "collections.abc") and not issubclass(origin, tuple):
        if origin is Counter and args:
            return args[0], int
        if origin is abc.ItemsView and args:
            return (tuple[args],)  # type: ignore[valid-type]
        if origin is enumerate:
            return ()
        if origin is abc.Coroutine:
            return args[2:]
        return (str,) if origin is str else (int,) if origin in (bytes, bytearray, range) else args
    if issubclass(origin, tuple) and base.__module__ == "collections.abc":
        return (union(item for item in tuple_items(t) if item is not ...),)
    for parent in _bases(t):
        if is_subclass(split(parent)[0], base) and (found := arguments_as(parent, base)):
            return found
    return ()


def is_subclass(cls: type, base: type) -> bool:
    """`issubclass`, which for a protocol or a TypedDict asks only whether it is inherited."""
    if vars(base).get("_is_protocol") or kind_of(base) == "typeddict":
        return base in cls.__mro__
    return issubclass(cls, base)


def _solved(t: Any, base: type) -> dict[Any, Any]:
    names = variables(base)
    return dict(zip(names, map(resolve, arguments_as(t, base)), strict=False)) if names else {}


def _bases(t: Any) -> list[Any]:
    cls, args = split(t)
    solved = dict(zip(variables(cls), args, strict=False))
    written = (resolve(base, cls) for base in (*vars(cls).get("__orig_bases__", ()), *cls.__bases__))
    return [substitute(base, solved) for base in written if split(base)[0].__module__ != "typing"]
