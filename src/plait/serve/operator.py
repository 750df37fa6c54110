"""What only the operator may do: see inside any run, answer any pause, edit state and fork. The inspector uses this."""

from collections import Counter
from typing import Annotated, Any, NotRequired, TypedDict, get_args

from pydantic import Field, NonNegativeInt
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from plait import wire
from plait.errors import ResumeError, UsageError
from plait.journal.store import Status
from plait.messages import Message
from plait.runtime.resume import Resume
from plait.runtime.runs import RunDetails, Step
from plait.serve.client import MODES, answer_fault, check_open
from plait.serve.ids import new_id
from plait.serve.operations import Operation
from plait.serve.outcome import Run
from plait.serve.replies import job_reply, json_reply
from plait.serve.runner import Mode, Runner

PAGE = 100
_PREVIEW = 160
_RUN = "/operator/runs/{run_id:path}"  # an id that a person chose may have a slash
_STATUS, _START = wire.Parser(Status | None, "status"), wire.Parser(NonNegativeInt, "start")


class Trial[In](TypedDict):
    input: In
    conversation: NotRequired[Annotated[str, Field(pattern=r"^[^\x00]{1,256}$")]]


class Decision(TypedDict, total=False):
    answers: dict[str, Any]
    state: dict[str, Any]
    mode: Mode


class Pausing(TypedDict, total=False):
    grace: Annotated[float, Field(ge=0, le=86_400)]


class Forking(TypedDict):
    step: NonNegativeInt


class Nothing(TypedDict):
    """A body all the same, since a web page cannot send JSON to another site unasked."""


