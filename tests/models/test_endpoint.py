"""What holds for both protocols: replies, failures, keys and connections."""

import asyncio
import gc
import shutil
import socket
import ssl
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from plait.errors import MissingExtraError, PlaitError, UsageError
from plait.messages import Media, Message, ToolCall, Usage
from plait.models import (
    AnthropicChat,
    AuthenticationError,
    ContextTooLongError,
    CutOffError,
    EmptyReplyError,
    FilteredError,
    ModelError,
    OpenAIChat,
    RateLimitError,
    ToolSpec,
    UnavailableError,
)
from plait.streams import concat
from tests.support.provider import Cut, Events, Held, Provider, Response, delta, event_bytes

KEY = "sk-test-0123456789abcdef"
CALLS = [ToolCall("c1", "add", '{"a": 1, "b": "é"}'), ToolCall("c2", "now", "{}")]
MODELS = {"openai": OpenAIChat, "anthropic": AnthropicChat}


def refusal(status, message="no", headers=None, **fields):
    return Response(status, {"error": {"message": message, **fields}}, headers or {})


@pytest.mark.parametrize("text", ["Let me see.", "\n", ""])
async def test_a_reply_is_the_same_plain_and_streamed(provider, protocol, ask, text):
    reply = Message.assistant(text, CALLS, usage=Usage(100, 20, 60, 10, 5), finish_reason="tool_calls")
    provider.script(reply)
    assert await ask(provider.model(protocol)) == reply


async def test_the_chunks_of_each_reply_share_an_id_of_their_own(provider, protocol):
    provider.script("one two", "one two")
    model = provider.model(protocol)
    first, second = [{chunk.id async for chunk in model.stream("hi")} for _ in range(2)]
    assert len(first) == len(second) == 1 and first != second and None not in first


async def test_a_chunk_arrives_before_the_provider_sends_the_rest(provider, protocol):
    held = Held(Message.assistant("One moment", CALLS), after=3)
    provider.script(held)
    chunks = []
    async for chunk in provider.model(protocol).stream("hi"):
        chunks.append(chunk)
        held.release.set()
    assert concat(chunks).tool_calls == tuple(CALLS)


@pytest.mark.parametrize(
    ("reason", "error"), [("length", CutOffError), ("filtered", FilteredError), ("novel", CutOffError)]
)
@pytest.mark.parametrize("text", ["So far", ""])
async def test_a_reply_that_is_cut_off_is_an_error_with_its_text_and_no_calls(
    provider, protocol, ask, reason, error, text
):
    provider.script(Message.assistant(text, CALLS if text else (), finish_reason=reason))
    with pytest.raises(error) as caught:
        await ask(provider.model(protocol, allow_cut_off=True))
    partial = caught.value.partial
    assert (partial.text, partial.tool_calls, partial.is_incomplete) == (text, (), True)
    assert caught.value.retryable == (reason == "novel")


async def test_cut_off_text_can_be_allowed_and_is_marked(provider, protocol, ask):
    provider.script(Message.assistant("So far", finish_reason="length"))
    reply = await ask(provider.model(protocol), options={"model": {"allow_cut_off": True}})
    assert (reply.text, reply.is_incomplete) == ("So far", True)


@pytest.mark.parametrize("reply", ["", " \n", Response(200, {"choices": [], "content": []})])
async def test_an_empty_reply_is_an_error(provider, protocol, ask, reply):
    provider.script(reply)
    with pytest.raises(EmptyReplyError):
        await ask(provider.model(protocol))


async def test_a_stream_dropped_in_a_calls_arguments_can_be_retried(provider, protocol):
    provider.script(Cut(Message.assistant("Well", CALLS), after={"openai": 4, "anthropic": 7}[protocol]))
    chunks = []
    with pytest.raises(UnavailableError, match="broke") as caught:
        async for chunk in provider.model(protocol).stream("hi"):
            chunks.append(chunk)
    assert concat(chunks).tool_calls[0].arguments == '{"a":'
    assert (caught.value.retryable, caught.value.partial) == (True, Message.assistant("Well", finish_reason="error"))


