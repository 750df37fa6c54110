"""Temporal's own settings reach the client."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import pytest
from temporalio.client import Client

from plait.errors import DispatchError
from plait.temporal import TemporalRunnable, Worker
from tests.support.postgres import find_program
from tests.temporal.graphs import line, shout


@asynccontextmanager
async def behind_tls(address, folder):
    """The development server has no TLS, so this stands in front of it. Gives its address and its certificate."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=temporal"
    make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    command = [find_program("openssl", "openssl"), *make.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context, writers = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(certificate, key)
    context.set_alpn_protocols(["h2"])

    async def copy(reader, writer):
        writers.append(writer)
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        back, forth = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(copy(reader, forth), copy(back, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", ssl=context) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", certificate
        finally:
            for writer in writers:
                writer.transport.abort()
            await asyncio.sleep(0)


async def test_address_namespace_tls_and_key_come_from_the_environment(cluster, tmp_path, monkeypatch):
    app = line(shout).compile(store=cluster.store)
    async with behind_tls(cluster.address, tmp_path) as (address, certificate):
        settings = {"ADDRESS": address, "NAMESPACE": "second", "API_KEY": "made-up"}
        for name, value in settings.items():
            monkeypatch.setenv(f"TEMPORAL_{name}", value)
        with pytest.raises(DispatchError, match="cannot be used") as untrusted:
            await TemporalRunnable(app, queue=cluster.queue).invoke("a")
        assert "made-up" not in str(untrusted.value)

        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(certificate))
        remote = TemporalRunnable(app, queue=cluster.queue)
        async with Worker(app, queues=cluster.queue):
            assert await remote.invoke("a") == "A"
        client = await remote._fleet.connection.client()
        assert (client.namespace, client.api_key) == ("second", "made-up")


async def test_a_wrong_namespace_or_file_stores_nothing(cluster, tmp_path, monkeypatch):
    app = line(shout).compile(store=cluster.store)
    (file := tmp_path / "temporal.toml").write_text('[profile.default]\nnamespace = "mistyped"\n')
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(file))
    with pytest.raises(DispatchError, match="mistyped"):
        await cluster.remote(app).invoke("a")
    file.write_text("no TOML")
    with pytest.raises(DispatchError, match="cannot be used"):
        await cluster.remote(app).invoke("a")
    assert await app.runs.list() == []


async def test_a_client_of_ones_own(cluster):
    app, client = line(shout).compile(store=cluster.store), await Client.connect(cluster.address)
    async with Worker(app, client, queues=cluster.queue):
        assert await TemporalRunnable(app, client, queue=cluster.queue).invoke("a") == "A"
