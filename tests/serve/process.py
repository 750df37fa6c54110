"""A server in a process of its own: `python -m tests.serve.process STORE FOLDER [TOKEN]`. It prints what it does."""

import asyncio
import sys
from pathlib import Path

from plait import Chain
from plait.serve import Limits, serve
from plait.stores import PostgresStore, SQLiteStore


def main(address, folder, token=None):
    async def first(text: str) -> str:
        print("first", flush=True)
        return text + "1"

    async def second(text: str) -> str:
        print("second", flush=True)
        while not Path(folder, "go").exists():
            await asyncio.sleep(0.01)
        return text + "2"

    async def third(text: str) -> str:
        print("third", flush=True)
        return text + "3"

    store = (PostgresStore if "://" in address else SQLiteStore)(address, lease=2)
    app = Chain[str, str]().then(first).then(second).then(third).compile(store=store)
    serve(app, port=0, token=token, limits=Limits(grace=1), on_ready=lambda url: print(url, flush=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
