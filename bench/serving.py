"""The server's CPU time for one request through five nodes, with no store: `python -m bench serving`.

Three servers run on the same uvicorn, each in its own process: Plait's, a Starlette handler that calls the five
functions itself, and one that calls them as a LangGraph graph. They take turns, and each one's best round counts.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypedDict

ROUNDS, CLIENTS, REQUESTS = 15, 8, 25
TARGETS = {"starlette": 1.5, "langgraph": 0.25}
NODES = 5


class State(TypedDict):
    text: str


async def node(state: State) -> State:
    return {"text": state["text"] + "."}


def plait(parent: Connection) -> None:
    from plait import Chain
    from plait.serve import serve

    chain: Any = Chain[State, State]()
    for number in range(NODES):
        chain = chain.then(node, name=f"node{number}")
    serve(chain.compile(), port=0, on_ready=lambda url: parent.send(int(url.rpartition(":")[2])))


def starlette(parent: Connection) -> None:
    async def work(state: State) -> State:
        for _ in range(NODES):
            state = await node(state)
        return state

    behind_starlette(work, parent)


def langgraph(parent: Connection) -> None:
    from langgraph.graph import START, StateGraph

    graph: Any = StateGraph(State)
    graph.add_sequence([(f"node{number}", node) for number in range(NODES)]).add_edge(START, "node0")
    behind_starlette(graph.compile().ainvoke, parent)


def behind_starlette(work: Callable[[State], Awaitable[State]], parent: Connection) -> None:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def invoke(request: Request) -> JSONResponse:
        return JSONResponse({"output": await work((await request.json())["input"])})

    app = Starlette(routes=[Route("/invoke", invoke, methods=["POST"])])
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    parent.send(listener.getsockname()[1])
    uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False)).run([listener])


def host(server: Callable[[Connection], None], parent: Connection) -> None:
    def tell_time() -> None:
        with suppress(EOFError):
            while parent.recv():
                parent.send(time.process_time())

    threading.Thread(target=tell_time, daemon=True).start()
    server(parent)


async def client(port: int) -> None:
    body = json.dumps({"input": {"text": "hello"}})
    head = f"POST /invoke HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for _ in range(REQUESTS):
        writer.write(f"{head}\r\n\r\n{body}".encode())
        length = (await reader.readuntil(b"\r\n\r\n")).partition(b"content-length:")[2].split()[0]
        reply = json.loads(await reader.readexactly(int(length)))
        assert reply["output"] == {"text": "hello" + "." * NODES}, reply
    writer.close()


async def microseconds(port: int, child: Connection) -> float:
    def clock() -> float:
        child.send(True)
        return float(child.recv())

    start = clock()
    await asyncio.gather(*(client(port) for _ in range(CLIENTS)))
    return (clock() - start) / (CLIENTS * REQUESTS) * 1e6


def main() -> int:
    context, servers = multiprocessing.get_context("spawn"), {}
    for server in (plait, starlette, langgraph):
        child, parent = context.Pipe()
        context.Process(target=host, args=(server, parent), daemon=True).start()
        parent.close()
        servers[server.__name__] = child.recv(), child
    rounds = [{name: asyncio.run(microseconds(*servers[name])) for name in servers} for _ in range(ROUNDS)]
    best = {name: min(each[name] for each in rounds) for name in servers}
    print(f"{'plait':10} {best['plait']:7.0f} µs a request")
    for name, target in TARGETS.items():
        ratio = best["plait"] / best[name]
        print(f"{name:10} {best[name]:7.0f} µs a request; Plait takes {ratio:.2f}x, at most {target}x")
    return any(best["plait"] > target * best[name] for name, target in TARGETS.items())


if __name__ == "__main__":
    sys.exit(main())
