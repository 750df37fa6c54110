"""The shape of a graph as a run stores it, and whether a saved run can go on in a graph of another shape."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from plait.annotations import show_type
from plait.errors import Path, show_path
from plait.graph.definition import show_name
from plait.graph.plan import Plan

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


class Comparison:
    """Finds the changes that affect a run which has `entered` some nodes and `finished` some of those."""

    def __init__(self, entered: Collection[Path], finished: Collection[Path], names: Mapping[Path, str]) -> None:
        self.entered, self.finished, self.names = entered, finished, names

    def changes(self, old: Shape, new: Shape, was: Path = (), now: Path = ()) -> Iterator[tuple[Path, str]]:
        """Each change with today's path of its node. `was` and `now` are the graph's paths then and today."""
        if old["mode"] != new["mode"]:
            yield now, f"the mode of {show_path(now)} was {old['mode']!r} and is now {new['mode']!r}"
        name_now = {name: self.names.get((*was, name), name) for name in old["nodes"]}
        for name, (gave, inner) in old["nodes"].items():
            path = (*now, name_now[name])
            if path not in self.entered:
                continue
            if path[-1] not in new["nodes"]:
                yield path, f"the node {show_path(path)} is gone"
                continue
            gives, graph = new["nodes"][path[-1]]
            if path in self.finished and gave != gives and "Any" not in (gave, gives):
                yield path, f"{show_path(path)} gave {gave} and now gives {gives}"
            if inner and graph:
                yield from self.changes(inner, graph, (*was, name), path)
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
