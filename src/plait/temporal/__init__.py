"""The same graphs on many machines. Temporal has the queue, the timers and the takeover, and the store has the rest.

A caller (`remote`, `dispatch`) leaves a run queued in the store with an order (`standing`), and wakes the run's
`workflow` through a `connection`. Its one activity (`driving`), on a `worker`, resumes the run in Plait's own loop
(`calls`). The caller waits on the store (`following`). Chunks, events and errors reach it as bytes (`packing`) through
a `channel`, whose ends are `sending` and `relaying`. Work with a `queue=` becomes a small run of its own (`placing`),
which a worker finds in its `catalog`. What is left over or was missed is for `sweeping`.
"""

from plait.errors import needs_extra

with needs_extra("temporal"):
    from plait.temporal.connection import DEFAULT_QUEUE
    from plait.temporal.remote import TemporalRunnable
    from plait.temporal.worker import Worker, run_worker

__all__ = ["DEFAULT_QUEUE", "TemporalRunnable", "Worker", "run_worker"]
