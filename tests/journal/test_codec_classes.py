"""Stored names find today's classes, and never the wrong one."""

import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, make_dataclass
from enum import Enum
from types import ModuleType
from typing import Annotated, Any, NamedTuple, NewType, TypedDict

import msgspec
import pydantic
import pytest

from plait.errors import CodecError
from plait.journal.codec import Classes, Values, register
from plait.messages import Message, Reasoning, ToolCall, Usage


def define(name, module, *fields, **options):
    cls = make_dataclass(name, fields, **options)
    cls.__module__ = module
    return cls


def stored(value, *annotations):
    values = Values()
    ref = values.save(value, Classes(annotations))
    return Values(values.take_new()), ref


@dataclass
class Leaf:
    n: int


class Row(NamedTuple):
    leaf: "Leaf | None"


class Wrapped(msgspec.Struct):
    rows: dict[str, Row]


class Keyed(TypedDict):
    wrapped: NewType("Id", Wrapped)


class Shape(ABC):
    @abstractmethod
    def area(self): ...


def test_classes_are_found_through_fields_of_every_sort():
    classes = Classes([list[Annotated[Keyed, "note"]]])
    values = Values()
    assert values.load(values.save(Leaf(1), classes), classes) == Leaf(1)


def test_a_subclass_is_accepted_even_if_it_is_defined_later():
    classes, values = Classes([Shape, Leaf]), Values()
    values.save(Leaf(1), classes)

    @dataclass(slots=True)
    class Square(Shape):
        row: Row

        def area(self):
            return 1

    square = Square(Row(None))
    assert values.load(values.save(square, classes), Classes([Shape])) == square


def test_open_ended_annotations_allow_no_class():
    class Model(pydantic.BaseModel):
        pass

    classes = Classes([Any, object, ABC, tuple, Enum, pydantic.BaseModel, msgspec.Struct])
    for value in (Leaf(1), Row(None), Wrapped({}), Model()):
        with pytest.raises(CodecError, match="no annotation names"):
            Values().save(value, classes)


def test_extending_leaves_the_original_as_it_was():
    narrow, values = Classes([int]), Values()
    wide = narrow.extended((Row, Annotated[int, []]))
    assert narrow.extended((Row,)) is narrow.extended((Row,))
    assert wide.extended((Leaf,)) is wide
    frozen = (Row(None),) * 20
    values.save(frozen, wide)
    with pytest.raises(CodecError):
        values.save(frozen, narrow)


def test_messages_need_no_annotation_once_they_are_registered():
    register(Message)
    reply = Message("assistant", (Reasoning("hm", signature="s"), "Hi", ToolCall("1", "f", "{}")), "id", Usage(1, 2))
    values, ref = stored({"any": reply}, Any)
    assert repr(values.load(ref, Classes())) == repr({"any": reply})


def test_a_stable_name_outlives_the_class_name_and_module():
    before, after = (define(name, name, "n", namespace={"__plait_stored__": "shop.Thing"}) for name in "AB")
    values, ref = stored(before(1), before)
    assert values.load(ref, Classes([after])) == after(1)


def test_a_script_and_the_same_file_imported_share_their_classes(tmp_path):
    (tmp_path / "shop.py").write_text("""
from dataclasses import dataclass
from plait.journal.codec import Classes, Values
@dataclass
class Order:
    n: int
if __name__ == "__main__":
    values = Values()
    print((values.save(Order(1), Classes([Order])), values.take_new()))
""")
    saved = subprocess.check_output([sys.executable, "shop.py"], cwd=tmp_path, text=True)
    script = f"from shop import *\nref, rows = {saved}print(Values(rows).load(ref, Classes([Order])))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "Order(n=1)\n"


def test_a_local_class_may_be_made_anew():
    def make():
        @dataclass
        class Quote:
            n: int

        return Quote

    first, second, classes, values = make(), make(), Classes(), Values()
    ref = values.save(first(1), classes.extended((first,)))
    assert values.load(ref, classes.extended((second,))) == second(1)
    for call in (lambda both: values.load(ref, both), lambda both: values.save(first(1), both)):
        with pytest.raises(CodecError, match="two different classes"):
            call(Classes([first, second]))


def test_a_moved_class_loads_and_keeps_its_ref():
    before, after = define("Order", "old_home", "n"), define("Order", "new_home", "n")
    values, ref = stored([before(1)], before)
    assert values.load(ref, Classes([after])) == [after(1)]
    assert values.save([after(1)], Classes([after])) == ref


