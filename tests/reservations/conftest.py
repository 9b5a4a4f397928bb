import pytest

from tests.reservations.store import Store


@pytest.fixture
def store(redis_url):
    store = Store(redis_url)
    with store.redis:
        yield store
