"""What every chat model has in common: its input, its options, its replies' ids, and no reply passed off as whole."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Self, Unpack

from plait.errors import UsageError
from plait.messages import Media, Message, ToolCall, new_message_id
from plait.models.errors import CutOffError, EmptyReplyError, FilteredError, ModelError
from plait.models.options import ModelOptions, merge_options
from plait.models.output import OutputType
from plait.runtime import Component, Context
from plait.streams import concat


class ChatModel(Component[list[Message] | str, Message]):
    """A component from messages, or one user's text, to a reply.

    For a model of your own, define `generate`, `generate_stream` or both. This class gives the reply its id, and
    raises a `ModelError` if it is empty or its `finish_reason` says that it was cut off.
    """

    kind = "model"
    _options: ModelOptions = ModelOptions()

    async def generate(self, messages: list[Message], options: ModelOptions) -> Message:
        """The whole reply. Change neither argument."""
        if type(self).generate_stream is ChatModel.generate_stream:
            raise UsageError(f"{type(self).__name__} must define generate or generate_stream")
        id = new_message_id()
        chunks = [chunk.with_id(id) async for chunk in self.generate_stream(messages, options)]
        return concat(chunks or [Message.assistant()])

    async def generate_stream(self, messages: list[Message], options: ModelOptions) -> AsyncGenerator[Message]:
        """The reply in chunks. Change neither argument."""
        yield await self.generate(messages, options)

    def with_options(self, **options: Unpack[ModelOptions]) -> Self:
        """A cheap copy with these options changed. It shares this model's connections."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        copy._options = merge_options(self._options, options)
        return copy

    def structured[T](self, cls: type[T]) -> StructuredModel[T]:
        """This model with a dataclass, pydantic model or TypedDict as its output."""
        return StructuredModel(self, cls)

    def stand_in(self, backup: Any) -> Any:
        """`backup` as `fallback` runs it in this model's place: with these options, except those that it sets itself.

        Tools and the output's schema are always this model's. `extra_body` is one provider's, and is not passed on.
        """
        if not isinstance(backup, ChatModel):
            return backup
        task = ("tools", "tool_choice", "output_schema")
        passed: Any = {
            name: value
            for name, value in self._options.items()
            if name in task or (name not in backup._options and name != "extra_body")
        }
        return backup.with_options(**passed)

    async def run(self, value: list[Message] | str, ctx: Context) -> Message:
        options = merge_options(self._options, ctx.options) if ctx.options else self._options
        reply = await self.generate(value if type(value) is list else _as_messages(value), options)
        return self._checked(reply.with_id(new_message_id()), options)

    async def run_stream(self, value: list[Message] | str, ctx: Context) -> AsyncIterator[Message]:
        options = merge_options(self._options, ctx.options) if ctx.options else self._options
        messages = value if type(value) is list else _as_messages(value)
        id = new_message_id()
        chunks: list[Message] = []
        sent = False
        try:
            async with aclosing(self.generate_stream(messages, options)) as stream:
                async for chunk in stream:
                    chunks.append(chunk := chunk.with_id(id))
                    # What comes before any content is held back: a caller who has read a chunk rules out a retry.
                    if sent:
                        yield chunk
                    elif chunk.parts:
                        sent = True
                        yield concat(chunks)
        except ModelError as error:
            if chunks:
                error.partial = concat(chunks).as_incomplete("error")
            raise
        self._checked(concat(chunks or [Message.assistant(id=id)]), options)

    def _checked(self, reply: Message, options: ModelOptions) -> Message:
        if reply.is_incomplete:
            if reply.finish_reason == "length" and options.get("allow_cut_off") and reply.text and not reply.tool_calls:
                return reply
            raise _cut_off(self.name, reply)
        for part in reply.parts:
            if part.strip() if isinstance(part, str) else isinstance(part, (ToolCall, Media)):
                return reply
        raise EmptyReplyError(f"{self.name} replied with neither text nor a tool call", partial=reply)


class StructuredModel[T](Component[list[Message] | str, T]):
    """A model whose reply is read into a class. A reply that does not fit is an `InvalidOutputError`."""

    kind = "model"

    def __init__(self, model: ChatModel, cls: type[T]) -> None:
        self._output = OutputType(cls)
        self._model = model.with_options(output_schema=self._output.schema)
        self.name = model.name
        self.attributes = model.attributes
        self.output_type = cls

    async def run(self, value: list[Message] | str, ctx: Context) -> T:
        return self._output.parse(await self._model.run(value, ctx))

    def stand_in(self, backup: Any) -> Any:
        """`backup` as `fallback` runs it in this model's place."""
        return self._model.stand_in(backup).structured(self.output_type) if isinstance(backup, ChatModel) else backup


def _as_messages(value: object) -> list[Message]:
    if isinstance(value, str):
        return [Message.user(value)]
    if isinstance(value, (list, tuple)):
        return list(value)
    raise UsageError(f"a model takes a list of messages or a str, not {type(value).__name__}")


def _cut_off(model: str, reply: Message) -> CutOffError:
    match reply.finish_reason:
        case "length":
            message = f"{model}'s reply was cut off at its token limit: raise max_tokens, or set allow_cut_off=True"
            return CutOffError(message, partial=reply.as_incomplete("length"))
        case "filtered":
            message = f"{model}'s reply was refused, or stopped by a content filter"
            return FilteredError(message, partial=reply.as_incomplete("filtered"))
    return CutOffError(
        f"{model} failed before the end of its reply", retryable=True, partial=reply.as_incomplete("error")
    )
