"""The shape of a graph as a run stores it, and whether a saved run can go on in a graph of another shape."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from plait.annotations import show_type
from plait.errors import Path, show_path
from plait.graph.definition import START, show_name
from plait.graph.plan import Plan
from plait.journal.records import Address, is_declared, path_of, prefixes

Shape = dict[str, Any]
"""`mode`; `nodes`, each with its output type and the shape of its graph; and `links`, as (source, target, how)."""


def shape_of(plan: Plan) -> Shape:
    def how(link: int) -> str:
        edge, wire = plan.edges[link], plan.wires.get(link)
        paths = {"take": edge.take, "into": wire and wire.into}
        flags = {"branch": edge.conditional, "no data": not edge.data, "no control": not edge.control}
        return ", ".join([*(f"{k}={'.'.join(v)}" for k, v in paths.items() if v), *(k for k in flags if flags[k])])

    return {
        "mode": "auto" if plan.mode == "dag" else plan.mode,
        "nodes": {node.name: (show_type(node.output_type), node.graph and shape_of(node.graph)) for node in plan.nodes},
        "links": sorted((edge.source, edge.target, how(link)) for link, edge in enumerate(plan.edges)),
    }


def annotations_of(plan: Plan) -> Iterator[object]:
    """Every type that the graph declares, which are the classes that its stored values may have."""
    yield plan.state_type
    for node in plan.nodes:
        yield from (node.input_type, node.output_type)
        for form in {node.pre, node.post, node.merge, *node.table[0], *node.table[1]}:
            yield from (form.input_type, form.output_type, form.state_type) if form else ()
        yield from getattr(node.spec.body, "stored_types", ())
    for nested in plan.nested:
        yield from annotations_of(nested)


class Leeway(NamedTuple):
    """The changes that migrations have declared."""

    nodes: Mapping[Path, str] = {}
    """The new name of each renamed node, by its old path."""
    accepted: Collection[Path] = ()
    classes: Mapping[str, str] = {}
    """The new name of each renamed class."""

    def retyped(self, shown: str) -> str:
        """What a type of the old graph is called today."""
        return re.sub(r"\w+", lambda name: self.classes.get(name[0], name[0]), shown)


class Comparison:
    """Finds the changes to the graph at `base` that affect a run, which has `begun` some work and `finished` some."""

    def __init__(self, base: Address, begun: Iterable[Address], finished: Iterable[Address], leeway: Leeway) -> None:
        def within(addresses: Iterable[Address]) -> set[Address]:
            return {address[len(base) :] for address in addresses if address[: len(base)] == base}

        def paths(addresses: Iterable[Address]) -> set[Path]:
            return {(*self.path, *path_of(address)) for address in addresses if is_declared(address)}

        self.path, self.leeway = path_of(base), leeway
        self.entered = paths({prefix for address in within(begun) for prefix in prefixes(address)})
        self.finished = paths(within(finished)) | {(*path, START) for path in (self.path, *self.entered)}

    def faults(self, old: Shape, new: Shape) -> str:
        """What stands in the way of going on, or "" if nothing does."""
        changes = self._changes(old, new, self.path, self.path)
        accepted = self.leeway.accepted
        found = [
            text for path, text in changes if path not in accepted and (not self.path or self.path not in accepted)
        ]
        remedy = "resume it with the graph that saved it, or pass migrations=[Migration(...)] to compile() or bind()"
        return f"{'; '.join(found)}. To go on, {remedy}" if found else ""

    def _changes(self, old: Shape, new: Shape, was: Path, now: Path) -> Iterator[tuple[Path, str]]:
        """Each change with today's path of its node. `was` and `now` are the graph's paths then and today."""
        if old["mode"] != new["mode"]:
            yield now, f"the mode of {show_path(now)} was {old['mode']!r} and is now {new['mode']!r}"
        name_now = {name: self.leeway.nodes.get((*was, name), name) for name in old["nodes"]}
        for name, (gave, inner) in old["nodes"].items():
            path = (*now, name_now[name])
            if path not in self.entered:
                continue
            if path[-1] not in new["nodes"]:
                yield path, f"the node {show_path(path)} is gone"
                continue
            gives, graph = new["nodes"][path[-1]]
            if path in self.finished and self.leeway.retyped(gave) != gives and "Any" not in (gave, gives):
                yield path, f"{show_path(path)} gave {gave} and now gives {gives}"
            if inner and graph:
                yield from self._changes(inner, graph, (*was, name), path)
            elif inner and path not in self.finished:
                yield path, f"{show_path(path)} is no longer a graph"
        before = {(name_now[source], name_now[target], how) for source, target, how in old["links"]}
        for source, target, how in sorted(before.symmetric_difference(new["links"])):
            link = f"the link from {show_name(source)} to {show_name(target)}" + (f" ({how})" if how else "")
            fate = "gone" if (source, target, how) in before else "new"
            change = f"{link} in {show_path(now)} is {fate}" if now else f"{link} is {fate}"
            if (*now, source) in self.finished:
                yield (*now, source), change
            elif (*now, target) in self.entered:
                yield (*now, target), change
