"""`circuit_breaker`: stop calling a node that keeps failing, and try it again later."""

import threading
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

from plait.middleware.checks import check_count, check_seconds
from plait.middleware.errors import CircuitOpenError
from plait.middleware.failures import Errors, is_transient, matcher
from plait.middleware.gates import Gate
from plait.runtime import Context
from plait.runtime.attempts import stand_in_of
from plait.runtime.endpoints import Middleware


def circuit_breaker(failures: int = 5, *, reset_after: float = 30, on: Errors = is_transient) -> Middleware:
    """After so many `failures` in a row, in any runs, fail the node at once with `CircuitOpenError`.

    After `reset_after` seconds one call is let through, and if it works, all are again. Only the errors in `on` count,
    so one user's bad request shuts nobody out. Each node, and each alternative of a `fallback`, has its own circuit.
    """
    check_count("circuit_breaker's failures", failures)
    check_seconds("circuit_breaker's reset_after", reset_after, may_be_zero=True)
    return _Breaker(failures, reset_after, on)


@dataclass
class _Circuit:
    failures: int = 0
    opened: float = 0
    is_probed: bool = False


class _Breaker(Gate):
    def __init__(self, failures: int, reset_after: float, on: Errors) -> None:
        self._threshold, self._reset_after, self._counts = failures, reset_after, matcher("circuit_breaker's on=", on)
        self._failing: dict[Hashable, _Circuit] = {}
        self._lock = threading.Lock()

    @asynccontextmanager
    async def passage(self, value: Any, ctx: Context[Any, Any]) -> AsyncIterator[Any]:
        stand_in = stand_in_of(ctx)
        attributes = getattr(ctx._visit.node.spec.body, "attributes", {})  # two models can be called under one path
        key = ctx.path, attributes.get("model"), stand_in and stand_in.name
        probed = self._admit(key)
        try:
            yield value
        except Exception as error:
            if self._counts(error):
                self._count(key)
            raise
        else:
            self._failing.pop(key, None)
        finally:
            if probed is not None:
                probed.is_probed = False

    def _admit(self, key: Hashable) -> _Circuit | None:
        """Returns the circuit if this call is the one that tries it again."""
        with self._lock:
            circuit = self._failing.get(key)
            if circuit is None or circuit.failures < self._threshold:
                return None
            left = circuit.opened + self._reset_after - monotonic()
            if left > 0 or circuit.is_probed:
                when = f"it is tried again in {left:.1f} s" if left > 0 else "another call is trying it now"
                raise CircuitOpenError(f"it has failed {circuit.failures} times in a row, and was not called; {when}")
            circuit.is_probed = True
            return circuit

    def _count(self, key: Hashable) -> None:
        with self._lock:
            circuit = self._failing.setdefault(key, _Circuit())
            circuit.failures += 1
            circuit.opened = monotonic()
