"""The verbs, with their options and their help."""

import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import click

from plait.cli.exits import Exit, exit_for, keep_logs_printable, leave, report, without_password
from plait.errors import PlaitError


class _Plait(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            from plait.draw.text import one_line

            message = one_line(without_password(error.format_message()), 2000)
            where = error.ctx or ctx
            print(f"Error: {message} See '{where.command_path} --help'.", file=sys.stderr)
            ctx.exit(Exit.MISUSED)


@click.group("plait", cls=_Plait, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="plait", message="%(package)s %(version)s")
def main() -> None:
    """Run, resume, inspect, draw and serve a graph.

    TARGET names a graph, as module:name or file.py:name. Results go to standard output, and progress to standard
    error. The exit code is 0 for done, 1 for failed, 2 for misused, 3 for paused and 130 for interrupted.
    """


def _do(module: str, verb: str, **options: Any) -> None:
    """Call a verb's function with standard output, which from here on is its alone: a node's `print` is progress."""
    keep_logs_printable()
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper):
        out.reconfigure(encoding=out.encoding if out.isatty() else "utf-8", errors="backslashreplace")
    try:
        with redirect_stdout(sys.stderr):
            code = getattr(import_module(f"plait.cli.{module}"), verb)(out, **options)
        out.flush()
    except BrokenPipeError:
        raise  # which click takes quietly
    except (PlaitError, OSError) as error:
        report(error)
        code = exit_for(error)
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    leave(code or Exit.DONE)


def _together[F: Callable[..., Any]](*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _at_most_one(ctx: click.Context, parameter: click.Parameter, targets: tuple[str, ...]) -> str | None:
    if len(targets) > 1:
        raise click.UsageError("Name one run, after at most one target.", ctx)
    return targets[0] if targets else None


def _remember(ctx: click.Context, parameter: click.Parameter, value: bool) -> None:
    ctx.meta["traceback"] = value


def _seconds(text: str) -> float:
    if not 0 <= (seconds := float(text)) < 10**9:
        raise ValueError(f"{text} is no number of seconds.")
    return seconds


_target = click.argument("target")
_run_id = click.argument("run_id", metavar="RUN")
_store = click.option(
    "--store",
    metavar="PATH|URL",
    envvar="PLAIT_STORE",
    show_envvar=True,
    help="A SQLite file or a postgresql:// URL. The default is the target's own store, or else plait.db.",
)
_no_store = click.option("--no-store", is_flag=True, help="Store nothing. Runs then cannot pause or be resumed.")
_temporal = _together(
    click.option("--temporal", metavar="ADDRESS", help="Have the workers of this Temporal server drive the runs."),
    click.option("--queue", metavar="NAME", help="Their task queue. [default: plait]"),
)
_json = click.option("--json", "as_json", is_flag=True, help="Write JSON.")
_traceback = click.option(
    "--traceback", is_flag=True, expose_value=False, callback=_remember, help="Show an error's traceback."
)
_limits = _together(
    click.option("--timeout", metavar="SECONDS", type=_seconds, help="Fail after this long."),
    click.option("--max-steps", metavar="N", type=click.IntRange(1), help="Fail after this many laps or supersteps."),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
)
_driving = _together(
    _limits,
    click.option("--no-input", is_flag=True, help="Never ask at the terminal; leave a paused run paused."),
    _json,
    click.option("--events", is_flag=True, help="Write every event of the run, as lines of JSON."),
    _traceback,
)
_stored_run = _together(
    click.argument("target", metavar="[TARGET]", nargs=-1, callback=_at_most_one), _run_id, _store, _json, _traceback
)


@main.command()
@_target
@click.argument("text", metavar="[INPUT]", required=False)
@click.option("-f", "--file", metavar="FILE", help="Read the input from a file, or with - from standard input.")
@click.option("--run-id", metavar="ID", help="Name the run.")
@click.option("--conversation", metavar="ID", help="Start from the state in which this conversation's last run ended.")
@_store
@_no_store
@_temporal
@_driving
def run(**options: Any) -> None:
    """Run a graph, and stream its output.

    INPUT is text if the graph takes text, and otherwise JSON of its input type. It may also be piped in. When the run
    pauses, it asks at the terminal. Ctrl-C leaves a run that can be resumed.
    """
    _do("driving", "run", **options)


@main.command()
@_target
@_run_id
@click.option(
    "-a",
    "--answer",
    "answers",
    metavar="[ID=]VALUE",
    multiple=True,
    help="Answer a question: yes, no, JSON or text. Its ID may be left out if no other is open.",
)
@click.option("--state", metavar="JSON", help="Change these fields of the run's state first.")
@_store
@_temporal
@_driving
def resume(**options: Any) -> None:
    """Go on with a run that paused, failed or was interrupted.

    Nodes that had finished do not run again.
    """
    _do("driving", "resume", **options)


@main.command()
@_target
@click.option("--conversation", metavar="ID", help="Go on with this conversation.")
@_store
@_limits
@_traceback
def chat(**options: Any) -> None:
    """Talk to an agent, or to any graph that takes text.

    Each line is a message. Ctrl-C stops a reply, and Ctrl-D leaves.
    """
    _do("chatting", "chat", **options)


@main.command()
@_target
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="Any other needs a token.")
@click.option("--port", metavar="N", type=click.IntRange(0, 65535), default=8000, help="0 is any. [default: 8000]")
@click.option("--token", metavar="TEXT", envvar="PLAIT_TOKEN", show_envvar=True, help="What every request must send.")
@click.option("--cancel-on-disconnect", is_flag=True, help="Cancel a run when its client goes away.")
@click.option("--max-runs", "runs", metavar="N", type=click.IntRange(1), help="Runs at once. [default: 2000]")
@click.option("--timeout", metavar="SECONDS", type=_seconds, help="Fail a run after this long.")
@click.option("--grace", metavar="SECONDS", type=_seconds, help="How long nodes get after SIGTERM. [default: 20]")
@_store
@_no_store
@_temporal
@_traceback
def serve(**options: Any) -> None:
    """Serve a graph over HTTP, with an inspector."""
    _do("serving", "serve", **options)


