"""Walks over directed graphs. None of them recurses, so a graph may be of any depth."""

from collections.abc import Callable, Collection, Iterable, Iterator

Successors = Callable[[int], Iterable[int]]


def reach(starts: Iterable[int], successors: Successors) -> dict[int, None]:
    """The starts and all that can be reached from them, nearest first."""
    seen = dict.fromkeys(starts)
    queue = list(seen)
    for node in queue:
        for successor in successors(node):
            if successor not in seen:
                seen[successor] = None
                queue.append(successor)
    return seen


def components(nodes: Collection[int], successors: Successors) -> list[list[int]]:
    """The strongly connected components, each before those that it leads to (Tarjan's method)."""
    found: list[list[int]] = []
    order: dict[int, int] = {}
    low: dict[int, int] = {}  # holds only the nodes that have no component yet
    stack: list[int] = []
    trail: list[tuple[int, Iterator[int], int]] = []

    def enter(node: int) -> None:
        order[node] = low[node] = len(order)
        trail.append((node, iter(successors(node)), len(stack)))
        stack.append(node)

    for root in nodes:
        if root not in order:
            enter(root)
        while trail:
            node, rest, height = trail[-1]
            for successor in rest:
                if successor not in order:
                    enter(successor)
                    break
                if successor in low:
                    low[node] = min(low[node], order[successor])
            else:
                trail.pop()
                if low[node] == order[node]:
                    found.append(stack[height:])
                    del stack[height:]
                    for member in found[-1]:
                        del low[member]
                else:
                    low[trail[-1][0]] = min(low[trail[-1][0]], low[node])
    return found[::-1]


def is_cycle(component: list[int], successors: Successors) -> bool:
    return len(component) > 1 or component[0] in successors(component[0])


def cycles(nodes: Collection[int], successors: Successors) -> list[list[int]]:
    """The components that have a cycle, each in the order of its nodes' numbers."""
    return [sorted(each) for each in components(nodes, successors) if is_cycle(each, successors)]


def is_acyclic(after: list[list[int]], waits: list[int]) -> bool:
    """Whether nodes with these successors and these counts of predecessors have no cycle. Faster than `cycles`."""
    waits = waits.copy()
    queue = [node for node, count in enumerate(waits) if not count]
    for node in queue:
        for successor in after[node]:
            waits[successor] -= 1
            if not waits[successor]:
                queue.append(successor)
    return len(queue) == len(waits)
