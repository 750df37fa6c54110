"""What an agent keeps: its history, which a conversation carries from run to run, and what this run has spent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from plait.agents.history import repair
from plait.errors import GraphRunError, UsageError
from plait.messages import Message, Usage
from plait.runtime import Context

Limit = Literal["max_turns", "max_tokens", "max_tool_calls", "max_corrections"]


@dataclass
class Meter:
    """A state that sums the usage of every agent inside its graph. Use it as `state=`, or as the base of your own."""

    __plait_stored__ = "plait.Meter"

    usage: Usage = field(default_factory=Usage)


@dataclass
class AgentState(Meter):
    """An agent's state. The counts are those of this run, and `Resume(run_id, state={...})` may change any field."""

    __plait_stored__ = "plait.AgentState"

    messages: list[Message] = field(default_factory=list)
    """The history, in which every call has its result."""
    unfinished: list[Message] = field(default_factory=list)
    """A reply whose calls are under way and their results so far, or the text of a reply that was cancelled."""
    first: int = 0
    """Where this run's messages start."""
    instructions: str = ""
    offered: tuple[str, ...] | None = None
    """The names of the tools that the model was last shown, if a hook chose them."""
    turns: int = 0
    tool_calls: int = 0
    corrections: int = 0
    max_turns: int | None = None
    max_tokens: int | None = None
    max_tool_calls: int | None = None
    max_corrections: int | None = None

    def history(self) -> list[Message]:
        """The history that a next run starts from: `messages`, and `unfinished` with a result for every call."""
        return self.messages + self._finished()

    def restart(self, messages: list[Message], instructions: str, limits: Mapping[str, int | None]) -> None:
        """Begin a run: close what the last one left open, add the input, and count from nothing."""
        if self.unfinished:
            self.messages += self._finished()
        self.first = len(self.messages)
        self.messages += messages
        self.unfinished, self.instructions, self.usage = [], instructions, Usage()
        self.turns = self.tool_calls = self.corrections = 0
        for limit, value in limits.items():
            setattr(self, limit, value)

    def has_too_many_calls(self) -> bool:
        return self.max_tool_calls is not None and self.tool_calls > self.max_tool_calls

    def _finished(self) -> list[Message]:
        if self.has_too_many_calls():
            return repair(self.unfinished, "This call was not run: too many tools had been called.")
        return repair(self.unfinished)


@dataclass(frozen=True)
class Outcome[T]:
    """How a run of an agent ended."""

    __plait_stored__ = "plait.Outcome"

    output: T
    messages: list[Message]
    """Those of this run, from its input to its answer."""
    usage: Usage
    """That of all its model calls, and those of the agents that its tools called."""


class BudgetError(GraphRunError):
    """The agent reached the limit named in `limit`. `messages` is its history, and `usage` what this run spent.

    To go on, call it with `Resume(error.run_id, state={error.limit: more})`, or if it has no store, with `messages`.
    """

    limit: Limit
    messages: list[Message]
    usage: Usage


def over_budget(limit: Limit, state: AgentState, ctx: Context[Any], detail: str = "") -> BudgetError:
    path, more = ctx.path[:-1], f"{{{limit!r}: ...}}"
    edit = f"states={{{path!r}: {more}}}" if path else f"state={more}"
    way_on = f"go on with Resume({ctx.run_id!r}, {edit})" if ctx.is_stored else "call it again with error.messages"
    error = BudgetError(
        f"the agent has no answer within {limit}={getattr(state, limit)}{detail}. Raise the limit, or {way_on}",
        path=path,
    )
    error.run_id = ctx.run_id  # which makes it the run's own error, so that it keeps its class on the way up
    error.limit, error.messages, error.usage = limit, state.history(), state.usage
    return error


def refusal(why: str, ctx: Context[Any]) -> UsageError:
    error = UsageError(why, path=ctx.path[:-1])
    error.run_id = ctx.run_id
    return error
