import pytest

from plait import END, START, Graph
from plait.errors import CompileError, UsageError
from plait.messages import Message
from plait.prompts import History, Prompt, PromptError
from plait.testing import ScriptedModel


async def test_templates_and_history_become_messages():
    example = Message.assistant("{not a variable}")
    prompt = Prompt(
        ("system", "Answer in {language}."), example, History(), "{question}", defaults={"language": "Norse"}
    )
    earlier = [Message.user("a"), Message.assistant("b")]
    messages = await prompt.invoke({"question": "Why?", "history": earlier})
    assert messages == [Message.system("Answer in Norse."), example, *earlier, Message.user("Why?")]
    assert prompt.variables == ("language", "history", "question")


def test_an_optional_history_may_be_left_out():
    assert Prompt(History(optional=True), "hi").format() == [Message.user("hi")]


def test_braces_are_those_of_str_format():
    prompt = Prompt('{{"total": {order[total]:.2f}}} {last.text!r} {self}')
    assert prompt.format(order={"total": 2}, last=Message.user("hi"), self=1)[0].text == """{"total": 2.00} 'hi' 1"""


def test_jinja_loops_and_finds_only_the_free_variables():
    prompt = Prompt("{% for n in range(2) %}\n{{ n }} {{ docs[n] }}\n{% endfor %}", syntax="jinja")
    assert (prompt.variables, prompt.format(docs=["<a>", "b"])[0].text) == (("docs",), "0 <a>\n1 b\n")


@pytest.mark.parametrize(("syntax", "template"), [("braces", "{a} {b}"), ("jinja", "{{ a }} {{ b }}")])
def test_a_value_is_never_read_as_a_template(syntax, template):
    value = "{b} {{ b }} {% if %} {"
    assert Prompt(template, syntax=syntax).format(a=value, b="x")[0].text == f"{value} x"


@pytest.mark.parametrize("template", ["{{ a.__class__ }}", "{{ a.append(1) }}", "{% include 'x' %}", "{{ a.typo }}"])
def test_jinja_reaches_no_internals_or_files_and_changes_no_value(template):
    values = []
    with pytest.raises(PromptError, match="cannot be filled"):
        Prompt(template, syntax="jinja").format(a=values)
    assert values == []


@pytest.mark.parametrize("template", ['Reply as {"a": 1}', "{}", "{0}", "{open", "{a.__class__}", "{a:{width}}"])
def test_a_malformed_template_fails_when_it_is_made(template):
    with pytest.raises(PromptError, match=r"\{\{ or \}\}"):
        Prompt(template)


def test_malformed_jinja_names_its_line():
    with pytest.raises(PromptError, match="line 2"):
        Prompt("one\n{% if %}", syntax="jinja")


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Prompt(("sytem", "hi")), "did you mean 'system'"),
        (lambda: Prompt("hi", syntax="jinja2"), "did you mean 'jinja'"),
        (lambda: Prompt("{question}", defaults={"questoin": ""}), "did you mean 'question'"),
        (lambda: Prompt(["system", "Be brief.", "{question}"]), "takes text"),
        (lambda: Prompt([("system", "Be brief."), ("user", "{question}")]), "takes text"),
        (Prompt, "at least one"),
    ],
)
def test_a_wrong_declaration_says_what_to_write(make, says):
    with pytest.raises(UsageError, match=says):
        make()


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ({"history": [], "questoin": "?"}, "no value for 'question'; it was given 'history', 'questoin'"),
        ({"history": "hi", "question": "?"}, "list of Messages"),
    ],
)
def test_wrong_values_are_named(value, says):
    with pytest.raises(PromptError, match=says):
        Prompt(History(), "{question}").format(**value)


def chat_graph(field):
    graph = Graph[str, Message]()
    graph.add_node("prompt", Prompt(History(optional=True), "Q: {question}"))
    graph.add_node("model", ScriptedModel(lambda messages: messages[-1].text))
    graph.add_edge(START, "prompt", into=field)
    graph.add_edge("prompt", "model")
    graph.add_edge("model", END)
    return graph.compile()


async def test_a_prompts_variables_are_its_input_fields():
    assert (await chat_graph("question").invoke("Why?")).text == "Q: Why?"
    with pytest.raises(CompileError, match="did you mean 'question'"):
        chat_graph("questoin")
