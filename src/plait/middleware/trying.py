"""The loop that `retry` and `fallback` share: make an attempt, judge it, take it back, and make another."""

from collections.abc import AsyncIterator, Callable
from inspect import isawaitable
from typing import Any

from plait.errors import Paused, StoreError
from plait.middleware.checks import check_function
from plait.middleware.errors import RejectedError
from plait.middleware.failures import Errors, matcher, original
from plait.middleware.replay import Replay, reads_streams
from plait.runtime import Context, body
from plait.runtime.attempts import streams
from plait.runtime.endpoints import Endpoint, Provisional

Reject = Callable[[Any], object]
"""Says of a whole output, at once or when awaited, whether it should be thrown away."""


class Policy:
    """Which attempts have failed in a way that calls for another."""

    def __init__(self, name: str, on: Errors, reject: Reject | None) -> None:
        if reject is not None:
            check_function(f"{name}'s reject=", reject)
        self.covers, self.reject = matcher(f"{name}'s on=", on), reject

    async def rejects(self, output: Any) -> bool:
        assert self.reject is not None
        verdict = self.reject(output)
        return bool(await verdict if isawaitable(verdict) else verdict)


class Tries:
    """The attempts at one visit of a node. A subclass says whether there is another, and prepares it."""

    failures = 0
    replay: Replay | None = None

    def __init__(self, policy: Policy, next: Endpoint, ctx: Context[Any, Any]) -> None:
        self.policy, self.next, self.ctx = policy, next, ctx

    def has_another(self, error: Exception) -> bool:
        raise NotImplementedError

    async def prepare_another(self) -> None:
        raise NotImplementedError

    def succeeded(self) -> None:
        """The last attempt was good."""

    def run(self, value: Any) -> Any:
        if reads_streams(self.ctx._visit.form):
            self.replay = Replay(self.ctx._visit, value)
        return self._chunks(value) if streams(self.ctx) else self._whole(value)

    async def _whole(self, value: Any) -> Any:
        while True:
            try:
                output = await self.next(await self.replay.again() if self.replay else value, self.ctx)
            except Exception as error:
                if not await self._goes_on(Provisional(self.ctx._visit), error):
                    raise
            else:
                if self.policy.reject is None or await self._accepts(Provisional(self.ctx._visit), output):
                    self.succeeded()
                    return output
            await self.prepare_another()

    async def _chunks(self, value: Any) -> AsyncIterator[Any]:
        visit, provisional = self.ctx._visit, Provisional.begin(self.ctx)
        while True:
            seen: list[Any] | None = None if self.policy.reject is None else []
            try:
                async with self.next(await self.replay.again() if self.replay else value, self.ctx) as reply:
                    async for chunk in reply:
                        if seen is not None:
                            seen.append(chunk)
                        yield chunk
            except Exception as error:
                if not await self._goes_on(provisional, error):
                    raise
            else:
                if seen is None or await self._accepts(provisional, body.join(visit, seen, visit.form.output_type)):
                    self.succeeded()
                    return
            await self.prepare_another()

    async def _goes_on(self, provisional: Provisional, error: Exception) -> bool:
        self.failures += 1
        if isinstance(original(error), Paused | StoreError) or (self.replay and self.replay.has_failed):
            return False
        return bool(self.policy.covers(error)) and self.has_another(error) and await provisional.discard(error)

    async def _accepts(self, provisional: Provisional, output: Any) -> bool:
        if not await self.policy.rejects(output):
            return True
        self.failures += 1
        error = RejectedError(output)
        if self.has_another(error) and await provisional.discard():
            return False
        raise error