class Operator:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._last: RunDetails | None = None

    def operations(self) -> list[Operation]:
        takes = wire.input_type(self.runner.runnable)
        trial = Trial[takes]  # type: ignore[valid-type]
        filters: Any = {("query", "status"): {"enum": get_args(Status)}, ("query", "after"): {"type": "string"}}
        start = {("query", "start"): {"type": "integer", "minimum": 0}}
        return [
            Operation("GET", "/operator/graph", self.graph, needs_store=False),
            Operation("POST", "/operator/runs", self.start, Run[Any], trial, ["stream"], needs_store=False),
            Operation("GET", "/operator/runs", self.list_runs, parameters=filters),
            Operation("GET", _RUN + "/steps", self.steps, parameters=start),
            Operation("GET", _RUN + "/steps/{number:int}", self.step),
            Operation("POST", _RUN + "/resume", self.resume, Run[Any], Decision, MODES),
            Operation("POST", _RUN + "/pause", self.pause, body=Pausing),
            Operation("POST", _RUN + "/cancel", self.cancel, body=Nothing),
            Operation("POST", _RUN + "/fork", self.fork, body=Forking),
            Operation("GET", _RUN, self.details),
        ]

    async def graph(self, request: Request) -> Response:
        """Describe the graph."""
        return json_reply({"graph": self.runner.graph.to_dict(), "has_store": self.runner.has_store})

    async def start(self, request: Request, body: Trial[Any]) -> Response:
        """Run the graph, and send the events of all its nodes."""
        if "conversation" in body and not self.runner.has_store:
            raise wire.InputError("conversation", "needs a store, and this server has none")
        job = self.runner.start(body["input"], new_id("run"), body.get("conversation"), "stream", events=True)
        return await job_reply(request, job, "stream", to_operator=True)

    async def list_runs(self, request: Request) -> Response:
        """List a page of runs, newest first."""
        self.runner.attend()
        status, after = _STATUS.convert(request.query_params.get("status")), request.query_params.get("after")
        after = None if after is None else (await self.runner.find(after)).run_id
        runs = await self.runner.runnable.runs.list(
            status=status, graph=self.runner.graph.name, after=after, limit=PAGE
        )
        return json_reply({"runs": [*map(wire.info_data, runs)], "more": len(runs) == PAGE})

    async def details(self, request: Request) -> Response:
        """Show a run: its input, output, state, interrupts and failure, and which nodes have run or are running."""
        run = await self._inspect(request)
        visits = Counter(step.path for step in run.steps if step.kind == "node")
        last = {step.path: step.number for step in run.steps}
        summary = {
            "steps": len(run.steps),
            "running": self.runner.running_nodes(run.info.run_id),
            "slowest": max((step.seconds for step in run.steps), default=0),
            "visits": [{"path": path, "count": count, "last": last[path]} for path, count in visits.items()],
        }
        return json_reply(wire.details_data(run._replace(steps=[])) | summary)

    async def steps(self, request: Request) -> Response:
        """List a page of a run's steps, after the first `start`."""
        start = _START.parse(request.query_params.get("start", "0"))
        return json_reply({"steps": [*map(_summary, (await self._inspect(request)).steps[start : start + PAGE])]})

    async def step(self, request: Request) -> Response:
        """Show one step, with its inputs, output and state."""
        steps, number = (await self._inspect(request)).steps, request.path_params["number"]
        if not 1 <= number <= len(steps):
            raise HTTPException(404, f"there is no such step; the run has {len(steps)}")
        return json_reply(_summary(steps[number - 1]) | wire.step_data(steps[number - 1]))

    async def resume(self, request: Request, body: Decision) -> Response:
        """Go on with a paused, failed, cancelled or forked run. A stream has the events of all its nodes."""
        run, answers, mode = await self._inspect(request), body.get("answers", {}), body.get("mode", "wait")
        check_open(answers, [each.id for each in run.interrupts])
        if (state := body.get("state") or None) is not None:
            if run.state is None:
                raise wire.InputError("state", "the run has no state to edit")
            state = wire.state_edit(type(run.state.value), state)
        resume = Resume(run.info.run_id, answers, state=state, version=run.info.version)
        try:
            job = self.runner.start(resume, resume.run_id, run.info.conversation, mode, events=True)
            return await job_reply(request, job, mode, to_operator=True)
        except ResumeError as error:
            raise (answer_fault(error) or HTTPException(409, str(error))) from None

    async def pause(self, request: Request, body: Pausing) -> Response:
        """Pause a run at its next safe point, or after `grace` seconds."""
        info = await self.runner.find(request.path_params["run_id"])
        if not await self.runner.runnable.runs.pause(info.run_id, grace=body.get("grace")):
            raise HTTPException(409, "the run is not running")
        return json_reply(wire.info_data(info))

    async def cancel(self, request: Request, body: Nothing) -> Response:
        """Stop a run, or give up one that waits."""
        info = await self.runner.find(request.path_params["run_id"])
        await self.runner.runnable.runs.cancel(info.run_id)
        return json_reply(wire.info_data(await self.runner.find(info.run_id)))

    async def fork(self, request: Request, body: Forking) -> Response:
        """Make a new run that stands where this one stood after a step. It waits to be resumed."""
        info = await self.runner.find(request.path_params["run_id"])
        try:
            forked = await self.runner.runnable.runs.fork(info.run_id, body["step"])
        except UsageError as error:
            raise wire.InputError("step", str(error)) from None
        except ResumeError as error:
            raise HTTPException(409, str(error)) from None
        return json_reply(wire.info_data(await self.runner.find(forked)))

    async def _inspect(self, request: Request) -> RunDetails:
        """The last run is kept, so that paging through a long one reads it once."""
        info, run = await self.runner.find(request.path_params["run_id"]), self._last
        if run is None or run.info != info:
            run = self._last = await self.runner.runnable.runs.inspect(info.run_id)
        return run


def _summary(step: Step) -> dict[str, Any]:
    value = None if step.output.private else wire.stored_value(step.output)
    if isinstance(value, Message):
        text = value.text or ", ".join(f"{call.name}({call.arguments})" for call in value.tool_calls)
    else:
        text = value if isinstance(value, str) else wire.to_json(wire.jsonable(value))
    return wire.step_data(step, values=False) | {
        "preview": None if step.output.private else text[:_PREVIEW],
        "usage": wire.jsonable(value.usage) if isinstance(value, Message) else None,
    }
