"""The rows: how they grow, what an edit does to them, and what damage does."""

import copy
import gc
import random
import tracemalloc
import weakref
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from plait.errors import CodecError, DamagedStoreError
from plait.journal.codec import Classes, Values, identity


@dataclass(frozen=True)
class Note:
    __plait_stored__ = "Note"
    content: Any


@dataclass(slots=True)
class State:
    __plait_stored__ = "State"
    history: Any
    step: Any = 0


class Turn(pydantic.BaseModel, validate_assignment=True):
    __plait_stored__ = "Turn"
    content: Any = None
    _seen: Any = None


class Mood(Enum):
    __plait_stored__ = "Mood"
    GLAD = 1


CLASSES = Classes([Note, State, Turn, Mood])


def text(n):
    return f"{n:05}" * 100


def size(rows):
    return sum(len(data) for _, data in rows)


def in_place(history, item):
    history.append(item)
    return history


GROWTH = {
    "rebuilt": (list, lambda history, item: [*history, item]),
    "tuple": (tuple, lambda history, item: (*history, item)),
    "in place": (list, in_place),
    "copied": (list, lambda history, item: [*map(copy.copy, history), item]),
    "prepended": (list, lambda history, item: [item, *history]),
    "trimmed": (list, lambda history, item: [*history[-60:], item]),
    "trimmed after the first": (list, lambda history, item: [*history[:1], *history[1:][-60:], item]),
    "deque": (lambda: deque(maxlen=60), in_place),
    "dict": (dict, lambda history, item: {**history, "count": len(history), f"k{len(history)}": item}),
}


@pytest.mark.parametrize("growth", GROWTH)
@pytest.mark.parametrize("item", [Note, str, lambda content: {"role": "user", "content": content}])
def test_bytes_grow_in_proportion_to_the_history(growth, item):
    (start, grow), values, sizes = GROWTH[growth], Values(), []
    history = start()
    for step in range(300):
        history = grow(history, item(text(step)))
        ref = values.save(State(history, step), CLASSES)
        sizes.append(size(values.take_new()))
    assert values.load(ref, CLASSES) == State(history, 299)
    trimmed_text = item is str and len(history) < 100  # A window is written anew once it has been replaced in full.
    assert sum(sizes[100:]) / 200 < (1200 if trimmed_text else 680)


@pytest.mark.parametrize("load", [True, False])
def test_a_history_stays_linear_when_the_table_is_reopened_at_each_step(load):
    rows, history = [], []
    for step in range(150):
        values = Values(rows)
        history = [*history, Note(text(step))]
        ref = values.save(history, CLASSES)
        rows += values.take_new()
        if load:
            history = Values(rows).load(ref, CLASSES)
    assert size(rows) / 150 < 600
    assert [ref for ref, _ in rows] == list(range(1, len(rows) + 1))


def test_histories_that_share_their_start_grow_side_by_side():
    values, start = Values(), [Note(text(-n)) for n in range(10)]
    histories = [list(start) for _ in range(10)]
    for step in range(1000):
        values.save(in_place(histories[step % 10], Note(text(step))), CLASSES)
    assert size(values.take_new()) / 1000 < 600


def test_a_growing_text_or_set_is_not_stored_again():
    values = Values()
    for step in range(1, 300):
        values.save(["".join(map(text, range(step))), {f"page {n}" for n in range(3 * step)}], CLASSES)
        rows = values.take_new()
    assert size(rows) < 4500


def test_a_long_history_loads_and_checks_with_all_its_versions():
    values, history = Values(), []
    refs = [values.save(in_place(history, Note(step)), CLASSES) for step in range(20_000)]
    reopened = Values(values.take_new())
    reopened.check(refs, CLASSES)
    assert reopened.load(refs[-1], CLASSES) == history


def test_pruning_keeps_what_is_needed_and_frees_what_was_trimmed():
    values, history = Values(), []
    for step in range(200):
        history = [*history[-19:], Note(text(step))]
        ref = values.save(history, CLASSES)
    needed = values.reachable([ref])
    kept = [row for row in values.take_new() if row[0] in needed]
    assert Values(kept).load(ref, CLASSES) == history
    assert size(kept) < 41 * 600


