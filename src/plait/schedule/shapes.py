"""The shapes of loop that `"auto"` refuses, because a join in them would run on half of a lap."""

from collections.abc import Collection, Iterator

from plait.schedule.causes import Causes
from plait.schedule.loops import Loop, Nest
from plait.schedule.protocol import Refusal, Topology
from plait.schedule.walks import cycles


def endless_cycles(topology: Topology) -> list[Refusal]:
    """Cycles with no branch in them."""

    def plain(node: int) -> list[int]:
        links = [topology.links[i] for i in topology.outgoing[node]]
        return [link.target for link in links if link.control and not link.conditional]

    remedy = "close the loop with add_branch in place of add_edge, or compile with mode='pregel'"
    return [
        Refusal(cycle[0], f"nothing can end the cycle of plain edges through {listed(topology, cycle)}", remedy)
        for cycle in cycles(range(len(topology.names)), plain)
    ]


def listed(topology: Topology, nodes: list[int]) -> str:
    return ", ".join(repr(topology.names[node]) for node in nodes[:8]) + (", ..." if len(nodes) > 8 else "")


class Shapes:
    """Looks at each loop of a graph for a join that it would split."""

    def __init__(self, nest: Nest, causes: Causes, triggers: Collection[int]) -> None:
        self.nest, self.causes, self.triggers = nest, causes, triggers
        self.names, self.links, self.incoming = nest.topology.names, nest.topology.links, nest.topology.incoming
        self._below: dict[int, int] = {}  # a bit for each looped node that a node reaches within one lap
        for node in reversed(causes.order):
            if node in nest.around:
                self._below[node] = 1 << node
                for successor in nest.forward(node):
                    self._below[node] |= self._below.get(successor, 0)

    def refusals(self) -> Iterator[Refusal]:
        for loop in self.nest.loops:
            arms = {node: self._arms(node, loop) for node in sorted(loop.core - loop.heads)}
            joins = {node: links for node, links in arms.items() if len({self.links[i].source for i in links}) > 1}
            for found in (self._cut_by_back_link(loop, joins), self._cut_by_entry(loop, joins), self._all_start(loop)):
                if (refusal := next(found, None)) is not None:
                    yield refusal
                    break

    def _arms(self, node: int, loop: Loop) -> list[int]:
        return [i for i in self.incoming[node] if self.links[i].source in loop.nodes and i in self.triggers]

    def _ways_in(self, node: int, loop: Loop) -> list[int]:
        return [i for i in self.incoming[node] if self.links[i].source not in loop.nodes and i in self.triggers]

    def _leads(self, node: int, link: int) -> bool:
        """Whether a node leads to a link within one lap."""
        return bool(self._below.get(node, 0) >> self.links[link].source & 1)

    def _cut_by_back_link(self, loop: Loop, joins: dict[int, list[int]]) -> Iterator[Refusal]:
        """One arm of a join goes back to a head while the other arrives."""
        for back in (link for link in loop.back if link in self.triggers):
            head = self.links[back].target
            for join, arms in joins.items():
                before = self._leads(join, back)
                sure = [i for i in arms if (i in self.nest.back) == before and self.causes.implies(back, i)]
                missing = [i for i in arms if i not in sure] if sure else []
                if any(self._leads(head, i) for i in missing) and (before or not self._leads(head, sure[0])):
                    yield self._entered_midway(head, join)
                elif missing and any(self._leads(node, i) for node in self._choosers(back, sure[0]) for i in missing):
                    name = self.names[head]
                    message = f"two loops go back to {name!r}, so {self.names[join]!r} would get half of its input"
                    yield Refusal(join, message, f"start the outer loop at a passthrough before {name!r}")

    def _choosers(self, link: int, since: int) -> list[int]:
        """The nodes whose branches decide on `link`, once `since` is sure."""
        depth = self.causes.of[since].depth
        return [c.chooser for c in self.causes.of[link].lineage() if c.chooser is not None and c.depth > depth]

    def _cut_by_entry(self, loop: Loop, joins: dict[int, list[int]]) -> Iterator[Refusal]:
        """The loop can be entered between a fork and its join."""
        starts = [link for head in loop.heads for link in self._ways_in(head, loop)]
        for entry in sorted(loop.entries - loop.heads):
            if all(any(self.causes.implies(way, start) for start in starts) for way in self._ways_in(entry, loop)):
                continue  # the fork runs too
            for join, arms in joins.items():
                beside = [i for i in arms if not self._leads(entry, i) and i not in self.nest.back]
                forked = any(self.causes.implies(inner, i) for inner in self._arms(entry, loop) for i in beside)
                if forked and any(self._leads(entry, i) for i in arms if i not in self.nest.back):
                    yield self._entered_midway(entry, join)

    def _entered_midway(self, entry: int, join: int) -> Refusal:
        message = f"the loop is entered at {self.names[entry]!r}, in the middle of an arm of {self.names[join]!r}"
        return Refusal(entry, message, "enter the loop before the fork or after the join")

    def _all_start(self, loop: Loop) -> Iterator[Refusal]:
        """A branch chooses among the entries, but edges start them whatever it chooses."""
        ways = [link for entry in sorted(loop.entries) for link in self._ways_in(entry, loop)]
        choices = [self.links[i] for i in ways if self.links[i].conditional]
        for edge in (i for i in ways if not self.links[i].conditional):
            entry = self.links[edge].target
            choosers = {link.source for link in choices if link.target == entry}
            for i in ways:
                source, target, conditional, *_ = self.links[i]
                if conditional and source in choosers and target != entry and self.causes.implies(i, edge):
                    message = (
                        f"the branch of {self.names[source]!r} chooses where the loop starts, "
                        f"but an edge starts {self.names[entry]!r} whatever it chooses"
                    )
                    yield Refusal(entry, message, "share the value through state, or give that edge control=False")
