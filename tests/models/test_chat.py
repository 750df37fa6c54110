from dataclasses import dataclass

import pydantic
import pytest

from plait.errors import MappingError, UsageError
from plait.messages import Message
from plait.models import ChatModel, InvalidOutputError, ToolSpec
from plait.testing import ScriptedModel


class Echo(ChatModel):
    async def generate(self, messages, options):
        return Message.assistant(messages[-1].text)


class Speller(ChatModel):
    async def generate_stream(self, messages, options):
        for letter in messages[-1].text:
            yield Message.assistant(letter, id=letter)


@dataclass
class City:
    name: str
    people: int


class Town(pydantic.BaseModel):
    name: str
    people: int


@pytest.mark.parametrize("model", [Echo(), Speller()])
async def test_a_model_with_either_method_has_both_forms(model, ask):
    reply = await ask(model, "hello")
    assert reply.text == "hello" and reply.id


async def test_a_model_with_neither_method_says_so(ask):
    with pytest.raises(UsageError, match="must define generate"):
        await ask(ChatModel())


async def test_what_is_not_messages_is_refused(ask):
    with pytest.raises(MappingError, match="got dict"):
        await ask(Echo(), {"question": "hi"})


async def test_a_calls_options_override_the_copys_and_leave_the_original_alone(ask):
    model = ScriptedModel(lambda _: "ok").with_options(temperature=1, max_tokens=5)
    await ask(model)
    await ask(model.with_options(top_p=0.5, max_tokens=None), options={"model": {"temperature": 0}})
    await ask(model)
    original = {"temperature": 1, "max_tokens": 5}
    assert [call.options for call in model.calls] == [original, {"temperature": 0, "top_p": 0.5}, original]


async def test_a_misspelt_option_names_the_near_one(ask):
    with pytest.raises(UsageError, match="did you mean 'temperature'"):
        Echo().with_options(temprature=0)
    with pytest.raises(UsageError, match="did you mean 'max_tokens'"):
        await ask(Echo(), options={"model": {"max_token": 5}})


def test_tools_that_a_provider_would_refuse_fail_when_declared():
    with pytest.raises(UsageError, match="tool name"):
        ToolSpec("look up")
    with pytest.raises(UsageError, match="two tools"):
        Echo().with_options(tools=[ToolSpec("a"), ToolSpec("a")])
    with pytest.raises(UsageError, match="not a tool"):
        Echo().with_options(tools=[print])


@pytest.mark.parametrize("cls", [City, Town])
@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```\n"])
async def test_a_reply_is_read_into_its_class(cls, form):
    model = ScriptedModel([form.format('{"name": "Oslo", "people": 7}')])
    city = await model.structured(cls).invoke("hi", options={"model": {"temperature": 0}})
    assert city == cls(name="Oslo", people=7)
    options = model.calls[0].options
    assert (options["temperature"], options["output_schema"]["required"]) == (0, ["name", "people"])


@pytest.mark.parametrize(("text", "says"), [('{"name": "Oslo"}', "people: Field required"), ("Oslo", "Invalid JSON")])
async def test_a_reply_that_does_not_fit_says_where(text, says):
    with pytest.raises(InvalidOutputError, match=says) as caught:
        await ScriptedModel([text]).structured(City).invoke("hi")
    assert caught.value.partial.text == text


@pytest.mark.parametrize("cls", [list[City], Echo])
def test_a_type_that_cannot_be_an_output_is_refused_at_once(cls):
    with pytest.raises(UsageError, match="model's output"):
        Echo().structured(cls)
