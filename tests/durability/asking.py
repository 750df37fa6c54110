"""What the tests of pausing share."""

import pytest

from plait import Chain, Paused


async def paused(call):
    """The interrupts that a call pauses with."""
    with pytest.raises(Paused) as caught:
        await call
    return caught.value.interrupts


def line(*nodes, store=None, state=None, **options):
    """The nodes one after another, each under its function's name."""
    chain = Chain(state=state)
    for node in nodes:
        chain = chain.then(node)
    return chain.compile(store=store, **options)
