"""Managing stored runs."""

import json
import math
import os
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from plait.errors import Interrupt, Path, ResumeError, RunBusyError, UsageError
from plait.journal import records
from plait.journal.codec import Classes, Ref, Values
from plait.journal.journal import Journal
from plait.journal.ledger import ledger
from plait.journal.pruning import pruned
from plait.journal.records import INPUT, Address, Output, Record, Resumed, Started, StateSaved, Stopped, prefixes
from plait.journal.store import Row, RunInfo, Status, Store
from plait.runtime.opening import classes_of, digest

if TYPE_CHECKING:
    from plait.runtime.runnable import Runnable

_ALL = 2**60


class Stored:
    """A stored value, which is read only when it is asked for."""

    def __init__(
        self, journal: Journal, classes: Classes, ref: Ref | None, streamed: bool = False, private: bool = False
    ) -> None:
        self._journal, self._classes, self._ref = journal, classes, ref
        self.streamed = streamed
        """Whether it is the list of a stream's chunks."""
        self.private = private
        """Whether it is the input or output of a private node."""
        self.pruned = ref is None

    @property
    def value(self) -> Any:
        """The value: exactly, if its classes are known, and else as plain data. None if it has been pruned."""
        return self._journal.shown(self._ref, self._classes)

    @property
    def plain(self) -> Any:
        """The value as data for JSON."""
        return None if self._ref is None else self._journal.values.plain(self._ref)


class Step(NamedTuple):
    """One finished piece of a run's work."""

    number: int
    """Counted from 1, in the order in which they finished. `fork` takes it."""
    path: Path
    kind: str
    """`"node"`, or for work inside the node at `path`: `"once"`, `"item"` or `"call"`."""
    name: str
    finished: datetime
    seconds: float
    inputs: dict[str, Stored]
    """The outputs that were sent to it, by their nodes' names."""
    output: Stored
    state: Stored | None
    """The nearest state, as it was afterwards."""


class RunFailure(NamedTuple):
    kind: str
    message: str
    path: Path


class RunDetails(NamedTuple):
    info: RunInfo
    input: Stored | None
    output: Stored | None
    state: Stored | None
    steps: list[Step]
    interrupts: list[Interrupt]
    """Those that are open."""
    failure: RunFailure | None


