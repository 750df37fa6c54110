import asyncio
import weakref

import pytest

from plait import Stream
from plait.errors import StreamClosedError, UsageError
from plait.streams import Ended, Named, merge, merge_named, pipe


async def drain(stream):
    return [chunk async for chunk in stream]


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class Source:
    def __init__(self):
        self.made, self.closed = 0, False

    async def chunks(self):
        try:
            while True:
                self.made += 1
                yield self.made
        finally:
            self.closed = True


async def test_a_list_is_mapped_and_filtered():
    assert await drain(Stream([1, 2, 3]).filter(lambda n: n != 2).map(str)) == ["1", "3"]


async def test_closing_a_derived_stream_closes_its_source():
    source = Source()
    async with Stream(source.chunks()).map(str).filter(bool) as stream:
        assert await anext(stream) == "1"
    assert source.closed
    with pytest.raises(StreamClosedError):
        await anext(stream)


async def test_a_pipe_holds_its_writer_at_its_capacity():
    (writer, stream), sent = pipe(2), []

    async def write():
        async with writer:
            for n in range(5):
                await writer.send(n)
                sent.append(n)

    task = asyncio.create_task(write())
    await settle()
    assert sent == [0, 1]
    assert await drain(stream) == [0, 1, 2, 3, 4]
    await task


async def test_closing_a_pipes_reader_releases_its_writer():
    writer, stream = pipe(1)
    await writer.send(1)
    blocked = asyncio.create_task(writer.send(2))
    await settle()
    await stream.aclose()
    with pytest.raises(StreamClosedError):
        await blocked
    assert writer.closed


async def test_a_pipes_error_comes_after_its_chunks():
    writer, stream = pipe(5)
    await writer.send("a")
    writer.close(ValueError("cut"))
    assert await anext(stream) == "a"
    with pytest.raises(ValueError, match="cut"):
        await anext(stream)


def test_a_pipe_needs_room():
    with pytest.raises(UsageError, match="at least 1"):
        pipe(0)


async def test_a_merge_gives_chunks_as_they_come():
    (first, a), (second, b) = pipe(), pipe()
    async with merge(a, b) as merged:
        await second.send("b")
        assert await anext(merged) == "b"
        await first.send("a")
        assert await anext(merged) == "a"
    assert first.closed
    assert second.closed


async def test_a_named_merge_marks_the_end_of_each_source():
    seen = await drain(merge_named({"a": Stream([1, 2]), "b": Stream([])}))
    assert [each for each in seen if each.source == "a"] == [Named("a", 1), Named("a", 2), Ended("a")]
    assert Ended("b") in seen


async def test_an_error_ends_a_merge_and_closes_the_others():
    async def broken():
        yield 0
        raise ValueError("cut")

    source, before = Source(), asyncio.all_tasks()
    with pytest.raises(ValueError, match="cut"):
        await drain(merge(source.chunks(), broken()))
    assert source.closed
    assert asyncio.all_tasks() == before


async def test_copies_can_be_read_one_after_another():
    first, second = Stream(range(1000)).copy(2)
    assert await anext(second) == 0
    assert await drain(first) == list(range(1000))
    assert await drain(second) == list(range(1, 1000))


async def test_copies_read_their_source_once_and_close_it_with_the_last():
    source = Source()
    first, second = Stream(source.chunks()).copy(2)
    assert (await anext(first), await anext(second)) == (1, 1)
    await settle()
    assert source.made < 100
    await first.aclose()
    assert not source.closed
    await second.aclose()
    assert source.closed


async def test_chunks_are_freed_behind_the_slowest_copy():
    class Chunk:
        pass

    alive = weakref.WeakSet()

    async def chunks():
        while True:
            alive.add(chunk := Chunk())
            yield chunk

    fast, slow = Stream(chunks()).copy(2)
    async with fast, slow:
        for _ in range(1000):
            await anext(fast)
        assert len(alive) >= 1000
        for _ in range(1000):
            await anext(slow)
        assert len(alive) < 150


async def test_dropping_every_copy_closes_the_source():
    source = Source()
    copies = Stream(source.chunks()).copy(2)
    await anext(copies[0])
    del copies
    await settle()
    assert source.closed


async def test_a_read_of_a_copy_that_times_out_loses_nothing():
    writer, stream = pipe()
    async with stream.copy(1)[0] as copy:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(copy), 0.001)
        await writer.send("a")
        assert await anext(copy) == "a"
