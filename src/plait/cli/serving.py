"""`plait serve`."""

from __future__ import annotations

from typing import Any, TextIO

from plait.cli.targets import load, stored


def serve(out: TextIO, target: str, store: str | None, no_store: bool, **options: Any) -> None:
    from plait.serve import serve

    with stored(load(target), store, no_store=no_store) as app:
        serve(app, **options)
