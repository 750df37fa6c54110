import pytest

from plait.streams import concat


@pytest.fixture(params=["openai", "anthropic"])
def protocol(request):
    return request.param


@pytest.fixture(params=["invoke", "stream"])
def ask(request):
    """A model's whole reply, by each call form."""

    async def call(model, messages="hi", **settings):
        if request.param == "invoke":
            return await model.invoke(messages, **settings)
        return concat([chunk async for chunk in model.stream(messages, **settings)])

    return call