class Runs:
    """The runs in a store. With `app`, their values are loaded as the classes that its graph names."""

    def __init__(self, store: Store, app: Runnable[Any, Any] | None = None) -> None:
        self._ledger = ledger(store)
        self._classes = classes_of(app._plan(), app._bound.get("migrations", ())) if app else Classes()

    async def list(
        self,
        *,
        status: Status | None = None,
        graph: str | None = None,
        conversation: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Sequence[RunInfo]:
        """A page of runs, newest first. `after` is the id of the last run of the page before."""
        return await self._ledger.runs(status=status, graph=graph, conversation=conversation, after=after, limit=limit)

    async def info(self, run_id: str) -> RunInfo:
        """How a run stands. One that is `"running"` and not `owned` has crashed."""
        return await self._ledger.info(run_id)

    async def inspect(self, run_id: str) -> RunDetails:
        """A run, step by step."""
        saved = await self._ledger.read(run_id)
        return await digest(saved, partial(_details, saved.info, self._classes.shown()))

    async def pause(
        self, run_id: str, *, grace: float | None = None, after: Collection[str] = (), requeue: bool = False
    ) -> bool:
        """Ask the run's owner, in any process, to pause it. Returns whether it has one.

        It starts no further node, or none once a node with a name or kind in `after` has finished. The nodes that are
        still running after `grace` seconds are cancelled, and run again when the run is resumed. With `requeue` the
        run is left `"queued"` and asks nothing, as when a server shuts down.
        """
        if grace is not None and not (isinstance(grace, int | float) and 0 <= grace < math.inf):
            raise UsageError(f"grace must be a number of seconds, 0 or more, not {grace!r}")
        request = {"grace": grace, "requeue": requeue, "after": [after] if isinstance(after, str) else [*after]}
        await self._ledger.info(run_id)
        return await self._ledger.signal(run_id, json.dumps(request).encode())

    async def cancel(self, run_id: str) -> bool:
        """Stop a run at once, or give up one that waits. It can still be resumed. Returns False if it had ended."""
        while (info := await self._ledger.info(run_id)).status in ("running", "paused", "queued"):
            if await self._ledger.signal(run_id, json.dumps({"cancel": True, "grace": 0}).encode()):
                return True
            try:
                lease = await self._ledger.claim(info)
            except RunBusyError:
                if (await self._ledger.info(run_id)).version == info.version:
                    raise
                continue
            await lease.release("cancelled", [records.encode([Stopped("cancelled", time())])])
            return True
        return False

    async def fork(self, run_id: str, step: int, *, new_id: str | None = None) -> str:
        """Make a new run, for `Resume`, that stands where this one stood after a step. Step 0 is its start."""
        saved = await self._ledger.read(run_id)
        row, needed = await digest(saved, partial(_forked, run_id, step))
        rows: Sequence[Row] = [each for each in saved.values if each[0] in needed]
        new_id = os.urandom(16).hex() if new_id is None else new_id
        lease = await self._ledger.begin(new_id, graph=saved.info.graph, records=[row], values=rows)
        await lease.release("queued")
        return new_id

    async def prune(self, run_id: str) -> None:
        """Keep only what the run needs in order to go on, or if it has finished, its input, output and state."""
        await self._rewrite(run_id, keep=True)

    async def delete(self, run_id: str) -> None:
        """Remove a run, with the values that no other run of its conversation needs."""
        await self._rewrite(run_id, keep=False)

    async def delete_conversation(self, conversation: str) -> int:
        """Remove all the runs of a conversation, and all their values. Returns how many there were."""
        if not isinstance(conversation, str):
            raise UsageError(f"conversation must be a str, not {type(conversation).__name__}")
        runs = await self._ledger.runs(conversation=conversation, limit=_ALL)
        for run in reversed(runs):  # oldest first, so that the state stays as it is until the values go with the last
            info = await self._ledger.info(run.run_id)
            await (await self._ledger.claim(info)).rewrite(info.status, None, ())
        return len(runs)

    async def _rewrite(self, run_id: str, *, keep: bool) -> None:
        info = await self._ledger.info(run_id)
        lease = await self._ledger.claim(info)
        if not keep and info.conversation is None:  # which works on a damaged run too
            return await lease.rewrite(info.status, None, None)
        try:
            saved = await self._ledger.read(run_id)
            runs = await self._ledger.runs(conversation=info.conversation, limit=_ALL) if info.conversation else []
            others = [await self._ledger.read(each.run_id, values=False) for each in runs if each.run_id != run_id]

            def sort_out(past: Sequence[Record], values: Values) -> tuple[bytes, set[Ref]]:
                kept = pruned(past) if keep else []
                theirs = [record for other in others for record in records.decode(other.records, other.info.run_id)]
                return records.encode(kept), {ref for ref, _ in saved.values} - _needed([*kept, *theirs], values)

            row, unused = await digest(saved, sort_out)
        except BaseException:
            await lease.release(info.status)
            raise
        return await lease.rewrite(info.status, [row] if keep else None, unused)


def _needed(kept: Sequence[Record], values: Values) -> set[Ref]:
    return values.reachable(ref for record in kept for ref in records.refs(record))


def _forked(run_id: str, step: int, past: Sequence[Record], values: Values) -> tuple[bytes, set[Ref]]:
    """The records of a run up to a step, as the first row of a new run, and the values that they need."""
    started, journal = past[0], Journal(values, past)
    assert isinstance(started, Started)
    if started.pruned or INPUT not in journal.outputs:
        why = "has been pruned" if started.pruned else "stopped before its input stream had ended"
        raise ResumeError(f"run {run_id!r} {why}, so it cannot be forked")
    ends = [0, *(index for index, record in enumerate(past) if _is_step(record))]
    if not isinstance(step, int) or not 0 <= step < len(ends):
        raise UsageError(f"run {run_id!r} has the steps 0 to {len(ends) - 1}, and no step {step!r}")
    end = ends[step] + 1
    while end < len(past) and isinstance(past[end], StateSaved):  # what the step's hook did, or the first state
        end += 1
    # A migration has renamed the nodes of all the records, so only the latest shape fits them.
    shape, given = journal.shapes[()], journal.outputs[INPUT]
    rest = [
        replace(each, shape=shape) if isinstance(each, Resumed) else each for each in past[1:end] if each is not given
    ]
    kept = [Started(started.format, time(), os.urandom(8).hex(), shape), given, *rest, Stopped("queued", time())]
    return records.encode(kept), _needed(kept, values)


def _is_step(record: Record) -> bool:
    return isinstance(record, Output) and bool(record.address) and record.address != INPUT


def _details(info: RunInfo, classes: Classes, past: Sequence[Record], values: Values) -> RunDetails:
    journal = Journal(values, past)

    def stored(address: Address) -> Stored | None:
        output = journal.outputs.get(address)
        return Stored(journal, classes, output.value, output.streamed, output.private) if output else None

    ending = past[-1].failure if isinstance(past[-1], Stopped) else None
    failure = RunFailure(ending.kind, values.load(ending.message, classes), ending.path) if ending else None
    state = Stored(journal, classes, journal.states[()]) if () in journal.states else None
    steps = list(_steps(past, journal, classes))
    return RunDetails(info, stored(INPUT), stored(()), state, steps, journal.interrupts(classes), failure)


def _steps(past: Sequence[Record], journal: Journal, classes: Classes) -> Iterator[Step]:
    latest: dict[tuple[Address, str], Stored] = {}
    states: dict[Address, Ref] = {}
    number = 0
    for index, record in enumerate(past):
        if isinstance(record, StateSaved):
            states[record.address] = record.value
        if not isinstance(record, Output) or not record.address:
            continue
        *around, (kind, name, _) = record.address
        frame, output = tuple(around), Stored(journal, classes, record.value, record.streamed, record.private)
        inputs = {source: latest[frame, source] for source in record.sources if (frame, source) in latest}
        if kind == "node":
            latest[frame, name] = output
        if record.address == INPUT:
            continue
        if isinstance(hook := past[min(index + 1, len(past) - 1)], StateSaved):
            states[hook.address] = hook.value
        holder = next((address for address in [*reversed([*prefixes(frame)]), ()] if address in states), None)
        state = None if holder is None else Stored(journal, classes, states[holder])
        number += 1
        name = name if kind in ("node", "once") else name.rpartition(":")[0]
        finished = datetime.fromtimestamp(record.at, UTC)
        yield Step(
            number, records.path_of(record.address), kind, name, finished, record.micros / 1e6, inputs, output, state
        )
