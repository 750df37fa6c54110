"""Which nodes are ready. Plain data, with no asyncio and no I/O. `compile(mode=)` takes any `Mode`."""

from plait.schedule.dag import Dag
from plait.schedule.pregel import Pregel
from plait.schedule.protocol import SINK, SOURCE, Arrivals, Channels, Link, Mode, Onward, Refusal, Schedule, Topology

__all__ = [
    "SINK",
    "SOURCE",
    "Arrivals",
    "Channels",
    "Dag",
    "Link",
    "Mode",
    "Onward",
    "Pregel",
    "Refusal",
    "Schedule",
    "Topology",
]
