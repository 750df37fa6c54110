"""Supersteps: each step runs every node that was sent a value in the step before, and ends at a barrier."""

from collections.abc import Collection, Iterable
from typing import Any

from plait.schedule.protocol import SINK, Arrivals, Channels, Refusal, Schedule, Topology
from plait.schedule.walks import is_acyclic


class Pregel(Schedule):
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        links = topology.links
        after = [[links[link].target for link in out] for out in topology.outgoing]
        self.cyclic = not is_acyclic(after, list(map(len, topology.incoming)))
        self.refusals = [
            Refusal(link.target, "in 'pregel' every value starts its target", "drop control=False, or use 'auto'")
            for link in links
            if not link.control
        ]

    def open(self) -> Channels:
        return PregelChannels(self.topology)

    def meeting(self, links: Iterable[int]) -> tuple[int, int] | None:
        seen: dict[tuple[int, int], int] = {}
        for link in links:
            if not self.topology.links[link].conditional:
                other = seen.setdefault(self._origin(self.topology.links[link].source), link)
                if other != link:
                    return other, link
        return None

    def _origin(self, node: int) -> tuple[int, int]:
        """The farthest node whose running makes this one run, and how many steps before it."""
        links, incoming = self.topology.links, self.topology.incoming
        distance = 0
        while len(incoming[node]) == 1 and not links[incoming[node][0]].conditional and distance < len(incoming):
            node = links[incoming[node][0]].source
            distance += 1
        return node, distance


class PregelChannels(Channels):
    __slots__ = ("mail", "topology")

    def __init__(self, topology: Topology) -> None:
        super().__init__()
        self.topology = topology
        self.mail: dict[int, Arrivals] = {}

    def report(self, node: int, output: Any, chosen: Collection[int]) -> None:
        for index in self.topology.outgoing[node]:
            link = self.topology.links[index]
            if not link.conditional or link.target in chosen:
                self.mail.setdefault(link.target, []).append((index, output))

    def advance(self) -> None:
        mail, self.mail = self.mail, {}
        for arrivals in mail.values():
            arrivals.sort()  # links differ, so outputs are never compared
        if SINK in mail:
            self.ready.append((SINK, mail.pop(SINK)))
            self.dropped = sorted(mail.items())
        elif mail:
            self.ready += sorted(mail.items())
            self.steps += 1
