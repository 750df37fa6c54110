"""Managing stored runs."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.errors import Interrupt, Path, ResumeError, RunBusyError, UsageError
from plait.graph.definition import START
from plait.journal import records
from plait.journal.codec import Classes, Ref, Values
from plait.journal.journal import Journal
from plait.journal.ledger import ledger
from plait.journal.pruning import pruned
from plait.journal.records import Address, Output, Record, Started, StateSaved, Stopped, prefixes
from plait.journal.store import RunInfo, Status, Store
from plait.runtime.opening import INPUT, classes_of

if TYPE_CHECKING:
    from plait.runtime.runnable import Runnable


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
        return None if self._ref is None else self._journal.shown(self._ref, self._classes)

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
        info, past, values = await self._read(run_id)
        journal, classes = Journal(values, past), self._classes

        def stored(output: Output | None) -> Stored | None:
            return Stored(journal, classes, output.value, output.streamed, output.private) if output else None

        ending = past[-1].failure if isinstance(past[-1], Stopped) else None
        failure = RunFailure(ending.kind, values.plain(ending.message), ending.path) if ending else None
        state = Stored(journal, classes, journal.states[()]) if () in journal.states else None
        interrupts = [] if () in journal.outputs else journal.interrupts(classes)
        steps = [*_steps(past, journal, classes)]
        return RunDetails(
            info, stored(journal.outputs.get(INPUT)), stored(journal.outputs.get(())), state, steps, interrupts, failure
        )

    async def pause(self, run_id: str, *, grace: float | None = None, after: Collection[str] = ()) -> bool:
        """Ask the run's owner, in any process, to pause it. Returns whether it has one.

        It starts no further node, or none once a node with a name or kind in `after` has finished. The nodes that are
        still running after `grace` seconds are cancelled, and run again when the run is resumed.
        """
        request = {"grace": grace, "after": [after] if isinstance(after, str) else [*after]}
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
        info, past, values = await self._read(run_id)
        ends = [index for index, record in enumerate(past) if _is_step(record) or _is_input(record)]
        if not 0 <= step < len(ends):
            raise UsageError(f"run {run_id!r} has the steps 1 to {len(ends) - 1}, and no step {step}")
        end = ends[step] + 1
        while end < len(past) and isinstance(past[end], StateSaved) and step:  # what the step's hook did
            end += 1
        started, *rest = past[:end]
        assert isinstance(started, Started)
        if any(isinstance(record, Output) and record.value is None for record in past):
            raise ResumeError(f"run {run_id!r} has been pruned, so it cannot be forked")
        kept: list[Record] = [Started(started.format, time(), os.urandom(8).hex(), started.shape), *rest]
        kept.append(Stopped("queued", time()))
        needed = values.reachable(ref for record in kept for ref in records.refs(record))
        rows = [row for row in (await self._ledger.read(run_id)).values if row[0] in needed]
        new_id = new_id or os.urandom(16).hex()
        lease = await self._ledger.begin(new_id, graph=info.graph, records=[records.encode(kept)], values=rows)
        await lease.release("queued")
        return new_id

    async def prune(self, run_id: str) -> None:
        """Keep only what the run needs in order to go on, or if it has finished, its input, output and state."""
        await self._rewrite(run_id, keep=True)

    async def delete(self, run_id: str) -> None:
        """Remove a run, with the values that no other run of its conversation needs."""
        await self._rewrite(run_id, keep=False)

    async def _read(self, run_id: str) -> tuple[RunInfo, Sequence[Record], Values]:
        info, rows, values = await self._ledger.read(run_id)
        return info, records.decode(rows, run_id), Values(values)

    async def _rewrite(self, run_id: str, *, keep: bool) -> None:
        info = await self._ledger.info(run_id)
        lease = await self._ledger.claim(info)
        if not keep and info.conversation is None:  # which works on a damaged run too
            return await lease.rewrite(info.status, None, None)
        try:
            saved = await self._ledger.read(run_id)
            kept = pruned(records.decode(saved.records, run_id)) if keep else []
            refs = {ref for record in kept for ref in records.refs(record)}
            others = await self._ledger.runs(conversation=info.conversation, limit=2**60) if info.conversation else []
            for other in (each.run_id for each in others if each.run_id != run_id):
                rows = (await self._ledger.read(other, values=False)).records
                refs.update(ref for record in records.decode(rows, other) for ref in records.refs(record))
            unused = {ref for ref, _ in saved.values} - Values(saved.values).reachable(refs)
        except BaseException:
            await lease.release(info.status)
            raise
        return await lease.rewrite(info.status, [records.encode(kept)] if keep else None, unused)


def _is_input(record: Record) -> bool:
    return isinstance(record, Output) and record.address == INPUT


def _is_step(record: Record) -> bool:
    return isinstance(record, Output) and bool(record.address) and record.address != INPUT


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
        if name == START:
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
