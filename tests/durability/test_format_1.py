"""Every version must resume the runs that the first release stored in format_1/."""

import shutil
from pathlib import Path

import pytest

from plait import Resume, RunBusyError
from plait.messages import Reasoning
from plait.stores import open_store
from tests.durability.format_1 import graphs
from tests.support.postgres import connect

FOLDER = Path(__file__).with_name("format_1")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        target = shutil.copy(FOLDER / "runs.sqlite", tmp_path)
    else:
        with connect(target := request.getfixturevalue("postgres_url")) as admin:
            admin.execute((FOLDER / "runs.sql").read_text())
    with open_store(target) as store:
        yield store


@pytest.mark.parametrize("run_id", ["paused", "pruned"])
async def test_a_paused_run_takes_its_answer_and_repeats_nothing(store, run_id):
    app = graphs.orders().bind(store=store, deps=(work := []))
    (question,) = (await app.runs.inspect(run_id)).interrupts
    assert (question.path, question.kind, question.expects) == (("office", "review"), "dynamic", {"type": "boolean"})
    assert await app.invoke(Resume(run_id, {question.id: False})) == "a draft, 5, [True, False], ['80', 'LAPS']"
    assert work == ["check urn"]


async def test_each_step_can_be_read(store):
    steps = (await graphs.orders().bind(store=store).runs.inspect("paused")).steps
    assert [step.output.value for step in steps[:80]] == [list(range(laps + 1)) for laps in range(80)]
    assert (steps[80].output.value, steps[81].kind, steps[81].name) == (["80 ", "laps"], "once", "quote")


async def test_values_of_every_kind_come_back(store):
    assert repr(await graphs.parcels.bind(store=store).invoke(Resume("parcel"))) == repr(graphs.PARCEL)


async def test_a_failed_run_goes_on_with_the_same_key(store):
    app = graphs.batch().bind(store=store, deps=(work := []))
    failure = (await app.runs.inspect("failed")).failure
    keys = await app.invoke(Resume("failed"))
    assert work == ["pay 3", "pay 4"]
    assert failure.message.endswith(f"ConnectionError: {keys[2]}")


async def test_a_conversation_takes_its_next_turn(store):
    agent = graphs.agent().bind(store=store, deps=[])
    assert (await agent.invoke(Resume("done"))).text == "found tea after 3 messages"
    assert (await agent.invoke("milk", conversation="between")).text == "found milk after 7 messages"
    assert (await agent.history("between"))[1].parts[0] == Reasoning("Let me see", "scripted", "signed")


async def test_an_agent_that_waits_in_mid_conversation_is_approved(store):
    agent = graphs.agent().bind(store=store, deps=(work := []))
    with pytest.raises(RunBusyError, match="'approval'"):
        await agent.invoke("hello", conversation="amid")
    (question,) = (await agent.runs.inspect("approval")).interrupts
    assert (await agent.invoke(Resume("approval", {question.id: True}))).text == "refunded 9 after 12 messages"
    assert work == ["refund"]
    assert (await agent.invoke("thanks", conversation="amid")).text == "found thanks after 16 messages"
