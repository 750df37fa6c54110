"""What a client may do: start runs, and follow, answer or cancel those whose ids it holds."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict, get_args

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from plait import wire
from plait.errors import ResumeError, RunBusyError, RunExistsError, UnknownRunError
from plait.journal.store import RunInfo
from plait.runtime.resume import Resume
from plait.serve.ids import KEY, is_served, new_id, seed_of
from plait.serve.operations import BODY, Operation
from plait.serve.outcome import Outcome, Run
from plait.serve.replies import job_reply, json_reply
from plait.serve.runner import Mode, Runner
from plait.serve.speech import check_said

MODES = get_args(Mode)


class Start[In](TypedDict):
    input: In


class Turn[In](TypedDict):
    input: In
    mode: NotRequired[Mode]


class Answers(TypedDict):
    answers: dict[str, Any]
    mode: NotRequired[Mode]


def credentials(request: Request) -> str:
    """Tells callers apart by what they sign in with."""
    return request.headers.get("authorization") or request.headers.get("cookie", "")


class Client:
    def __init__(self, runner: Runner, identify: Callable[[Request], str]) -> None:
        self.runner, self.identify = runner, identify

    def operations(self) -> list[Operation]:
        takes, gives = wire.input_type(self.runner.runnable), wire.output_type(self.runner.runnable)
        start, turn, run = Start[takes], Turn[takes], Run[gives]  # type: ignore[valid-type]
        key = {("header", "Idempotency-Key"): {"type": "string", "pattern": KEY}} if self.runner.has_store else {}
        return [
            Operation("POST", "/invoke", self.invoke, run, start, ["wait"], key, needs_store=False),
            Operation("POST", "/stream", self.stream, run, start, ["stream"], key, needs_store=False),
            Operation("POST", "/runs", self.start, run, start, ["background"], key),
            Operation("GET", "/runs/{run_id}", self.poll, run),
            Operation("GET", "/runs/{run_id}/stream", self.reconnect, run, None, ["stream"]),
            Operation("POST", "/runs/{run_id}/resume", self.resume, run, Answers, MODES),
            Operation("POST", "/runs/{run_id}/cancel", self.cancel, run),
            Operation("POST", "/conversations", self.open_conversation, run, turn, MODES, key),
            Operation("POST", "/conversations/{conversation}", self.send_message, run, turn, MODES, key),
            Operation("GET", "/health", self.health, needs_store=False),
        ]

    async def invoke(self, request: Request, body: Start[Any]) -> Response:
        """Run the graph, and answer when it has ended or paused."""
        return await self._begin(request, body["input"], "wait", self._seed(request))

    async def stream(self, request: Request, body: Start[Any]) -> Response:
        """Run the graph, and send its output in chunks."""
        return await self._begin(request, body["input"], "stream", self._seed(request))

    async def start(self, request: Request, body: Start[Any]) -> Response:
        """Start a run in the background."""
        return await self._begin(request, body["input"], "background", self._seed(request))

    async def open_conversation(self, request: Request, body: Turn[Any]) -> Response:
        """Start a conversation with its first message."""
        seed = self._seed(request, "new")
        return await self._begin(request, body["input"], body.get("mode", "wait"), seed, new_id("conversation", seed))

    async def send_message(self, request: Request, body: Turn[Any]) -> Response:
        """Send the next message of a conversation."""
        conversation, runner = request.path_params["conversation"], self.runner
        is_ours = is_served("conversation", conversation)
        last = is_ours and await runner.runnable.runs.list(graph=runner.graph.name, conversation=conversation, limit=1)
        if not last:
            raise HTTPException(404, "there is no such conversation; POST /conversations starts one")
        mode, seed = body.get("mode", "wait"), self._seed(request, conversation)
        # A run whose server has died is about to be picked up, and a newer one would make that impossible.
        return await self._begin(request, body["input"], mode, seed, conversation, last[0].status == "running")

    async def poll(self, request: Request) -> Response:
        """Say how a run stands."""
        return json_reply((await self.runner.outcome(await self._find(request))).shown())

    async def reconnect(self, request: Request) -> Response:
        """Wait for a run's outcome, after its stream was lost."""
        info = await self._find(request)
        return await job_reply(request, self.runner.follow(info.run_id, info.conversation), "stream")

    async def resume(self, request: Request, body: Answers) -> Response:
        """Answer a paused run."""
        run = await self.runner.runnable.runs.inspect((await self._find(request)).run_id)
        if run.info.status != "paused":
            raise HTTPException(409, f"the run is {run.info.status}, and only a paused one can be answered")
        if not body["answers"]:
            raise wire.InputError("answers", "should have at least one answer")
        check_open(body["answers"], [each.id for each in run.interrupts if each.public])
        if any(each.kind != "dynamic" for each in run.interrupts):  # any resume would go past it
            raise HTTPException(409, "the run waits for the operator first")
        mode, resume = body.get("mode", "wait"), Resume(run.info.run_id, body["answers"], version=run.info.version)
        try:
            return await job_reply(request, self.runner.start(resume, resume.run_id, run.info.conversation, mode), mode)
        except ResumeError as error:
            raise (answer_fault(error) or error) from None

    async def cancel(self, request: Request) -> Response:
        """Stop a run, or give up one that is paused."""
        info = await self._find(request)
        await self.runner.runnable.runs.cancel(info.run_id)
        return await self.poll(request)

    async def health(self, request: Request) -> Response:
        """Say whether the server takes runs."""
        if self.runner.closing:
            self.runner.check_room()
        return json_reply({"status": "ok"})

    async def _find(self, request: Request) -> RunInfo:
        if not is_served("run", run_id := request.path_params["run_id"]):
            raise UnknownRunError(f"there is no run {run_id!r}")
        return await self.runner.find(run_id)

    def _seed(self, request: Request, conversation: str | None = None) -> bytes | None:
        if not (keys := request.headers.getlist("idempotency-key")):
            return None
        if not self.runner.has_store:
            raise wire.InputError("Idempotency-Key", "cannot be honoured, since this server has no store")
        # A retry may order its fields differently, or ask for the reply in another mode.
        given = json.dumps(json.loads(request.scope[BODY])["input"], sort_keys=True)
        return seed_of(keys[0], self.runner.graph.name, self.identify(request), conversation, given)

    async def _begin(
        self,
        request: Request,
        given: Any,
        mode: Mode,
        seed: bytes | None,
        conversation: str | None = None,
        is_busy: bool = False,
    ) -> Response:
        check_said(given, to_agent=self.runner.runnable.kind == "agent")
        run_id = new_id("run", seed)
        try:
            if is_busy:
                raise RunBusyError("the conversation's last run has not ended")
            return await job_reply(request, self.runner.start(given, run_id, conversation, mode), mode)
        except RunExistsError, RunBusyError:
            if seed is None or not await self.runner.knows(run_id):
                raise
        if mode != "background":
            return await job_reply(request, self.runner.follow(run_id, conversation), mode)
        try:
            outcome = await self.runner.outcome(await self.runner.find(run_id))
        except UnknownRunError:  # the first request is still storing it
            outcome = Outcome(run_id, conversation, "queued")
        return json_reply(outcome.shown(), 202)


def check_open(answers: Mapping[str, Any], open_ids: list[str]) -> None:
    for key in answers.keys() - open_ids:
        raise HTTPException(409, f"{key!r:.80} is no open interrupt; those that are: {', '.join(open_ids) or 'none'}")


def answer_fault(error: ResumeError) -> wire.InputError | None:
    """Of a resume's refusals, only that of an answer names a node."""
    return wire.InputError("answers", str(error).partition(" expects: ")[2] or "do not fit") if error.path else None