@main.command()
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
@click.option("--temporal", metavar="ADDRESS", help="The server. The default is that of Temporal's own settings.")
@click.option("--queue", "queues", metavar="NAME", multiple=True, help="A task queue to serve. [default: plait]")
@click.option("--concurrency", metavar="N", type=click.IntRange(1), default=100, help="Runs at once. [default: 100]")
@click.option("--grace", metavar="SECONDS", type=_seconds, default="20", help="How long to drain. [default: 20]")
@_store
@_traceback
def worker(**options: Any) -> None:
    """Drive the runs that Temporal hands out.

    Each TARGET is a graph, or a function that a graph maps on a queue. On SIGTERM or Ctrl-C it lets running nodes
    finish, and leaves their runs to other workers.
    """
    _do("remote", "worker", **options)


@main.command()
@_target
@click.option("-o", "--output", metavar="FILE", help="Write to a file, in the format that its name ends in.")
@click.option("--format", type=click.Choice(["mermaid", "dot", "svg", "png", "json"]), help="The default is mermaid.")
@click.option("--depth", metavar="N", type=click.IntRange(0), help="Open nested graphs only this many levels down.")
@_json
@_traceback
def draw(**options: Any) -> None:
    """Draw a graph as Mermaid, DOT, SVG or PNG."""
    _do("drawing", "draw", **options)


@main.command()
@click.argument("target", required=False)
@click.option("--status", type=click.Choice(["queued", "running", "paused", "failed", "cancelled", "done"]))
@click.option("--graph", metavar="NAME", help="Only the runs of this graph.")
@click.option("--conversation", metavar="ID", help="Only the runs of this conversation.")
@click.option("--after", metavar="RUN", help="Only those that are older than this run.")
@click.option("-n", "--limit", metavar="N", type=click.IntRange(1, 10**9), default=20, help="How many. [default: 20]")
@_store
@_json
@_traceback
def runs(**options: Any) -> None:
    """List the runs in a store, newest first."""
    _do("managing", "runs", **options)


@main.command()
@_stored_run
@click.option("--step", metavar="N", type=click.IntRange(1), help="Show this step's values in full.")
@click.option("--all", "every_step", is_flag=True, help="List every step of a long run.")
def show(**options: Any) -> None:
    """Show a run's input, steps, open questions and outcome."""
    _do("managing", "show", **options)


@main.command()
@_stored_run
@click.option("--grace", metavar="SECONDS", type=_seconds, help="Cancel the nodes that still run after this long.")
def pause(**options: Any) -> None:
    """Pause a run once its running nodes have finished."""
    _do("managing", "pause", **options)


@main.command()
@_stored_run
def cancel(**options: Any) -> None:
    """Stop a run at once, or give up one that waits."""
    _do("managing", "cancel", **options)


@main.command()
@_stored_run
@click.option("--step", metavar="N", type=click.IntRange(0), required=True, help="The last step to keep, or 0.")
@click.option("--run-id", "new_id", metavar="ID", help="Name the new run.")
def fork(**options: Any) -> None:
    """Copy a run up to a step, and print the new run's id."""
    _do("managing", "fork", **options)


@main.command()
@_stored_run
def prune(**options: Any) -> None:
    """Drop the steps that a run does not need in order to go on."""
    _do("managing", "prune", **options)


@main.command()
@_stored_run
def delete(**options: Any) -> None:
    """Delete a run."""
    _do("managing", "delete", **options)
