"""`Chain`: the short form for a pipeline."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

from plait.builders.base import Builder, NodeOptions
from plait.graph.definition import END, START, BranchSpec, Definition, EdgeSpec, Line, declaring_line


class Chain[I = Any, O = Any](Builder[I, O]):
    """Steps that each take the output of the one before. By default a node is named after its function or graph."""

    _ends: tuple[tuple[str, tuple[str] | None], ...] = ((START, None),)
    """The nodes that the next step reads, each with the field that it fills."""
    _taken: dict[str, int]

    def then(self, node: object, *, name: str | None = None, **options: Unpack[NodeOptions]) -> Self:
        """Add a step. It takes the options of `Graph.add_node`."""
        line = declaring_line()
        name = self._add(name or self._name(node), node, options, line).name
        self._definition.edges += self._edges_to(name, line)
        self._ends = ((name, None),)
        return self

    def parallel(self, **arms: object) -> Self:
        """Run all the arms on the same input. The next step gets their outputs as fields, under these names."""
        line = declaring_line()
        if not arms:
            self._refuse("", "parallel() has no arms", "name each, as in parallel(a=f, b=g)", line)
        ends = tuple((self._add(self._name(key), arm, {}, line).name, (key,)) for key, arm in arms.items())
        self._definition.edges += [edge for name, _ in ends for edge in self._edges_to(name, line)]
        self._ends = ends
        return self

    def branch(self, condition: Callable[..., Any], arms: Mapping[Any, object]) -> Self:
        """Run the arm whose key `condition` returns. The next step gets that arm's output."""
        line = declaring_line()
        source = self._ends[0][0]
        if self._ends != ((source, None),):
            source = self._add(self._name("join"), None, {}, line).name
            self._definition.edges += self._edges_to(source, line)
        names = {key: self._name(key if isinstance(key, str) and key else arm) for key, arm in arms.items()}
        for key, name in names.items():
            self._add(name, arms[key], {}, line)
            self._definition.edges.append(EdgeSpec(source, name, line, conditional=True))
        self._definition.branches.append(BranchSpec(source, condition, names, line))
        self._ends = tuple((name, None) for name in names.values()) or self._ends
        return self

    def _define(self) -> Definition:
        definition = copy.copy(super()._define())
        last_step = definition.nodes[-1] if definition.nodes else definition
        definition.edges = [*definition.edges, *self._edges_to(END, last_step.line)]
        return definition

    def _edges_to(self, target: str, line: Line) -> list[EdgeSpec]:
        return [EdgeSpec(source, target, line, into=into) for source, into in self._ends]

    def _name(self, node: object) -> str:
        node = getattr(node, "_graph", None) or getattr(node, "_definition", node)
        found = node if isinstance(node, str) else getattr(node, "__name__", None) or getattr(node, "name", None)
        name = found.strip("<>") if isinstance(found, str) else type(node).__name__
        taken = self.__dict__.setdefault("_taken", {})
        taken[name] = taken.get(name, 0) + 1
        return name if taken[name] == 1 else self._name(f"{name}_{taken[name]}")
