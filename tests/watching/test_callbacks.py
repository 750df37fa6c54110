import asyncio
from collections.abc import AsyncIterator

import pytest

from plait import Callback, Chain, Context, NodeRunError, Paused, concat
from plait.callbacks import Absent, add_global_callback
from plait.errors import UsageError
from plait.middleware import retry
from plait.stores import MemoryStore
from plait.testing import ScriptedModel
from tests.support.watching import Log, forever, listed, wrapped


async def add_one(number: int) -> int:
    return number + 1


async def spell(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


async def shout(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk.upper()


class Copies(Callback):
    def __init__(self):
        self.streams = {}

    async def on_stream_input(self, node, chunks):
        self.streams[node.name, node.attempt, "in"] = await chunks.join(str)

    async def on_stream_output(self, node, chunks):
        self.streams[node.name, node.attempt, "out"] = await chunks.join(str)


async def test_callbacks_follow_nested_graphs_and_calls_inside_nodes():
    model = ScriptedModel(["hi"])

    def ask(number):
        return model.sync.invoke(str(number)).text

    app = Chain().then(Chain().then(add_one).compile(), name="inner").then(ask).compile()
    await app.invoke(1, run_id="run", callbacks=(log := Log()))
    assert [(node.path, node.kind, node.parent and node.parent.path) for how, node, _ in log.calls if how == "end"] == [
        (("inner", "add_one"), "function", ("inner",)),
        (("inner",), "graph", ()),
        (("ask", "ScriptedModel"), "model", ("ask",)),
        (("ask",), "function", ()),
        ((), "graph", None),
    ]
    assert {(node.run_id, node.attempt) for _, node, _ in log.calls} == {("run", 1)}


async def test_a_callback_is_global_or_for_a_graph_a_call_or_a_path_and_is_told_once():
    everywhere, inner, called, chosen = Log(), Log(), Log(), Log()
    app = Chain().then(wrapped(add_one, callbacks=inner), name="a").then(add_one, name="b").compile(callbacks=called)
    remove = add_global_callback(everywhere)
    try:
        await app.invoke(0, callbacks=[called, {"b": chosen}])
    finally:
        remove()
    await app.bind(callbacks=None).invoke(0)
    assert everywhere.calls == called.calls
    assert len(called.calls) == 8
    assert {node.path for _, node, _ in inner.calls} == {("a", "node")}
    assert [(how, value) for how, _, value in chosen.calls] == [("start", 1), ("end", 2)]


async def test_stream_methods_get_their_own_copies():
    assert await Chain().then(spell).then(shout).compile().invoke("ab", callbacks=(copies := Copies())) == "AB"
    assert copies.streams == {("spell", 1, "out"): "ab", ("shout", 1, "in"): "ab", ("shout", 1, "out"): "AB"}


async def test_the_copy_of_an_output_belongs_to_the_attempt_that_made_it():
    async def flaky(_, ctx: Context) -> AsyncIterator[str]:
        yield str(ctx.attempt)
        if ctx.attempt == 1:
            raise OSError

    await wrapped(flaky, retry(delay=0)).invoke(0, callbacks=(copies := Copies()))
    assert copies.streams == {("node", 1, "out"): "", ("node", 2, "out"): "2"}


async def test_an_error_in_mid_stream_reaches_on_error_and_ends_the_copy(caplog):
    error, log, copies = OSError(), Log(), Copies()

    async def broken(_) -> AsyncIterator[str]:
        yield "a"
        raise error

    with pytest.raises(NodeRunError):
        await listed(wrapped(broken).stream(0, callbacks=[log, copies]))
    assert log.at("node") == [("start", 0), ("error", error)]
    assert copies.streams == {("node", 1, "out"): "a"}
    assert not caplog.records


async def test_a_closed_stream_is_a_cancellation():
    async def stalled(_) -> AsyncIterator[str]:
        yield "a"
        await forever()

    async with wrapped(stalled).stream(0, callbacks=(log := Log())) as chunks:
        await anext(chunks)
    assert [type(value) for how, _, value in log.calls if how != "start"] == [asyncio.CancelledError] * 2


async def test_a_pause_is_not_an_error():
    async def ask(_, ctx: Context):
        return ctx.interrupt()

    with pytest.raises(Paused):
        await wrapped(ask, store=MemoryStore()).invoke(0, callbacks=(log := Log()))
    assert log.at("node") == log.at() == [("start", 0), ("end", Absent.PAUSED)]


@pytest.mark.parametrize("fault", [RuntimeError, asyncio.CancelledError, UsageError])
async def test_a_callback_that_raises_is_logged_and_the_run_goes_on(fault, caplog):
    class Faulty(Callback):
        def on_start(self, node, input):
            raise fault("oops")

        async def on_end(self, node, output):
            raise fault("oops")

        async def on_stream_output(self, node, chunks):
            raise fault("oops")

    assert await wrapped(spell).invoke("ab", callbacks={"node": Faulty()}) == "ab"
    assert sorted(message.split()[0] for message in caplog.messages) == [
        f"Faulty.{method}" for method in ("on_end", "on_start", "on_stream_output")
    ]


async def test_async_methods_are_called_in_order_and_outside_the_run():
    model, seen = ScriptedModel(lambda _: "noted"), []

    class Slow(Callback):
        async def on_start(self, node, input):
            await model.invoke("take a note")
            await asyncio.sleep(0)
            seen.append(("start", input))

        def on_end(self, node, output):
            return self.note(output)

        async def note(self, output):
            seen.append(("end", output))

    await Chain().then(add_one).then(add_one).compile().invoke(0, callbacks={"function": Slow(), (..., "model"): Log()})
    assert seen == [("start", 0), ("end", 1), ("start", 1), ("end", 2)]


async def test_a_stalled_callback_holds_nothing_up_and_is_not_left_running(caplog):
    class Stalled(Callback):
        async def on_end(self, node, output):
            await forever()

        async def on_stream_output(self, node, chunks):
            await forever()

    before = asyncio.all_tasks()
    assert concat(await listed(wrapped(spell).stream("x" * 50_000, callbacks=Stalled()))) == "x" * 50_000
    assert asyncio.all_tasks() == before
    assert caplog.messages == ["Stalled was too slow, and has missed part of the run"]


async def test_a_callback_that_falls_far_behind_misses_whole_nodes(caplog):
    inner, done, open_ = wrapped(add_one), asyncio.Event(), set()

    class Behind(Callback):
        async def on_start(self, node, input):
            await done.wait()
            open_.add(node)

        async def on_end(self, node, output):
            open_.remove(node)

    async def busy(_):
        for number in range(3000):
            await inner.invoke(number)
        done.set()

    await wrapped(busy).invoke(0, callbacks=Behind())
    assert not open_
    assert caplog.messages == ["Behind was too slow, and has missed part of the run"]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [({"nod": Log()}, "did you mean 'node'"), (Log, "must be an instance"), ([print], "must be an instance")],
)
async def test_wrong_callbacks_are_refused(callbacks, message):
    with pytest.raises(UsageError, match=message):
        await wrapped(add_one).invoke(0, callbacks=callbacks)


def test_a_wrong_global_callback_is_refused_at_once():
    with pytest.raises(UsageError, match="must be an instance"):
        add_global_callback(Log)
