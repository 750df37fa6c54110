"""A refund that waits for a person, and is approved from a second process.

    python -m examples.refund request order-7 250
    python -m examples.refund approve order-7        # or: decline

The runs are kept in refunds.db, in the current folder. `app` is the graph itself, with no store, and takes an input
such as {"id": "order-7", "amount": 250}.
"""

import argparse
import asyncio
from dataclasses import dataclass

from plait import END, START, Context, Graph, Paused, PlaitError, Resume
from plait.stores import SQLiteStore

NEEDS_APPROVAL = 100
FEE = 5


@dataclass(frozen=True)
class Order:
    id: str
    amount: int


@dataclass(frozen=True)
class Refund:
    order: str
    amount: int
    approved: bool


async def quote(order: Order) -> int:
    return max(order.amount - FEE, 0)


async def review(order: Order, ctx: Context) -> Refund:
    # This node starts again from its first line once it has an answer, but the quote is not asked for twice.
    amount = await ctx.once("quote", quote, order)
    approved = amount < NEEDS_APPROVAL or ctx.interrupt(f"Refund {amount} for {order.id}?", expects=bool)
    return Refund(order.id, amount, approved)


async def pay(refund: Refund) -> str:
    # A real payment would send ctx.idempotency_key along, since a crash in mid-call makes this node run again.
    return f"refunded {refund.amount} for {refund.order}"


async def decline(refund: Refund) -> str:
    return f"declined the refund for {refund.order}"


graph = Graph[Order, str](name="refund")
graph.add_node("review", review)
graph.add_node("pay", pay)
graph.add_node("decline", decline)
graph.add_edge(START, "review")
graph.add_branch("review", lambda refund: "pay" if refund.approved else "decline", ["pay", "decline"])
graph.add_edge("pay", END)
graph.add_edge("decline", END)
app = graph.compile()


async def act(action: str, order_id: str, amount: int) -> str:
    async with SQLiteStore("refunds.db") as store:
        refunds = app.bind(store=store)
        try:
            if action == "request":
                return await refunds.invoke(Order(order_id, amount), run_id=order_id)
            questions = (await refunds.runs.inspect(order_id)).interrupts
            return await refunds.invoke(Resume(order_id, {each.id: action == "approve" for each in questions}))
        except Paused as pause:
            return f"waiting for an answer: {pause.interrupts[0].info}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Request, approve or decline a refund.")
    parser.add_argument("action", choices=["request", "approve", "decline"])
    parser.add_argument("order")
    parser.add_argument("amount", type=int, nargs="?", default=250)
    arguments = parser.parse_args()
    try:
        print(asyncio.run(act(arguments.action, arguments.order, arguments.amount)))
    except PlaitError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
