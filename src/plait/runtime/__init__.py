"""The one asyncio driver. docs/architecture.md follows a call through these modules."""

from plait.runtime.context import Context
from plait.runtime.endpoints import Endpoint, Middleware, Provisional, Reply
from plait.runtime.resume import Migration, Resume
from plait.runtime.runnable import Binding, Component, Runnable, Settings

__all__ = [
    "Binding",
    "Component",
    "Context",
    "Endpoint",
    "Middleware",
    "Migration",
    "Provisional",
    "Reply",
    "Resume",
    "Runnable",
    "Settings",
]
