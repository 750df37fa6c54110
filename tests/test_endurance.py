import asyncio

from plait.agents import Agent
from plait.stores import SQLiteStore
from scripts.endurance import FATES, Echo, build, one_run, shout


async def test_mixed_runs_all_come_to_their_end_and_leave_nothing(tmp_path):
    tasks = asyncio.all_tasks()
    async with SQLiteStore(tmp_path / "runs.db") as store:
        app, agent = build(store), Agent(Echo(), [shout], store=store)
        await asyncio.gather(*(one_run(app, agent, fate, delay) for fate in FATES for delay in (0.001, 0.01)))
        assert not await app.runs.list()
    assert asyncio.all_tasks() == tasks
