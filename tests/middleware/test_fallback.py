import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass

import pytest

from plait import END, START, Context, Graph, Paused, Resume, concat
from plait.errors import UsageError
from plait.middleware import circuit_breaker, fallback, redact, retry, timeout
from plait.models import ToolSpec, UnavailableError
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from tests.support.programs import CALL_FORMS, call
from tests.support.watching import Log, cause_of, wrapped


def down():
    return ScriptedModel(lambda _: UnavailableError("down"))


async def broken(text: str) -> str:
    raise OSError


async def broken_stream(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    yield await broken(await anext(chunks))


async def loud_stream(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk.upper()


def loud_generator(text: str):
    yield from text.upper()


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("node", [broken, broken_stream, wrapped(broken)])
@pytest.mark.parametrize("backup", [lambda text: text.upper(), loud_stream, loud_generator, wrapped(loud_stream)])
async def test_any_form_of_alternative_stands_in_for_any_form_of_node(node, backup, form):
    assert await call(wrapped(node, fallback(broken, backup)), form, "abc") == "ABC"


async def test_an_alternative_gets_the_fields_that_it_names():
    async def answer(question: str, tone: str) -> str:
        raise OSError

    app = wrapped(answer, fallback(lambda question: question + "?"))
    assert await app.invoke({"question": "why", "tone": "dry"}) == "why?"


async def test_each_alternative_has_its_own_retries_and_the_last_error_is_raised():
    last = UnavailableError("last")
    first, second = down(), ScriptedModel(lambda _: last)
    second.attributes = {"model": "second"}
    app = wrapped(first, fallback(second), retry(2, delay=0))
    log = Log()
    assert await cause_of(app.invoke("hi", callbacks={"node": log})) is last
    starts = [(node.attempt, node.attributes.get("model")) for method, node, _ in log.calls if method == "start"]
    assert starts == [(1, None), (2, None), (3, "second"), (4, "second")]


async def test_a_guard_inside_covers_the_alternative():
    assert await wrapped(broken, fallback(lambda _: "pin 1234"), redact(r"\d+")).invoke("") == "pin [redacted]"


async def test_a_backup_model_gets_the_bound_tools_and_the_calls_options():
    backup, tools = ScriptedModel(["fine"]), (ToolSpec("search"),)
    app = wrapped(down().with_options(tools=tools), fallback(backup))
    await app.invoke("hi", options={"node": {"temperature": 0.5}})
    assert backup.calls[0].options == {"tools": tools, "temperature": 0.5}


async def test_a_backup_model_gives_the_same_structured_output():
    @dataclass
    class Answer:
        value: int

    app = wrapped(down().structured(Answer), fallback(ScriptedModel(['{"value": 4}'])))
    assert await app.invoke("hi") == Answer(4)


async def test_a_policy_rejects_a_reply():
    app = wrapped(
        ScriptedModel(["I can't"]), fallback(ScriptedModel(["Sure"]), reject=lambda reply: "can't" in reply.text)
    )
    assert (await app.invoke("hi")).text == "Sure"


def looping(node, laps, *middleware):
    graph = Graph()
    graph.add_node("node", node, middleware=middleware)
    graph.add_edge(START, "node")
    graph.add_branch("node", lambda trail: END if len(trail) == laps else "node", ["node", END])
    return graph.compile()


@pytest.mark.parametrize(("sticky", "trail"), [(True, "bbaa"), (False, "baaa")])
async def test_a_run_stays_with_the_last_that_worked(sticky, trail):
    async def a(trail: str) -> str:
        return trail + "a" if trail else await broken("")

    async def b(trail: str) -> str:
        return trail + "b" if len(trail) != 2 else await broken("")

    app = looping(a, 4, fallback(b, sticky=sticky))
    assert await app.invoke("") == trail
    assert await app.invoke("---") == "---a"


async def test_an_open_circuit_goes_straight_to_the_alternative():
    first = down()
    app = wrapped(first, fallback(ScriptedModel(lambda _: "fine")), circuit_breaker(2))
    assert [(await app.invoke("hi")).text for _ in range(4)] == ["fine"] * 4
    assert len(first.calls) == 2


async def test_an_alternative_that_calls_the_wrapped_kind_does_not_fall_back_on_itself():
    backup = down()

    async def ask_backup(text):
        return await backup.invoke(text)

    await cause_of(wrapped(down(), middleware={"model": fallback(ask_backup)}).invoke("hi"))
    assert len(backup.calls) == 1


async def test_an_alternative_does_not_wait_for_a_thread_that_timed_out():
    release = threading.Event()

    async def quick(_):
        return "quick"

    try:
        assert await wrapped(lambda _: release.wait(), fallback(quick), timeout(0.02)).invoke(0) == "quick"
    finally:
        release.set()


async def test_an_alternative_can_pause():
    async def ask(_: str, ctx: Context) -> str:
        return concat([ctx.interrupt("what now?"), "!"])

    app = wrapped(broken, fallback(ask), store=MemoryStore())
    with pytest.raises(Paused) as pause:
        await app.invoke("")
    assert await app.invoke(Resume(pause.value.run_id, {pause.value.interrupts[0].id: "go"})) == "go!"


@pytest.mark.parametrize("alternatives", [(), ("a default",), ([broken],)])
def test_what_cannot_be_run_is_refused(alternatives):
    with pytest.raises(UsageError, match="fallback"):
        fallback(*alternatives)
