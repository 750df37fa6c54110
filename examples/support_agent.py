"""A support agent that looks orders up, and asks a person before it refunds one.

    python -m examples.support_agent "Look up order 7, and refund it."

Kill it when it asks for approval. Run it again with no message, and it asks again and finishes. The conversation is
kept in support.db, in the current folder.

With no --model, a small one (3.4 GB) is downloaded and run on this machine, and may take a minute to start answering.
OpenAI's key is read from OPENAI_API_KEY, and the key for a --base-url from MODEL_API_KEY.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import local_model
from plait import Context, Interrupt, NodeRunError, Paused, PlaitError, Resume
from plait.agents import Agent, TurnLoop
from plait.draw import printable
from plait.models import ChatModel, OpenAIChat
from plait.stores import SQLiteStore, Store
from plait.tools import ToolError, tool

ORDERS = {7: {"item": "kettle", "euros": 40, "status": "delivered"}, 8: {"item": "lamp", "euros": 25, "status": "sent"}}


async def look_up_order(number: int) -> dict[str, object]:
    """Get the status of an order."""
    if number not in ORDERS:
        raise ToolError("There is no such order.")
    print(f"[looked up order {number}]")
    return ORDERS[number]


@tool(approval=True)
async def refund_order(number: int, ctx: Context) -> dict[str, object]:
    """Refund an order."""
    if number not in ORDERS:
        raise ToolError("There is no such order.")
    print(f"[paid {ORDERS[number]['euros']} euros, with the key {ctx.idempotency_key}]")
    return {"status": "refunded", "euros": ORDERS[number]["euros"]}


def build(model: ChatModel, store: Store) -> Agent:
    return Agent(model, [look_up_order, refund_order], name="support", max_turns=4, store=store)


def approves(question: Interrupt) -> bool:
    shown = printable(f"{question.info['tool']} {json.dumps(question.info['arguments'])}")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio's own would let input() go on waiting
    try:
        print(f"Allow {shown}? [y/N]", flush=True)
        return input().strip().lower() == "y"
    finally:
        signal.signal(signal.SIGINT, usual)


async def converse(agent: Agent, messages: list[str]) -> None:
    """Answer these messages, after any that an earlier process has left."""
    loop = TurnLoop(agent, "customer")
    for message in messages:
        await loop.push(message)
    loop.stop("idle")
    async for turn in loop:
        if turn.error:
            raise turn.error
        if turn.output:
            print(printable(f"Customer: {turn.input}\nAgent: {turn.output.text}"))
        elif turn.interrupts:
            with suppress(Paused):  # The loop reports how the turn goes on.
                await agent.invoke(Resume(turn.run_id, {each.id: approves(each) for each in turn.interrupts}))


@contextmanager
def open_model(name: str | None, base_url: str | None) -> Iterator[ChatModel]:
    if name:
        yield OpenAIChat(name, base_url=base_url, api_key=os.environ.get("MODEL_API_KEY"), temperature=0)
    else:
        with local_model.serve("1.7B") as url:  # The smaller sizes do not call tools.
            yield OpenAIChat("local", base_url=url, temperature=0, max_tokens=200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("messages", nargs="*", help="what the customer says")
    parser.add_argument("--model", metavar="NAME", help="a model of OpenAI's, or of the service at --base-url")
    parser.add_argument("--base-url", metavar="URL", help="any service that speaks OpenAI's Chat Completions")
    args = parser.parse_args()
    if args.base_url and not args.model:
        parser.error("--base-url needs --model")
    try:
        with open_model(args.model, args.base_url) as model, SQLiteStore("support.db") as store:
            asyncio.run(converse(build(model, store), args.messages))
    except (PlaitError, local_model.LocalModelError) as error:
        sys.exit(printable(f"Error: {error.__cause__ if isinstance(error, NodeRunError) else error}"))
    except EOFError, KeyboardInterrupt:
        sys.exit("Stopped. Run it again to go on.")


if __name__ == "__main__":
    main()
