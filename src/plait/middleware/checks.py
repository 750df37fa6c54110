"""Refusing a wrong argument when middleware is made, and not in the middle of a run."""

from plait.errors import UsageError


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise _not_a_number(name, "a whole number of at least 1", value)


def check_seconds(name: str, value: object, *, may_be_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not (value > 0 or (may_be_zero and value == 0)):
        raise _not_a_number(name, f"a number of seconds, {'0 or more' if may_be_zero else 'above 0'}", value)


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise UsageError(f"{name} must be a function, not {value!r:.60}")


def _not_a_number(name: str, wanted: str, value: object) -> UsageError:
    if callable(value):  # as in `middleware=[retry]`, where the maker itself is handed the endpoint
        maker = name.partition("'")[0]
        return UsageError(f"{name} must be a number, not a function: to make the middleware, write {maker}(...)")
    return UsageError(f"{name} must be {wanted}, not {value!r:.60}")