async def test_a_stream_that_just_stops_is_not_a_whole_reply(provider, protocol):
    start = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "So far"}}
    provider.script(Events(start if protocol == "anthropic" else delta(content="So far")))
    with pytest.raises(UnavailableError, match="before the end"):
        [chunk async for chunk in provider.model(protocol).stream("hi")]


@pytest.mark.parametrize(
    ("response", "error", "retryable"),
    [
        (refusal(401), AuthenticationError, False),
        (refusal(403), AuthenticationError, False),
        (refusal(429, "over 30000 input token count per minute"), RateLimitError, True),
        (refusal(429, code="insufficient_quota"), RateLimitError, False),
        (refusal(400, code="context_length_exceeded"), ContextTooLongError, False),
        (refusal(400, "prompt is too long: 210000 tokens > 200000 maximum"), ContextTooLongError, False),
        (Response(413, b"<html>Too large</html>"), ContextTooLongError, False),
        (refusal(400, code="content_filter"), FilteredError, False),
        (refusal(400), ModelError, False),
        (refusal(404), ModelError, False),
        (Response(307, headers={"location": "/elsewhere"}), ModelError, False),
        (refusal(529), UnavailableError, True),
        (refusal(500, headers={"x-should-retry": "false"}), UnavailableError, False),
        (Response(502, b"<html>\x1b[2JBad gateway</html>"), UnavailableError, True),
        (Response(200, b"<html>Welcome</html>"), ModelError, False),
        (refusal(200, code=429), RateLimitError, True),
        (Events({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}), UnavailableError, True),
        (Events(b"data: \xff{\n\n"), ModelError, False),
        (Cut("never"), UnavailableError, True),
    ],
)
async def test_a_failure_has_its_type_and_costs_one_request(provider, protocol, ask, response, error, retryable):
    provider.script(response)
    with pytest.raises(ModelError) as caught:
        await ask(provider.model(protocol))
    assert (type(caught.value), caught.value.retryable, len(provider.requests)) == (error, retryable, 1)
    assert provider.url.removesuffix("/v1") in str(caught.value) and str(caught.value).isprintable()


async def test_the_providers_delay_is_read_in_each_form(provider):
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    delays = []
    for header in [{"retry-after-ms": "250"}, *({"retry-after": each} for each in ["7", in_an_hour, "soon", "inf"])]:
        provider.script(refusal(429, headers=header))
        with pytest.raises(RateLimitError) as caught:
            await provider.model().invoke("hi")
        delays.append(caught.value.retry_after)
    assert delays == [0.25, 7, pytest.approx(3600, abs=120), None, None]


