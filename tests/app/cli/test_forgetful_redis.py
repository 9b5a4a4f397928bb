"""What a Redis that can forget holds stays within the operator's reach."""

import pytest
from redis import Redis

from tests.valkey import free_port, valkey


@pytest.fixture
def redis_url(tmp_path):
    with valkey(tmp_path, port := free_port()):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture
def hidden_settings(redis_url, traffic):
    with Redis.from_url(redis_url) as redis:
        redis.execute_command("ACL", "SETUSER", "default", "-config")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("log export", '"event":"served"'),
        ("report --tenant a", "3 admitted"),
        ("usage --json", '"completion_tokens": 12'),
        ("tenant list", "active"),
        ("tenant show a", "active"),
        ("key list", "active"),
    ],
)
def test_it_can_be_read(sordino, hidden_settings, command, shown):
    assert shown in sordino(*command.split())


@pytest.mark.parametrize("command", ["tenant suspend a", "key create a", "log rotate"])
def test_it_cannot_be_changed(sordino, hidden_settings, command):
    assert "cannot be used: it hides its settings" in sordino(*command.split())
