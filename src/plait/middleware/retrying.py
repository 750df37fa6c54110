"""`retry`: run a node again after a failure, with growing waits."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any

from plait.middleware.checks import check_count, check_seconds
from plait.middleware.failures import Errors, is_transient, original
from plait.middleware.trying import Policy, Reject, Tries
from plait.runtime import threads
from plait.runtime.endpoints import Endpoint, Middleware


def retry(
    attempts: int = 3,
    *,
    on: Errors = is_transient,
    reject: Reject | None = None,
    delay: float = 0.5,
    max_delay: float = 60,
) -> Middleware:
    """Run the node up to `attempts` times in all.

    `on` is the exception classes to retry, or a test of the exception. `reject` is a test of the whole output: if it
    is true, the attempt has failed too, and after the last one the node fails with `RejectedError`.

    The first wait is between half of `delay` and all of it, and each later one twice that, up to `max_delay`. An
    error's `retry_after` is waited out, unless it is more than `max_delay`: then the node fails at once.

    A pause is never retried, nor is an attempt whose chunks a caller has already read from a plain stream.
    """
    check_count("retry's attempts", attempts)
    check_seconds("retry's delay", delay, may_be_zero=True)
    check_seconds("retry's max_delay", max_delay, may_be_zero=True)
    return _Retry("retry", on, reject, _Backoff(attempts, delay, max_delay))


@dataclass(frozen=True)
class _Backoff:
    attempts: int
    delay: float
    max_delay: float

    def wait(self, failures: int, error: Exception) -> float | None:
        """Seconds until the next attempt, if there is to be one."""
        asked = _asked_for(error)
        if failures >= self.attempts or asked > self.max_delay:
            return None
        longest = min(self.max_delay, self.delay * 2.0 ** min(failures - 1, 64))
        return max(asked, random.uniform(longest / 2, longest))


def _asked_for(error: Exception) -> float:
    """The seconds in the error's `retry_after`, or in the header of the response that it carries."""
    from plait.models.errors import seconds_to_wait

    if isinstance(asked := getattr(error, "retry_after", None), int | float) and asked > 0:
        return asked
    headers = getattr(getattr(error, "response", error), "headers", None)
    if headers is None or not hasattr(headers, "items"):
        return 0
    return seconds_to_wait({str(name).lower(): str(value) for name, value in headers.items()}) or 0


class _Retry(Policy):
    transparent = True

    def __init__(self, name: str, on: Errors, reject: Reject | None, backoff: _Backoff) -> None:
        super().__init__(name, on, reject)
        self.backoff, self.idle = backoff, reject is None

    def __call__(self, next: Endpoint) -> Any:
        return lambda value, ctx: _Retries(self, next, ctx).run(value)


class _Retries(Tries):
    policy: _Retry

    def has_another(self, error: Exception) -> bool:
        self.wait = self.policy.backoff.wait(self.failures, original(error))
        return self.wait is not None

    async def prepare_another(self) -> None:
        await asyncio.sleep(self.wait or 0)
        await threads.outwait(self.ctx._visit)  # here, so that a timeout further in does not count the wait
