"""Which of a run's records, and which of their values, it still needs."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from plait.graph.definition import START
from plait.journal.records import (
    Address,
    Called,
    Output,
    Record,
    Resumed,
    Routed,
    Started,
    StateSaved,
    Stopped,
    is_moot,
    prefixes,
)


def pruned(past: Sequence[Record]) -> list[Record]:
    """The records that a resume replays, without the values that it would not load.

    Nothing inside finished work is replayed. Of a node's outputs, only the last two that took each way can still be
    waiting at a successor: the newest, and the one that a successor which has yet to finish was started with.
    """
    finished = {record.address for record in past if isinstance(record, Output)}
    routes = {record.address: record.targets for record in past if isinstance(record, Routed)}
    asked = {q.id for stop in past if isinstance(stop, Stopped) for q in stop.questions if not is_moot(q, finished)}
    seen: Counter[object] = Counter()

    def is_over(address: Address) -> bool:
        return bool(address) and (() in finished or not finished.isdisjoint(prefixes(address[:-1])))

    kept: list[Record] = []
    for record in reversed(past):
        match record:
            case Started():
                record = replace(record, pruned=True)
            case Output(address=(("node", name, _),)) if name == START:
                pass
            case Stopped() | Resumed() if () in finished and kept:
                continue
            case Stopped():
                questions = tuple(question for question in record.questions if question.id in asked)
                record = replace(record, questions=questions, failure=None if kept else record.failure)
            case Resumed():
                record = replace(record, answers={key: ref for key, ref in record.answers.items() if key in asked})
            case Output(address=address) | Routed(address=address) if is_over(address):
                continue
            case Output(address=(*frame, ("node", name, nth))):
                seen[way := (*frame, name, routes.get((*frame, ("branch", name, nth))))] += 1
                record = record if seen[way] <= 2 else replace(record, value=None)
            case StateSaved(address=address):
                seen["state", address] += 1
                if seen["state", address] > 1 or (address and (address in finished or is_over(address))):
                    continue
            case Called(address=address) if address in finished:
                continue
            case _ if is_over(getattr(record, "address", ())):
                continue
        kept.append(record)
    return kept[::-1]
