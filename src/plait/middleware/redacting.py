"""`redact`: keep text that matches a pattern from leaving a node, or from reaching it."""

import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from plait.callbacks import mark_private
from plait.errors import UsageError
from plait.runtime import Context
from plait.runtime.attempts import Diverted, streams
from plait.runtime.endpoints import Endpoint, Middleware, Reply
from plait.streams import Stream


def redact(
    *patterns: str | re.Pattern[str], replacement: str = "[redacted]", input: bool = False, output: bool = True
) -> Middleware:
    """Replace every match of these regular expressions in the node's `output`, and if asked in its `input`.

    It reads strings, the text, reasoning and tool calls of messages, and whatever holds them: containers, records,
    and the public attributes of other objects. A stream gives what its joined value would, wherever it is cut: text is
    held back for just as long as it may be part of a match. What runs inside the node is shown to callbacks and
    `events()` redacted, and without its chunks. Its errors count as private.
    """
    from plait.middleware.scanning import Rule
    from plait.middleware.scrubbing import Scrubber, Sieve

    if not patterns or not (input or output) or not isinstance(replacement, str):
        raise UsageError("redact needs a pattern, a string as its replacement, and input=True or output=True")
    scrub = Scrubber([Rule(pattern, replacement) for pattern in patterns])

    async def sifted(source: AsyncIterable[Any]) -> AsyncGenerator[Any]:
        sieve, is_silent = Sieve(scrub), True
        async for chunk in source:
            for safe in sieve.feed(chunk):
                is_silent = False
                yield safe
        for safe in sieve.flush():
            if safe != "" or is_silent:
                yield safe

    async def whole(reply: Reply) -> Any:
        with _private_errors():
            return scrub(await reply)

    async def chunks(reply: Reply) -> AsyncIterator[Any]:
        with _private_errors():
            async with aclosing(sifted(reply)) as safe:
                async for chunk in safe:
                    yield chunk

    def cleaned(value: Any) -> Any:
        if type(value) is dict and any(isinstance(field, Stream) for field in value.values()):
            return {name: cleaned(field) for name, field in value.items()}
        return Stream(sifted(value), value) if isinstance(value, AsyncIterable) else scrub(value)

    def middleware(next: Endpoint) -> Any:
        def endpoint(value: Any, ctx: Context[Any, Any]) -> Any:
            reply = next(cleaned(value) if input else value, Diverted(ctx, veil=scrub) if output else ctx)
            return reply if not output else chunks(reply) if streams(ctx) else whole(reply)

        return endpoint

    middleware.transparent = not output  # type: ignore[attr-defined]
    return middleware


@contextmanager
def _private_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        mark_private(error)
        raise
