"""Finding the loops of a graph, and how they nest.

A loop is a strongly connected component, its core, with the side nodes that hang off it. Its entries are the nodes that
can start it, and its heads are the entries that begin a lap. A link from inside the loop to a head is a back link.
Without the back links, the loop's nodes are searched for loops again, so that every level ends up as a DAG of nodes and
inner loops.
"""

from collections.abc import Iterator
from typing import NamedTuple

from plait.schedule.protocol import SINK, Refusal, Topology
from plait.schedule.walks import components, is_cycle, reach


class Loop(NamedTuple):
    number: int
    """Loops are numbered on from the last node, so that nodes and loops can be members of one level."""
    core: set[int]
    nodes: set[int]
    """The core and its side nodes, at every depth."""
    entries: set[int]
    heads: set[int]
    back: list[int]


class Nest:
    """The loops of one graph, outermost first."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.loops: list[Loop] = []
        self.around: dict[int, Loop] = {}
        """The innermost loop around each node or loop that is in one."""
        self.back: set[int] = set()
        self.refusals: list[Refusal] = []
        self._useful = set(reach([SINK], lambda node: [topology.links[i].source for i in topology.incoming[node]]))
        self._search(set(range(len(topology.names))), None)
        for loop in self.loops:  # which grows meanwhile
            self._search(loop.nodes, loop)

    def chain(self, node: int) -> list[int]:
        """The loops around a node, outermost first, and then the node."""
        members = [node]
        while (loop := self.around.get(members[-1])) is not None:
            members.append(loop.number)
        return members[::-1]

    def forward(self, node: int) -> Iterator[int]:
        """The nodes that this one leads to without a back link."""
        return (self.topology.links[i].target for i in self.topology.outgoing[node] if i not in self.back)

    def _search(self, level: set[int], outer: Loop | None) -> None:
        def successors(node: int) -> list[int]:
            return [target for target in self.forward(node) if target in level]

        owner: dict[int, int] = {}
        found: list[tuple[set[int], set[int]]] = []
        later: list[dict[int, None]] = []
        for component in components(sorted(level), successors):
            host = None
            if component[0] not in self._useful and not (outer and component[0] in outer.core):
                host = self._host(component, level, owner, later)
            if host is None and is_cycle(component, successors):
                host = len(found)
                found.append((set(component), set()))
                later.append({} if level <= self._useful else reach(component, successors))
            if host is not None:
                found[host][1].update(component)
                owner.update(dict.fromkeys(component, host))
        for core, nodes in found:
            self._add(core, nodes, outer)

    def _host(
        self, side: list[int], level: set[int], owner: dict[int, int], later: list[dict[int, None]]
    ) -> int | None:
        """The loop that some nodes which lead nowhere hang off, unless they also wait for what comes after it."""
        links = self.topology.links
        sources = {links[i].source for node in side for i in self.topology.incoming[node]} & level - set(side)
        hosts = {owner[source] for source in sources if source in owner}
        if len(hosts) > 1:
            message = f"{self.topology.names[min(side)]!r} leads nowhere and is fed by two loops, so it has no one lap"
            self.refusals.append(Refusal(min(side), message, "give each loop a side node of its own"))
        elif hosts and not any(source in later[min(hosts)] and source not in owner for source in sources):
            return min(hosts)
        return None

    def _add(self, core: set[int], nodes: set[int], outer: Loop | None) -> None:
        links, incoming, outgoing = self.topology.links, self.topology.incoming, self.topology.outgoing
        doors = {
            node for node in core if any(links[i].control and links[i].source not in nodes for i in incoming[node])
        }
        entries = {node for node in doors if self._is_supplied(node, nodes)} or doors or core

        def plain(node: int) -> list[int]:
            sure = [links[i] for i in outgoing[node] if i not in self.back]
            return [link.target for link in sure if link.control and not link.conditional and link.target in core]

        heads = entries - set(reach([target for entry in entries for target in plain(entry)], plain)) or entries
        back = sorted(i for head in heads for i in incoming[head] if links[i].source in nodes)
        loop = Loop(len(self.topology.names) + len(self.loops), core, nodes, entries, heads, back)
        self.loops.append(loop)
        self.back.update(back)
        self.around.update(dict.fromkeys(nodes, loop))
        if outer is not None:
            self.around[loop.number] = outer

    def _is_supplied(self, node: int, loop: set[int]) -> bool:
        """Whether the links from outside the loop give a node all the input that it needs."""
        links = [link for i in self.topology.incoming[node] if (link := self.topology.links[i]).data]
        outside = {link.field and link.field[0] for link in links if link.source not in loop}
        required = self.topology.required(node)
        if required is None:
            return None in outside or outside >= {link.field and link.field[0] for link in links}
        return None in outside or outside.issuperset(required)
