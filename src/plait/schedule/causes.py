"""Which links are sure to be taken together, as far as the graph's shape tells.

Every node and link gets a cause: the one choice that decides whether it runs. Causes form a tree, in which a child can
only happen if its parent did. A plain link has the cause of its source, and a branch has a new one for each target.
"""

from collections.abc import Collection, Iterable, Iterator

from plait.schedule.protocol import Topology
from plait.schedule.walks import components


class Cause:
    __slots__ = ("chooser", "depth", "parent")

    def __init__(self, parent: Cause | None, chooser: int | None = None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.chooser = chooser
        """The node whose branch makes this choice."""

    def lineage(self) -> Iterator[Cause]:
        cause: Cause | None = self
        while cause is not None:
            yield cause
            cause = cause.parent

    def implies(self, other: Cause) -> bool:
        return next(cause for cause in self.lineage() if cause.depth <= other.depth) is other


class Causes:
    """The causes within one lap: `back` are the links that start the next, and `triggers` those that start a node."""

    def __init__(self, topology: Topology, back: Collection[int], triggers: Collection[int]) -> None:
        links, outgoing = topology.links, topology.outgoing
        self.back = back
        self.of: dict[int, Cause] = {}
        always = Cause(None)
        nodes = range(len(topology.names))
        order = components(nodes, lambda node: [links[i].target for i in outgoing[node] if i not in back])
        self.order = [node for component in order for node in component]
        for node in self.order:
            incoming = topology.incoming[node]
            if any(link in back for link in incoming):
                cause = Cause(always)
            else:
                cause = _either({self.of.get(link, always) for link in incoming if link in triggers} or {always})
            choices: dict[int, Cause] = {}
            for i in outgoing[node]:
                choice = links[i].conditional and choices.setdefault(links[i].target, Cause(cause, node))
                self.of[i] = choice or cause

    def implies(self, link: int, other: int) -> bool:
        """Whether `other` is taken whenever `link` is."""
        return self.of[link].implies(self.of[other])

    def meeting(self, links: Iterable[int]) -> tuple[int, int] | None:
        """Two of the links, of which one is never taken without the other."""
        links = sorted(links, key=lambda link: self.of[link].depth)
        for group in ([i for i in links if i in self.back], [i for i in links if i not in self.back]):
            owners: dict[Cause, int] = {}
            cleared: set[Cause] = set()
            for link in group:
                for cause in self.of[link].lineage():
                    if cause in owners:
                        return min(owners[cause], link), max(owners[cause], link)
                    if cause in cleared or cause.depth < self.of[group[0]].depth:
                        break
                    cleared.add(cause)
                owners[self.of[link]] = link
        return None


def _either(causes: set[Cause]) -> Cause:
    """The cause of a node that runs if any of `causes` happens."""
    common = set(causes)
    while len(common) > 1:
        depth = max(cause.depth for cause in common)
        common = {cause.parent if cause.parent and cause.depth == depth else cause for cause in common}
    ancestor = common.pop()
    return ancestor if ancestor in causes else Cause(ancestor)
