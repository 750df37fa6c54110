"""Every store that Plait ships keeps the contract."""

import pytest

from plait.stores import MemoryStore, PostgresStore, SQLiteStore
from plait.testing.stores import StoreContract


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        with MemoryStore() as store:
            yield store


class TestSQLite(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        with SQLiteStore(tmp_path / "runs.db") as store:
            yield store


class TestPostgres(StoreContract):
    @pytest.fixture
    def store(self, postgres_url):
        with PostgresStore(postgres_url) as store:
            yield store


class TestPgBouncer(StoreContract):
    @pytest.fixture
    def store(self, pgbouncer_url):
        with PostgresStore(pgbouncer_url) as store:
            yield store
