import pytest

from plait.stores import MemoryStore
from tests.agents.kit import FORMS


@pytest.fixture
def store():
    with MemoryStore() as store:
        yield store


@pytest.fixture(params=["plain", "stored"])
def maybe_store(request, store):
    return store if request.param == "stored" else None


@pytest.fixture(params=FORMS)
def form(request):
    return request.param
