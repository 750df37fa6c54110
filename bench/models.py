"""CPU time for a streamed chunk through Plait's `OpenAIChat` and LangChain's `ChatOpenAI`: `python -m bench.models`.

The endpoint is on loopback in another process, so only the client's time counts. In a burst the chunks are waiting
when the client reads. In a trickle each one wakes it, as a real model's do.
"""

import asyncio
import json
import multiprocessing
import time
from collections.abc import AsyncIterator, Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from typing import Any

ROUNDS = 5
TARGET = 0.5
WORKLOADS = {"burst": (5000, 0.0), "short burst": (50, 0.0), "trickle": (500, 0.001)}
"""The number of chunks, and the seconds between them."""


def event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


class Endpoint(BaseHTTPRequestHandler):
    """Streams the workload that the user's message names."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        count, pause = WORKLOADS[request["messages"][0]["content"]]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        words = [event({"content": " word"})] * count
        events = [event({"role": "assistant"}), *words, event({}, "stop"), b"data: [DONE]\n\n", b""]
        frames = [b"%x\r\n%b\r\n" % (len(each), each) for each in events]
        for frame in frames if pause else [b"".join(frames)]:
            time.sleep(pause)
            self.wfile.write(frame)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def serve(parent: Connection) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Endpoint)
    parent.send(f"http://127.0.0.1:{server.server_port}/v1")
    server.serve_forever()


async def microseconds_per_chunk(stream: Callable[[str], AsyncIterator[Any]], workload: str) -> float:
    count, _ = WORKLOADS[workload]
    start = time.process_time()
    words = [chunk.text async for chunk in stream(workload)]
    spent = time.process_time() - start
    if "".join(words) != " word" * count:
        raise RuntimeError(f"the {workload} did not arrive whole")
    return spent / count * 1e6


async def compare(url: str) -> bool:
    """Print the table, and say whether every row meets the target."""
    from langchain_openai import ChatOpenAI

    from plait.models import OpenAIChat

    settings: dict[str, Any] = {"model": "m", "base_url": url, "api_key": "unused"}
    streams = OpenAIChat(**settings).stream, ChatOpenAI(**settings).astream
    print(f"{'µs of CPU a chunk':<28}{'Plait':>8}{'LangChain':>11}{'ratio':>7}")
    ratios: list[float] = []
    for workload, (count, _) in WORKLOADS.items():
        rounds = [[await microseconds_per_chunk(stream, workload) for stream in streams] for _ in range(ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        ratios.append(ours / theirs)
        print(f"{f'{workload} of {count}':<28}{ours:>8.1f}{theirs:>11.1f}{ratios[-1]:>7.2f}")
    return max(ratios) <= TARGET


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=[theirs], daemon=True)
    server.start()
    try:
        if not asyncio.run(compare(ours.recv())):
            raise SystemExit(f"a ratio is above the target, {TARGET}")
    finally:
        server.kill()


if __name__ == "__main__":
    main()
