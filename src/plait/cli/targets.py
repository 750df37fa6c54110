"""Finding the graph that a command names, and the store that its runs belong in."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from inspect import isfunction
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from plait.builders.base import Builder
from plait.cli.exits import raised_at
from plait.draw.text import one_line
from plait.errors import CompileError, UsageError, suggest
from plait.runtime import Runnable
from plait.stores import MemoryStore, SQLiteStore, Store, open_store

App = Runnable[Any, Any]

DEFAULT_STORE = "plait.db"


def load(target: str) -> App:
    """Import `module:name` or `file.py:name`. A graph that has not been compiled is compiled with the defaults."""
    app: App = load_any(target, functions=False)
    return app


def load_any(target: str, *, functions: bool = True) -> Any:
    """The same, where a function will do too."""
    if "://" in target:
        raise UsageError("a target is module:name or file.py:name; to name a store by its URL, use --store")
    source, _, name = target.rpartition(":") if ":" in target and not target.endswith(".py") else (target, "", "")
    module = _import(source)
    graphs = [key for key, value in vars(module).items() if isinstance(value, Runnable | Builder)]
    if not name:
        raise UsageError(f"name the graph, as in {source}:NAME; {suggest('', graphs)}")
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{source} has no {name!r}: {suggest(name, graphs)}") from None
    if not isinstance(found, Runnable | Builder) and not (functions and isfunction(found)):
        raise UsageError(f"{target} is no graph, but of type {type(found).__name__}: {suggest(name, graphs)}")
    return found.compile() if isinstance(found, Builder) else found


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).expanduser().is_file():
        raise UsageError(f"there is no file {source!r}")
    if not is_file and not all(part.isidentifier() for part in source.replace("-", "_").split(".")):
        raise UsageError(f"{source!r} is neither a module nor a .py file; a target is module:name or file.py:name")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return _import_file(Path(source).expanduser().resolve()) if is_file else import_module(source)
    except CompileError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {source!r}, installed or in this folder") from None
        raise UsageError(f"importing {source} raised {type(error).__name__}: {error}{raised_at(error)}") from error


def _import_file(file: Path) -> ModuleType:
    """A file gets the name that it has as a module, so that both kinds of target give the same classes."""
    folder, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder, parts = folder.parent, [folder.name, *parts]
    sys.path.insert(0, str(folder))
    name = ".".join(parts)
    if folder != file.parent or getattr(sys.modules.get(name), "__file__", None) == str(file):
        return import_module(name)
    spec = spec_from_file_location(f"{name}_" if name in sys.modules else name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def store_for(app: App | None, named: str | None, *, may_create: bool) -> Iterator[Store]:
    """The store that was named, or the graph's own, or the default file. One in memory would end with the command."""
    store = open_store(named) if named is not None else app.store if app else None
    if store is None or isinstance(store, MemoryStore):
        store = SQLiteStore(DEFAULT_STORE)
        print(one_line(f"Store: {store.path}"), file=sys.stderr)
    if not may_create and isinstance(store, SQLiteStore) and not os.path.lexists(store.path):
        if named is not None:
            raise UsageError(f"there is no store at {store.path}")
        store = MemoryStore()
    with store if isinstance(store, AbstractContextManager) else nullcontext():
        yield store


@contextmanager
def stored(app: App, named: str | None, *, no_store: bool = False, may_create: bool = True) -> Iterator[App]:
    """The graph, bound to its store."""
    if no_store:
        yield app.bind(store=None)
        return
    with store_for(app, named, may_create=may_create) as store:
        yield app.bind(store=store)
