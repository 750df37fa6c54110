"""How a run stands, as the server reports it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from plait.errors import Interrupt
from plait.journal.store import Status
from plait.serve.speech import heard
from plait.wire import jsonable

UNKNOWN: Any = object()

_CAUSES = {"RunTimeoutError": "the run took too long", "MaxStepsError": "the run took too many steps"}


class Question(TypedDict):
    """What a paused run asks. Answer it under its `id`, with a value that fits the JSON schema in `expects`."""

    id: str
    info: Any
    expects: dict[str, Any] | None
    deadline: datetime | None
    path: NotRequired[list[str]]
    kind: NotRequired[Literal["before", "after", "dynamic", "external"]]
    public: NotRequired[bool]
    default: NotRequired[Any]


class Run[Out](TypedDict):
    """How a run stands. A paused one with no `interrupts` waits for the operator."""

    run_id: str
    status: Status
    conversation: NotRequired[str]
    output: NotRequired[Out]
    interrupts: NotRequired[list[Question]]
    error: NotRequired[str]


class Outcome(NamedTuple):
    run_id: str
    conversation: str | None
    status: Status
    output: Any = UNKNOWN
    interrupts: Sequence[Interrupt] = ()
    cause: str = ""
    """The name of the exception's class. Its text is never kept here, so it cannot reach a client."""

    @property
    def http_status(self) -> int:
        return {"queued": 202, "running": 202, "failed": 500}.get(self.status, 200)

    def shown(self, to_operator: bool = False) -> Run[Any]:
        """The operator sees every interrupt, and finds the output among the run's details, unless it is private."""
        data: Run[Any] = {"run_id": self.run_id, "status": self.status}
        if self.conversation is not None:
            data["conversation"] = self.conversation
        if self.output is not UNKNOWN and not to_operator:
            data["output"] = heard(self.output)
        if self.status == "paused" and to_operator:
            data["interrupts"] = [jsonable(each) for each in self.interrupts]
        elif self.status == "paused":
            data["interrupts"] = [
                Question(id=each.id, info=jsonable(each.info), expects=jsonable(each.expects), deadline=each.deadline)
                for each in self.interrupts
                if each.public
            ]
        if self.status == "failed":
            data["error"] = _CAUSES.get(self.cause, "the run failed; the server's log says why")
        return data