async def test_an_endpoint_that_is_down_is_named_without_its_secrets(protocol, ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        model = MODELS[protocol]("m", base_url=f"http://me:hunter2@{address}", api_key=KEY)
        with pytest.raises(UnavailableError, match=f"cannot connect to http://{address}") as caught:
            await ask(model)
    shown = repr(model) + "".join(traceback.format_exception(caught.value))
    assert KEY not in shown and "hunter2" not in shown


async def test_a_silent_endpoint_times_out(provider, protocol, ask):
    provider.script(Held("never"))
    with pytest.raises(UnavailableError, match="timeout"):
        await ask(provider.model(protocol, timeout=0.1))


@pytest.mark.parametrize("status", [401, 200])
async def test_a_key_that_the_endpoint_repeats_is_not_shown(provider, protocol, ask, status):
    provider.script(refusal(status, f"Bad key {KEY} (sk-te****cdef) of team-secret", type="authentication_error"))
    with pytest.raises(AuthenticationError, match="refused the key") as caught:
        await ask(provider.model(protocol, api_key=KEY, headers={"x-team": "team-secret"}))
    assert str(caught.value).endswith("Bad key *** *** of ***")
    assert caught.value.__cause__ is None and caught.value.__context__ is None


@pytest.mark.parametrize("key", [None, f"{KEY}\n"])
async def test_a_base_url_gets_nothing_from_the_environment(provider, protocol, monkeypatch, key):
    for name in ["API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"]:
        monkeypatch.setenv(f"{protocol.upper()}_{name}", "ambient")
    custom = "X-Team: ambient\nAuthorization: Bearer ambient\nUser-Agent: ambient"
    monkeypatch.setenv(f"{protocol.upper()}_CUSTOM_HEADERS", custom)
    provider.script("hello")
    await provider.model(protocol, api_key=key, headers={"X-Mine": "mine"}).invoke("hi")
    headers = provider.requests[0].headers
    assert "ambient" not in str(headers)
    assert (headers.get("authorization"), headers["x-mine"]) == (key and f"Bearer {KEY}", "mine")


async def test_without_a_base_url_the_environment_gives_the_key(provider, protocol, monkeypatch):
    with pytest.raises(AuthenticationError, match=f"{protocol.upper()}_API_KEY"):
        MODELS[protocol]("m")
    monkeypatch.setenv(f"{protocol.upper()}_BASE_URL", provider.url)
    monkeypatch.setenv(f"{protocol.upper()}_API_KEY", KEY)
    provider.script(refusal(401, f"Bad key {KEY}"))
    with pytest.raises(AuthenticationError, match=r"Bad key \*\*\*$"):
        await MODELS[protocol]("m").invoke("hi")
    assert KEY in str(provider.requests[0].headers)


async def test_the_environments_proxy_is_used_unless_the_host_is_exempt(provider, monkeypatch):
    provider.script("direct")
    with Provider() as proxy:
        proxy.script("proxied")
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for exempt, expected in ("", "proxied"), ("127.0.0.1", "direct"):
            monkeypatch.setenv("no_proxy", exempt)
            assert (await provider.model().invoke("hi")).text == expected


async def test_a_certificate_is_checked(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl: apt-get install openssl")
    request = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server = Provider()
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.script("hello")
    with server:
        model = server.model(base_url=server.url.replace("http", "https"))
        with pytest.raises(UnavailableError, match="certificate"):
            await model.invoke("hi")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert (await asyncio.to_thread(lambda: asyncio.run(model.invoke("hi")))).text == "hello"
        assert server.all_closed()


@pytest.mark.parametrize(
    "call", ["model.sync.invoke('hi')", "asyncio.new_event_loop().run_until_complete(model.invoke('hi'))"]
)
@pytest.mark.usefixtures("exact_stderr")
def test_a_script_ends_quietly(provider, call):
    provider.script("hello")
    code = f"import asyncio, plait.models\nmodel = plait.models.OpenAIChat('m', base_url={provider.url!r})\n"
    code += f"print({call}.text)"
    assert subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT, text=True) == "hello\n"


async def test_one_endpoints_cookie_is_not_sent_with_another_key(provider):
    provider.script(refusal(400, headers={"set-cookie": "session=first"}), "hello")
    with pytest.raises(ModelError):
        await provider.model(api_key="first").invoke("hi")
    await provider.model(api_key="second").invoke("hi")
    assert "cookie" not in provider.requests[1].headers


@pytest.mark.parametrize(
    "settings",
    [{"base_url": ""}, {"base_url": "localhost:8080"}, {"base_url": "http://h:port"}, {"api_key": f"{KEY}…"}],
)
def test_a_malformed_address_or_key_is_refused_unseen(provider, protocol, settings):
    with pytest.raises(UsageError, match=next(iter(settings))) as caught:
        provider.model(protocol, **settings)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("messages", "options", "says"),
    [
        ([], {}, "at least one"),
        ("hi", {"tool_choice": "required"}, "no tools"),
        ("hi", {"tools": [ToolSpec("search")], "tool_choice": "serch"}, "did you mean 'search'"),
        ("hi", {"extra_body": {"when": object()}}, "must be JSON"),
        ([Message.user(Media("video/mp4", b"..."))], {}, "video/mp4"),
    ],
)
async def test_a_request_that_cannot_work_is_not_sent(provider, protocol, messages, options, says):
    with pytest.raises(UsageError, match=says):
        await provider.model(protocol, **options).invoke(messages)
    assert not provider.requests


async def test_a_dict_among_the_messages_is_refused(provider, protocol):
    messages = [Message.user("hi")] * 100
    messages[57] = {"role": "user", "content": "hi"}
    with pytest.raises(PlaitError, match="dict"):
        await provider.model(protocol).invoke(messages)


