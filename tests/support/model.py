"""Real local models, each started once a session. Their URLs serve both `OpenAIChat` and `AnthropicChat`."""

from importlib.util import find_spec

import pytest

from local_model import serve


def _served(size):
    if not all(map(find_spec, ["xllamacpp", "gguf", "huggingface_hub"])):
        pytest.skip("needs the local model: pip install xllamacpp gguf huggingface_hub")
    with serve(size) as base_url:
        yield base_url


@pytest.fixture(scope="session")
def model_url():
    """SmolLM2-135M: quick, and does not call tools."""
    yield from _served("135M")


@pytest.fixture(scope="session")
def tool_model_url():
    """SmolLM2-1.7B: calls tools, at a few tokens a second. Its first use takes minutes, so allow a long timeout."""
    yield from _served("1.7B")
