"""The records of stored format 1, which docs/stored-format.md describes. Values stand in them as refs.

A record is an array of its tag and its fields in order, so a field may be added only at the end, with a default.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import msgspec

from plait.errors import DamagedStoreError, InterruptKind, Path
from plait.graph.definition import START
from plait.journal.codec import Ref
from plait.journal.store import Status

FORMAT = 1

Segment = tuple[str, str, int]
"""A kind of work, its name, and how many with that kind and name came before it in the same place."""
Address = tuple[Segment, ...]
"""Where a piece of work lies in a run. It is the same in every process and under every schedule."""

INPUT: Address = (("node", START, 0),)


class _Array(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Started(_Array, tag=0):
    format: int
    at: float
    nonce: str
    """Keeps the idempotency keys of this run apart from those of any other."""
    shape: Ref
    pruned: bool = False


class Output(_Array, tag=1):
    """A node, item, `once` or call has finished. The run's own output has the empty address."""

    address: Address
    value: Ref | None
    """None once it has been pruned."""
    at: float
    micros: int = 0
    sources: tuple[str, ...] = ()
    streamed: bool = False
    """Whether the value is the list of a stream's chunks."""
    private: bool = False


class Routed(_Array, tag=2):
    address: Address
    targets: tuple[str, ...]


class StateSaved(_Array, tag=3):
    """The state of the graph at `address` has changed."""

    address: Address
    value: Ref


class StateCalled(_Array, tag=4):
    address: Address
    result: Ref
    wrote: bool


class Question(_Array):
    id: str
    address: Address
    path: Path
    kind: InterruptKind
    key: str = ""
    """Tells it from the other questions at its address, by its `info`."""
    info: Ref | None = None
    saved: Ref | None = None
    expects: Ref | None = None
    public: bool = False
    deadline: float | None = None
    default: Ref | None = None


class Failure(_Array):
    kind: str
    message: Ref
    path: Path


class Stopped(_Array, tag=5):
    status: Status
    at: float
    questions: tuple[Question, ...] = ()
    """Those that are new. A question stays open until it is answered, passed or withdrawn."""
    withdrawn: tuple[str, ...] = ()
    failure: Failure | None = None


class Resumed(_Array, tag=6):
    at: float
    shape: Ref
    answers: dict[str, Ref] = {}
    edited: bool = False


class Noted(_Array, tag=7):
    """What callbacks want to find again when the run is resumed."""

    notes: dict[str, str]


class Renamed(_Array, tag=8):
    """A migration gave nodes new names. It applies to all the records before it."""

    nodes: tuple[tuple[Path, str], ...]


class Called(_Array, tag=9):
    """A node has called a graph, which is no part of the run's own shape."""

    address: Address
    shape: Ref


Record = Started | Output | Routed | StateSaved | StateCalled | Stopped | Resumed | Noted | Renamed | Called

encode = msgspec.msgpack.Encoder().encode
"""The records of one commit, as one row."""
_decode = msgspec.msgpack.Decoder(list[Record]).decode


def decode(rows: Iterable[bytes], run_id: str) -> list[Record]:
    records: list[Record] = []
    for position, row in enumerate(rows):
        try:
            if not position and (version := msgspec.msgpack.decode(row)[0][1]) != FORMAT:
                raise DamagedStoreError(
                    f"run {run_id!r} has format {version!r}, and this Plait reads {FORMAT}; upgrade"
                )
            for record in _decode(row):
                if isinstance(record, Renamed):
                    records = renamed(records, record)
                else:
                    records.append(record)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise DamagedStoreError(f"record {position} of run {run_id!r} is damaged: {error}") from None
    if not records or not isinstance(records[0], Started):
        raise DamagedStoreError(f"run {run_id!r} lacks its first record")
    return records


def path_of(address: Address) -> Path:
    return tuple(name for kind, name, _ in address if kind in ("node", "branch"))


def is_declared(address: Address) -> bool:
    """Whether an address lies in the graph itself, and not in something that a node has called."""
    return all(kind in ("node", "branch") for kind, _, _ in address)


def prefixes(address: Address) -> Iterator[Address]:
    """The address and all that it lies in, but for the run itself."""
    return (address[:length] for length in range(1, len(address) + 1))


def is_moot(question: Question, finished: Container[Address]) -> bool:
    """Whether a question lies in work that has finished all the same."""
    around = question.address[:-1] if question.kind == "after" else question.address
    return () in finished or any(address in finished for address in prefixes(around))


def refs(record: Record) -> Iterator[Ref]:
    """The values that a record needs."""
    found: Iterable[Ref | None] = ()
    match record:
        case Started() | Called():
            found = [record.shape]
        case Output(value=ref) | StateSaved(value=ref) | StateCalled(result=ref):
            found = [ref]
        case Resumed():
            found = [record.shape, *record.answers.values()]
        case Stopped():
            found = [ref for q in record.questions for ref in (q.info, q.saved, q.expects, q.default)]
            found.append(record.failure.message if record.failure else None)
    return (ref for ref in found if ref is not None)


def renamed(records: Iterable[Record], change: Renamed) -> list[Record]:
    names = dict(change.nodes)

    def along(path: Path) -> Path:
        return tuple(names.get(path[: depth + 1], name) for depth, name in enumerate(path))

    def move(address: Address) -> Address:
        new = iter(along(path_of(address)))
        return tuple((kind, next(new) if kind in ("node", "branch") else name, n) for kind, name, n in address)

    def beside(address: Address, others: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get((*path_of(address[:-1]), name), name) for name in others)

    def one(record: Any) -> Any:
        changes: dict[str, Any] = {"address": move(record.address)} if hasattr(record, "address") else {}
        match record:
            case Output():
                changes["sources"] = beside(record.address, record.sources)
            case Routed():
                changes["targets"] = beside(record.address, record.targets)
            case Question():
                changes["path"] = along(record.path)
            case Stopped():
                changes["questions"] = tuple(map(one, record.questions))
        return msgspec.structs.replace(record, **changes)

    return list(map(one, records))
