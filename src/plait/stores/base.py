"""What Plait's own stores share: the length of a lease, and the ways to close one."""

import asyncio
import math
from typing import Self

from plait.errors import StoreError, UsageError
from plait.journal.ledger import ledger
from plait.journal.store import Store


class BaseStore(Store):
    """A store that `with`, `async with` or `close()` closes."""

    blocking = True

    def __init__(self, *, lease: float) -> None:
        if not isinstance(lease, int | float) or not 0 < lease < math.inf:
            raise UsageError(f"lease must be a number of seconds above 0, not {lease!r}")
        self.lease = lease
        self._closed = False

    def close(self) -> None:
        """Finish the writes that are queued, and let go of threads and connections. Any later use is an error."""
        ledger(self).close()
        self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError(f"{self!r} has been closed; use it inside its `with` block, or make a new one")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.close))
