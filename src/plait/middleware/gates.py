"""The base of middleware that decides when, or whether, a node runs, and leaves its output as it is."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from plait.runtime import Context
from plait.runtime.attempts import streams
from plait.runtime.endpoints import Endpoint


class Gate:
    transparent = True

    def passage(self, value: Any, ctx: Context[Any, Any]) -> AbstractAsyncContextManager[Any]:
        """Surrounds the node, to the end of its stream, and gives its input."""
        raise NotImplementedError

    def before_chunk(self, ctx: Context[Any, Any]) -> None:
        """A chunk is about to be passed on."""

    def __call__(self, next: Endpoint) -> Any:
        async def whole(value: Any, ctx: Context[Any, Any]) -> Any:
            async with self.passage(value, ctx) as value:
                return await next(value, ctx)

        async def chunks(value: Any, ctx: Context[Any, Any]) -> AsyncIterator[Any]:
            async with self.passage(value, ctx) as value, next(value, ctx) as reply:
                async for chunk in reply:
                    self.before_chunk(ctx)
                    yield chunk

        return lambda value, ctx: (chunks if streams(ctx) else whole)(value, ctx)
