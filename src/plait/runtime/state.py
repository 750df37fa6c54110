"""A graph's state: finding it, locking it, and recording what is done to it."""

import threading
from collections.abc import Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from plait.annotations import checker, show_type
from plait.errors import UsageError, show_path

if TYPE_CHECKING:
    from plait.graph.forms import Form
    from plait.journal.records import Address
    from plait.runtime.scope import Scope
    from plait.runtime.visit import Visit


class State:
    __slots__ = ("address", "lock", "scope", "value")

    def __init__(self, value: Any, scope: Scope, address: Address) -> None:
        self.value = value
        self.scope = scope
        self.address = address
        self.lock = threading.RLock()

    def call(self, fn: Callable[[Any], Any], visit: Visit, site: str | None = None) -> Any:
        """Call `fn(state)` under the lock, or give back what that call gave on an earlier entry of the node."""
        with self.lock:
            if visit.scope.run.journal is None:
                return at_once(fn(self.value))
            from plait.runtime.recording import call_state

            return call_state(self, fn, visit, site)


def find_state(visit: Visit, wanted: Any) -> State:
    """The nearest state of the type that is wanted."""
    states = visit.scope.states
    if states and (wanted is Any or type(states[0].value) is wanted):
        return states[0]
    check = checker(wanted)
    for state in states:
        if check is None or check(state.value) is None:
            return state
    what = "state" if wanted is Any else f"a state of type {show_type(wanted)}"
    remedy = "pass state= to its Graph" + (", and do not place it on a queue" if visit.scope.run.host else "")
    raise UsageError(f"{show_path(visit.path)} asks for {what}, and no graph around it has one; {remedy}")


def hooked(visit: Visit, hook: Form, value: Any) -> Any:
    """What a hook of a value makes of it, under the state's lock."""
    state = find_state(visit, hook.state_type)
    with state.lock:
        return at_once(hook.call((value, state.value), visit.context(hook.state_type) if hook.wants_context else None))


def at_once(result: Any) -> Any:
    """The result of a function that holds the state's lock, which may be `async def` but may not wait."""
    if type(result) is not CoroutineType:
        return result
    try:
        result.send(None)
    except StopIteration as done:
        return done.value
    result.close()
    raise UsageError(f"{result.__qualname__} waits while it holds the state's lock; do the waiting in the node")
