"""Choosing nodes by kind, name or path, as `options=`, `callbacks=` and `middleware=` do."""

from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

from plait.errors import Path, UsageError, suggest
from plait.graph.definition import Node, name_of
from plait.graph.plan import Plan

type Key = str | Node[Any, Any] | tuple[str | Node[Any, Any] | EllipsisType, ...]
"""A node's name or a kind; or a path, which may end in a kind. `(..., kind)` is that kind wherever it is called."""
type Assigned[T] = T | Sequence[T | Mapping[Any, T | Sequence[T]]] | Mapping[Any, T | Sequence[T]]
"""Things for every node, or a mapping from keys to things for some nodes, or a list with both."""


class Selector(NamedTuple):
    """Of all that lies under `prefix`: those of the kind `last`, and the node of that name."""

    prefix: Path
    last: str
    deep: bool
    """Whether it also stands for all that lies inside that node."""

    def matches(self, path: Path, kind: str) -> bool:
        depth = len(self.prefix)
        if len(path) <= depth or path[:depth] != self.prefix:
            return False
        return kind == self.last or (path[depth] == self.last and (self.deep or len(path) == depth + 1))

    def may_reach(self, path: Path) -> bool:
        """Whether it may match the node at `path`, or anything that this node calls."""
        return self.prefix[: len(path)] == path[: len(self.prefix)]


class Chooser[T]:
    """Finds the things that are for a node, in their order, without asking every selector."""

    def __init__(self, pairs: Sequence[tuple[Selector | None, T]]) -> None:
        self._pairs = pairs
        self._by_last: dict[str | None, list[int]] = {}
        for number, (selector, _) in enumerate(pairs):
            self._by_last.setdefault(selector.last if selector else None, []).append(number)

    def __call__(self, path: Path, kind: str) -> list[T]:
        numbers = sorted(number for last in {None, kind, *path} for number in self._by_last.get(last, ()))
        pairs = map(self._pairs.__getitem__, numbers)
        return [thing for selector, thing in pairs if not selector or selector.matches(path, kind)]


def select(plan: Plan, at: Path, key: Key, *, deep: bool | None) -> Selector:
    """Check a key against the graph at the path `at`. With `deep=None`, only a nested graph's inside is included."""
    parts = key if isinstance(key, tuple) else (key,)
    anywhere = len(parts) == 2 and parts[0] is ...
    names = [name_of(part) for part in parts if isinstance(part, str | Node)]
    if not names or len(names) != len(parts) - anywhere:
        raise UsageError(f"{key!r:.60} chooses no node: use a name, a kind, a tuple of names, or (..., kind)")
    *prefix, last = names
    if anywhere:
        return Selector(at, last, bool(deep))
    graph: Plan | None = plan
    for step in prefix:
        if graph is not None:
            if step not in graph.named:
                raise UsageError(f"{key!r} matches no node: {suggest(step, graph.named)}")
            graph = graph.named[step].graph  # what any other node calls cannot be known beforehand
    if graph is not None and last not in graph.named and last not in (kinds := set(_kinds(graph))):
        hint = f"for what a function calls, write (..., {last!r})"
        raise UsageError(f"{key!r} matches no node or kind: {suggest(last, [*graph.named, *sorted(kinds)])} ({hint})")
    node = graph and graph.named.get(last)
    return Selector((*at, *prefix), last, bool(node and node.graph) if deep is None else deep)


def assigned(given: Assigned[Any], plan: Plan, at: Path, *, deep: bool) -> list[tuple[Selector | None, Any]]:
    """Each thing in order, with the nodes that it is for. None stands for all."""
    pairs: list[tuple[Selector | None, Any]] = []
    for entry in listed(given):
        if not isinstance(entry, Mapping):
            pairs.append((None, entry))
            continue
        for key, things in entry.items():
            selector = select(plan, at, key, deep=deep)
            pairs += [(selector, thing) for thing in listed(things)]
    return pairs


def listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _kinds(plan: Plan) -> Iterator[str]:
    for node in plan.nodes[2:]:
        yield node.kind
        yield from getattr(node.spec.body, "inner_kinds", ())
    for nested in plan.nested:
        yield from _kinds(nested)
