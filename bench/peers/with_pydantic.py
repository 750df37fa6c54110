"""pydantic-graph's GraphBuilder."""

import asyncio
from itertools import pairwise
from typing import Any

from pydantic_graph import GraphBuilder, StepContext

from bench.peers.workloads import Run

Ctx = StepContext[None, None, Any]  # type: ignore[type-arg]


def _builder() -> Any:
    return GraphBuilder(name="bench", input_type=int, output_type=int, auto_instrument=False)


def _line(g: Any, steps: list[Any]) -> Any:
    for a, b in pairwise([g.start_node, *steps, g.end_node]):
        g.add_edge(a, b)
    return g.build()


def _runner(graph: Any) -> Run:
    return lambda: graph.run(inputs=0)


async def _inc(ctx: Ctx) -> int:
    return ctx.inputs + 1


def chain(n: int, delay: float = 0) -> Run:
    async def slow(ctx: Ctx) -> int:
        await asyncio.sleep(delay)
        return ctx.inputs + 1

    g = _builder()
    return _runner(_line(g, [g.step(slow if delay else _inc, node_id=f"n{i}") for i in range(n)]))
