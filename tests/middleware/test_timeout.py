import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import pytest

from plait.errors import UsageError
from plait.middleware import NodeTimeoutError, timeout
from plait.testing import ScriptedModel, Stall
from tests.support.programs import CALL_FORMS, call
from tests.support.watching import Log, cause_of, forever, wrapped

SOON = 0.02


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize(
    ("script", "limits", "message"),
    [
        (["a", Stall()], {"seconds": SOON, "between_chunks": 60}, "did not finish within"),
        (["a", Stall()], {"seconds": SOON}, "did not finish within"),
        ([Stall()], {"first_chunk": SOON}, "first chunk did not come"),
        (["a", Stall()], {"first_chunk": 60, "between_chunks": SOON}, "next chunk did not come"),
    ],
)
async def test_each_limit_holds_in_every_call_form(script, limits, message, form):
    app = wrapped(ScriptedModel([script]), timeout(**limits))
    error = await cause_of(call(app, form, callbacks=(log := Log())))
    assert isinstance(error, NodeTimeoutError)
    assert message in str(error)
    assert log.at("node")[-1] == ("error", error)
    assert not asyncio.current_task().cancelling()


async def test_a_node_that_swallows_its_cancellation_still_fails():
    async def stubborn(_):
        with suppress(asyncio.CancelledError):
            await forever()

    assert isinstance(await cause_of(wrapped(stubborn, timeout(SOON)).invoke(0)), NodeTimeoutError)


async def test_a_stream_that_never_waits_is_stopped_and_closed():
    closed = []

    async def endless(_) -> AsyncIterator[str]:
        try:
            while True:
                yield ""
        finally:
            closed.append(True)

    assert isinstance(await cause_of(wrapped(endless, timeout(SOON)).invoke(0)), NodeTimeoutError)
    assert closed == [True]


async def test_a_slow_reader_does_not_count_against_the_wait_for_a_chunk():
    async def many(_) -> AsyncIterator[str]:
        for _ in range(500):
            yield "x"

    stream = wrapped(many, timeout(first_chunk=SOON, between_chunks=SOON)).stream(0)
    first = await anext(stream)
    await asyncio.sleep(3 * SOON)
    assert first + await stream.join() == "x" * 500


async def test_the_limit_that_ran_out_is_the_one_reported():
    for limits in ([timeout(SOON), timeout(60)], [timeout(60), timeout(SOON)]):
        assert f"{SOON} s" in str(await cause_of(wrapped(lambda _: forever(), *limits).invoke(0)))


async def test_a_cancel_stays_a_cancel():
    stall = Stall()
    task = asyncio.create_task(wrapped(ScriptedModel([[stall]]), timeout(60)).invoke("hi"))
    await stall.reached()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("limits", [{}, {"seconds": 0}, {"first_chunk": -1}, {"seconds": float("nan")}])
def test_wrong_limits_are_refused(limits):
    with pytest.raises(UsageError, match="timeout"):
        timeout(**limits)
