"""What wrote runs.sqlite and runs.sql: `python -m tests.durability.format_1.write FOLDER`.

Those two hold the runs of the first release. If a later version cannot resume them, mend that version, and leave them.
"""

import asyncio
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from plait import NodeRunError, Paused
from plait.stores import open_store
from tests.durability.format_1 import graphs
from tests.support.postgres import find_program, postgres_server


async def write_runs(target):
    async with open_store(target) as store:
        orders = graphs.orders("a draft", "a draft").bind(store=store, deps=[])
        agent = graphs.agent().bind(store=store, deps=[])
        for call in (
            orders.invoke([], run_id="paused"),
            orders.invoke([], run_id="pruned"),
            graphs.parcels.bind(store=store).invoke(graphs.PARCEL, run_id="parcel"),
            graphs.batch(broken=True).bind(store=store, deps=[]).invoke(4, run_id="failed"),
            agent.invoke("tea", conversation="between", run_id="done"),
            agent.invoke("tea", conversation="amid"),
            agent.invoke("milk", conversation="amid"),
            agent.invoke("refund", conversation="amid", run_id="approval"),
        ):
            with suppress(Paused, NodeRunError):
                await call
        await orders.runs.prune("pruned")


def dump(url):
    """As plain statements, without the comments and settings that tie a dump to one version of PostgreSQL."""
    command = [find_program("pg_dump", "postgresql"), "--no-owner", "--inserts", "--rows-per-insert=1000", url]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("--", "\\", "SET ", "\n")))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    asyncio.run(write_runs(folder / "runs.sqlite"))
    with postgres_server() as url:
        asyncio.run(write_runs(url))
        (folder / "runs.sql").write_text(dump(url))
