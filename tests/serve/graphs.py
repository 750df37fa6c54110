"""The graphs that the server's tests serve."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from plait import END, START, Chain, Context, Graph
from plait.messages import Message, Usage


@dataclass
class Ticket:
    customer: str
    message: str
    amount: float
    priority: Literal["low", "normal", "high"] = "normal"


@dataclass
class Notes:
    seen: list[str] = field(default_factory=list)
    limit: float = 100


def support(gate=None, **settings):
    """A help desk. Its reply stops half way until `gate` is set, and a large refund waits for the operator."""

    async def triage(ticket: Ticket, ctx: Context[Notes]) -> Ticket:
        ctx.state(lambda notes: notes.seen.append(ticket.customer))
        return ticket

    async def account(customer: str) -> str:
        return "card 4111-secret"

    async def policy(message: str) -> list[str]:
        if "crash" in message:
            raise LookupError("the index at db.internal is down")
        return ["Damaged goods are refunded in full.", "Large refunds need approval."]

    async def draft(ticket: Ticket, card: str, rules: list[str]) -> AsyncIterator[Message]:
        yield Message.assistant(f"Hello {ticket.customer}, we are sorry to hear it. ")
        if gate:
            await gate.wait()
        yield Message.assistant(f"We will refund ${ticket.amount:.2f}.", usage=Usage(412, 38), finish_reason="stop")

    async def approve(reply: Message, ticket: Ticket, ctx: Context[Notes]) -> str:
        is_small = ticket.amount <= ctx.state(lambda notes: notes.limit)
        question = f"Refund ${ticket.amount:.2f} to {ticket.customer}?"
        return reply.text if is_small or ctx.interrupt(question, expects=bool) else "We cannot refund this."

    graph = Graph[Ticket, str]("support", state=Notes)
    graph.add_node("triage", triage)
    graph.add_node("account", account, private=True)
    graph.add_node("policy", policy)
    graph.add_node("draft", draft)
    graph.add_node("approve", approve)
    graph.add_edge(START, "triage")
    graph.add_edge("triage", "account", take="customer")
    graph.add_edge("triage", "policy", take="message")
    graph.add_edge("triage", "draft", into="ticket")
    graph.add_edge("account", "draft", into="card")
    graph.add_edge("policy", "draft", into="rules")
    graph.add_edge("draft", "approve", into="reply")
    graph.add_edge("triage", "approve", into="ticket")
    graph.add_edge("approve", END)
    return graph.compile(**settings)


class Words:
    """Streams the words of its input. At the word "wait", it waits for `gate`, and at "boom" it fails."""

    def __init__(self):
        self.gate, self.waiting, self.stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.calls = 0

    def compile(self, **settings):
        async def words(text: str) -> AsyncIterator[str]:
            self.calls += 1
            try:
                for word in text.split(" "):
                    if word == "boom":
                        raise RuntimeError("password=hunter2")
                    if word == "wait":
                        self.waiting.set()
                        await self.gate.wait()
                    yield word
            finally:
                self.stopped.set()

        return Chain[str, str]().then(words).compile(**settings)


def counter(**settings):
    """Counts down from its input, one step at a time."""

    async def count(left: int) -> int:
        return left - 1

    graph = Graph[int, int]("counter")
    graph.add_node("count", count)
    graph.add_edge(START, "count")
    graph.add_branch("count", lambda left: "again" if left > 0 else "stop", {"again": "count", "stop": END})
    return graph.compile(max_steps=20_000, **settings)
