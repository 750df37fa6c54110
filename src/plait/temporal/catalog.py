"""The graphs and functions that a worker was given. A stored name is looked up here, and never imported."""

from collections.abc import Callable, Iterable
from inspect import isfunction
from typing import Any

from plait.errors import ResumeError, UsageError, suggest
from plait.graph.plan import Plan
from plait.journal.codec.classes import Name
from plait.runtime.runnable import Runnable

Target = Runnable[Any, Any] | Callable[..., Any]


class Catalog:
    def __init__(self, targets: Iterable[Target]) -> None:
        self.targets: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        for target in targets:
            if isinstance(target, Runnable):
                name, known_by = target._plan().name, id(target._plan())
            elif isfunction(target):
                name, known_by = str(Name.of(target)), id(target)  # type: ignore[arg-type]
            else:
                raise UsageError(f"a worker takes compiled graphs and functions, not {type(target).__name__}")
            if self.targets.setdefault(name, target) is not target:
                raise UsageError(f"a worker was given two things called {name!r}; name each, as in Graph(name=...)")
            self._names[known_by] = name

    def name_of(self, target: Plan | Callable[..., Any]) -> str | None:
        """Only the very object that was given has a name: a closure of the same code may hold other values."""
        runnable = getattr(target, "__self__", None)
        return self._names.get(id(runnable._plan() if isinstance(runnable, Runnable) else target))

    def find(self, name: str) -> Any:
        if name not in self.targets:
            raise ResumeError(f"the worker has not been given {name!r}: {suggest(name, self.targets)}")
        return self.targets[name]
