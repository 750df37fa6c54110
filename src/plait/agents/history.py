"""Histories that a provider accepts: every call has one result, straight after it and in call order."""

from collections.abc import Callable, Iterable, Sequence

from plait.errors import UsageError
from plait.messages import Media, Message, ToolCall

UNKNOWN = "The outcome of this call is unknown: the run stopped before it had a result. It may have taken effect."


def repair(messages: Iterable[Message], missing: str = UNKNOWN) -> list[Message]:
    """The messages, with each call's result straight after it. A call with none gets the error result `missing`.

    A reply that was cut off loses its calls. A result that answers no call, or is its second, is a `UsageError`.
    """
    repaired: list[Message] = []
    places: dict[str | None, list[int]] = {}
    for index, message in enumerate(messages):
        if message.role == "tool":
            if not places.get(message.call_id):
                raise UsageError(
                    f"message {index} is a result for {message.call_id!r}, and no call with that id waits for one: "
                    "remove it, or put the assistant's call before it"
                )
            repaired[places[message.call_id].pop(0)] = message
        elif message.is_incomplete:
            if message.text.strip():
                repaired.append(message.as_incomplete() if message.tool_calls else message)
        else:
            repaired.append(message)
            places.update({call.id: [] for call in message.tool_calls})  # a provider may use an id again
            for call in message.tool_calls:
                places[call.id].append(len(repaired))
                repaired.append(Message.tool(call.id, missing, is_error=True, name=call.name))
    return repaired


def estimate_tokens(message: Message) -> int:
    """A rough count: a token for every three bytes of text or arguments, and 1,500 for an image or a file."""
    text = [message.text, message.reasoning]
    text += [part.name + part.arguments for part in message.parts if isinstance(part, ToolCall)]
    size = len("".join(text).encode(errors="replace"))
    return 4 + size // 3 + 1500 * sum(isinstance(part, Media) for part in message.parts)


def trim(messages: Sequence[Message], budget: int, count: Callable[[Message], int] = estimate_tokens) -> list[Message]:
    """The leading system messages, and as many of the newest others as fit in `budget` together with those.

    What is kept starts with a user's message, and no call is parted from its result. The last user's message and the
    last reply to it always stay, even over the budget. Only what is kept is counted, so a long history costs nothing.
    """
    head = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    asked = next((i for i in reversed(range(head, len(messages))) if messages[i].role == "user"), None)
    left = budget - sum(map(count, messages[:head])) - (0 if asked is None else count(messages[asked]))
    start = len(messages)
    for index in reversed(range(head, len(messages))):
        role = messages[index].role
        left -= 0 if index == asked else count(messages[index])
        is_earlier = asked is not None and index <= asked
        if left < 0 and (start < len(messages) or is_earlier):
            break
        if role == "user" if is_earlier else role != "tool":
            start = index
    question = [messages[asked]] if asked is not None and asked < start else []
    return [*messages[:head], *question, *messages[start:]]
