"""The `"dag"` and `"auto"` modes: a node runs when all before it have settled, once in each lap of its loop.

The graph is a nest of levels (see `loops`), and each level is a DAG whose members are nodes and loops.

    a member opens    when every member before it in its level has settled
    a node that opens is ready if a link has triggered it, and otherwise settles at once, as skipped
    a loop that opens begins a lap, which opens its first members, or settles if nothing in it was triggered
    a node settles    when it is reported
    a lap ends        when its last members have settled; then the loop opens again

Values wait in their target's inbox. Those that a loop was given as fields stay there until that loop settles.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from plait.schedule.causes import Causes
from plait.schedule.loops import Nest
from plait.schedule.protocol import Arrivals, Channels, Onward, Refusal, Schedule, Topology
from plait.schedule.shapes import Shapes, endless_cycles, listed
from plait.schedule.walks import cycles, is_acyclic


class Dag(Schedule):
    """With `loops`, this is `"auto"`. Without `eager`, ready nodes wait at a barrier for those that are running."""

    def __init__(self, topology: Topology, *, loops: bool = False, eager: bool = True) -> None:
        self.topology = topology
        self.eager = eager
        links = topology.links
        self.after = [[links[link].target for link in out] for out in topology.outgoing]
        """For each member, those that wait for it: once for each link."""
        self.waits = list(map(len, topology.incoming))
        self.triggers = {index for index, link in enumerate(links) if link.control}
        self.back: Collection[int] = ()
        self.slots: dict[int, int] = {}
        """For each held link, where its value is kept. Links that send the same field share the place."""
        self.closes: dict[int, int] = {}
        """For each last member of a loop, that loop."""
        self.laps: dict[int, Lap] = {}
        if not is_acyclic(self.after, self.waits):
            self.cyclic = True
            self.refusals = (endless_cycles(topology) or self._nest()) if loops else self._refuse_cycles()
        self.held = self.slots
        self._tabulate()

    def _tabulate(self) -> None:
        """Sort each node's links by how much the channels must do for them."""
        links, incoming, triggers = self.topology.links, self.topology.incoming, self.triggers
        self.soles: list[list[tuple[int, int, bool]]] = []
        """Links that alone decide whether their target runs, so that it needs no inbox and no countdown."""
        self.sends: list[list[tuple[int, int, bool, int | None, bool]]] = []
        straight = {}
        for node, out in enumerate(self.topology.outgoing):
            soles, sends, after = [], [], set(self.after[node])
            for index in out:
                _, target, conditional, *_ = links[index]
                if len(incoming[target]) == 1 and target in after and index in triggers:
                    soles.append((index, target, conditional))
                    after.remove(target)
                else:
                    sends.append((index, target, conditional, self.slots.get(index), index in triggers))
            self.soles.append(soles)
            self.sends.append(sends)
            if soles:
                self.after[node] = [member for member in self.after[node] if member in after]
                if len(out) == 1 and not soles[0][2] and self.eager:
                    straight[node] = Onward(soles[0][0])
        self.straight = straight
        for lap in self.laps.values() if self.eager and not self.refusals else ():
            straight |= self._ring(lap)
        self.is_tree = not self.laps and not any(self.sends)
        """Whether no two ways ever meet."""
        self.soles += [[]] * len(self.laps)

    def _ring(self, lap: Lap) -> dict[int, Onward]:
        """The way round a loop that is one row of nodes. A lap of it leaves the channels as they were."""
        links, incoming, outgoing = self.topology.links, self.topology.incoming, self.topology.outgoing
        ring = {}
        for node in lap.nodes:
            inside = [index for index in outgoing[node] if links[index].target in lap.nodes]
            if len(inside) != 1 or not all(links[index].conditional for index in outgoing[node] if index != inside[0]):
                return {}
            target = links[inside[0]].target
            is_head = lap.firsts == [target]
            if not (is_head or len(incoming[target]) == 1) or any(index in self.slots for index in incoming[target]):
                return {}
            ring[node] = Onward(inside[0], steps=int(is_head))
        return ring if all(onward.link in self.triggers for onward in ring.values()) and not lap.strays else {}

    def open(self) -> Channels:
        return DagChannels(self) if self.eager else BarrierChannels(self)

    def meeting(self, links: Iterable[int]) -> tuple[int, int] | None:
        return None if self.refusals else self._causes.meeting(link for link in links if link not in self.slots)

    @cached_property
    def _causes(self) -> Causes:
        return Causes(self.topology, self.back, self.triggers)

    def _refuse_cycles(self) -> list[Refusal]:
        remedy = "use a Graph with mode='auto' or 'pregel' for a loop"
        return [
            Refusal(cycle[0], f"a DAG cannot have the cycle through {listed(self.topology, cycle)}", remedy)
            for cycle in cycles(range(len(self.after)), self.after.__getitem__)
        ]

    def _nest(self) -> list[Refusal]:
        """Lay the graph out in levels."""
        nest = Nest(self.topology)
        self.back = nest.back
        self.laps = {loop.number: Lap(loop.nodes) for loop in nest.loops}
        size = len(self.topology.names) + len(nest.loops)
        self.after, self.waits = [[] for _ in range(size)], [0] * size
        for index in range(len(self.topology.links)):
            self._place(index, nest)
        self._share_slots(nest)
        for member, loop in sorted(nest.around.items()):
            if not self.waits[member]:
                self.laps[loop.number].firsts.append(member)
            if not self.after[member]:
                self.laps[loop.number].lasts += 1
                self.closes[member] = loop.number
        for cycle in cycles(range(size), self.after.__getitem__):
            message = "side nodes make two loops wait for each other"
            nest.refusals.append(Refusal(cycle[0], message, "feed each side node from one loop only"))
        return nest.refusals or list(Shapes(nest, self._causes, self.triggers).refusals())

    def _place(self, index: int, nest: Nest) -> None:
        """Make a link a dependency at the level where its ends part, and a way into the loops that it enters."""
        link = self.topology.links[index]
        sources, targets = nest.chain(link.source), nest.chain(link.target)
        if index in nest.back:
            entered = [nest.around[link.target].number]
        else:
            level = next(depth for depth, (a, b) in enumerate(zip(sources, targets, strict=False)) if a != b)
            self.after[sources[level]].append(targets[level])
            self.waits[targets[level]] += 1
            entered = targets[level:-1]
            if entered and link.field is not None:
                self.slots[index] = index
                self.laps[entered[0]].holds.add((link.target, index))
            is_whole = link.data and link.field is None
            if entered and not is_whole and link.target not in nest.around[link.target].entries:
                self.triggers.discard(index)
        for loop in entered:
            if index in self.triggers:
                self.laps[loop].doors.add(link.target)
            elif index not in self.slots:
                self.laps[loop].strays.add(link.target)

    def _share_slots(self, nest: Nest) -> None:
        """Let a link inside a loop replace a field that is held from outside."""
        links = self.topology.links
        for loop in nest.loops:
            for node, held in sorted(self.laps[loop.number].holds):
                for link in self.topology.incoming[node]:
                    if links[link].field == links[held].field and link not in self.slots:
                        self.slots[link] = self.slots[held] if links[link].source in loop.nodes else link


