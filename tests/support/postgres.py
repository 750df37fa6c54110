"""A throwaway PostgreSQL, and a PgBouncer in front of it."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

# Neither program runs as root.
USER = "nobody" if os.geteuid() == 0 else None


def find_program(name, package):
    """Debian keeps these programs off the PATH."""
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1])]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs: apt-get install {package}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def connect(url):
    psycopg = pytest.importorskip("psycopg", reason='needs: pip install ".[postgres]"')
    return psycopg.connect(url, autocommit=True)


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory(prefix="plait-postgres-") as folder:
        if USER:
            shutil.chown(folder, USER)
        yield Path(folder)


@contextmanager
def _serving(command, folder, url, stop):
    psycopg = pytest.importorskip("psycopg", reason='needs: pip install ".[postgres]"')
    log = folder / "log"
    with log.open("w") as out, subprocess.Popen(command, user=USER, cwd=folder, stdout=out, stderr=out) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                try:
                    connect(url).close()
                    break
                except psycopg.OperationalError:
                    assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.02)
            yield url
        finally:
            process.send_signal(stop)


@contextmanager
def postgres_server():
    """Start a PostgreSQL on a free port of 127.0.0.1, and give the URL of its database `postgres`."""
    initdb = Path(find_program("initdb", "postgresql")).resolve()
    with _folder() as folder:
        create = [initdb, "-D", "data", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--locale=C", "--no-sync"]
        subprocess.run(create, user=USER, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        port = free_port()
        command = [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", folder]
        with _serving(command, folder, f"postgresql://postgres@127.0.0.1:{port}/postgres", signal.SIGQUIT) as url:
            yield url


@contextmanager
def pgbouncer(server_url):
    """Start a PgBouncer in transaction mode, with its other settings at their defaults, and give its URL."""
    program, port = find_program("pgbouncer", "pgbouncer"), free_port()
    with _folder() as folder:
        (folder / "users").write_text('"postgres" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={urlsplit(server_url).port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
        )
        with _serving([program, "pgbouncer.ini"], folder, at_port(server_url, port), signal.SIGKILL) as url:
            yield url


def at_port(url, port):
    """The same database, reached through another port."""
    return urlsplit(url)._replace(netloc=f"postgres@127.0.0.1:{port}").geturl()


@pytest.fixture(scope="session")
def postgres_server_url():
    with postgres_server() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server_url):
    """The URL of a new, empty database."""
    name = f"test_{uuid.uuid4().hex}"
    with connect(postgres_server_url) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    return urlsplit(postgres_server_url)._replace(path=name).geturl()


@pytest.fixture
def pgbouncer_url(postgres_url):
    """The URL of a new, empty database behind PgBouncer."""
    with pgbouncer(postgres_url) as url:
        yield url
