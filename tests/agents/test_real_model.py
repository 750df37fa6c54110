"""An agent on llama.cpp's server and SmolLM2."""

import pytest

from plait.agents import Agent
from plait.events import Chunk
from plait.models import AnthropicChat
from tests.agents.kit import add, told


@pytest.mark.timeout(900)  # the first use of a model downloads it
async def test_it_calls_a_tool_and_streams_its_answer(tool_model_url):
    model = AnthropicChat("local", base_url=tool_model_url, temperature=0, max_tokens=60)
    *events, result = [event async for event in Agent(model, [add]).detailed.events("What is 17 plus 25?")]
    outcome = result.output
    assert told(outcome.messages)[1:3] == ["assistant: add()", "tool: 42"] and "42" in outcome.output.text
    words = [event.chunk.text for event in events if isinstance(event, Chunk) and event.kind == "model"]
    assert len(words) > 3 and "".join(words) == outcome.output.text
    assert outcome.usage == outcome.messages[1].usage + outcome.output.usage
