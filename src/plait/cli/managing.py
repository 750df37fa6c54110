"""The verbs that read and manage stored runs. They need a target only to find its store and its classes."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import wraps
from textwrap import indent
from typing import Any, TextIO

from plait.cli.asking import show_interrupt
from plait.cli.screen import as_text, local_time
from plait.cli.targets import load, store_for
from plait.draw.text import one_line, show_seconds
from plait.errors import ResumeError, UsageError
from plait.graph.definition import START
from plait.journal.store import RunInfo
from plait.runtime.runs import RunDetails, Runs, Step, Stored
from plait.wire import details_data, info_data, status_of, step_data, stored_data

_WIDTH = 80
_END_STEPS = 15
"""How many of its first steps, and of its last, are listed for a long run."""


class Results:
    """Standard output, for a person or with `--json` for a program."""

    def __init__(self, out: TextIO, as_json: bool) -> None:
        self.out, self.as_json = out, as_json

    def write(self, data: Callable[[], Any], lines: Iterator[str] | Sequence[str]) -> None:
        self.out.writelines(f"{line}\n" for line in ([json.dumps(data())] if self.as_json else lines))

    def confirm(self, run_id: str, verb: str, sentence: str) -> None:
        self.write(lambda: {"run_id": run_id, verb: True}, [one_line(f"Run {run_id} {sentence}.")])


def _on_store(verb: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    @wraps(verb)
    def call(out: TextIO, target: str | None, store: str | None, as_json: bool, **options: Any) -> None:
        async def perform() -> None:
            await verb(Runs(found, app), Results(out, as_json), **options)

        app = None if target is None else load(target)
        with store_for(app, store, may_create=False) as found:
            asyncio.run(perform())

    return call


@_on_store
async def runs(stored: Runs, results: Results, limit: int, **filters: Any) -> None:
    found = await stored.list(limit=limit + 1, **filters)
    results.write(lambda: [*map(info_data, found[:limit])], _list_lines(found[:limit]))
    if not found:
        print("There are no runs.", file=sys.stderr)
    elif len(found) > limit:
        print(one_line(f"There are more: pass --after {found[limit - 1].run_id}"), file=sys.stderr)


@_on_store
async def show(stored: Runs, results: Results, run_id: str, step: int | None, every_step: bool) -> None:
    details = await stored.inspect(run_id)
    if step is None:
        results.write(lambda: details_data(details), _run_lines(details, every_step))
    elif step > len(details.steps):
        raise UsageError(f"run {run_id!r} has no step {step}: it has {len(details.steps)}")
    else:
        results.write(lambda: step_data(details.steps[step - 1]), _step_lines(details.steps[step - 1]))


@_on_store
async def pause(stored: Runs, results: Results, run_id: str, grace: float | None) -> None:
    if not await stored.pause(run_id, grace=grace):
        raise await _not_running(stored, run_id)
    results.confirm(run_id, "pausing", "has been asked to pause")


@_on_store
async def cancel(stored: Runs, results: Results, run_id: str) -> None:
    if not await stored.cancel(run_id):
        raise await _not_running(stored, run_id)
    results.confirm(run_id, "cancelled", "is cancelled")


@_on_store
async def fork(stored: Runs, results: Results, run_id: str, step: int, new_id: str | None) -> None:
    made = await stored.fork(run_id, step, new_id=new_id)
    results.write(lambda: {"run_id": made, "status": "queued"}, [one_line(made)])
    print("The new run is queued, and plait resume starts it.", file=sys.stderr)


@_on_store
async def prune(stored: Runs, results: Results, run_id: str) -> None:
    await stored.prune(run_id)
    results.confirm(run_id, "pruned", "is pruned")


@_on_store
async def delete(stored: Runs, results: Results, run_id: str) -> None:
    await stored.delete(run_id)
    results.confirm(run_id, "deleted", "is deleted")


async def _not_running(stored: Runs, run_id: str) -> ResumeError:
    return ResumeError(f"run {run_id!r} is not running: its status is {status_of(await stored.info(run_id))}")


def _list_lines(runs: Sequence[RunInfo]) -> Iterator[str]:
    if runs:
        head = ["RUN", "GRAPH", "STATUS", "UPDATED", "CONVERSATION" if any(run.conversation for run in runs) else ""]
        rows = (
            [run.run_id, run.graph, status_of(run), local_time(run.updated), run.conversation or ""] for run in runs
        )
        yield from _table([head, *rows])


def _run_lines(details: RunDetails, every_step: bool) -> Iterator[str]:
    info = details.info
    facts = {"Run": info.run_id, "Graph": info.graph, "Conversation": info.conversation, "Status": status_of(info)}
    facts |= {"Created": local_time(info.created), "Updated": local_time(info.updated)}
    yield from _table([[f"{name}:", fact] for name, fact in facts.items() if fact])
    yield from _values({"Input": details.input})
    if details.steps:
        yield ""
        yield from _steps_table(details.steps, every_step)
    yield from _values({"State": details.state, "Output": details.output})
    for interrupt in details.interrupts:
        yield f"\n{show_interrupt(interrupt)}"
    if failure := details.failure:
        yield "\n" + one_line(f"Stopped by {failure.kind}: {failure.message}".removesuffix(": "))


def _steps_table(steps: Sequence[Step], every_step: bool) -> list[str]:
    is_cut = not every_step and len(steps) > 4 * _END_STEPS
    rows = [
        [str(step.number), _place(step), show_seconds(step.seconds), one_line(_text(step.output), _WIDTH)]
        for step in ([*steps[:_END_STEPS], *steps[-_END_STEPS:]] if is_cut else steps)
    ]
    lines = [*_table([["STEP", "NODE", "TIME", "OUTPUT"], *rows])]
    if is_cut:
        lines.insert(1 + _END_STEPS, f"... {len(steps) - len(rows):,} more steps, which --all lists")
    return lines


def _step_lines(step: Step) -> Iterator[str]:
    yield one_line(f"Step {step.number}: {_place(step)}, {show_seconds(step.seconds)}")
    inputs = {f"From {'START' if name == START else name}": value for name, value in step.inputs.items()}
    yield from _values({**inputs, "Output": step.output, "State": step.state})


def _place(step: Step) -> str:
    path = "/".join(step.path)
    return path if step.kind == "node" else f"{path} ({f'{step.kind} {step.name}'.strip()})"


def _values(values: Mapping[str, Stored | None]) -> Iterator[str]:
    for title, value in values.items():
        if value is not None:
            yield f"\n{one_line(title)}:\n{indent(_text(value, indent=2), '    ')}"


def _text(value: Stored, indent: int | None = None) -> str:
    return "(private)" if value.private else "(pruned)" if value.pruned else as_text(stored_data(value), indent=indent)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDTH) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)
