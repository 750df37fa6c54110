"""The value table of one run or conversation."""

from collections.abc import Iterable
from typing import Any

from plait.errors import CodecError
from plait.journal.codec.classes import Classes
from plait.journal.codec.decode import Displayer, Loader, Skimmer, reachable, showable
from plait.journal.codec.encode import PAGE
from plait.journal.codec.fingerprint import fingerprint
from plait.journal.codec.kinds import REF
from plait.journal.codec.recall import Recent
from plait.journal.codec.save import Saver
from plait.journal.codec.table import Ref, Row, Table, pack


class Values:
    """Values by ref, each stored once. It does no I/O: the caller gives it the stored rows, and stores the new ones.

    Use a table from one thread at a time.
    """

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._table = Table(rows)
        self._recent, self._digested = Recent(), Recent()

    def save(self, value: object, classes: Classes) -> Ref:
        """Take a snapshot. A value with the same types and content as an earlier one gets the same ref.

        Raises `CodecError`, and changes nothing, if the value would not come back exactly.
        """
        table = self._table
        if _is_small(value):
            return table.add(pack(value))
        last = table.last
        # The more rows there are, the more histories may be growing side by side.
        self._recent.age((1 << 20) + 64 * len(table.bodies))
        try:
            node = Saver(table, self._recent, classes).run(value, "save")
        except BaseException:
            if table.last > last:
                table.roll_back(last)
                self._recent = Recent()
            raise
        return node[1] if type(node) is list and node[0] == REF else table.add(pack(node))

    def fingerprint(self, value: object) -> str:
        """Like the function, but quick for what is frozen and was met before."""
        self._digested.age((1 << 20) + PAGE * len(self._table.bodies))
        return fingerprint(value, self._digested)

    def take_new(self) -> list[Row]:
        """The rows that have not been handed out yet, in order."""
        return self._table.take_new()

    def load(self, ref: Ref, classes: Classes) -> Any:
        """The value as it was saved. It shares nothing mutable with any other."""
        return Loader(self._table, classes, self._recent).run(ref)

    def check(self, refs: Iterable[Ref], classes: Classes) -> None:
        """Raise what `load` would raise for any of these, in time linear in the rows that they need."""
        wanted = sorted(set(refs), reverse=True)
        skimmer = Skimmer(self._table, classes)
        try:
            for ref in sorted(self.reachable(wanted).difference(self._table.shapes)):
                skimmer.run(ref)
        except CodecError:
            # Only a real load knows the place, and whether the fault is in an item that has since been removed.
            for ref in wanted:
                self.load(ref, classes)

    def reachable(self, refs: Iterable[Ref]) -> set[Ref]:
        """The rows that must be kept for these to load."""
        return reachable(self._table, refs)

    def plain(self, ref: Ref) -> Any:
        """The value as JSON-able data for display: an instance is a dict of its fields, and bytes are in base64."""
        return showable(Displayer(self._table, Classes()).run(ref))


def _is_small(value: Any) -> bool:
    cls = type(value)
    if cls is str:
        return len(value) <= PAGE and value.isascii()
    return value is None or cls is bool or cls is float or (cls is int and value.bit_length() < 64)
