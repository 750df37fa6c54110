"""The owner's side of a run: its writes, each on the condition of the one before, and the checksums of their rows."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING
from zlib import crc32

from plait.errors import DamagedStoreError, LeaseLostError, StoreError
from plait.journal.committer import Job
from plait.journal.store import MAX_ROWS, Change, NewRun, Row, Status

if TYPE_CHECKING:
    from plait.journal.ledger import Ledger


class Lease:
    """The right to write one run, renewed until it is released. Use it on the event loop that took it."""

    on_signal: Callable[[bytes], None] | None = None
    """Called with each message from `Ledger.signal`. Messages wait until it is set."""
    on_lost: Callable[[StoreError], None] | None = None
    """Called once if the run has another owner, or may have one because the lease could not be renewed."""

    def __init__(
        self,
        ledger: Ledger,
        run_id: str,
        conversation: str | None,
        expect: tuple[str, int] | NewRun,
        version: int,
        length: int,
    ) -> None:
        self.run_id = run_id
        self._ledger, self._conversation = ledger, conversation
        self.loop = asyncio.get_running_loop()
        self.owner = new_token()
        # The head as it will be once all that is queued has been written.
        self._expect, self._version, self._length = expect, version, length
        self._ended = False
        self._heard: set[str] = set()
        self.renewed = 0.0
        self.error: StoreError | None = None

    @property
    def version(self) -> int:
        """That of the run, once all that is queued has been written."""
        return self._version

    def write(self, records: Sequence[bytes], values: Sequence[Row]) -> asyncio.Future[None]:
        """Queue a write. The future resolves when it is durable; dropping or cancelling that does not stop it."""
        return self.submit(self.change(records, values))

    async def release(self, status: Status, records: Sequence[bytes] = (), values: Sequence[Row] = ()) -> None:
        """Make a last write and end the lease. If any write failed, free the run as `"failed"` and raise its error."""
        await self.end(self.change(records, values), status)

    async def rewrite(
        self, status: Status, records: Sequence[bytes] | None, drop_values: Collection[int] | None
    ) -> None:
        """Replace the records (None deletes the run), delete values of the scope (None: all), and end the lease."""
        if records is None and self._conversation is None:
            drop_values = None
        elif records is None:
            try:
                if len(await self._ledger.runs(conversation=self._conversation, limit=2)) == 1:
                    drop_values = None  # they would outlive the last run that can reach them
            except BaseException:
                self.end(self.change((), ()), status)
                raise
        refs = None if drop_values is None else [each for each in drop_values if 0 <= each < MAX_ROWS]
        self._length = 0
        change = self.change(records or (), ())._replace(drop_records=True, drop_values=refs, drop_run=records is None)
        await self.end(change, status)

    def change(self, records: Sequence[bytes], values: Sequence[Row]) -> Change:
        if self._ended:
            raise LeaseLostError(f"the lease on run {self.run_id!r} has been released")
        try:
            rows, sealed = _seal(enumerate(records, self._length)), _seal(values)
        except StoreError as error:  # fails like any other write, so that no later one is applied
            rows, sealed, self.error = [], [], self.error or error
        self._version += 1
        self._length += len(rows)
        expect, self._expect = self._expect, (self.owner, self._version)
        return Change(self.run_id, expect, self.owner, self._version, self._length, rows, sealed)

    def end(self, change: Change, status: Status) -> asyncio.Future[None]:
        self._ended = True
        return self.submit(change._replace(status=status, hold=False))

    def submit(self, *changes: Change) -> asyncio.Future[None]:
        job = Job(self, changes)
        self._ledger.committer.submit(job)
        return job.future

    def hear(self, signals: str) -> None:
        for signal in signals.split():
            if self.on_signal and not self._ended and signal not in self._heard:
                self._heard.add(signal)
                self.on_signal(bytes.fromhex(signal.partition(":")[2]))

    def lose(self, error: StoreError) -> None:
        if self.on_lost and not self._ended:
            self.on_lost(error)


def new_token() -> str:
    return os.urandom(8).hex()


def _seal(rows: Iterable[Row]) -> list[Row]:
    """Add to each row a checksum that starts from its number, so that a row in the wrong place is caught too."""
    sealed = []
    for number, data in rows:
        if not 0 <= number < MAX_ROWS:
            raise StoreError(f"a store numbers records and values from 0 to {MAX_ROWS - 1}, and cannot keep {number}")
        sealed.append((number, crc32(data, number).to_bytes(4) + data))
    return sealed


def unseal(row: Row, kind: str, run_id: str) -> bytes:
    number, sealed = row
    if isinstance(sealed, bytes) and crc32(data := sealed[4:], number).to_bytes(4) == sealed[:4]:
        return data
    raise DamagedStoreError(f"{kind} {number} of run {run_id!r} fails its checksum; restore the store from a backup")
