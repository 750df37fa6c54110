"""Works off the conversation "c" in a process of its own: `python -m tests.agents.worker FILE [TEXT]`.

It prints what it does. At the message TEXT, its tool hangs.
"""

import asyncio
import sys

from plait.agents import Agent, TurnLoop
from plait.messages import ToolCall
from plait.stores import SQLiteStore
from plait.testing import ScriptedModel


def noting(path, hangs_at=None):
    async def note(text: str) -> str:
        print("noting", text, flush=True)
        await asyncio.sleep(600 if text == hangs_at else 0)
        return text

    def reply(messages):
        last = messages[-1]
        return f"noted {last.text}" if last.role == "tool" else ToolCall("1", "note", f'{{"text": "{last.text}"}}')

    return Agent(ScriptedModel(reply), [note], store=SQLiteStore(path, lease=1))


async def main():
    loop = TurnLoop(noting(*sys.argv[1:]), "c")
    loop.stop("idle")
    async for turn in loop:
        print(turn.status, turn.input, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
