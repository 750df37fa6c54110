"""How a reader waits for a chunk.

A chunk that trickles through five stages wakes six tasks. With `asyncio.Future`, each costs a handle and a turn of the
event loop, which is most of the time that the chunk takes. A `Hunger` is a future-like object, as `asyncio.isfuture`
defines one. The first to be fed gets a handle, and those that are fed while it runs are resumed under the same one.
"""

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any

from plait.streams.tasks import cancellation

_LONGEST = 1024
"""So that streams which feed each other in a circle cannot keep the loop to themselves."""

_cascades: dict[asyncio.AbstractEventLoop, list[Hunger]] = {}


class Hunger:
    """Await it directly. Once it has been fed, it can be used again."""

    __slots__ = ("_asyncio_future_blocking", "_loop", "context", "result", "resume")

    resume: Callable[[Hunger], None] | None
    context: Context

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.result: Callable[[], None] = type(None)  # the quickest way to return None

    def __await__(self) -> Generator[Any]:
        self._asyncio_future_blocking = True
        return iter((self,))  # type: ignore[return-value]

    def add_done_callback(self, resume: Callable[[Hunger], None], *, context: Context) -> None:
        self.resume, self.context = resume, context

    def cancel(self, msg: object = None) -> bool:
        resume, self.resume = self.resume, None
        if resume is None:
            return False  # it has been fed, and the task is cancelled when it resumes

        def result() -> None:
            raise cancellation(msg)

        self.result = result
        self._loop.call_soon(resume, self, context=self.context)
        return True


def feed_all(hungry: list[Hunger]) -> None:
    """Resume and forget all that wait in this list."""
    loop = hungry[0]._loop
    if (fed := _cascades.get(loop)) is not None and len(fed) < _LONGEST:
        fed += hungry
    else:
        loop.call_soon(_cascade, loop, hungry.copy())
    hungry.clear()


def _cascade(loop: asyncio.AbstractEventLoop, fed: list[Hunger]) -> None:
    _cascades[loop] = fed
    try:
        for hunger in fed:  # which grows meanwhile
            if (resume := hunger.resume) is not None:
                hunger.resume = None
                hunger.context.run(resume, hunger)
    except BaseException:  # such as KeyboardInterrupt, after which the loop may be run again
        loop.call_soon(_cascade, loop, fed)
        raise
    finally:
        del _cascades[loop]
