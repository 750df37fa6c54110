"""Random graphs give on Temporal what they give in one process: outputs, pauses, and the nodes that run."""

import asyncio
import random
from collections import Counter

import pytest

from plait import Paused, Resume
from plait.stores import MemoryStore
from tests.support.programs import CALL_FORMS, build, call, counting, interpret, random_program


async def to_the_end(app, form):
    given, pauses = "in:", []
    while True:
        try:
            return await call(app, form, given), pauses
        except Paused as pause:
            pauses += [(each.path, each.kind) for each in pause.interrupts]
            given = Resume(pause.run_id)


@pytest.mark.parametrize("placed", [False, True])
async def test_random_graphs_give_the_same_remotely_as_locally(cluster, placed):
    def make(seed, runs, store):
        rng, graph = random.Random(seed), build(random_program(seed, depth=3 - placed), counting(runs))
        graph._definition.name = f"program-{seed}"
        nodes = [node for node in graph._definition.nodes if node.body is not None]
        for node in rng.sample(nodes, 2) if placed else ():
            node.queue = cluster.other
        before, after = ([rng.choice(nodes).name] for _ in range(2))
        return graph.compile(store=store, interrupt_before=before, interrupt_after=after)

    async def compare(seed):
        form, local_runs, expected_runs = CALL_FORMS[seed % 4], Counter(), Counter()
        expected, pauses = await to_the_end(make(seed, local_runs, MemoryStore()), form)
        output, remote_pauses = await to_the_end(cluster.remote(apps[seed]), form)
        assert output == expected == interpret(random_program(seed, depth=3 - placed), "in:", expected_runs)
        assert sorted(remote_pauses) == sorted(pauses)
        assert runs[seed] == local_runs == expected_runs

    runs = [Counter() for _ in range(8)]
    apps = [make(seed, each, cluster.store) for seed, each in enumerate(runs)]
    await cluster.worker(*apps, queues=[cluster.queue, cluster.other])
    await asyncio.gather(*map(compare, range(len(apps))))
