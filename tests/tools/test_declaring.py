from __future__ import annotations

import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, Field

from plait import Chain, Context
from plait.errors import UsageError
from plait.messages import ToolCall
from plait.tools import ToolsNode, tool

if TYPE_CHECKING:
    from decimal import Decimal


class Seat(Enum):
    AISLE = "aisle"
    WINDOW = "window"


@dataclass
class Trip:
    day: date
    seat: Seat


class Filter(BaseModel):
    word: str
    unless: list[Filter] = []


async def text_of(made, arguments):
    return (await made.invoke(ToolCall("1", made.name, arguments))).text


def test_the_schema_comes_from_the_signature_and_the_docstring():
    def search(query: str, ctx: Context, limit: Annotated[int, Field(le=50)] = 5, page: int = Field(1, ge=1)):
        """Search the catalogue.

        Prices are in euros.

        Args:
            query: Words to look for.
        """

    spec = tool(search).spec
    assert (spec.name, spec.description) == ("search", "Search the catalogue.\n\nPrices are in euros.")
    assert spec.parameters == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "limit": {"type": "integer", "maximum": 50, "default": 5},
            "page": {"type": "integer", "minimum": 1, "default": 1},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    "section", ["Args:\n    x: The input.", ":param x: The input.", "Parameters\n----------\nx : int\n    The input."]
)
def test_google_sphinx_and_numpy_docstrings_describe_parameters(section):
    def double(x: int): ...

    double.__doc__ = f"Double it.\n\n{section}\n"
    spec = tool(double).spec
    assert (spec.description, spec.parameters["properties"]["x"]["description"]) == ("Double it.", "The input.")


def test_a_warning_in_the_docstring_reaches_the_model():
    def wipe(disk: str):
        """Wipe a disk.

        Args:
            disk: Its name.

        Warning:
            There is no undo.
        """

    assert tool(wipe).spec.description == "Wipe a disk.\n\nWarning:\n    There is no undo."


async def test_arguments_arrive_as_their_declared_types():
    def book(trip: Trip, filters: list["Filter"], /, *, schema: set[int], _hidden: int = 1):  # noqa: UP037
        assert trip == Trip(date(2030, 1, 2), Seat.AISLE)
        assert filters == [Filter(word="a", unless=[Filter(word="b")])]
        return sorted(schema)

    arguments = """{"trip": {"day": "2030-01-02", "seat": "aisle"}, "schema": [2, "1", 2],
        "filters": [{"word": "a", "unless": [{"word": "b"}]}]}"""
    assert await text_of(tool(book), arguments) == "[1,2]"


async def test_a_decorated_function_is_still_itself():
    @tool
    def add(a: int, b: int) -> int:
        return a + b

    @tool(name="minus", description="Subtract.", timeout=5)
    async def subtract(a: int, b: int) -> int:
        return a - b

    assert (add(1, b=2), await subtract(3, 1)) == (3, 2)
    assert (subtract.name, subtract.kind, subtract.spec.description) == ("minus", "tool", "Subtract.")


async def test_a_decorated_method_is_a_tool_of_each_instance():
    class Till:
        def __init__(self, total):
            self.total = total

        @tool
        def add(self, amount: int) -> int:
            self.total += amount
            return self.total

    one, other = Till(0), Till(100)
    assert [await text_of(till.add, '{"amount": 1}') for till in (one, other, one)] == ["1", "101", "2"]
    assert one.add(1) == 3
    assert list(one.add.spec.parameters["properties"]) == ["amount"]
    with pytest.raises(UsageError, match="method of an instance"):
        ToolsNode([Till.add])


async def test_wrapped_functions_and_callable_objects_are_tools():
    def logged(fn):
        @wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)

        return wrapper

    @logged
    async def weekday(day: date) -> int:
        return day.weekday()

    class Year:
        def __call__(self, day: date) -> int:
            return day.year

    assert [await text_of(tool(fn), '{"day": "2030-01-02"}') for fn in (weekday, Year())] == ["2", "2030"]


async def test_a_model_cannot_change_what_a_partial_has_fixed():
    def orders(status: str, user: str, **more):
        return f"{status} orders of {user}"

    mine = tool(partial(orders, user="ann"))
    assert list(mine.spec.parameters["properties"]) == ["status"]
    assert await text_of(mine, '{"status": "open"}') == "open orders of ann"
    assert "user: Extra inputs" in await text_of(mine, '{"status": "open", "user": "bob"}')


async def test_a_runnable_takes_its_input_type():
    def day_of(trip: Trip) -> date:
        return trip.day

    made = tool(Chain[Trip, date]().then(day_of).compile(), name="day", description="The day of a trip.")
    assert await text_of(made, '{"input": {"day": "2030-01-02", "seat": "aisle"}}') == '"2030-01-02"'


def test_a_tool_of_a_tool_changes_only_the_copy():
    @tool(return_directly=True)
    def ping(): ...

    copy = tool(ping, name="pong")
    assert (ping.name, copy.name, copy.return_directly) == ("ping", "pong", True)


def takes_a_socket(connection: subprocess.Popen): ...
def takes_a_missing_type(amount: Decimal): ...
def plain(): ...


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: tool(lambda: 1), "providers refuse the tool name '<lambda>'"),
        (lambda: tool(plain, name="get weather"), "providers refuse"),
        (lambda: tool(plain, aproval=True), "did you mean 'approval'"),
        (lambda: tool(plain, approval="always"), "True, False or a function"),
        (lambda: tool(plain, timeout=0), "seconds above 0"),
        (lambda: tool("plain"), "a tool is a function"),
        (lambda: tool(takes_a_socket), "'takes_a_socket'.*ctx.deps"),
        (lambda: tool(takes_a_missing_type), "'amount'.*'Decimal' is not defined"),
        (lambda: tool(Chain().then(plain).compile()), "name="),
        (lambda: ToolsNode([plain, tool(plain)]), "two tools are named 'plain'"),
        (lambda: ToolsNode(plain), "in a list"),
        (lambda: ToolsNode([None]), "not a tool"),
        (lambda: ToolsNode([plain], limit=0), "at least 1"),
    ],
)
def test_a_mistake_fails_when_it_is_declared(declare, message):
    with pytest.raises(UsageError, match=message):
        declare()


def test_importing_tools_loads_no_sdk():
    code = "import sys, plait.tools; print(*{'mcp', 'openai', 'anthropic', 'httpx2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
