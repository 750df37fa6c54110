"""The workloads, and what their implementations share.

Each `with_*` module has those on which its library is the best rival. A builder does the one-off work (define and
compile) and returns a zero-argument callable, which is what gets timed:

    chain(n, delay=0)          n async nodes, x + 1 each             -> n
    loop(n)                    2-node cycle, n node executions       -> n
    fanout(n)                  1 -> n distinct nodes -> join         -> n
    fanout_map(n)              1 -> one node mapped n times -> join  -> n
    stream(n, stages, delay=0) n chunks through `stages` transforms  -> async iterator
    agent(rounds)              ReAct, 2 parallel tool calls a round  -> tool calls made
    durable(n, directory)      n checkpointed steps, one message each -> n
    chain_sync(n)              `def` nodes through the sync API      -> n
    chain_def(n)               `def` nodes through the async API     -> n
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

Run = Callable[[], Awaitable[int]]
SyncRun = Callable[[], int]
Stream = Callable[[], AsyncIterator[str]]
Message = dict[str, str]

# Set in every measuring process, before any peer is imported.
TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "HAYSTACK_AUTO_TRACE_ENABLED": "false",
    "BURR_TELEMETRY_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def message(i: int) -> Message:
    return {"role": "user", "content": f"{i:05d}" * 100}


async def chunks(n: int, delay: float) -> AsyncIterator[str]:
    """The stream source. Each transform stage appends one '+'."""
    for i in range(n):
        if delay:
            await asyncio.sleep(delay)
        yield str(i)


class Script:
    """The fake model's script and the tool's body, the same for every agent."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.reset()

    def reset(self) -> None:
        self.turns = self.calls = 0

    def next_calls(self) -> list[tuple[str, dict[str, int]]]:
        """(call id, arguments) for this turn; empty when the model should answer 'done'."""
        self.turns += 1
        if self.turns > self.rounds:
            return []
        return [(f"c{self.turns}_{k}", {"a": self.turns, "b": k}) for k in range(2)]

    def add(self, a: int, b: int) -> int:
        self.calls += 1
        return a + b

    def finish(self, answer: object) -> int:
        assert answer == "done" and self.turns == self.rounds + 1, (answer, self.turns)
        return self.calls
