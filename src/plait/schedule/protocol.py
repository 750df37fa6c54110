"""What a scheduling mode is given, and what it must answer.

A mode is a function from a `Topology` to a `Schedule`, called once by `compile`. Each run of the graph opens the
schedule's `Channels`, reports finished nodes to them, and starts what they say is ready. Outputs are opaque here, and
the same reports must always make the same nodes ready: that is how a saved run is resumed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

SOURCE = 0
"""The number of START among the nodes."""
SINK = 1
"""The number of END."""


class Link(NamedTuple):
    """One way from a node to another. Nodes and links are known by their positions in the `Topology`."""

    source: int
    target: int
    conditional: bool = False
    """Taken only when a branch of the source chooses the target."""
    control: bool = True
    """Taking it is a reason for the target to run."""
    data: bool = True
    field: tuple[str, ...] | None = None
    """The field of the target's input that it fills, if not the whole."""


class Topology(NamedTuple):
    names: Sequence[str]
    links: Sequence[Link]
    outgoing: Sequence[Sequence[int]]
    """For each node, its links out, in the order of their declaration."""
    incoming: Sequence[Sequence[int]]
    required: Callable[[int], Collection[str] | None]
    """The fields that a node cannot run without, or None where its type does not say."""


class Refusal(NamedTuple):
    """Why a mode cannot serve a graph."""

    node: int
    message: str
    remedy: str


Arrivals = list[tuple[int, Any]]
"""What has reached a node: each link that was taken, with its source's output, in the order of the links."""


class Onward(NamedTuple):
    """A link that, if it alone is taken, is all that its target waits for and all that it gets."""

    link: int
    steps: int = 0
    """How many steps begin on the way."""


class Channels(ABC):
    """The state of one run."""

    __slots__ = ("dropped", "ready", "steps")

    def __init__(self) -> None:
        self.ready: list[tuple[int, Arrivals]] = []
        """The nodes to start, END among them. The driver takes them out."""
        self.dropped: Sequence[tuple[int, Arrivals]] = ()
        """Nodes that had input when the run ended. They never run, but their input must still merge."""
        self.steps = 0
        """The steps begun so far, which `max_steps` bounds."""

    @abstractmethod
    def report(self, node: int, output: Any, chosen: Collection[int]) -> None:
        """A node, or START, has its output, and its branches chose the nodes in `chosen`."""

    def advance(self) -> None:  # noqa: B027
        """Nothing is ready and every started node has reported. A mode with a barrier begins its next step here."""

    @property
    def in_step(self) -> bool:
        """Whether the last step counted is unfinished. A resumed call counts that one again."""
        return self.steps > 0


class Schedule(ABC):
    """What a mode has worked out about one graph. All runs share it."""

    refusals: Sequence[Refusal] = ()
    cyclic = False
    """Whether a node can run more than once, so that a run needs `max_steps`."""
    straight: Mapping[int, Onward] = {}
    """Nodes whose report may do nothing but make one other node ready. The driver may then skip it."""
    held: Collection[int] = ()
    """Links whose value stays from one run of the target to the next, until a newer value replaces it."""

    @abstractmethod
    def open(self) -> Channels: ...

    def meeting(self, links: Iterable[int]) -> tuple[int, int] | None:
        """Two of these links into one node whose values are sure to arrive together, if there are such."""
        return None


Mode = Callable[[Topology], Schedule]
