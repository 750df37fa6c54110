"""`TemporalRunnable`: a graph whose calls are made by workers."""

from typing import Any, Self, Unpack

from temporalio.client import Client

from plait.errors import UsageError
from plait.graph.definition import In, Out
from plait.runtime.call import Settings
from plait.runtime.resume import Resume
from plait.runtime.runnable import Binding, Runnable
from plait.streams.tasks import apart
from plait.temporal.channel import Channel
from plait.temporal.connection import DEFAULT_QUEUE, Connection
from plait.temporal.dispatch import Dispatch, refuse_workers_own
from plait.temporal.following import Fleet


class TemporalRunnable(Runnable[In, Out]):
    """`app`, with the same calls and the same errors, run by the workers of a Temporal task queue.

    `app` must have the store that the workers have, and they know it by its name. `address` is `"host:port"` or a
    `temporalio` client; the namespace, TLS and API key are those of Temporal's own variables and configuration file.
    A call raises `DispatchError` once its run has had no worker that could take it for `patience` seconds.
    """

    def __init__(
        self,
        app: Runnable[In, Out],
        address: str | Client | None = None,
        *,
        queue: str = DEFAULT_QUEUE,
        patience: float = 15,
    ) -> None:
        if not isinstance(app, Runnable):
            raise UsageError(f"TemporalRunnable takes a compiled graph, not {type(app).__name__}")
        check_settings([queue], patience=patience)
        self._app, self.kind = app, app.kind
        self._graph, self._bound = app._plan(), app._bound
        self._fleet = Fleet(Connection(address), Channel(app.store), queue, patience)

    async def start(self, input: In | Resume, /, **settings: Unpack[Settings]) -> str:
        """Start or resume a run without waiting for it, and return its id. `submit` only stores one."""
        for name in ("timeout", "callbacks"):
            if settings.get(name) is not None:
                raise UsageError(f"{name}= is for a call that waits for its run, and start() does not")
        return await apart(self._call(input, False, settings).start())

    async def result(self, run_id: str) -> Out:
        """Wait until a started run stops, and end as `invoke` would. To stop waiting does not stop the run."""
        return await apart(self._call(Resume(run_id), False, {}).join())  # type: ignore[no-any-return]

    def detach(self, run_id: str) -> bool:
        """Stop waiting for a run, and let it go on. Returns whether a call of this object was waiting.

        Each such call raises `Paused` with no interrupts. To cancel the call would cancel the run too.
        """
        for follower in (followers := [*self._fleet.followers.get(run_id, ())]):
            follower.leave()
        return bool(followers)

    def bind(self, **binding: Unpack[Binding]) -> Self:
        refuse_workers_own(binding, "deps", "callbacks")
        bound, fleet = super().bind(**binding), self._fleet
        bound._fleet = Fleet(fleet.connection, Channel(bound.store), fleet.queue, fleet.patience)
        return bound

    def _call(self, given: Any, is_stream: bool, settings: Settings) -> Dispatch:
        local = self._app._call(given, is_stream, settings)
        return Dispatch(self._fleet, local.plan, self._bound, local.given, is_stream, local.settings)


def check_settings(queues: list[str], **numbers: float) -> None:
    if not queues or not all(isinstance(queue, str) and queue.strip() for queue in queues):
        raise UsageError(f"a task queue needs a name, and {queues!r} is none")
    for name, number in numbers.items():
        if not isinstance(number, int | float) or not number > 0:
            raise UsageError(f"{name} must be a number above 0, not {number!r}")
