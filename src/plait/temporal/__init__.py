"""The same graphs on many machines. Temporal has the queue, the timers and the takeover, and the store has the rest.

A caller (`remote`) leaves a run queued in the store with an order (`standing`), and wakes the run's `workflow` through
a `connection`. Its one activity (`driving`), on a `worker`, resumes the run in Plait's own loop. The caller waits on
the store (`following`), where a `channel` brings it the chunks, events and errors that `packing` has made bytes of,
and `relaying` hides that the run may have changed workers. Work with a `queue=` becomes a small run of its own
(`placing`), which a worker finds in its `catalog`. `dispatch` is the caller's side of a call, and `calls` the worker's.
"""

from plait.errors import needs_extra

with needs_extra("temporal"):
    from plait.temporal.connection import DEFAULT_QUEUE
    from plait.temporal.remote import TemporalRunnable
    from plait.temporal.worker import Worker, run_worker

__all__ = ["DEFAULT_QUEUE", "TemporalRunnable", "Worker", "run_worker"]
