"""Both adapters against llama.cpp's server and SmolLM2."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

import pytest

from plait.messages import Message
from plait.models import AnthropicChat, ContextTooLongError, CutOffError, OpenAIChat, ToolSpec
from plait.streams import concat

pytestmark = pytest.mark.timeout(600)  # the first use of a model downloads it

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}


def local(protocol, url):
    cls = {"openai": OpenAIChat, "anthropic": AnthropicChat}[protocol]
    return cls("local", base_url=url, temperature=0, max_tokens=60)


async def test_it_streams_a_tool_call_and_then_text_from_the_result(protocol, tool_model_url):
    model = local(protocol, tool_model_url).with_options(tools=[ToolSpec("add", "Add two numbers.", NUMBERS)])
    question = Message.user("What is 17 plus 25?")
    reply = concat([chunk async for chunk in model.stream([question])])
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments), reply.finish_reason) == ("add", {"a": 17, "b": 25}, "tool_calls")

    chunks = [chunk async for chunk in model.stream([question, reply, Message.tool(call.id, "42")])]
    answer = concat(chunks)
    assert len(chunks) > 3 and "42" in answer.text and answer.finish_reason == "stop"
    assert answer.usage.input_tokens > answer.usage.cached_tokens > 0


async def test_its_limits_are_typed_errors(protocol, model_url, ask):
    model = local(protocol, model_url)
    with pytest.raises(CutOffError) as caught:
        await ask(model, "Tell me a long story.", options={"model": {"max_tokens": 4}})
    assert caught.value.partial.text and caught.value.partial.usage.output_tokens == 4
    with pytest.raises(ContextTooLongError):
        await ask(model, "word " * 5000)


async def test_it_fills_a_dataclass(model_url):
    @dataclass
    class Verdict:
        mood: Literal["happy", "sad"]

    verdict = await local("openai", model_url).structured(Verdict).invoke("I am so happy! Give my mood as JSON.")
    assert verdict == Verdict("happy")


def test_the_server_ends_when_its_parent_is_killed(model_url, pytestconfig):
    command = [sys.executable, "-m", "local_model", "135M"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath) as parent:
        try:
            address = ("127.0.0.1", urlsplit(parent.stdout.readline()).port)
            socket.create_connection(address).close()
        finally:
            parent.kill()
    with pytest.raises(ConnectionError):
        while True:  # a server that stayed would time the test out
            socket.create_connection(address).close()
            time.sleep(0.01)