def test_namesakes_are_told_apart_and_one_never_stands_in_for_the_other(monkeypatch):
    ours, theirs = define("Item", "ours", "n"), define("Item", "theirs", "n")
    values, ref = stored([ours(1), theirs(2)], ours, theirs)
    assert values.load(ref, Classes([theirs, ours])) == [ours(1), theirs(2)]
    with pytest.raises(CodecError, match=r"ours\.Item is gone"):
        values.load(ref, Classes([theirs]))

    values, ref = stored(ours(1), ours)
    monkeypatch.setitem(sys.modules, "ours", ModuleType("ours"))
    sys.modules["ours"].Item = ours
    with pytest.raises(CodecError, match=r"ours\.Item"):
        values.load(ref, Classes([theirs]))


def test_a_class_that_is_gone_is_named_with_its_field_and_is_not_imported():
    gone = define("Coupon", "this", "code")
    values, ref = stored(Row([gone("x")]), Row, gone)
    with pytest.raises(CodecError, match=r"at \.leaf\[0\]: its class this\.Coupon is gone"):
        values.check([ref], Classes([Row]))
    assert "this" not in sys.modules
    successor = define("Voucher", "shop", "code")
    for name in ("Coupon", "this.Coupon"):
        assert values.load(ref, Classes([Row], renamed={name: successor})) == Row([successor("x")])


def test_check_ignores_an_item_that_was_removed_and_finds_one_that_was_appended():
    gone, values = define("Coupon", "shop", "code"), Values()
    classes, texts = Classes([gone]), [str(n) * 20 for n in range(30)]
    refs = [values.save(history, classes) for history in ([gone(1), *texts], texts, [*texts, gone(2)])]
    values.check([refs[1]], Classes())
    with pytest.raises(CodecError, match=r"at \[30\]"):
        values.check(refs[1:], Classes())


def as_dataclass():
    return define("Order", "shop", "amount", ("tags", list, field(default_factory=list)))


def as_model():
    return pydantic.create_model("Order", amount=(int, ...), tags=(list, []))


def as_struct():
    return msgspec.defstruct("Order", ["amount", ("tags", list, [])])


@pytest.mark.parametrize("make", [as_dataclass, as_model, as_struct])
@pytest.mark.parametrize("old_is_model", [False, True])
def test_a_new_field_gets_its_default_and_a_renamed_one_needs_an_upgrade(make, old_is_model):
    def save(name):
        old = pydantic.create_model("Order", **{name: (int, ...)}) if old_is_model else define("Order", "shop", name)
        return stored(old(**{name: 5}), old)

    new = make()
    values, ref = save("amount")
    assert values.load(ref, Classes([new])) == new(amount=5)

    values, ref = save("total")
    with pytest.raises(CodecError, match=r"Order has changed: .* field 'total'.* 'amount' has no default.*Migration"):
        values.check([ref], Classes([new]))
    upgraded = values.load(ref, Classes(upgrades={new: lambda old: {"amount": old["total"]}}))
    assert upgraded == new(amount=5)
    for upgrade, message in [(dict, "do not fit"), (lambda old: old["nope"], "KeyError"), (print, "must return")]:
        with pytest.raises(CodecError, match=message):
            values.load(ref, Classes(upgrades={new: upgrade}))


def test_an_enum_member_that_is_gone_is_named():
    before, after = Enum("Status", "OPEN DONE"), Enum("Status", "CLOSED OPEN")
    values, ref = stored([before.OPEN, before.DONE], before)
    with pytest.raises(CodecError, match=r"at \[1\].* member 'DONE'"):
        values.load(ref, Classes([after]))
    assert values.load(ref, Classes(upgrades={after: lambda _: {"name": "CLOSED"}})) == [after.OPEN, after.CLOSED]


def test_a_field_whose_type_has_changed_is_refused_only_if_its_value_does_not_fit():
    def order(hint):
        return define("Order", "shop", ("amount", hint))

    old = order(int)
    values, ref = stored(old(5), old)
    assert values.load(ref, Classes([order(int | None)])).amount == 5
    new = order(str)
    with pytest.raises(CodecError, match=r"field 'amount' is now str, and holds int.*Migration"):
        values.check([ref], Classes([new]))
    assert values.load(ref, Classes(upgrades={new: lambda old: {"amount": str(old["amount"])}})) == new("5")


def test_a_value_that_never_fitted_its_annotation_comes_back_as_it_was():
    loose = define("Order", "shop", ("amount", int))
    values, ref = stored(loose("five"), loose)
    assert values.load(ref, Classes([loose])) == loose("five")


def test_a_struct_that_could_not_be_loaded_without_running_its_code_is_refused():
    doubling = msgspec.defstruct("Doubling", ["n"], namespace={"__post_init__": lambda self: None})
    with pytest.raises(CodecError, match="Struct with __post_init__"):
        stored(doubling(1), doubling)
