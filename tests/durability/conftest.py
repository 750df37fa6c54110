import pytest

from plait.stores import MemoryStore, PostgresStore, SQLiteStore


@pytest.fixture
def store():
    with MemoryStore() as store:
        yield store


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_store(request, tmp_path):
    make = {
        "memory": MemoryStore,
        "sqlite": lambda: SQLiteStore(tmp_path / "runs.db"),
        "postgres": lambda: PostgresStore(request.getfixturevalue("postgres_url")),
    }
    with make[request.param]() as store:
        yield store
