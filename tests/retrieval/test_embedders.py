import asyncio
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from plait.models import AuthenticationError, ModelError
from plait.retrieval import Document, FastEmbedder, OpenAIEmbedder, QdrantIndex, RetrievalError


@pytest.mark.usefixtures("local_embedder")
async def test_the_local_model_finds_a_passage_by_meaning_alone():
    embedder = FastEmbedder(threads=1)
    async with QdrantIndex(embedder) as index:
        await index.add([Document("Parcels arrive in two days.", "post"), Document("Refunds take a week.", "refunds")])
        assert (await index.invoke("when will I get my money back\0\ud800"))[0].source == "refunds"
    vectors = await embedder.invoke(["", "long " * 5000])
    assert [(len(each), round(math.hypot(*each), 3)) for each in vectors] == [(384, 1), (384, 1)]
    assert await embedder.invoke([]) == []


@pytest.mark.usefixtures("local_embedder")
async def test_a_misspelt_local_model_gets_a_suggestion():
    with pytest.raises(RetrievalError, match=r"did you mean 'BAAI/bge-small-en-v1\.5'"):
        await FastEmbedder("BAAI/bge-smal-en-v1.5").invoke(["text"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers, request))
        rows = [{"index": at, "embedding": [len(text), 0.5]} for at, text in enumerate(request["input"])]
        status, reply = self.server.reply or (200, {"data": rows[::-1]})
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply, server.url = [], None, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def test_texts_go_in_batches_and_vectors_come_back_in_their_order(server):
    embedder = OpenAIEmbedder("small", base_url=server.url, batch_size=2, dimensions=2)
    assert await embedder.invoke(["aa", "", "bbb"]) == [[2, 0.5], [1, 0.5], [3, 0.5]]
    assert await asyncio.to_thread(embedder.sync.invoke, ["\ud800"]) == [[1, 0.5]]
    assert await embedder.invoke([]) == []
    assert [(path, body["input"], body["dimensions"]) for path, _, body in server.requests] == [
        ("/v1/embeddings", ["aa", " "], 2),
        ("/v1/embeddings", ["bbb"], 2),
        ("/v1/embeddings", ["?"], 2),
    ]


async def test_a_base_url_gets_only_the_key_that_was_passed_with_it(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-from-the-environment")
    await OpenAIEmbedder("small", base_url=server.url).invoke(["a"])
    await OpenAIEmbedder("small", base_url=server.url, api_key="passed").invoke(["a"])
    assert [headers["authorization"] for _, headers, _ in server.requests] == [None, "Bearer passed"]


async def test_a_refused_key_is_not_shown(server):
    server.reply = 401, {"error": {"message": "Incorrect key: key-123456"}}
    with pytest.raises(AuthenticationError, match="refused the key") as caught:
        await OpenAIEmbedder("small", base_url=server.url, api_key="key-123456").invoke(["a"])
    assert "123456" not in str(caught.value)


@pytest.mark.parametrize(
    "reply",
    [
        {"data": [{"index": 0, "embedding": [1]}]},
        {"data": [{"index": 0, "embedding": [1]}] * 2},
        {"data": [{"index": 0, "embedding": [1]}, {"index": 1, "embedding": []}]},
        {"error": {"message": "overloaded"}},
        "a web page",
    ],
)
async def test_a_reply_without_a_vector_for_each_text_is_an_error(server, reply):
    server.reply = 200, reply
    with pytest.raises(ModelError, match=server.url):
        await OpenAIEmbedder("small", base_url=server.url).invoke(["a", "b"])
