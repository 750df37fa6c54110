"""The contract of a store, as tests that pytest can run on a store of your own. It needs no pytest plugin."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from plait.errors import (
    LeaseLostError,
    RunBusyError,
    RunExistsError,
    StoreError,
    UnknownRunError,
    UsageError,
)
from plait.journal.ledger import Lease, Ledger, ledger
from plait.journal.store import MAX_NAME, MAX_ROWS, Change, NewRun, Store

__all__ = ["StoreContract"]


def _check(test: Callable[[Any, Ledger], Coroutine[Any, Any, None]]) -> Callable[[Any, Store], None]:
    """Make a plain test of the fixture `store` from an async one of its ledger."""

    def run(self: Any, store: Store) -> None:
        asyncio.run(asyncio.wait_for(test(self, ledger(store)), 60))

    functools.update_wrapper(run, test)
    del run.__dict__["__wrapped__"]  # pytest must see this signature
    return run


@contextmanager
def _raises(kind: type[Exception], naming: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert naming in str(error), f"{naming!r} is not named in: {error}"
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


def _same[T](found: T, expected: T) -> None:
    assert found == expected, f"expected {expected!r:.500}, found {found!r:.500}"


async def _finished(runs: Ledger, run_id: str, **more: Any) -> None:
    await (await runs.begin(run_id, **{"graph": "g", **more})).release("done")


async def _ids(runs: Ledger, **filters: Any) -> list[str]:
    return [info.run_id for info in await runs.runs(**filters)]


async def _one_winner(attempts: list[Awaitable[Lease]], refusal: type[Exception]) -> None:
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    _same([type(each) for each in outcomes if not isinstance(each, refusal)], [Lease])


def _lapse(store: Store, run_id: str) -> None:
    """End a lease behind its owner's back, as if the owner had stalled."""
    (head,) = store.heads([run_id])
    same = (head.owner, head.info.version)
    assert store.commit([Change(run_id, same, *same, head.length, hold=False, touch=False)])


