import subprocess
import sys

import psutil
import pytest
from redis import Redis

from sordino.app.config.schema import Config
from sordino.app.launch.local_ray import RayLostError, configure_ray
from tests.app.front import make_config

pytestmark = pytest.mark.slow


@pytest.fixture
def watchdog(redis_url, monkeypatch):
    """Nothing asks for it, so every probe goes unanswered until the test says otherwise."""
    configure_ray()
    from sordino.app.launch import watchdog

    monkeypatch.setattr(watchdog, "_PR_SET_CHILD_SUBREAPER", -1)
    monkeypatch.setattr(watchdog.Watchdog, "_keep_asking", lambda *_: None)
    return watchdog.Watchdog(Config.model_validate(make_config(redis=redis_url)), redis_url)


def check(watchdog, times, answering):
    for _ in range(times):
        watchdog.check()
        for name in answering:
            watchdog._unanswered[name] = 0


@pytest.mark.parametrize(
    ("silent", "checks", "cause"), [("ray", 30, "Ray has stopped"), ("front", 180, "not replaced")]
)
def test_it_gives_up_on_what_stays_silent(watchdog, silent, checks, cause):
    check(watchdog, checks, {"ray", "front"} - {silent})
    with pytest.raises(RayLostError, match=cause):
        watchdog.check()


def test_it_kills_a_controller_that_stays_silent(watchdog):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as controller:
        watchdog._controller = psutil.Process(controller.pid)
        check(watchdog, 30, ["ray"])
        assert controller.poll() is None
        watchdog.check()
        assert controller.wait() == -9


def test_a_redis_that_refuses_heartbeats_is_no_reason_to_give_up(watchdog, redis_url):
    assert not watchdog._ask_front()
    with Redis.from_url(redis_url) as redis:
        redis.config_set("min-replicas-to-write", 1)
        try:
            assert watchdog._ask_front()
        finally:
            redis.config_set("min-replicas-to-write", 0)
