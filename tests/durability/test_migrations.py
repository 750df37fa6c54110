"""A saved run in a graph that has changed."""

from dataclasses import make_dataclass

import pytest

from plait import Chain, Context, Migration, Resume, ResumeError
from tests.durability.asking import line, paused


async def fetch(value: str) -> str:
    return value + "f"


async def review(value, ctx: Context):
    return value, ctx.interrupt("ok?")


async def send(value):
    return "sent", value


def named(**nodes):
    chain = Chain()
    for name, node in nodes.items():
        chain = chain.then(node, name=name)
    return chain.compile()


def giving(cls, *arguments):
    async def fetch(_):
        return cls(*arguments)

    fetch.__annotations__["return"] = cls
    return fetch


async def approve(store, old, given="x"):
    (question,) = await paused(old.bind(store=store).invoke(given, run_id="r"))
    return Resume("r", {question.id: True})


async def refused(store, new, resume, message):
    before = store.read("r", values=True)
    with pytest.raises(ResumeError, match=message):
        await new.bind(store=store).invoke(resume)
    assert store.read("r", values=True) == before


async def test_a_new_body_and_a_new_node_further_on_are_accepted(store):
    async def other(value: str) -> str:
        raise AssertionError

    resume = await approve(store, line(fetch, review))
    new = named(fetch=other, review=review, send=send)
    assert await new.bind(store=store).invoke(resume) == ("sent", ("xf", True))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"fetch": fetch, "check": review}, "the node 'review' is gone"),
        ({"fetch": giving(int), "review": review}, "'fetch' gave str and now gives int"),
        ({"fetch": fetch, "send": send, "review": review}, "the link from 'fetch' to 'send' is new"),
    ],
)
async def test_a_change_that_affects_the_run_is_named(store, nodes, message):
    resume = await approve(store, line(fetch, review))
    await refused(store, named(**nodes), resume, message)
    assert await line(fetch, review, store=store).invoke(resume) == ("xf", True)


async def test_renamed_nodes_keep_their_records_also_in_a_fork_and_after_pruning(store):
    resume = await approve(store, named(inner=line(fetch, review)))
    migration = Migration(nodes={"inner": "core", ("inner", "fetch"): "load", ("inner", "review"): "check"})
    new = named(core=named(load=fetch, check=review)).bind(store=store)
    await paused(new.bind(migrations=[migration]).invoke(Resume("r")))
    fork = await new.runs.fork("r", 1)
    assert [each.path for each in await paused(new.invoke(Resume(fork)))] == [("core", "check")]
    await new.runs.prune("r")
    assert await new.invoke(resume) == ("xf", True)


async def test_a_new_node_before_the_pause_can_be_accepted(store):
    resume = await approve(store, line(fetch, review))
    new = line(fetch, send, review, store=store, migrations=[Migration(accept=["fetch", "review"])])
    assert await new.invoke(resume) == (("sent", "xf"), True)


async def test_a_renamed_field_needs_a_migration_and_a_new_one_gets_its_default(store):
    old, new = make_dataclass("Order", ["total"]), make_dataclass("Order", ["amount", ("unit", str, "EUR")])
    resume = await approve(store, line(giving(old, 5), review))
    app = line(giving(new, 0), review)
    await refused(store, app, resume, r"no longer has the field 'total'.*Migration\(fields=")
    migration = Migration(fields={new: lambda stored: {"amount": stored["total"]}})
    assert await app.bind(store=store, migrations=[migration]).invoke(resume) == (new(5, "EUR"), True)


async def test_a_class_that_is_gone_is_named_with_its_field_before_any_node_runs(store):
    coupon, voucher = make_dataclass("Coupon", ["code"]), make_dataclass("Voucher", ["code"])
    old, new = make_dataclass("Order", [("gift", coupon)]), make_dataclass("Order", [("gift", voucher)])
    resume = await approve(store, line(giving(old, coupon("A")), review))
    app = line(giving(new, None), review)
    await refused(store, app, resume, r"at \.gift: its class .*Coupon is gone")
    migrated = app.bind(store=store, migrations=[Migration(classes={"Coupon": voucher})])
    assert await migrated.invoke(resume) == (new(voucher("A")), True)


async def test_a_renamed_class_does_not_excuse_another_change_of_type(store):
    old, new = make_dataclass("Order", ["n"]), make_dataclass("Purchase", ["n"])
    resume, migrations = await approve(store, line(giving(old, 1), review)), [Migration(classes={"Order": new})]
    await refused(store, line(giving(int), review, migrations=migrations), resume, "gave Order and now gives int")
    assert await line(giving(new, 0), review, store=store, migrations=migrations).invoke(resume) == (new(1), True)


async def test_a_state_of_another_type_is_refused(store):
    resume = await approve(store, named(inner=line(review, state=list)))
    await refused(store, named(inner=line(review, state=dict)), resume, "state of 'inner' is list, not dict")


async def test_items_are_not_done_again_because_their_class_has_a_new_field(store):
    done = []

    def graph(cls):
        async def work(orders, ctx: Context):
            await ctx.map(lambda order: done.append(order.n), [cls(1), cls(2)])
            return ctx.interrupt("ok?")

        return line(work)

    resume = await approve(store, graph(make_dataclass("Order", ["n"])))
    await graph(make_dataclass("Order", ["n", ("unit", str, "EUR")])).bind(store=store).invoke(resume)
    assert sorted(done) == [1, 2]


async def test_a_change_to_a_graph_that_a_node_calls_fails_the_run_and_loses_nothing(store):
    def calling(inner, **options):
        async def caller(value):
            return await inner.invoke(value)

        return line(caller, store=store, **options)

    resume, new = await approve(store, calling(line(fetch, review))), line(fetch, send, review)
    with pytest.raises(ResumeError, match=r"the graph that 'caller' calls has changed: .*'send'"):
        await calling(new).invoke(resume)
    assert await calling(new, migrations=[Migration(accept=["caller"])]).invoke(Resume("r")) == (("sent", "xf"), True)
