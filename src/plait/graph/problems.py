"""Collects all that is wrong with a graph, so that one error can list it."""

from collections.abc import Callable
from typing import Any

from plait.annotations import Fit, checker, fit, show_type
from plait.errors import CompileError, Problem
from plait.graph.definition import Line
from plait.graph.plan import Expectation

Remedy = Callable[[Any, Any], str]
"""Words a remedy for the actual and the expected type."""


class Problems:
    def __init__(self) -> None:
        self.found: dict[Problem, None] = {}

    def add(self, node: str, message: str, remedy: str, line: Line) -> None:
        self.found[Problem(node, message, remedy, f"{line[0]}:{line[1]}")] = None

    def expect(
        self, actual: Any, expected: Any, node: str, what: str, remedy: str | Remedy, line: Line
    ) -> Expectation | None:
        """Note a mismatch of types. Where they only may fit, return the check to make when a value passes."""
        verdict = fit(actual, expected)
        if verdict is Fit.NO:
            remedy = remedy if isinstance(remedy, str) else remedy(actual, expected)
            self.add(node, f"{what}: expected {show_type(expected)}, got {show_type(actual)}", remedy, line)
        return expectation(expected) if verdict is Fit.MAYBE else None

    def raise_any(self) -> None:
        if self.found:
            raise CompileError(list(self.found))


def expectation(expected: Any, *, partial: bool = False) -> Expectation | None:
    check = checker(expected, partial=partial)
    return Expectation(expected, check, checker(expected, partial=True)) if check else None
