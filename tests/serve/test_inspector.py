"""The inspector, in Chromium. Every test also fails on a console error, or on a request to another server."""

import asyncio
import shutil
from dataclasses import dataclass
from typing import Literal

import pytest
from fastapi import FastAPI

from plait import END, START, Chain, Context, Graph
from plait.agents import Agent
from plait.messages import ToolCall
from plait.serve import create_app
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from plait.tools import tool
from tests.serve.graphs import counter, support

playwright = pytest.importorskip("playwright.async_api", reason="pip install playwright")
expect = playwright.expect
expect.set_options(timeout=20_000)

MARKUP = "<img src=x onerror=alert(1)></div><script>alert(2)</script>"


@pytest.fixture
async def page(listen):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("apt-get install chromium")
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium)
        page = await browser.new_page()
        page.faults = faults = []
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield page
        await browser.close()
    assert faults == []


@pytest.fixture
def inspect(page, served):
    async def open_page(app, address=""):
        await page.goto(f"{(await served(app, operator=True)).base_url}/inspector/{address}")

    return open_page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def start_ticket(page, message="broken", amount="500"):
    for label, text in {"customer": MARKUP, "message": message, "amount": amount}.items():
        await page.get_by_label(label).fill(text)
    await button(page, "Start").click()


async def test_a_run_is_started_watched_answered_read_and_forked(page, inspect):
    gate = asyncio.Event()
    await inspect(support(gate, store=MemoryStore()))
    await start_ticket(page)
    await expect(page.locator("#live")).to_contain_text(f"Hello {MARKUP}, we are sorry")
    await expect(button(page, "draft, running")).to_be_visible()
    gate.set()
    await expect(page.locator("#ask")).to_contain_text(f"Refund $500.00 to {MARKUP}?")
    await expect(button(page, "approve, paused")).to_be_visible()
    await button(page, "Yes").click()
    await expect(page.locator("#summary")).to_contain_text(f"Hello {MARKUP}, we are sorry to hear it. We will refund")
    await button(page, "draft, done").click()
    await expect(page.locator("#step")).to_contain_text("412 tokens in, 38 out")
    assert "card 4111" not in await page.content()
    assert await page.locator("img, script").count() == 2  # the page's own

    await button(page, "Fork from here").click()
    await button(page, "Resume").click()
    await button(page, "No").click()
    await expect(page.locator("#summary")).to_contain_text("We cannot refund this.")
    await expect(page.locator("#runs a")).to_have_count(2)


async def test_a_clients_run_is_watched_as_it_goes(page, served):
    gate = asyncio.Event()
    http = await served(support(gate, store=MemoryStore()), operator=True)
    await page.goto(f"{http.base_url}/inspector/")
    await expect(page.locator("#runs")).to_contain_text("No runs yet")
    await http.post("/runs", json={"input": {"customer": MARKUP, "message": "", "amount": 5}})
    await page.locator("#runs a").click()
    await expect(page.locator("#live")).to_contain_text(f"Hello {MARKUP}, we are sorry")
    await expect(button(page, "draft, running")).to_be_visible()
    gate.set()
    await expect(button(page, "approve, done")).to_be_visible()
    await expect(page.locator("#live")).to_be_empty()


async def test_with_no_store_a_failure_and_its_steps_come_from_the_events(page, inspect):
    await inspect(support())
    await start_ticket(page, "crash")
    await expect(button(page, "policy, failed")).to_be_visible()
    await page.get_by_role("link", name="New run").click()
    await start_ticket(page, amount="5")
    await page.locator("#step-5").click()
    await expect(page.locator("#step")).to_contain_text("We will refund $5.00.")
    await expect(page.locator("#status")).to_have_text("done")


@dataclass
class Parcel:
    order: int
    size: Literal["small", "large"]
    fragile: bool
    tags: list[str]
    note: str | None = None


async def test_a_pauses_form_is_made_from_its_schema_whatever_its_node_is_called(page, inspect):
    async def pack(text: str, ctx: Context) -> str:
        return repr(ctx.interrupt({"absent": "or not", "order": 2**60 + 1}, expects=Parcel))

    graph = Graph[str, str](MARKUP)
    graph.add_node("constructor", Chain[str, str]().then(pack, name="<b>pack").compile())
    graph.add_edge(START, "constructor")
    graph.add_edge("constructor", END)
    await inspect(graph.compile(store=MemoryStore()))
    await button(page, "Start").click()
    await expect(button(page, "<b>pack, paused")).to_be_visible()
    await expect(page.locator("#ask")).to_contain_text(str(2**60 + 1))
    await page.get_by_label("order").fill(str(2**60 + 1))
    await page.get_by_label("size").select_option("large")
    await page.get_by_label("fragile").select_option("no")
    await page.get_by_label("tags").fill("[oops")
    await button(page, "Send").click()
    await expect(page.locator("#ask")).to_contain_text("tags is not JSON")
    await page.get_by_label("tags").fill('["gift"]')
    await button(page, "Send").click()
    await expect(page.locator("#summary")).to_contain_text(repr(Parcel(2**60 + 1, "large", False, ["gift"])))


async def test_a_run_of_ten_thousand_steps_is_read_by_keyboard_a_page_at_a_time(page, inspect):
    app, asked = counter(store=MemoryStore()), []
    await app.invoke(10_000, run_id="long/run")
    page.on("request", lambda request: asked.append(request.url))
    await inspect(app, "#run=long%2Frun")
    await expect(page.locator("#step-1")).to_contain_text("9999")
    for _ in range(20):
        await page.keyboard.press("Tab")
        if await page.locator("#timeline:focus").count():
            break
    await page.keyboard.press("End")
    await page.keyboard.press("ArrowUp")
    await expect(page.locator("#step")).to_contain_text("Step 9999")
    await expect(page.locator("#step-10000")).to_be_in_viewport()
    assert await page.locator("#timeline .row").count() < 40
    assert sum("?start=" in url for url in asked) == 2


async def test_under_a_prefix_the_operator_signs_in_and_approves_an_agents_call(page, listen):
    async def refund(amount: int) -> str:
        """Refund an order."""
        return f"refunded {amount}"

    model = ScriptedModel(
        lambda seen: seen[-1].text if seen[-1].role == "tool" else ToolCall("1", "refund", '{"amount": 5}')
    )
    agent = Agent(model, tools=[tool(refund, approval=True)], store=MemoryStore())
    app = create_app(agent, authorize=lambda request: request.headers.get("authorization") == "Bearer sesame")
    site = FastAPI(lifespan=app.lifespan)
    site.mount("/desk", app)
    await page.goto(f"{(await listen(site)).base_url}/desk/")
    await page.get_by_label("token").fill("sesame")
    assert "403" in page.faults.pop()
    await button(page, "Sign in").click()
    await page.get_by_role("textbox", name="input").fill("Refund me")
    await page.keyboard.press("Control+Enter")
    await button(page, "Yes").wait_for()
    for _ in range(20):
        await page.keyboard.press("Tab")
        if await page.locator("button:focus", has_text="Yes").count():
            break
    await page.keyboard.press("Enter")
    await expect(page.locator("#summary")).to_contain_text("refunded 5")
