"""`plait worker`, and the `--temporal` of the verbs that drive runs."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TextIO

from plait.cli.targets import App, load_any, store_for
from plait.errors import UsageError
from plait.runtime import Runnable
from plait.stores import MemoryStore


class Remote(NamedTuple):
    """Where `--temporal` and `--queue` send a run. With no address, it stays in this process."""

    address: str | None = None
    queue: str | None = None

    def graph(self, app: App) -> App:
        if self.address is None:
            if self.queue is not None:
                raise UsageError("--queue names a task queue of Temporal, so it needs --temporal")
            return app
        if app.store is None:
            raise UsageError("workers find a run in its store, so choose either --temporal or --no-store")
        from plait.temporal import DEFAULT_QUEUE, TemporalRunnable

        return TemporalRunnable(app, self.address, queue=DEFAULT_QUEUE if self.queue is None else self.queue)

    @property
    def arguments(self) -> list[str]:
        given = {"--temporal": self.address, "--queue": self.queue}
        return [word for option, value in given.items() if value is not None for word in (option, value)]


def worker(
    out: TextIO, targets: Sequence[str], store: str | None, temporal: str | None, queues: Sequence[str], **limits: Any
) -> None:
    from plait.temporal import DEFAULT_QUEUE, run_worker

    found = [load_any(target) for target in dict.fromkeys(targets)]
    apps = [each for each in found if isinstance(each, Runnable)]
    if not apps:
        raise UsageError("a worker needs a graph; name it beside the functions that it places")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("plait").setLevel(logging.INFO)
    with ExitStack() as stack:
        shared = None
        for app in apps:
            if store is None and app.store is not None and not isinstance(app.store, MemoryStore):
                stack.enter_context(store_for(app, None, may_create=True))
            else:
                shared = shared or stack.enter_context(store_for(None, store, may_create=True))
                found[found.index(app)] = app.bind(store=shared)
        run_worker(found, temporal, queues=queues or DEFAULT_QUEUE, **limits)
