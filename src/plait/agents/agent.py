"""`Agent`: a model and its tools in a loop, declared as any other graph is."""

from collections.abc import Iterable, Sequence
from functools import cache
from inspect import signature
from typing import Any, Self, Unpack

from plait.agents.graph import Hook, Input, Instructions, Recipe
from plait.agents.state import AgentState, Outcome
from plait.agents.steps import Tools
from plait.errors import UsageError, suggest
from plait.messages import Message
from plait.middleware import Middleware, retry
from plait.models import ChatModel
from plait.runtime import Binding, Runnable

_RETRY = retry()


class Agent[T = Message](Runnable[Input, T]):
    """Calls `model`, runs the `tools` that it asks for, and calls it again, until a reply has no calls.

    The input is a user's text, or messages. The output is that last reply, or the result of a tool that has
    `return_directly`, or with `output=SomeClass` the answer as that class. An answer that does not fit the class goes
    back to the model, at most `max_corrections` times. A run that reaches a `max_` limit raises `BudgetError`.

    `instructions` is text, or a function of the `Context` that is called once a run. A hook is any function that could
    be a node. In their order:

        before              the input's messages -> those to add to the history
        before_model        `Request` -> `Request`, for this turn only
        model_middleware    the first is outermost
        retry               by default, three attempts at a transient error
        after_model         `Message` -> `Message`, or a stream of its chunks -> another
        tool_middleware     around each call
        after               takes the `Outcome`

    `in_order` runs a reply's calls one by one. `store`, `deps`, `callbacks` and `migrations` are as for `bind`.
    """

    kind = "agent"

    def __init__(
        self,
        model: ChatModel,
        tools: Iterable[Any] = (),
        *,
        instructions: Instructions = "",
        output: type[T] | None = None,
        name: str = "agent",
        max_turns: int | None = 25,
        max_tokens: int | None = None,
        max_tool_calls: int | None = None,
        max_corrections: int | None = 2,
        in_order: bool = False,
        before: Hook | None = None,
        before_model: Hook | None = None,
        model_middleware: Sequence[Middleware] = (),
        retry: Middleware | None = _RETRY,
        after_model: Hook | None = None,
        tool_middleware: Sequence[Middleware] = (),
        after: Hook | None = None,
        **binding: Unpack[Binding],
    ) -> None:
        limits = {
            "max_turns": max_turns,
            "max_tokens": max_tokens,
            "max_tool_calls": max_tool_calls,
            "max_corrections": max_corrections,
        }
        for limit, value in limits.items():
            if value is not None and (type(value) is not int or value < 0):
                raise UsageError(f"{limit} must be a whole number, 0 or more, or None for no limit, not {value!r}")
        for unknown in binding.keys() - Binding.__optional_keys__:
            known = [*signature(Agent).parameters.keys() - {"binding"}, *Binding.__optional_keys__]
            raise UsageError(f"an agent has no setting {unknown!r}: {suggest(unknown, known)}")
        if not (retry is None or callable(retry)):
            raise UsageError(f"retry= takes middleware, such as retry(5), or None, not {retry!r:.60}")
        if not (before is None or callable(before) or isinstance(before, Runnable)):
            raise UsageError(f"before= takes a function of the messages, not {before!r:.60}")
        if not isinstance(instructions, str) and not callable(instructions):
            raise UsageError(f"instructions are text, or a function of the context, not {type(instructions).__name__}")
        node = Tools(tools, in_order=in_order)
        node.are_chosen = before_model is not None
        recipe = Recipe(
            name=name,
            model=model,
            tools=node,
            instructions=instructions,
            output=output,
            limits=limits,
            before=before,
            before_model=before_model,
            model_middleware=[*model_middleware, retry] if retry else model_middleware,
            after_model=after_model,
            tool_middleware=tool_middleware,
            after=after,
        )
        super().__init__(recipe.compile(detailed=False).bind(**binding))
        self._binding, self._detailed = binding, cache(lambda: recipe.compile(detailed=True))

    @property
    def detailed(self) -> Runnable[Input, Outcome[T]]:
        """This agent with an `Outcome` as its output: the answer, the run's messages and its usage.

        The two share conversations. A run is resumed by the one that started it.
        """
        return self._detailed().bind(**self._binding)

    async def history(self, conversation: str) -> list[Message]:
        """A stored conversation's messages, as its next run would find them. One that has not begun has none."""
        for run in await self.runs.list(conversation=conversation, limit=1):
            if stored := (await self.runs.inspect(run.run_id)).state:
                if not isinstance(state := stored.value, AgentState):
                    raise UsageError(f"the conversation {conversation!r} is one of {run.graph!r}, which is no agent")
                return state.history()
        return []

    def bind(self, **binding: Unpack[Binding]) -> Self:
        bound = super().bind(**binding)
        bound._binding = self._binding | binding
        return bound
