"""What edges do to values and to streams, in all four call forms."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TypedDict

import pydantic
import pytest

from plait import END, START, BranchError, Chain, Graph, MappingError, MergeError, Workflow
from plait.errors import ConcatError
from tests.support.programs import CALL_FORMS, call

pytestmark = pytest.mark.parametrize("form", CALL_FORMS)


@dataclass(frozen=True)
class Address:
    city: str
    zip: str = "00000"


class Customer(pydantic.BaseModel):
    name: str
    address: Address


class Card(TypedDict):
    who: str
    where: Address


async def customer(name: str) -> Customer:
    return Customer(name=name, address=Address("Oslo"))


async def letters(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


async def upper(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk.upper()


def through(node, graph=None, **how):
    graph = graph or Graph()
    graph.add_edge(START, graph.add_node("node", node))
    graph.add_edge("node", END, **how)
    return graph.compile()


async def test_take_via_and_into_apply_in_that_order(form):
    assert await call(through(customer, take="address.city", via=len, into="n"), form, "Ada") == {"n": 4}


async def test_fields_build_nested_values(form):
    app = through(customer, Graph[str, Card](), fields={"who": "name", "where.city": "address.city"})
    assert await call(app, form, "Ada") == {"who": "Ada", "where": Address("Oslo")}


async def test_via_gets_the_joined_value_unless_it_takes_a_stream(form):
    assert await call(through(letters, via=len), form, "abc") == 3
    assert await call(through(letters, via=upper), form, "abc") == "ABC"
    assert await call(through(lambda text: text, via=upper), form, "abc") == "ABC"


async def test_a_field_is_taken_from_each_chunk_that_has_it(form):
    async def parts(text: str) -> AsyncIterator[dict[str, str]]:
        for key in text:
            yield {key: key}

    assert await call(through(parts, take="a"), form, "aba") == "aa"
    with pytest.raises(MappingError, match="'a'"):
        await call(through(parts, take="a"), form, "bb")


async def test_a_via_that_raises_names_the_edge(form):
    with pytest.raises(MappingError, match="from 'node' to END raised ValueError") as caught:
        await call(through(letters, via=int), form, "abc")
    assert isinstance(caught.value.__cause__, ValueError)


def fork(a, b, join=None, **options):
    graph = Graph()
    graph.add_node("join", join, **options) if join else graph.add_passthrough("join", **options)
    for name, node in {"a": a, "b": b}.items():
        graph.add_edge(START, graph.add_node(name, node))
        graph.add_edge(name, "join")
    graph.add_edge("join", END)
    return graph.compile()


async def test_dicts_merge_by_disjoint_keys(form):
    assert await call(fork(lambda _: {"a": 1}, lambda _: {"b": 2}), form) == {"a": 1, "b": 2}
    with pytest.raises(MergeError, match=r"at 'join', '.' and '.' both send 'a'"):
        await call(fork(lambda _: {"a": 1}, lambda _: {"a": 1}), form)
    with pytest.raises(MergeError, match="merge="):
        await call(fork(lambda _: 1, lambda _: 2), form)


async def test_merge_gets_values_in_the_order_of_their_edges(form):
    async def slow(_):
        for _ in range(9):
            await asyncio.sleep(0)
        return "slow"

    assert await call(fork(slow, letters, upper, merge="+".join), form, "ab") == "SLOW+AB"


async def test_several_parameters_are_filled_from_the_fields_of_one_value(form):
    async def label(name: str, address: Address, mark: str = "!") -> str:
        return f"{name}, {address.city}{mark}"

    assert await call(Chain().then(customer).then(label).compile(), form, "Ada") == "Ada, Oslo!"


async def test_one_of_several_parameters_may_take_a_stream(form):
    async def cite(chunks: AsyncIterator[str], source: int) -> AsyncIterator[str]:
        async for chunk in chunks:
            yield f"{chunk}[{source}]"

    assert await call(Chain().parallel(chunks=letters, source=len).then(cite).compile(), form, "ab") == "a[2]b[2]"


async def test_update_replaces_fields_in_a_copy(form):
    original = Address("Oslo")

    async def rezip(address: Address) -> dict[str, str]:
        return {"zip": "0150"}

    chain = Chain().then(lambda _: original).then(rezip, update=True).then(lambda _: None, update=True)
    assert await call(chain.compile(), form) == Address("Oslo", "0150")
    assert original == Address("Oslo")
    with pytest.raises(MappingError, match="did you mean 'city'"):
        await call(chain.then(lambda _: {"citty": ""}, update=True).compile(), form)


def workflow(target):
    flow = Workflow[str, object]()
    flow.add_node("lookup", lambda _: "0150")
    flow.add_node("target", target, static={"city": "Oslo"})
    flow.add_branch(START, lambda text: ["target", *["lookup"] * (text == "yes")], ["lookup", "target"])
    flow.add_edge("lookup", "target", into="zip", control=False)
    flow.add_edge("target", END)
    return flow.compile()


async def test_a_field_whose_source_was_skipped_takes_its_default(form):
    async def address(address: Address) -> Address:
        return address

    async def strict(city: str, zip: str) -> str:
        return zip

    assert await call(workflow(address), form, "yes") == Address("Oslo", "0150")
    assert await call(workflow(address), form, "no") == Address("Oslo")
    assert await call(workflow(lambda fields: fields), form, "no") == {"city": "Oslo"}
    with pytest.raises(MappingError, match="nothing arrived for the parameter 'zip'"):
        await call(workflow(strict), form, "no")


async def test_a_control_edge_waits_for_the_end_of_a_stream(form):
    order = []

    async def first(_) -> AsyncIterator[str]:
        for _ in range(5):
            yield "x"
            await asyncio.sleep(0)
        order.append("first")

    async def second() -> AsyncIterator[str]:
        order.append("second")
        yield "done"

    flow = Workflow()
    flow.add_edge(START, flow.add_node("first", first))
    flow.add_edge("first", flow.add_node("second", second), data=False)
    flow.add_edge("second", END)
    assert await call(flow.compile(), form) == "done"
    assert order == ["first", "second"]


async def test_a_chain_branches_and_joins(form):
    chain = (
        Chain[str, str]()
        .parallel(n=len, text=letters)
        .branch(lambda fields: fields["n"] > 2, {True: lambda fields: fields["text"], False: lambda _: "short"})
    )
    app = chain.then(upper).compile()
    assert (await call(app, form, "abc"), await call(app, form, "a")) == ("ABC", "SHORT")


@pytest.mark.parametrize(
    ("condition", "fault"), [(lambda _: "nowhere", "chose 'nowhere'"), (lambda _: 1 / 0, "ZeroDivision")]
)
async def test_a_branch_that_goes_wrong_is_a_branch_error(form, condition, fault):
    for source in (letters, customer):
        with pytest.raises(BranchError, match=fault):
            await call(Chain().then(source).branch(condition, {"a": repr}).compile(), form)


async def test_an_empty_stream_joins_to_the_empty_value_and_numbers_do_not_join(form):
    async def numbers(_) -> AsyncIterator[int]:
        yield 1
        yield 2

    assert await call(Chain().then(lambda _: "").then(letters).then(repr).compile(), form) == "''"
    with pytest.raises(ConcatError, match="2 chunks of int") as caught:
        await call(Chain().then(numbers).then(repr).compile(), form)
    assert caught.value.path == ("repr",)
