"""Middleware changes how a node runs, without touching the node. In a list, the first is outermost."""

from plait.middleware.breaking import circuit_breaker
from plait.middleware.caching import cache
from plait.middleware.errors import CircuitOpenError, NodeTimeoutError, RejectedError
from plait.middleware.failures import is_transient
from plait.middleware.falling_back import fallback
from plait.middleware.limits import concurrency_limit, rate_limit
from plait.middleware.redacting import redact
from plait.middleware.retrying import retry
from plait.middleware.timing import timeout
from plait.runtime.endpoints import Endpoint, Middleware, Provisional, Reply

__all__ = [
    "CircuitOpenError",
    "Endpoint",
    "Middleware",
    "NodeTimeoutError",
    "Provisional",
    "RejectedError",
    "Reply",
    "cache",
    "circuit_breaker",
    "concurrency_limit",
    "fallback",
    "is_transient",
    "rate_limit",
    "redact",
    "retry",
    "timeout",
]
