"""Drive mixed runs for a long time, and see that nothing piles up: `python -m scripts.endurance --minutes 20`.

Each store gets a process of its own. A round is a batch of concurrent runs that finish, fail, pause, time out, are
cancelled, or have their streams left early. Each run is then brought to its end, checked and deleted. The first
quarter of the time fills pools and caches, and the most that was in use then is compared with the last quarter.
"""

import argparse
import asyncio
import gc
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from plait import END, START, Chain, Context, Graph, NodeRunError, Paused, Resume, Runnable
from plait.agents import Agent
from plait.errors import RunTimeoutError, UnknownRunError
from plait.messages import Message, ToolCall
from plait.middleware import retry
from plait.models import ChatModel, ModelOptions
from plait.stores import MemoryStore, Store, open_store
from tests.support.postgres import postgres_server

STORES = ("memory", "sqlite", "postgres")
FATES = ("finish", "sync", "events", "fail", "ask", "pause", "cancel", "time out", "leave", "drop", "talk")
SLACK = {"memory_mb": 8, "objects": 2000, "tasks": 0, "threads": 8, "files": 4, "connections": 2}
"""How much more may be in use late than early. Pools grow to the widest burst that they have seen."""
BATCH = 20
TEXT = "the quick brown fox jumps over the lazy dog " * 3


@dataclass
class Notes:
    words: list[str] = field(default_factory=list)


class Echo(ChatModel):
    """Calls a tool, and then repeats its result. Unlike a scripted model, it remembers no calls."""

    async def generate(self, messages: list[Message], options: ModelOptions) -> Message:
        if messages[-1].role == "tool":
            return Message.assistant(messages[-1].text)
        return Message.assistant("", [ToolCall("1", "shout", '{"word": "fox"}')])


def shout(word: str) -> str:
    """Say it loudly."""
    return word.upper()


async def loud(text: str, ctx: Context[Notes, str]) -> str:
    words = await ctx.map(shout, text.split()[:4], limit=2)
    ctx.state(lambda notes: notes.words.extend(words))
    if ctx.deps == "fail":
        raise OSError("as planned")
    if ctx.deps == "ask":
        ctx.interrupt("Go on?", expects=bool)
    return " ".join(words)


def spell(text: str) -> Iterator[str]:
    yield from text


async def relay(letters: AsyncIterator[str]) -> AsyncIterator[str]:
    async for letter in letters:
        await asyncio.sleep(0)
        yield letter


def build(store: Store) -> Runnable[str, str]:
    graph = Graph[str, str](state=Notes)
    graph.add_node("loud", loud, middleware=[retry()])
    graph.add_node("spell", Chain[str, str]().then(spell).then(relay))
    graph.add_node("relay", relay)
    for source, target in [(START, "loud"), (START, "spell"), ("spell", "relay"), ("relay", END)]:
        graph.add_edge(source, target)
    return graph.compile(store=store)


async def disturb(app: Runnable[str, str], run_id: str, fate: str, delay: float) -> None:
    """Start a run, and bring its fate upon it."""
    settings = {"run_id": run_id, "deps": fate, "timeout": delay if fate == "time out" else None}
    if fate == "sync":
        await asyncio.to_thread(app.sync.invoke, TEXT, **settings)
    elif fate == "events":
        await app.events(TEXT, **settings).map(lambda event: [event]).join()
    elif fate == "leave":
        async with app.stream(TEXT, **settings) as letters:
            await anext(letters)
    elif fate == "drop":
        await anext(app.stream(TEXT, **settings))
    else:
        call = asyncio.create_task(app.invoke(TEXT, **settings))
        await asyncio.sleep(delay)
        if fate == "cancel":
            call.cancel()
        elif fate == "pause":
            with suppress(UnknownRunError):
                await app.runs.pause(run_id, grace=0.01)
        with suppress(asyncio.CancelledError):
            await call


async def one_run(app: Runnable[str, str], agent: Agent, fate: str, delay: float) -> None:
    run_id, answers = os.urandom(8).hex(), {}
    if fate == "talk":
        for _ in range(2):
            assert (await agent.invoke("Say fox", conversation=run_id)).text == "FOX"
        await agent.runs.delete_conversation(run_id)
        return
    try:
        await disturb(app, run_id, fate, delay)
    except Paused as pause:
        answers = {each.id: True for each in pause.interrupts if each.kind == "dynamic"}
    except NodeRunError, RunTimeoutError:
        assert fate in ("fail", "time out")
    try:
        while (await app.runs.info(run_id)).owned:  # a dropped stream is closed soon, not at once
            await asyncio.sleep(0.01)
    except UnknownRunError:
        assert fate == "cancel"
        return
    assert await app.invoke(Resume(run_id, answers), deps="ask" if answers else None) == TEXT
    await app.runs.delete(run_id)


def in_use() -> dict[str, float]:
    gc.collect()
    files = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            files.append(str(link.readlink()))
    return {
        "memory_mb": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 2**20,
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "files": len(files),
        "connections": sum(file.startswith("socket:") for file in files),
    }


async def endure(kind: str, place: str, seconds: float, rest: float) -> bool:
    rng, fates, samples = random.Random(0), Counter[str](), []
    async with open_store(place) if place else MemoryStore() as store:
        app, agent, began = build(store), Agent(Echo(), [shout], store=store), time.monotonic()
        while len(samples) < 4 or time.monotonic() < began + seconds:
            for _ in range(5):
                fates.update(batch := rng.choices(FATES, k=BATCH))
                await asyncio.gather(*(one_run(app, agent, fate, rng.random() / 50) for fate in batch))
                await asyncio.sleep(rest)
            samples.append(in_use())
    quarter, is_flat = len(samples) // 4, True
    print(f"{kind}: {fates.total()} runs")
    for name, slack in SLACK.items():
        early, late = (max(sample[name] for sample in part) for part in (samples[:quarter], samples[-quarter:]))
        print(f"  {name:12}{early:>8} -> {late:<8}{'flat' if late <= early + slack else 'GROWING'}", flush=True)
        is_flat &= late <= early + slack
    return is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rest", type=float, default=0.1, help="seconds between rounds")
    parser.add_argument("--store", choices=STORES, help="all at once, unless one is named")
    options = parser.parse_args()
    if options.store is None:
        command = [sys.executable, "-m", "scripts.endurance", *sys.argv[1:], "--store"]
        return max(abs(each.wait()) for each in [subprocess.Popen([*command, kind]) for kind in STORES])
    with ExitStack() as stack:
        place = ""
        if options.store == "sqlite":
            place = f"{stack.enter_context(tempfile.TemporaryDirectory())}/runs.db"
        elif options.store == "postgres":
            place = stack.enter_context(postgres_server())
        return not asyncio.run(endure(options.store, place, options.minutes * 60, options.rest))


if __name__ == "__main__":
    sys.exit(main())
