"""Answering a request with JSON, or with what a job comes to: at its end, as it goes, or once it has begun."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait.serve.faults import explain
from plait.serve.job import Job, frame
from plait.serve.outcome import Outcome
from plait.serve.runner import Mode
from plait.streams.tasks import stop
from plait.wire import to_json

_MOMENT_S = 0.25
_HEARTBEAT_S = 15.0
_STALLED_S = 60.0

_STREAM_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no"}


def json_reply(data: Any, status: int = 200) -> Response:
    return Response(to_json(data), status, media_type="application/json")


def refusal(error: Exception) -> Response:
    status, fault = explain(error)
    response = json_reply(fault, status)
    if isinstance(error, HTTPException) and error.headers:
        response.headers.update(error.headers)
    if status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


async def job_reply(request: Request, job: Job, mode: Mode, *, to_operator: bool = False) -> Response:
    """Raises the job's refusal, if it has one by the time that the reply starts."""
    try:
        if mode == "wait":
            await asyncio.sleep(0)  # a run that waits for nothing is over by then
            if not job.task.done():
                await _attend(job, request.receive)
        else:
            # A stream's first chunk may be far off, and its client needs the run's id. A later refusal is an event.
            with suppress(TimeoutError):
                async with asyncio.timeout(_MOMENT_S if mode == "stream" else None):
                    await job.news.wait()
        outcome = _outcome(job)
    except BaseException:
        job.leave()
        raise
    if mode == "stream":
        return _Events(job, to_operator)
    job.leave()
    return json_reply(outcome.shown(to_operator), 202 if mode == "background" else outcome.http_status)


def _outcome(job: Job) -> Outcome:
    if job.task.cancelled():
        raise HTTPException(503, "the run was stopped before its end")
    return job.task.result() if job.task.done() else job.outcome("running")


async def _attend(job: Job, receive: Receive) -> None:
    """Wait until the job has ended, or its client has gone."""
    watcher = asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([job.task, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _Events(Response):
    """Server-sent events: `run`, then those of the job, and last `outcome` or `refused`."""

    def __init__(self, job: Job, to_operator: bool) -> None:
        self.job, self.to_operator = job, to_operator
        self.status_code = 200
        self.init_headers(_STREAM_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._write(send)), asyncio.create_task(_disconnect(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.job.leave()
            await stop(tasks)

    async def _write(self, send: Send) -> None:
        job = self.job
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        text = frame("run", job.outcome("running").shown()) + job.take()
        while not job.task.done():
            async with asyncio.timeout(_STALLED_S):  # a client that reads nothing must not hold its run for ever
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_S):
                    await job.news.wait()
            text = job.take() or ("" if job.task.done() else ":\n\n")
        try:
            last = frame("outcome", _outcome(job).shown(self.to_operator))
        except Exception as error:
            status, fault = explain(error)
            last = frame("refused", {"status": status, **fault})
        await send({"type": "http.response.body", "body": (text + job.take() + last).encode()})