class StoreContract:
    """Subclass this under a name that starts with `Test`, and give it a fixture `store`: a new, empty store."""

    def test_a_commit_applies_all_of_its_changes_or_none(self, store: Store) -> None:
        new = Change("a", NewRun("g", None, True), "me", 1, 1, [(0, b"one")], [(0, b"v")], "running")
        more = Change("a", ("me", 1), "me", 2, 2, [(1, b"two")])
        for wrong in ("me", 2), ("you", 1), NewRun("g", None, True):
            _same(store.commit([new, more._replace(expect=wrong, status="running")]), False)
            _same(store.heads(["a"]), [])
        _same([store.commit([]), store.commit([new, more]), store.commit([more])], [True, True, False])
        head, records, values = store.read("a", values=True) or (None, [], [])
        _same((head and head[1:], records, values), (("me", 2, ""), [(0, b"one"), (1, b"two")], [(0, b"v")]))

    def test_a_lease_runs_out_unless_it_is_renewed(self, store: Store) -> None:
        store.lease = 0.05
        assert store.commit([Change("a", NewRun("g", None, True), "dead", 1, 0, status="running")])

        async def take_over() -> None:
            while (info := await ledger(store).info("a")).owned:
                await asyncio.sleep(0.01)
            _same((info.status, store.signal("a", "dead", "x")), ("running", False))
            await (await ledger(store).claim(info)).release("done")

        asyncio.run(asyncio.wait_for(take_over(), 10))

    def test_a_replaced_owner_is_told_and_cannot_write(self, store: Store) -> None:
        async def replace() -> None:
            runs, lost = ledger(store), asyncio.Queue[StoreError]()
            old = await runs.begin("a", graph="g", records=[b"first"])
            old.on_lost = lost.put_nowait
            _lapse(store, "a")
            new = await runs.claim(await runs.info("a"))
            for write in [old.write([b"late"], [(n, b"late")]) for n in range(3)]:
                with _raises(LeaseLostError):
                    await write
            _same(type(await lost.get()), LeaseLostError)
            with _raises(LeaseLostError):
                await old.release("failed")
            await new.release("done", [b"second"])
            _same((await runs.read("a"))[1:], ([b"first", b"second"], []))

        asyncio.run(asyncio.wait_for(replace(), 60))

    def test_a_lease_in_a_conversation_fences_its_stalled_owner(self, store: Store) -> None:
        async def replace() -> None:
            runs = ledger(store)
            await _finished(runs, "a", conversation="c")
            await _finished(runs, "b", conversation="c", follows=await runs.info("a"))
            stalled = await runs.claim(await runs.info("a"))
            _lapse(store, "a")
            await _finished(runs, "c", conversation="c", follows=await runs.info("b"))
            with _raises(LeaseLostError):
                await stalled.write([], [(0, b"late")])

        asyncio.run(asyncio.wait_for(replace(), 60))

    @_check
    async def test_what_is_written_is_read_back_in_order(self, runs: Ledger) -> None:
        records = [b"", bytes(range(256)), b"\0" * 300_000, *(b"%d" % n for n in range(30))]
        lease = await runs.begin("a", graph="g", records=records[:2], values=[(MAX_ROWS - 1, b"last"), (5, b"")])
        for record in records[2:-1]:
            lease.write([record], [])
        await lease.release("paused", records[-1:], [(0, b"\xff")])
        _same((await runs.read("a"))[1:], (records, [(0, b"\xff"), (5, b""), (MAX_ROWS - 1, b"last")]))
        _same((await runs.read("a", values=False))[1:], (records, []))

    @_check
    async def test_the_head_follows_the_run(self, runs: Ledger) -> None:
        lease = await runs.begin("a", graph="g")
        seen = [await runs.info("a")]
        await lease.write([b"r"], [])
        seen.append(await runs.info("a"))
        await lease.release("paused")
        seen.append(await runs.info("a"))
        await runs.claim(seen[-1])
        seen.append(await runs.info("a"))
        _same([info.status for info in seen], ["running", "running", "paused", "running"])
        _same([info.owned for info in seen], [True, True, False, True])
        _same(len({info.version for info in seen}), 4)
        _same({(*info[:3], info.created) for info in seen}, {("a", "g", None, seen[0].created)})
        assert abs(seen[0].created - datetime.now(UTC)) < timedelta(minutes=5)
        assert seen[0].created <= seen[-1].updated

    @_check
    async def test_an_unknown_or_used_id_is_refused(self, runs: Ledger) -> None:
        for look in runs.info, runs.read, lambda run_id: runs.runs(after=run_id):
            with _raises(UnknownRunError, "'a'"):
                await look("a")
        await runs.begin("a", graph="g", conversation="c", records=[b"mine"])
        for conversation in None, "c", "other":
            with _raises(RunExistsError, "'a'"):
                await runs.begin("a", graph="g", conversation=conversation, records=[b"theirs"])
        _same((await runs.read("a")).records, [b"mine"])

    @_check
    async def test_a_run_that_is_owned_or_has_moved_cannot_be_claimed(self, runs: Ledger) -> None:
        lease = await runs.begin("a", graph="g")
        info = await runs.info("a")
        with _raises(RunBusyError, "'a'"):
            await runs.claim(info)
        await lease.release("paused")
        with _raises(RunBusyError, "'a'"):
            await runs.claim(info)

    @_check
    async def test_each_race_has_one_winner(self, runs: Ledger) -> None:
        await _one_winner([runs.begin("same", graph="g") for _ in range(8)], RunExistsError)
        await _one_winner([runs.begin(f"x{n}", graph="g", conversation="x") for n in range(8)], RunBusyError)
        await _finished(runs, "a", conversation="c")
        info = await runs.info("a")
        follows = [runs.begin(f"b{n}", graph="g", conversation="c", follows=info) for n in range(4)]
        await _one_winner([*follows, *(runs.claim(info) for _ in range(4))], RunBusyError)

    @_check
    async def test_a_conversation_goes_on_from_its_newest_run_alone(self, runs: Ledger) -> None:
        await _finished(runs, "a", conversation="c")
        first = await runs.info("a")
        lease = await runs.begin("b", graph="g", conversation="c", follows=first)
        followed = await runs.info("a")
        assert followed.version != first.version
        _same(followed._replace(version=first.version), first)
        with _raises(RunBusyError, "'b'"):
            await runs.claim(followed)
        with _raises(RunBusyError, "'b'"):
            await runs.begin("z", graph="g", conversation="c", follows=await runs.info("b"))
        stale = await runs.info("b")
        await lease.release("done")
        for follows in None, followed, stale:
            with _raises(RunBusyError, "'b'"):
                await runs.begin("z", graph="g", conversation="c", follows=follows)
        _same(await _ids(runs), ["b", "a"])

    @_check
    async def test_values_belong_to_the_conversation_or_else_the_run(self, runs: Ledger) -> None:
        await _finished(runs, "c", values=[(0, b"run")])
        await _finished(runs, "a", conversation="c", values=[(0, b"one")])
        await _finished(runs, "b", conversation="c", values=[(1, b"two")], follows=await runs.info("a"))
        _same((await runs.read("c")).values, [(0, b"run")])
        for run_id in "ab":
            _same((await runs.read(run_id)).values, [(0, b"one"), (1, b"two")])

    @_check
    async def test_a_failed_write_stops_its_own_run_alone_and_leaves_no_gap(self, runs: Ledger) -> None:
        leases = [await runs.begin(f"r{n}", graph="g", values=[(0, b"v")]) for n in range(5)]
        for step in range(1, 4):
            for n, lease in enumerate(leases):
                lease.write([b"%d" % step], [(0 if (n, step) == (2, 2) else step, b"v")])
        with _raises(StoreError):
            await leases.pop(2).release("done", [b"4"])
        info, records, _ = await runs.read("r2")
        _same((info.status, info.owned, records), ("failed", False, [b"1"]))
        await (await runs.claim(info)).release("done", [b"2"])
        _same((await runs.read("r2")).records, [b"1", b"2"])
        for lease in leases:
            await lease.release("done")
            _same((await runs.read(lease.run_id)).records, [b"1", b"2", b"3"])

    @_check
    async def test_runs_are_listed_newest_first_in_pages(self, runs: Ledger) -> None:
        for n in range(12):
            lease = await runs.begin(f"r{n}", graph=f"g{n % 2}", conversation=f"c{n}" if n < 4 else None)
            await lease.release("done" if n % 3 else "paused")
        _same(await _ids(runs), [f"r{n}" for n in reversed(range(12))])
        _same(await _ids(runs, limit=2, after="r10"), ["r9", "r8"])
        _same(await _ids(runs, status="paused", after="r7"), ["r6", "r3", "r0"])
        _same(await _ids(runs, status="paused", graph="g1"), ["r9", "r3"])
        _same(await _ids(runs, conversation="c2", graph="g0"), ["r2"])
        for nothing in {"conversation": "c2", "status": "paused"}, {"graph": "h"}, {"after": "r0"}, {"limit": 0}:
            _same(await _ids(runs, **nothing), [])

    @_check
    async def test_a_signal_reaches_the_present_owner_alone(self, runs: Ledger) -> None:
        heard = asyncio.Queue[bytes]()
        _same(await runs.signal("a", b"nobody"), False)
        lease = await runs.begin("a", graph="g")
        _same(await runs.signal("a", b"for the first"), True)
        await lease.release("paused")
        _same(await runs.signal("a", b"nobody"), False)
        lease = await runs.claim(await runs.info("a"))
        await runs.signal("a", b"early")
        await lease.write([b"r"], [])
        lease.on_signal = heard.put_nowait
        for message in b"\0 :", b"", b"":
            await runs.signal("a", message)
        _same([await heard.get() for _ in range(4)], [b"early", b"\0 :", b"", b""])
        assert heard.empty()

    @_check
    async def test_a_rewrite_replaces_records_and_drops_values(self, runs: Ledger) -> None:
        await _finished(runs, "other", records=[b"r"], values=[(1, b"kept")])
        lease = await runs.begin("a", graph="g", records=[b"1", b"2"], values=[(0, b"x"), (1, b"y")])
        lease.write([b"3"], [(2, b"z")])
        await lease.rewrite("paused", [b"all"], {1, 2, 9})
        info, *rows = await runs.read("a")
        _same((info.status, info.owned, rows), ("paused", False, [[b"all"], [(0, b"x")]]))
        await (await runs.claim(info, records=[b"more"], values=[(1, b"again")])).release("done")
        _same((await runs.read("a"))[1:], ([b"all", b"more"], [(0, b"x"), (1, b"again")]))
        _same((await runs.read("other"))[1:], ([b"r"], [(1, b"kept")]))

    @_check
    async def test_a_deleted_run_leaves_only_what_its_conversation_needs(self, runs: Ledger) -> None:
        await _finished(runs, "a", conversation="c", records=[b"r"], values=[(0, b"x"), (1, b"y")])
        await _finished(runs, "b", conversation="c", follows=await runs.info("a"))
        deleted = await runs.info("a")
        await (await runs.claim(deleted)).rewrite("done", None, [0])
        _same((await _ids(runs), (await runs.read("b")).values), (["b"], [(1, b"y")]))
        await (await runs.claim(await runs.info("b"))).rewrite("done", None, ())
        await _finished(runs, "a", conversation="c")
        _same((await runs.read("a"))[1:], ([], []))
        with _raises(RunBusyError):
            await runs.claim(deleted)

    @_check
    async def test_a_name_comes_back_exactly_or_is_refused(self, runs: Ledger) -> None:
        names = ["'; DROP TABLE x; --", '"%s?\\', "a", "A", "a ", "1", "01", "é", "e\u0301", "\n", "🧵" * MAX_NAME]
        for name in names:
            await _finished(runs, name, graph=name, conversation=name)
        for name in names:
            _same([info[:3] for info in await runs.runs(graph=name, conversation=name)], [(name, name, name)])
        for name in "a\0b", "\ud800", "x" * (MAX_NAME + 1):
            for field in "run_id", "graph", "conversation":
                given: dict[str, Any] = {"run_id": "new", "graph": "g", field: name}
                with _raises(UsageError, field):
                    await runs.begin(**given)