def test_old_versions_are_let_go():
    values, notes = Values(), []
    for step in range(40):
        note = Note(text(step) * 1000)
        notes.append(weakref.ref(note))
        values.save([note] * 10, CLASSES)
    gc.collect()
    assert sum(note() is not None for note in notes) < 15


def test_memory_grows_in_proportion_to_the_history():
    def held(steps):
        tracemalloc.start()
        values, history = Values(), ()
        for step in range(steps):
            history = (*history, Note(step))
            values.save(Note(history), CLASSES)
        current = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return current

    assert held(3000) < 3000 * 1500 + (2 << 20)  # Every version of the tuple would take 36 MB.


def edit(value, rng):
    """Change one thing, at any depth, in place."""
    new = rng.choice([1, True, 1.0, 0.0, -0.0, "a", text(1), [1], {"a": 1}, Note([1]), Turn(), State([]), bytearray()])
    inner = [getattr(value, "content", None), getattr(value, "history", None)]
    inner += value.values() if isinstance(value, dict) else value if isinstance(value, list | deque) else []
    inner = [each for each in inner if not isinstance(each, int | float | str | None)]
    if inner and rng.random() < 0.75:
        edit(rng.choice(inner), rng)
    elif isinstance(value, list | deque):
        at = rng.randrange(len(value) + 1)
        if rng.random() < 0.5 and at < len(value):
            del value[at]
        if rng.random() < 0.8:
            value.insert(rng.choice([min(at, len(value)), len(value)]), new)
    elif isinstance(value, dict):
        key = rng.choice(list(value))
        value[rng.choice([key, key, rng.random()])] = value.pop(key) if rng.random() < 0.5 else new
    elif isinstance(value, bytearray | set):
        (value.add if isinstance(value, set) else value.append)(rng.randrange(9))
    elif not isinstance(value, Note):
        setattr(value, rng.choice(["content", "_seen"] if isinstance(value, Turn) else ["history", "step"]), new)


@pytest.mark.parametrize("seed", range(8))
def test_an_edit_in_place_is_never_missed_and_never_changes_what_was_saved(seed):
    rng, values, versions = random.Random(seed), Values(), {}
    shared = [1] * 10
    history = [Note(shared), Turn(content=[1]), OrderedDict(a=1, b=2), deque(range(9)), {1}, shared, State([1])]
    history += [dict.fromkeys(range(40), 1), *({"n": [n]} for n in range(5))]
    for _ in range(150):
        edit(history, rng)
        ref = values.save(history, CLASSES)
        assert values.save(copy.deepcopy(history), CLASSES) == ref
        versions[ref] = repr(history)
    reopened = Values(values.take_new())
    assert {ref: repr(reopened.load(ref, CLASSES)) for ref in versions} == versions


def test_an_item_that_moves_to_the_next_list_is_noticed():
    values, lists = Values(), [[n * 1000, 1] for n in range(30)]
    values.save(lists, CLASSES)
    lists[4].insert(0, lists[3].pop())
    assert values.load(values.save(lists, CLASSES), CLASSES) == lists


def test_each_load_is_fresh():
    values = Values()
    ref = values.save([Note([1] * 99)] * 2, CLASSES)
    first = values.load(ref, CLASSES)
    first[0].content.clear()
    assert first[1] == values.load(ref, CLASSES)[0] == Note([1] * 99)


def specimens():
    """Two values that use most of the format. The second is an edit of the first."""
    zone = ZoneInfo("Europe/Paris")
    items = [Note("é" * 130), Turn(), Mood.GLAD, (1.5, None, b"\0"), {1: {2}}, frozenset(), 2**70, "\ud800", 1j]
    items += [Decimal("1.0"), Fraction(1, 3), UUID(int=1), PurePosixPath("a"), range(3), bytearray(1), deque(maxlen=2)]
    items += [datetime(2026, 1, 2, tzinfo=zone), date.min, time(1, tzinfo=timezone(timedelta(hours=1))), OrderedDict()]
    return [State(items), State([*items[1:], True], 1)]


def save_specimens():
    values = Values()
    return [values.save(value, CLASSES) for value in specimens()], values.take_new()


