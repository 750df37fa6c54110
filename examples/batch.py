"""A batch job that can be killed at any moment, and goes on where it was when it is started again.

    python -m examples.batch january 10000     # kill it, even with -9, and run the same command again
    plait show january --store batch.db

It "sends" each invoice by adding a line to sent.txt, in the current folder. Only the invoices that were in flight at
the kill are sent twice, and both times under the same key, by which a real service would drop the second.
"""

import argparse
import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plait import Chain, Context, PlaitError, Resume
from plait.errors import RunBusyError, RunExistsError
from plait.stores import SQLiteStore

AT_ONCE = 32


@dataclass(frozen=True)
class Invoice:
    customer: int
    cents: int


def draw_up(customers: int) -> list[Invoice]:
    return [Invoice(customer, 500 + customer % 7 * 100) for customer in range(customers)]


async def send(invoice: Invoice, ctx: Context) -> int:
    await asyncio.sleep(0.02)  # the time that a mail service would take
    with Path("sent.txt").open("a") as sent:
        print(invoice.customer, ctx.idempotency_key, file=sent)
    return invoice.cents


async def send_all(invoices: list[Invoice], ctx: Context) -> list[int]:
    # Each item is recorded as it finishes, so a resumed run enters this node again and sends only the rest.
    return await ctx.map(send, invoices, limit=AT_ONCE)


def report(amounts: list[int]) -> str:
    return f"sent {len(amounts)} invoices, for {sum(amounts) / 100:.2f} in all"


app = Chain[int, str]("invoices").then(draw_up).then(send_all).then(report).compile()


async def start_or_resume(name: str, customers: int) -> str:
    async with SQLiteStore("batch.db", lease=2) as store:
        job = app.bind(store=store)
        with suppress(RunExistsError):
            return await job.invoke(customers, run_id=name)
        while True:
            try:
                return await job.invoke(Resume(name))
            except RunBusyError:  # until the process that has the run finishes it, or is dead and its lease runs out
                await asyncio.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Send a month's invoices, or the rest of them.")
    parser.add_argument("name", help="the job's name, such as the month")
    parser.add_argument("customers", type=int, nargs="?", default=10_000)
    arguments = parser.parse_args()
    try:
        print(asyncio.run(start_or_resume(arguments.name, arguments.customers)))
    except PlaitError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