async def test_what_a_tool_returned_never_makes_the_history_unsendable(provider, protocol):
    provider.script("ok")
    result = Message.tool("c1", ["caf\udce9.txt", Media("video/mp4", b"...")])
    await provider.model(protocol).invoke([Message.assistant("", [ToolCall("c1", "ls", '{"a": ')]), result])
    sent = str(provider.requests[0].body["messages"])
    assert "caf?.txt" in sent and "video/mp4" in sent and '{"a": ' not in sent


async def test_events_are_read_however_they_are_cut_and_framed(provider):
    stream = (
        b': keep-alive\r\n\r\ndata:{"choices":\r\ndata: [{"delta":{"content":"\xc3\xa9\xe2\x80\xa8"}}]}\r\n\r\n'
        + event_bytes(delta("stop", content="!")).removesuffix(b"\n")
    )
    provider.script(Events(*(stream[at : at + 1] for at in range(len(stream)))))
    assert concat([chunk async for chunk in provider.model().stream("hi")]).text == "é\u2028!"


async def test_a_large_request_and_a_large_event_pass(provider, protocol, ask):
    provider.script("a" * 3_000_000)
    reply = await ask(provider.model(protocol), [Message.user(Media("image/png", bytes(3_000_000)))])
    assert len(reply.text) == 3_000_000 and int(provider.requests[0].headers["content-length"]) > 4_000_000


async def test_an_event_that_never_ends_is_refused(provider):
    provider.script(Held(Events(b"data: ", *[b"a" * 2**20] * 65), after=66))
    with pytest.raises(ModelError, match="64 MiB"):
        [chunk async for chunk in provider.model().stream("hi")]


async def test_a_server_that_stays_open_after_its_reply_does_not_hold_the_call(provider):
    provider.script(Held(Events(delta("stop", content="hello"), "[DONE]"), after=2))
    assert concat([chunk async for chunk in provider.model().stream("hi")]).text == "hello"


def test_one_model_serves_two_sync_calls_and_then_an_async_one(provider, protocol):
    provider.script("one", "two", "three")
    model = provider.model(protocol)
    replies = [model.sync.invoke("a"), model.sync.invoke("b"), asyncio.run(model.invoke("c"))]
    assert ([reply.text for reply in replies], len(provider.requests)) == (["one", "two", "three"], 3)


def test_a_loop_reuses_one_connection_and_closes_it_when_it_ends(provider, protocol):
    model = provider.model(protocol)

    async def main():
        provider.script("one", "two", "three")
        [chunk async for chunk in model.stream("a")]
        await model.with_options(temperature=0).invoke("b")
        await provider.model(protocol).invoke("c")

    for loops in (1, 2):
        asyncio.run(main())
        assert provider.all_closed() and provider.connections == loops
    gc.collect()  # an unclosed socket would warn


async def test_a_kept_connection_that_turns_out_closed_is_replaced_but_a_new_one_is_not(provider, protocol):
    provider.script("one", Cut("unread"), "two", Cut("unread"), Cut("lost"), "never asked for")
    model = provider.model(protocol)
    assert [(await model.invoke("Hi")).text for _ in range(2)] == ["one", "two"]
    with pytest.raises(UnavailableError, match="broke"):
        await model.invoke("Hi")
    assert (len(provider.requests), provider.connections) == (5, 3)


async def test_closing_a_stream_early_closes_its_connection_and_leaves_no_task(provider, protocol):
    provider.script(Held("one two three", after=3))
    async with provider.model(protocol).stream("hi") as stream:
        await anext(stream)
    assert await asyncio.to_thread(provider.all_closed)
    gc.collect()
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_cancelled_call_closes_its_connection(provider, protocol, ask):
    provider.script(held := Held("one two three", after=3))
    call = asyncio.create_task(ask(provider.model(protocol)))
    await asyncio.to_thread(held.reached.wait)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert await asyncio.to_thread(provider.all_closed)


def test_a_missing_sdk_names_its_extra(protocol, monkeypatch):
    monkeypatch.setitem(sys.modules, protocol, None)
    with pytest.raises(MissingExtraError, match=rf"\[{protocol}\]"):
        MODELS[protocol]("m")


def test_importing_the_models_loads_no_sdk():
    code = "import sys, plait.models, plait.prompts, plait.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"openai", "anthropic", "httpx2", "aiohttp", "pydantic", "jinja2"}.isdisjoint(loaded)
