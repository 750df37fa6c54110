"""Refusing a wrong argument when middleware is made, and not in the middle of a run."""

from plait.errors import UsageError


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        hint = "; call it to make the middleware" if callable(value) else ""
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r:.60}{hint}")


def check_seconds(name: str, value: object, *, may_be_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not (value > 0 or (may_be_zero and value == 0)):
        least = "0 or more" if may_be_zero else "above 0"
        raise UsageError(f"{name} must be a number of seconds, {least}, not {value!r:.60}")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise UsageError(f"{name} must be a function, not {value!r:.60}")
