"""Asking a person before a call, and seeing to it that one approval buys one attempt."""

import json
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from inspect import isawaitable
from itertools import count
from typing import Any, Self

from plait.messages import Message, ToolCall
from plait.runtime import Context
from plait.tools.arguments import Arguments, ArgumentsError, as_json_data
from plait.tools.results import failure, refusal

Predicate = Callable[[dict[str, Any]], bool | Awaitable[bool]]


@dataclass(frozen=True, slots=True)
class Decision:
    """The answer to an approval, where `True` or `False` says too little. A dict with these keys does as well.

    `arguments` replace all of the model's, and are checked like them. The model is told the `reason`.
    """

    approved: bool
    arguments: Mapping[str, Any] | None = None
    reason: str = ""


def question(call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
    """The `info` of an interrupt that shows a call."""
    return {"tool": call.name, "call_id": call.id, "arguments": arguments}


def answer_schema(arguments: Mapping[str, Any]) -> dict[str, Any]:
    decision = {
        "title": "Decision",
        "type": "object",
        "properties": {
            "approved": {"type": "boolean"},
            # With an id of its own, a `$ref` inside it still points where it did.
            "arguments": {"anyOf": [{"$id": "urn:plait:arguments", **arguments}, {"type": "null"}], "default": None},
            "reason": {"type": "string", "default": ""},
        },
        "required": ["approved"],
        "additionalProperties": False,
    }
    definitions = {"$defs": arguments["$defs"]} if "$defs" in arguments else {}
    return {"anyOf": [{"type": "boolean"}, decision], **definitions}


class Permit:
    """Leave to run one call. Surround the attempt with `async with`, and set `outcome` when it has one.

    If `outcome` is set from the start, the tool must not run: that is the call's result.
    """

    def __init__(self, call: ToolCall, ctx: Context, arguments: dict[str, Any]) -> None:
        self.call, self.ctx, self.arguments = call, ctx, arguments
        self.outcome: Message | None = None
        self.note = ""
        """What the model must know besides the result."""
        self._attempt: int | None = None

    async def ask(self, when: Predicate | None, checks: Arguments) -> bool:
        """Pause for a decision, if the call needs one. True if it did, and the call was approved."""

        def copy() -> dict[str, Any]:  # reading an iterator among the arguments uses it up
            return checks.complete(checks.parse(self.call.arguments))

        async def review() -> dict[str, Any] | None:
            shown = as_json_data(copy())
            if when is None or _has_nan(shown):  # NaN is neither above nor below any limit
                return shown
            verdict = when(copy())
            return shown if (await verdict if isawaitable(verdict) else verdict) else None

        # On record, since a predicate that changed its mind must not overrule a person's refusal.
        if (shown := await self.ctx.once(self._name("review"), review)) is None:
            return False
        info, expects = question(self.call, shown), answer_schema(checks.schema)
        while True:
            answer = self.ctx.interrupt(info, expects=expects)
            try:
                return self._follow(Decision(answer) if isinstance(answer, bool) else Decision(**answer), checks)
            except ArgumentsError as error:
                info = {**info, "problem": f"The edited arguments are not valid: {error}"}

    def _follow(self, decision: Decision, checks: Arguments) -> bool:
        reason = f" Their reason: {decision.reason}" if decision.reason else ""
        if not decision.approved:
            self.outcome = refusal(self.call, f"A person declined this call, so it was not run.{reason}")
            return False
        if decision.arguments is not None:
            edited = checks.parse(text := json.dumps(decision.arguments, ensure_ascii=False))
            if checks.complete(edited) != checks.complete(self.arguments):
                self.arguments, self.note = edited, f"\n[A person changed the arguments to {text}.{reason}]"
        if reason and not self.note:
            self.note = f"\n[A person approved this call.{reason}]"
        return True

    async def spend(self) -> None:
        """Record the start of the attempt, or else find out how the one that was made has ended.

        A tool that pauses is entered again in the same attempt, so each entry has a start and an end on record.
        """
        begun = []

        async def begin() -> None:
            begun.append(True)

        unknown = f"{self.call.name} was cut off, so its outcome is unknown: it may or may not have taken effect."
        for entry in count():
            await self.ctx.once(self._name(f"start {entry}"), begin)
            if begun:
                self._attempt = entry
                return
            self.outcome = await self._end(entry, refusal(self.call, unknown))
            if self.outcome is not None:
                return

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._attempt is None:
            return
        if self.ctx._visit.paused and not _is_stop(error):
            await self._end(self._attempt, None)
        elif error is None or isinstance(error, Exception):
            await self._end(self._attempt, self.outcome if error is None else failure(self.call, error))

    async def _end(self, entry: int, outcome: Message | None) -> Message | None:
        """How an entry ended, which is None for a pause. The first word on that stands."""

        async def end() -> Message | None:
            return outcome

        return await self.ctx.once(self._name(f"end {entry}"), end)

    def _name(self, step: str) -> str:
        # Middleware may try again with other arguments, or after rejecting a result. Either needs a new approval.
        digest = blake2b(ascii(self.call.arguments).encode(), digest_size=16).hexdigest()
        return f"approval {digest} {self.ctx._visit.origin.successes} {step}"


def _is_stop(error: BaseException | None) -> bool:
    return isinstance(error, CancelledError | GeneratorExit)


def _has_nan(data: Any) -> bool:
    if isinstance(data, dict | list):
        return any(map(_has_nan, data.values() if isinstance(data, dict) else data))
    return bool(data != data)
