"""What the command line's tests give to `plait worker`."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from plait import Chain, Context


async def mark(letter: str, ctx: Context) -> str:
    return f"{letter}{ctx.deps}"


async def fan(text: str, ctx: Context) -> str:
    return "".join(await ctx.map(mark, text, queue=os.environ["QUEUE"]))


async def approve(text: str, ctx: Context) -> AsyncIterator[str]:
    for word in (text, " is ", "fine" if ctx.interrupt(f"{text}?", expects=bool) else "not"):
        yield word


async def hold(path: str) -> str:
    """Waits until there is such a file."""
    print("holding", file=sys.stderr, flush=True)
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return "held"


async def sign(text: str, ctx: Context) -> str:
    return f"{text} by {ctx.deps}"


async def leave(text: str) -> str:
    sys.exit(text)


NAME = os.environ.get("NAME")

asking = Chain[str, str](name="asking").then(fan).then(approve).compile().bind(deps=NAME)
holding = Chain[str, str](name="holding").then(hold).then(sign).compile().bind(deps=NAME)
leaving = Chain[str, str](name="leaving").then(leave).compile()