def test_a_missing_row_is_named():
    refs, rows = save_specimens()
    for at, (ref, _) in enumerate(rows):
        others = rows[:at] + rows[at + 1 :]
        with pytest.raises(DamagedStoreError, match=f"row {ref} is missing"):
            Values(others).check(refs, CLASSES)


def scramble(node, rng):
    if isinstance(node, list) and node and rng.random() < 0.85:
        at = rng.randrange(len(node))
        return [*node[:at], *[scramble(node[at], rng)] * rng.choice([0, 1, 1, 1, 1, 2]), *node[at + 1 :]]
    tag = rng.randrange(-1, 40)
    return rng.choice([tag, tag, [tag], [0, tag], [tag, node], None, "", "../x", b"", 2**63, 1e999, [], {}, {1: 2}])


def corrupt(body, rng):
    if rng.random() < 0.3:
        at = rng.randrange(len(body))
        return body[:at] + rng.randbytes(rng.randrange(3)) + body[at + rng.choice([1, 1, 2, 99]) :]
    header = 29 if body[0] == 0xC1 else 0
    return body[:header] + msgspec.msgpack.encode(scramble(msgspec.msgpack.decode(body[header:]), rng))


def test_rows_that_are_corrupt_beneath_the_checksum_raise_only_plaits_errors():
    rng, (refs, rows), loaded = random.Random(0), save_specimens(), 0
    for _ in range(3000):
        ref, data = rng.choice(rows + [row for row in rows if len(row[1]) > 200] * 4)
        broken = [(ref, corrupt(data, rng)) if row[0] == ref else row for row in rows]
        for use in (
            lambda values: [values.load(ref, CLASSES) for ref in refs],
            lambda values: msgspec.json.encode([*map(values.plain, refs)]),
            lambda values: values.check(refs, CLASSES),
            lambda values: values.save(specimens(), CLASSES),
        ):
            with suppress(CodecError, DamagedStoreError):
                use(Values(broken))
                loaded += 1
    assert 0 < loaded < 12_000


@pytest.mark.parametrize("nodes", [[[0, 1]], [[10], *([10, [0, n]] for n in range(1, 2000))]], ids=["loop", "deep"])
def test_rows_that_never_end_are_damage(nodes):
    values = Values((ref, msgspec.msgpack.encode(node)) for ref, node in enumerate(nodes, 1))
    with pytest.raises(DamagedStoreError):
        values.load(len(nodes), CLASSES)


def test_a_load_shares_the_frozen_items_of_the_last_save_and_nothing_that_can_change():
    values, frozen, open_ = Values(), [Note(str(n) * 20) for n in range(20)], [Note([n] * 20) for n in range(20)]
    ref = values.save({"frozen": frozen, "open": open_}, CLASSES)
    loaded = values.load(ref, CLASSES)
    assert loaded["frozen"] is not frozen and loaded["frozen"][7] is frozen[7]
    loaded["frozen"].append(Note("new"))
    loaded["open"][7].content.clear()
    assert values.load(ref, CLASSES) == {"frozen": frozen, "open": open_}
    assert values.load(values.save(loaded, CLASSES), CLASSES) == loaded


@pytest.mark.parametrize("member", [int, str])
def test_a_set_that_changes_anywhere_has_the_rows_of_an_equal_one(member):
    rng, values, seen, versions = random.Random(0), Values(), set(), {}
    for _ in range(600):
        seen ^= {member(rng.randrange(-500, 500))}
        ref = values.save(seen, CLASSES)
        assert values.save(set(rng.sample(list(seen), len(seen))), CLASSES) == ref
        versions[ref] = set(seen)
    reopened = Values(values.take_new())
    assert {ref: reopened.load(ref, CLASSES) for ref in versions} == versions


@pytest.mark.parametrize("by_address", [True, False])
@pytest.mark.parametrize("length", [3, 1000])
def test_an_equal_item_is_not_taken_for_the_same_one(monkeypatch, by_address, length):
    assert identity._HAS_ADDRESSES
    monkeypatch.setattr(identity, "_HAS_ADDRESSES", by_address)
    ones = (1,) * length
    assert identity.identical_prefix(ones, (*ones, 1)) == identity.identical_prefix((*ones, 1), ones) == length
    for at in (0, length // 2, length - 1):
        assert identity.identical_prefix(ones, (*ones[:at], True, *ones[at + 1 :])) == at
