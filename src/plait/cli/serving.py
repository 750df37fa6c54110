"""`plait serve`."""

from typing import Any, TextIO

from plait.cli.remote import Remote
from plait.cli.targets import load, stored


def serve(
    out: TextIO, target: str, store: str | None, no_store: bool, temporal: str | None, queue: str | None, **options: Any
) -> None:
    from plait.serve import Limits, serve

    limits = {name: value for name in ("runs", "timeout", "grace") if (value := options.pop(name)) is not None}
    with stored(load(target), store, no_store=no_store) as app:
        serve(Remote(temporal, queue).graph(app), limits=Limits(**limits), **options)
