"""The embedded ledger and the secrets, when they die or are damaged."""

import json
import os
import shutil
import signal
import time

import pytest
from redis import Redis

from sordino.app.launch import embedded_redis as embedded
from sordino.app.launch.embedded_redis import embedded_redis, is_supervised, running_url
from sordino.app.protocol.errors import SetupError
from sordino.metering.log.keyring import Keyring, save_keyring
from tests.app.front import make_config
from tests.server import eventually, write_config


@pytest.fixture
def state(sordino, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_CHECK_EVERY_S", 0.02)
    write_config(tmp_path, make_config())
    sordino("tenant", "add", "t")
    shutil.copytree(tmp_path / ".sordino/ledger", tmp_path / "backup")
    sordino("tenant", "suspend", "t")
    return tmp_path / ".sordino"


def state_of_t(sordino):
    shown = sordino("tenant", "show", "t", "--json")
    return shown if shown.startswith("Error") else json.loads(shown)["state"]


def cut(state, count=5):
    (file,) = state.glob("ledger/*.incr.aof")
    whole = file.read_bytes()
    file.write_bytes(whole[: -count or whole.rindex(b"*1\r\n$5\r\nMULTI")])


def restore_backup(state):
    shutil.rmtree(state / "ledger")
    shutil.copytree(state.parent / "backup", state / "ledger")


def pid(url):
    with Redis.from_url(url) as redis:
        return redis.info()["process_id"]


@pytest.mark.parametrize(
    "damage", [cut, lambda s: cut(s, 0), restore_backup, lambda s: shutil.rmtree(s / "ledger")]
)
@pytest.mark.slow
def test_a_ledger_that_lost_records_is_refused_until_the_loss_is_accepted(sordino, state, damage):
    assert (state_of_t(sordino), sordino("repair")) == ("suspended", "Nothing needs repair.\n")
    damage(state)
    for _ in range(2):
        assert "has lost its last" in state_of_t(sordino)
    assert "suspensions and revocations again" in sordino("repair")
    assert "has lost" not in state_of_t(sordino)
    assert json.loads(sordino("log", "export").splitlines()[-2])["details"]["lost_records"] > 0


def test_a_write_that_a_crash_tore_is_dropped_with_a_warning(sordino, state, capsys):
    with next(state.glob("ledger/*.incr.aof")).open("ab") as file:
        file.write(b"*3\r\n$3\r\nSET")
    for is_torn in (True, False):
        with embedded_redis(state):
            assert ("middle of a write" in capsys.readouterr().err) == is_torn
    assert state_of_t(sordino) == "suspended"


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_dead_or_frozen_ledger_comes_back_and_commands_wait_for_it(
    sordino, state, fault, monkeypatch
):
    monkeypatch.setattr(embedded, "_UNANSWERED_CHECKS", 2)
    with embedded_redis(state) as url:
        os.kill(first := pid(url), fault)
        assert state_of_t(sordino) == "suspended"
        assert (running_url(state), pid(url) != first) == (url, True)
        with pytest.raises(SetupError, match="another Sordino"), embedded_redis(state):
            pass


def test_a_ledger_that_comes_back_short_is_never_served(state, capsys):
    with embedded_redis(state) as url:
        cut(state)
        os.kill(pid(url), signal.SIGKILL)
        eventually(lambda: not is_supervised(state))
    assert "has lost its last 1 of 2 records" in capsys.readouterr().err


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.slow
def test_lost_secrets_are_not_replaced_until_the_loss_is_accepted(sordino, state, is_replaced):
    old_key = sordino("log", "key")
    (export := state / "old.jsonl").write_text(sordino("log", "export"))
    (state / "secrets.json").unlink()
    assert "is missing" in sordino("log", "key")
    assert not (state / "secrets.json").exists()
    if is_replaced:
        save_keyring(state / "secrets.json", Keyring.new(), overwrite=False)
    for command in ("export", "rotate"):
        assert "Put the right file back" in sordino("log", command)

    with embedded_redis(state) as url, Redis.from_url(url) as redis:
        redis.zadd("sordino:1:heartbeats", {"meter one": time.time() + 600})
        assert "Stop it first" in sordino("repair")
        redis.delete("sordino:1:heartbeats")
    assert "The log goes on with key" in sordino("repair")
    (keys := state / "keys.pem").write_text(sordino("log", "key") + old_key)
    export.write_text(sordino("log", "export"))
    assert "3 records" in sordino("verify", export, "--public-key", keys, config=False)
