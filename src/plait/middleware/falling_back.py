"""`fallback`: run something else in the place of a node that fails."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from plait.errors import UsageError
from plait.graph.forms import Form, forms_of, table
from plait.middleware.failures import Errors
from plait.middleware.trying import Policy, Reject, Tries
from plait.runtime import Context
from plait.runtime.attempts import Attempt, Diverted, StandIn
from plait.runtime.endpoints import Endpoint, Middleware
from plait.runtime.scope import Run
from plait.runtime.visit import Visit


def fallback(
    *alternatives: Any, on: Errors | None = None, reject: Reject | None = None, sticky: bool = True
) -> Middleware:
    """If the node fails, try the alternatives in turn. Each is a function, a component or a compiled graph.

    An alternative runs as a further attempt at the node: under its path, with its input and its `ctx.options`, and
    inside the middleware that is listed after this one. So with `[fallback(backup), retry()]`, each has its own
    retries. If the node is a component with a method `stand_in(alternative)`, what that returns is run: this is how a
    backup model gets the first one's tools.

    `on` and `reject` are as for `retry`, but by default any error counts, except a `UsageError`. If all fail, the last
    error is raised. If it is `sticky`, the rest of a run begins with whichever last worked for this node.
    """
    if not alternatives:
        raise UsageError("fallback needs at least one alternative")
    for each in alternatives:
        if not forms_of(each):
            raise UsageError(f"fallback takes functions, components and compiled graphs, not {each!r:.60}")
    return _Fallback(alternatives, on or _is_not_misuse, reject, sticky)


def _is_not_misuse(error: Exception) -> bool:
    return not isinstance(error, UsageError)


class _Fallback(Policy):
    transparent = True

    def __init__(self, alternatives: Sequence[Any], on: Errors, reject: Reject | None, sticky: bool) -> None:
        super().__init__("fallback", on, reject)
        self.alternatives, self.sticky = alternatives, sticky

    def __call__(self, next: Endpoint) -> Any:
        choices = _Choices(self)
        return lambda value, ctx: _Turns(choices, next, ctx).run(value)


class _Choices:
    """The alternatives of one node. Choice 0 is the node itself."""

    def __init__(self, policy: _Fallback) -> None:
        self.policy = policy
        self.last_good: WeakKeyDictionary[Run, int] | None = None
        self._stand_ins: dict[int, StandIn] = {}

    def stand_in(self, choice: int, visit: Visit) -> StandIn:
        if choice not in self._stand_ins:
            body = self.policy.alternatives[choice - 1]
            if adapt := getattr(visit.node.spec.body, "stand_in", None):
                body = adapt(body)
            forms = [_filled_like(form, visit.form) for form in forms_of(body)]
            self._stand_ins[choice] = StandIn(f"fallback {choice}", body, table(forms), self.policy)
        return self._stand_ins[choice]


def _filled_like(form: Form, node: Form) -> Form:
    """An alternative whose one parameter is named like one of the node's gets that field, as the node does."""
    if node.by_name and form.main and any(each.name == form.main.name for each in node.signature.parameters):
        return Form(form.fn, by_name=True)
    return form


class _Turns(Tries):
    first = choice = 0

    def __init__(self, choices: _Choices, next: Endpoint, ctx: Context[Any, Any]) -> None:
        super().__init__(choices.policy, next, ctx)
        self.choices, self.given = choices, ctx
        if choices.last_good is not None and (first := choices.last_good.get(ctx._visit.scope.run)):
            self.first = 0 if self._is_in_own_alternative() else first
            self._choose(self.first)

    def has_another(self, error: Exception) -> bool:
        return self.failures <= len(self.choices.policy.alternatives) and not self._is_in_own_alternative()

    async def prepare_another(self) -> None:
        self.ctx._visit.abandoned = ()  # an alternative need not wait for the thread of a `def` that has timed out
        self._choose(self.failures - (self.failures <= self.first))

    def succeeded(self) -> None:
        choices = self.choices
        if self.choice != self.first and choices.policy.sticky:
            if choices.last_good is None:
                choices.last_good = WeakKeyDictionary()
            choices.last_good[self.ctx._visit.scope.run] = self.choice

    def _choose(self, choice: int) -> None:
        self.choice, given = choice, self.given
        self.ctx = Diverted(given, stand_in=self.choices.stand_in(choice, given._visit)) if choice else given

    def _is_in_own_alternative(self) -> bool:
        """Given by kind, a fallback also wraps what its alternative calls, and must not answer that with itself."""
        visit = self.given._visit.parent
        while visit is not None:
            if type(visit) is Attempt and visit.stand_in and visit.stand_in.owner is self.policy:
                return True
            visit = visit.parent
        return False
