import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from qdrant_client import QdrantClient, models

from plait import Context
from plait.errors import UsageError
from plait.retrieval import Document, Embedder, QdrantIndex, RetrievalError

APPLE, BANANA = Document("apple", "a"), Document("banana", "b", {"page": 2})


class Letters(Embedder):
    async def run(self, texts: list[str], ctx: Context) -> list[list[float]]:
        return [[text.count(letter) for letter in "abp"] for text in texts]


class Other(Letters):
    pass


async def test_another_embedders_vectors_are_never_mixed_in(tmp_path):
    async with QdrantIndex(Letters(), tmp_path) as index:
        await index.add([APPLE])
    async with QdrantIndex(Other(), tmp_path) as index:
        for call in (index.entries, lambda: index.invoke("apple"), lambda: index.add([BANANA])):
            with pytest.raises(RetrievalError, match="holds vectors of Letters, not of Other"):
                await call()


async def test_an_embedder_that_drops_a_text_is_named():
    class Short(Letters):
        async def run(self, texts: list[str], ctx: Context) -> list[list[float]]:
            return [[1.0]]

    async with QdrantIndex(Short()) as index:
        with pytest.raises(RetrievalError, match="Short gave 1 vectors for 2 texts"):
            await index.add([APPLE, BANANA])


def test_a_path_and_a_url_together_are_refused(tmp_path):
    with pytest.raises(UsageError, match="either a path or the url"):
        QdrantIndex(Letters(), tmp_path, url="http://127.0.0.1")


class Handler(BaseHTTPRequestHandler):
    """Qdrant's REST routes in front of the embedded engine, since its server is not a package that can be installed."""

    def handle_any(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        _, _, name, *route = self.path.partition("?")[0].split("/")
        engine = self.server.engine
        match self.command, *route:
            case "GET", "exists":
                result = {"exists": engine.collection_exists(name)}
            case ("GET",):
                result = engine.get_collection(name)
            case ("PUT",):
                result = engine.create_collection(name, models.CreateCollection(**body).vectors)
            case "PUT", "points":
                result = engine.upsert(name, models.PointsList(**body).points)
            case "POST", "points", "delete":
                result = engine.delete(name, body["points"])
            case "POST", "points", "query":
                result = engine.query_points(name, body["query"]["nearest"], using=body["using"], limit=body["limit"])
            case "POST", "points", "scroll":  # One point a page: a server may give fewer than were asked for.
                points, offset = engine.scroll(name, limit=1, offset=body.get("offset"))
                result = {"points": points, "next_page_offset": offset}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"result": result}, default=lambda model: model.model_dump(mode="json")).encode())

    do_GET = do_PUT = do_POST = handle_any

    def log_message(self, *args):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.engine = QdrantClient(":memory:")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_two_indexes_share_a_server(url):
    async with QdrantIndex(Letters(), url=url) as writer, QdrantIndex(Letters(), url=url) as reader:
        assert await reader.invoke("pp") == []
        await writer.add([APPLE, BANANA])
        assert await reader.entries() == {APPLE.id: "a", BANANA.id: "b"}
        assert [each.text for each in await reader.invoke("pp")] == ["apple", "banana"]
        await writer.remove([APPLE.id])
        assert [each.metadata for each in await reader.invoke("pp")] == [{"page": 2}]


async def test_a_server_that_is_down_is_named_without_its_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        async with QdrantIndex(Letters(), url=f"http://me:secret@{address}") as index:
            with pytest.raises(RetrievalError, match=f"in http://{address}: .*refused"):
                await index.invoke("apple")
