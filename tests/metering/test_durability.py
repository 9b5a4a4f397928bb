"""A Redis that can forget, on real servers."""

import contextlib

import pytest
from redis import Redis

from sordino.app.cli.session import with_session
from sordino.app.launch.ledger_store import check_external
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.durability import DurabilityWatch
from sordino.metering.store import connect
from tests.server import config_of, eventually, write_config
from tests.valkey import free_port, valkey


@pytest.mark.parametrize(
    ("setting", "mend"),
    [
        ("appendonly no", "appendonly yes"),
        ("appendfsync everysec", "appendfsync always"),
        ("appendfsync no", "appendfsync always"),
        ("no-appendfsync-on-rewrite yes", "no-appendfsync-on-rewrite no"),
        ("maxmemory-policy volatile-lru", "maxmemory-policy noeviction"),
        ("maxmemory-policy allkeys-lru", "maxmemory-policy noeviction"),
    ],
)
def test_it_is_refused_until_the_command_in_the_error_has_been_run(tmp_path, setting, mend):
    url = f"redis://127.0.0.1:{(port := free_port())}"
    with valkey(tmp_path, port, setting), Redis.from_url(url) as redis:
        with pytest.raises(SetupError, match=f"Run `CONFIG SET {mend}`, and"):
            check_external(url)
        assert redis.keys() == []
        redis.config_set(*mend.split())
        check_external(url)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("cluster-enabled yes", "cluster mode"),
        ('rename-command CONFIG ""', "hides its settings"),
        ("user default on nopass ~* &* +@all -config", r"add `\+config\|get`"),
    ],
)
def test_cluster_mode_and_hidden_settings_are_refused_with_advice_for_aws(tmp_path, setting, cause):
    with (
        valkey(tmp_path, port := free_port(), setting, f"cluster-port {free_port()}"),
        pytest.raises(SetupError, match=f"{cause}.*run Valkey yourself"),
    ):
        check_external(f"redis://127.0.0.1:{port}")


def test_an_acl_need_allow_no_more_of_config_than_the_error_says(tmp_path):
    with valkey(
        tmp_path, port := free_port(), "user default on nopass ~* +@all -config +config|get"
    ):
        check_external(f"redis://127.0.0.1:{port}")


def test_no_command_makes_a_change_that_could_be_forgotten(tmp_path):
    async def work(_session):
        raise AssertionError("the command ran")

    config = config_of("a/model", {"a": {}}, redis=f"redis://127.0.0.1:{(port := free_port())}")
    with valkey(tmp_path, port, "appendonly no"), pytest.raises(SetupError, match="can forget"):
        with_session(write_config(tmp_path, config), work)


def test_a_replica_that_sentinel_could_promote_must_keep_its_writes_too(tmp_path):
    master, replica, watcher = (free_port() for _ in range(3))
    secured = "requirepass pw", "masterauth pw", "repl-diskless-sync-delay 0"
    watch = f"sentinel monitor ledger 127.0.0.1 {master} 1", "sentinel auth-pass ledger pw"
    url = f"redis+sentinel://:pw@127.0.0.1:{watcher}/ledger"
    with (
        valkey(tmp_path, master, *secured),
        valkey(tmp_path, replica, *secured, f"replicaof 127.0.0.1 {master}") as process,
        Redis("127.0.0.1", replica, password="pw") as copy,
        contextlib.ExitStack() as stack,
    ):
        eventually(lambda: copy.info()["master_link_status"] == "up")
        stack.enter_context(valkey(tmp_path, watcher, *watch, flags=["--sentinel"]))
        sentinel = stack.enter_context(Redis("127.0.0.1", watcher))
        eventually(lambda: sentinel.sentinel_slaves("ledger"))
        check_external(url)
        copy.config_set("appendfsync", "everysec")
        with pytest.raises(SetupError, match=f"replica at 127.0.0.1:{replica}.*appendfsync always"):
            check_external(url)
        process.kill()
        process.wait()
        check_external(url)  # the loss of a replica must not keep the service from starting


async def test_a_watch_follows_the_settings_and_keeps_its_finding_through_an_outage(
    tmp_path, caplog
):
    with valkey(tmp_path, port := free_port()) as server:
        async with connect(f"redis://127.0.0.1:{port}") as redis:
            watch = DurabilityWatch(redis)
            for _ in range(2):
                await redis.config_set("appendfsync", "always")
                await watch.check()
                watch.require()
                await redis.config_set("appendfsync", "everysec")
                await watch.check()
                await watch.check()
            server.kill()
            server.wait()
            await watch.check()
    with pytest.raises(LedgerUnavailableError, match="appendfsync always"):
        watch.require()
    assert caplog.text.count("No request is admitted") == 2  # once for each change
