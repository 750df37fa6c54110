"""Run a sample of conformance graphs locally and on Temporal: `python scripts/remote_conformance.py FOLDER`.

FOLDER has the cases, in `cases.jsonl`, and the `run.py` that builds and judges them. Half of the sample has pauses. The
program starts a PostgreSQL and a Temporal server of its own, and fails if any result differs.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from plait.stores import PostgresStore
from plait.temporal import TemporalRunnable, Worker

Case = dict[str, Any]

AT_ONCE = 16
PATIENCE = 120


def sample(suite: ModuleType, folder: Path, size: int, seed: int) -> list[Case]:
    cases = [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]
    cases = [case for case in cases if case["expect"].get("error") != "compile"]
    halves = [[case for case in cases if suite.pauses(case) is pauses] for pauses in (True, False)]
    return [case for half in halves for case in random.Random(seed).sample(half, min(size // 2, len(half)))]


def differences(suite: ModuleType, case: Case, form: str, local: Case, remote: Case) -> list[str]:
    """The suite's own verdict, and what the two runs must agree on even where it leaves that open."""
    keys = ["output", "error"] if form == "invoke" else ["output"]
    unlike = [key for key in keys if local.get(key) != remote.get(key)]
    wrong = [f"{key}: locally {local.get(key)}, remotely {remote.get(key)}" for key in unlike]
    return wrong + suite.differences(case["expect"], remote, form)


async def compare(suite: ModuleType, cases: list[Case], store: PostgresStore, address: str) -> int:
    """Returns how many cases differ. The worker is in this process, so that its nodes can be counted."""
    forms = [suite.FORMS[index % len(suite.FORMS)] for index in range(len(cases))]
    local = [await suite.observe(case, form, store) for case, form in zip(cases, forms, strict=True)]

    counts: list[Counter[str]] = [Counter() for _ in cases]
    apps = [suite.build(case["graph"], runs, store=store) for case, runs in zip(cases, counts, strict=True)]
    for case, app in zip(cases, apps, strict=True):
        app._plan().name = case["id"]  # the suite's graphs have no names, and a worker needs them
    remotes = {id(case["graph"]): TemporalRunnable(app, address) for case, app in zip(cases, apps, strict=True)}
    room = asyncio.Semaphore(AT_ONCE)

    async def check(case: Case, form: str, expected: Case, runs: Counter[str]) -> bool:
        async with room, asyncio.timeout(PATIENCE):
            seen = await suite.observe(case, form, store) | {"runs": runs}
        if wrong := differences(suite, case, form, expected, seen):
            print(f"{case['id']}, {form}", *wrong, sep="\n    ")
        return bool(wrong)

    with patch.object(suite, "build", lambda graph, *_, **__: remotes[id(graph)]):
        async with Worker(apps, address):
            failed = sum(await asyncio.gather(*map(check, cases, forms, local, counts, strict=False)))
    pauses = sum(len(seen["pauses"]) for seen in local)
    print(f"remote conformance: {len(cases) - failed} the same, {failed} different, with {pauses} pauses")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=64, help="the size of the sample")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.path[:0] = [str(options.folder), str(Path(__file__).parents[1])]
    from tests.support.temporal import servers

    suite = import_module("run")
    if not (cases := sample(suite, options.folder, options.cases, options.seed)):
        sys.exit("the sample is empty")
    with servers() as (url, server), PostgresStore(url) as store:
        sys.exit(1 if asyncio.run(compare(suite, cases, store, server.address)) else 0)


if __name__ == "__main__":
    main()
