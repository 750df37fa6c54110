"""`plait run` and `plait resume`: driving a run to its end, or to a stop from which it can go on."""

import asyncio
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TextIO, Unpack

from plait.callbacks import loggable
from plait.cli.asking import ask, show_interrupt
from plait.cli.exits import Exit, exit_for, report
from plait.cli.reading import read_answers, read_input
from plait.cli.remote import Remote
from plait.cli.screen import Screen
from plait.cli.targets import App, load, stored
from plait.draw.text import one_line
from plait.errors import Paused, PlaitError, UsageError
from plait.runtime import Resume
from plait.runtime.call import Settings
from plait.wire import Parser, input_type, jsonable, state_edit, to_json


class Driver:
    """Calls a graph, asks its questions, and says how each run ended. All its runs share one event loop."""

    def __init__(
        self,
        app: App,
        out: TextIO,
        runner: asyncio.Runner,
        *,
        target: str,
        store: str | None,
        remote: Remote,
        timeout: float | None,
        max_steps: int | None,
        quiet: bool,
        no_input: bool = False,
        as_json: bool = False,
        events: bool = False,
        is_chat: bool = False,
    ) -> None:
        if as_json and events:
            raise UsageError("choose either --json or --events")
        self.app, self.runner, self.target, self.store = remote.graph(app), runner, target, store
        self.remote = remote
        self.form: Literal["json", "events", "text"] = "json" if as_json else "events" if events else "text"
        self.screen = Screen(out, "nothing" if quiet or self.form != "text" else "tools" if is_chat else "nodes")
        self.is_chat = is_chat
        self.limits = Settings(timeout=timeout, max_steps=max_steps)
        self.may_ask = self.form == "text" and not no_input and sys.stdin.isatty()

    def drive(self, given: Any, run_id: str, conversation: str | None = None) -> Exit:
        """`given` is the input or a `Resume`."""
        resumed = False
        while True:
            try:
                with self.screen.watching(resumed=resumed) as callbacks:
                    call = self._call(given, run_id=run_id, conversation=conversation, callbacks=callbacks)
                    return self._end(Exit.DONE, run_id, "done", output=self.runner.run(call))
            except Paused as pause:
                answers = ask(self.screen, pause.interrupts) if self.may_ask else None
                if answers is None:
                    return self._paused(pause)
                given, conversation, resumed = Resume(run_id, answers), None, True
            except KeyboardInterrupt:
                return self._stopped(Exit.INTERRUPTED, run_id, None)
            except BrokenPipeError:
                raise
            except Exception as error:  # a component that is called by itself raises its own
                report(error)
                return self._stopped(exit_for(error), run_id, error)

    async def _call(self, given: Any, **settings: Unpack[Settings]) -> Any:
        settings |= self.limits
        if self.form == "json":
            return await self.app.invoke(given, **settings)
        if self.form == "events":
            async with self.app.events(given, **settings) as events:
                async for event in events:
                    print(event.to_json(), file=self.screen.out, flush=True)
        else:
            async with self.app.stream(given, **settings) as chunks:
                async for chunk in chunks:
                    self.screen.show(chunk)
        return None

    def _paused(self, pause: Paused) -> Exit:
        if not self.may_ask:
            print(*map(show_interrupt, pause.interrupts), sep="\n", file=sys.stderr)
        answers = [f"--answer {each.id}=ANSWER" for each in pause.interrupts if each.kind == "dynamic"]
        self._say_how_to_resume(pause.run_id, "is paused", answers)
        return self._end(Exit.PAUSED, pause.run_id, "paused", interrupts=jsonable(pause.interrupts))

    def _stopped(self, code: Exit, run_id: str, error: Exception | None) -> Exit:
        if code is Exit.MISUSED:
            return code
        if self.is_chat and self.may_ask:
            print("Stopped.", file=sys.stderr)
        elif self._is_stored(run_id):
            self._say_how_to_resume(run_id, "has failed" if error else "was interrupted", [])
        if error is None:
            return self._end(code, run_id, "cancelled")
        return self._end(code, run_id, "failed", error=jsonable(loggable(error)) | {"path": getattr(error, "path", ())})

    def _is_stored(self, run_id: str) -> bool:
        try:
            return bool(self.runner.run(self.app.runs.info(run_id)))
        except PlaitError:
            return False

    def _say_how_to_resume(self, run_id: str, what: str, options: Sequence[str]) -> None:
        command = resume_command(self.target, run_id, self.store, self.remote)
        print(one_line(f"Run {run_id} {what}. To go on:"), file=sys.stderr)
        print(one_line(" ".join([f"  {command}", *options])), file=sys.stderr)

    def _end(self, code: Exit, run_id: str, status: str, **facts: Any) -> Exit:
        if self.form == "json":
            print(to_json({"run_id": run_id, "status": status, **facts}), file=self.screen.out, flush=True)
        return code


def resume_command(target: str, run_id: str, store: str | None, remote: Remote) -> str:
    """A store's URL is left for the user to fill in, since it may hold a password."""
    is_implied = store is None or store == os.environ.get("PLAIT_STORE")
    where = [] if store is None or is_implied else ["--store", "URL" if "://" in store else store]
    return shlex.join(["plait", "resume", target, run_id, *where, *remote.arguments])


def new_id() -> str:
    return os.urandom(16).hex()


@contextmanager
def driver_for(
    app: App, out: TextIO, *, no_store: bool = False, resumes: bool = False, **options: Any
) -> Iterator[Driver]:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    remote = Remote(options.pop("temporal", None), options.pop("queue", None))
    with stored(app, options["store"], no_store=no_store, may_create=not resumes) as app, asyncio.Runner() as runner:
        yield Driver(app, out, runner, remote=remote, **options)


def run(
    out: TextIO, text: str | None, file: str | None, run_id: str | None, conversation: str | None, **options: Any
) -> Exit:
    app = load(options["target"])
    given = read_input(input_type(app), text, file)
    with driver_for(app, out, **options) as driver:
        return driver.drive(given, new_id() if run_id is None else run_id, conversation)


def resume(out: TextIO, run_id: str, answers: Sequence[str], state: str | None, **options: Any) -> Exit:
    app = load(options["target"])
    fields = None if state is None else Parser(dict[str, Any], "state").parse(state)
    edit = state_edit(app._plan().state_type, fields) if fields else None
    with driver_for(app, out, resumes=True, **options) as driver:
        interrupts = driver.runner.run(driver.app.runs.inspect(run_id)).interrupts if answers else []
        return driver.drive(Resume(run_id, read_answers(answers, interrupts), state=edit), run_id)