class Lap:
    """What the channels need to know of one loop."""

    def __init__(self, nodes: Collection[int]) -> None:
        self.nodes = nodes
        self.firsts: list[int] = []
        self.lasts = 0
        self.doors: set[int] = set()
        """The nodes that, once triggered, call for a lap."""
        self.holds: set[tuple[int, int]] = set()
        """The nodes and slots of the fields that are held until the loop ends."""
        self.strays: set[int] = set()
        """Nodes that can be left with data which starts no lap."""


class DagChannels(Channels):
    __slots__ = ("countdown", "dag", "found", "held", "inboxes", "triggered", "unsettled")

    def __init__(self, dag: Dag) -> None:
        super().__init__()
        self.dag = dag
        self.found = self.ready
        if dag.is_tree:  # which has no use for the rest, and each object shows when thousands of runs wait at once
            return
        self.inboxes: dict[int, dict[int, Any]] = {}
        self.held: dict[int, dict[int, tuple[int, Any]]] = {}
        self.triggered: dict[int, None] = {}  # an empty set is three times the size
        self.countdown: dict[int, int] = {}
        self.unsettled: dict[int, int] = {}
        """For each loop that is in a lap, how many of its last members have yet to settle."""

    @property
    def in_step(self) -> bool:
        return not self.dag.is_tree and bool(self.unsettled)

    def report(self, node: int, output: Any, chosen: Collection[int]) -> None:
        # This runs for every node, so it is flat: each call of a helper would add a tenth to the cost of a node.
        dag = self.dag
        for link, target, conditional, slot, triggers in dag.sends[node]:
            if not conditional or target in chosen:
                if slot is not None:
                    self.held.setdefault(target, {})[slot] = link, output
                elif target in self.inboxes:
                    self.inboxes[target][link] = output
                else:
                    self.inboxes[target] = {link: output}
                if triggers:
                    self.triggered[target] = None

        settled = [node]
        for member in settled:
            for link, target, conditional in dag.soles[member]:
                if member == node and (not conditional or target in chosen):
                    self.found.append((target, [(link, output)]))
                else:
                    settled.append(target)
            for opened in dag.after[member]:
                if (waits := dag.waits[opened]) > 1 and (waits := self.countdown.pop(opened, waits)) > 1:
                    self.countdown[opened] = waits - 1
                elif opened in dag.laps:
                    self._open_loop(opened, settled)
                else:
                    self._open_node(opened, settled)
            if member in dag.closes:
                loop = dag.closes[member]
                if self.unsettled[loop] > 1:
                    self.unsettled[loop] -= 1
                else:
                    self._open_loop(loop, settled)
            node = -1  # all that settles from here on was skipped, even this node in its next lap

    def _open_node(self, node: int, settled: list[int]) -> None:
        inbox = self.inboxes.pop(node, None)
        if node not in self.triggered:
            settled.append(node)
            return
        del self.triggered[node]
        arrivals: Arrivals = [*inbox.items()] if inbox else []
        if node in self.held:
            arrivals += self.held[node].values()
        if len(arrivals) > 1:
            arrivals.sort()  # links differ, so outputs are never compared
        self.found.append((node, arrivals))

    def _open_loop(self, loop: int, settled: list[int]) -> None:
        lap = self.dag.laps[loop]
        if lap.doors.isdisjoint(self.triggered):
            self.unsettled.pop(loop, None)
            for node, slot in lap.holds:
                self.held.get(node, {}).pop(slot, None)
            for node in lap.strays:
                self.inboxes.pop(node, None)
            settled.append(loop)
            return
        self.steps += 1
        self.unsettled[loop] = lap.lasts
        for member in lap.firsts:
            if member in self.dag.laps:
                self._open_loop(member, settled)
            else:
                self._open_node(member, settled)


class BarrierChannels(DagChannels):
    __slots__ = ()

    def __init__(self, dag: Dag) -> None:
        super().__init__(dag)
        self.found = []

    def advance(self) -> None:
        self.ready += self.found
        self.found.clear()
