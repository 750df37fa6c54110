"""The protocol of a store: heads that change by compare-and-set, with records and values that it never looks inside.

A store knows no rule about leases or conversations. Those are written once, in the ledger, on top of `Store.commit`.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

Status = Literal["queued", "running", "paused", "failed", "cancelled", "done"]

Row = tuple[int, bytes]
"""A record under its position in the run, or a value under its ref."""

MAX_NAME = 256
"""The most characters in a run id, a conversation id or a graph's name."""

MAX_ROWS = 2**28
"""Positions and refs are in `range(MAX_ROWS)`."""


class RunInfo(NamedTuple):
    """What is known of a run without reading its journal. Times are in UTC."""

    run_id: str
    graph: str
    conversation: str | None
    status: Status
    created: datetime
    updated: datetime
    owned: bool
    """Whether a lease on it is live. A `"running"` run that is not owned has crashed."""
    version: int
    """Changes whenever the run is begun, claimed, written or released."""


class Head(NamedTuple):
    """A run's head row."""

    info: RunInfo
    owner: str
    """The token of the lease that changed it last."""
    length: int
    """How many records it has."""
    signals: str
    """All that `Store.signal` has appended since a change last gave a `status`."""


class NewRun(NamedTuple):
    """What a change expects when it makes a run: that its id is free."""

    graph: str
    conversation: str | None
    first: bool
    """Whether the conversation must have no run yet."""


class Change(NamedTuple):
    """A change to one run, on the condition that its head is as expected."""

    run_id: str
    expect: tuple[str, int] | NewRun
    """The `(owner, version)` that the head must have, unless the run is new."""
    owner: str
    version: int
    length: int
    records: Sequence[Row] = ()
    values: Sequence[Row] = ()
    """For the run's scope: its conversation, or else the run itself. A ref that is in use there is an error."""
    status: Status | None = None
    """A new status, which also clears the head's `signals`. A change with none only adds rows and renews the lease."""
    hold: bool = True
    """Whether the run is owned for the next `Store.lease` seconds, or free from now on."""
    touch: bool = True
    """Whether `updated` becomes now."""
    drop_records: bool = False
    """Delete the run's records, before adding any."""
    drop_values: Collection[int] | None = ()
    """The refs to delete from the scope. None deletes them all."""
    drop_run: bool = False
    """Delete the head."""


class Store(Protocol):
    """Where runs are kept. Check one of your own with `plait.testing.stores.StoreContract`.

    The methods block, and are called from several threads at once. They may raise anything: callers see a `StoreError`.
    """

    lease: float
    """For how many seconds a change holds its run, by the store's own clock."""

    blocking: bool
    """False only if no method ever waits for I/O. Such a store is called on the event loop."""

    def commit(self, changes: Sequence[Change]) -> bool:
        """Apply all the changes, in order and durably, or none. Return False if a head was not as expected.

        It is safe to try again when the outcome is unknown: a change that did land no longer finds what it expects,
        and the caller then sees from the head that it is done. With no changes, check that a commit is possible.
        """

    def heads(self, run_ids: Sequence[str]) -> list[Head]:
        """The heads of those runs that exist, in any order."""

    def find(
        self, *, status: Status | None, graph: str | None, conversation: str | None, after: str | None, limit: int
    ) -> list[Head]:
        """Heads that match each filter that is not None, newest first, of runs made before the run `after`."""

    def read(self, run_id: str, *, values: bool) -> tuple[Head, list[Row], list[Row]] | None:
        """One snapshot of a run's head, its records and, if asked, the values of its scope. Rows are in order."""

    def signal(self, run_id: str, owner: str, text: str) -> bool:
        """Append to the head's `signals`, if `owner` holds a live lease on the run. Return whether it does."""
