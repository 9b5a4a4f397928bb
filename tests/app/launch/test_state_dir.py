"""The folder of a server: who may use it, its logs, and a disk that fills."""

import contextlib
import os
import subprocess
import sys

import pytest
from redis import Redis

from sordino.app.config.loading import read_config
from sordino.app.launch import local
from sordino.app.launch.embedded_redis import embedded_redis
from sordino.app.protocol.errors import SetupError
from tests.server import PATIENCE_S, config_of

WITH_OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Starts all that `serve` does before Ray."""
    monkeypatch.setattr(local, "local_ray", contextlib.nullcontext)

    def start(**settings):
        config = read_config(config_of("a/model", {"a": {}}, **settings), tmp_path, "the test")
        return local.local_machine(config, lambda _step: None)

    return start


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_two_servers_never_share_a_folder_whichever_has_its_own_redis(
    machine, redis_url, first, second
):
    with (
        machine(redis=redis_url if first else None),
        pytest.raises(SetupError, match="another Sordino is using"),
        machine(redis=redis_url if second else None),
    ):
        pass
    with machine(redis=redis_url if second else None):
        pass


def test_a_loop_of_failed_starts_keeps_the_crash_until_the_room_for_logs_is_used(
    machine, redis_url, tmp_path
):
    def run(name, size_bytes):
        with machine(redis=redis_url):
            logs = tmp_path / ".sordino/logs"
            assert not any(logs.iterdir())
            with (logs / name).open("w") as file:
                file.truncate(size_bytes)
        return {path.name for path in tmp_path.glob(".sordino/earlier-logs/*/*")}

    run("crash", 100 * 2**20)
    for _ in range(30):
        assert "crash" in run("failed start", 2**20)
    run("long run", 200 * 2**20)
    assert run("huge run", 300 * 2**20) == {"failed start", "long run"}
    assert run("next", 0) == {"huge run"}


def test_the_link_to_its_logs_that_a_killed_release_left_is_no_obstacle(
    machine, redis_url, tmp_path
):
    (state := tmp_path / ".sordino").mkdir()
    (state / "logs").symlink_to(tmp_path / "gone")
    with machine(redis=redis_url):
        assert (state / "logs").is_dir()


def test_the_ledgers_log_outlives_a_start_and_does_not_grow_for_ever(tmp_path):
    (log := tmp_path / "ledger.log").write_text("why it crashed\n")
    with embedded_redis(tmp_path):
        assert "why it crashed" in log.read_text()
    os.truncate(log, 2 * 2**20)
    with embedded_redis(tmp_path):
        assert log.stat().st_size < 2**20
    assert "why it crashed" in (tmp_path / "ledger.log.1").read_text()


def test_other_users_cannot_read_the_ledger_in_a_folder_that_is_open_to_them(tmp_path):
    tmp_path.chmod(0o755)
    with embedded_redis(tmp_path):
        assert (tmp_path / "ledger").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damaged", ["*.incr.aof", "*.manifest", "*.base.rdb", None])
def test_a_backup_is_advised_only_if_the_files_are_damaged(tmp_path, monkeypatch, damaged):
    with embedded_redis(tmp_path) as url, Redis.from_url(url) as redis:
        redis.set("a", "charge")
    if damaged:
        next(tmp_path.glob(f"ledger/{damaged}")).write_text("not what Valkey wrote\n")
    else:  # too long for a socket's path
        (long := tmp_path / ("x" * 120)).mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(long))
    with pytest.raises(SetupError, match="did not start") as refusal, embedded_redis(tmp_path):
        pass
    assert ("put a backup" in str(refusal.value)) == bool(damaged), refusal.value


# It runs where it can mount a small filesystem, which ends with it.
FILLING = """
import contextlib, subprocess, sys, time
from pathlib import Path
from redis import Redis, RedisError
from sordino.app.launch.embedded_redis import embedded_redis, is_supervised
from sordino.app.protocol.errors import SetupError

disk, when = Path(sys.argv[1]), sys.argv[2]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
state, acknowledged = disk / "state", 0

def fill():
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**22))

if when != "before the first start":
    with embedded_redis(state) as url, Redis.from_url(url) as redis:
        acknowledged = redis.incr("charges")
        if when == "while it runs":
            fill()
            with contextlib.suppress(RedisError):
                while True:
                    acknowledged = redis.incr("charges")
            while is_supervised(state):
                time.sleep(0.1)
fill()
try:
    with embedded_redis(state):
        print("It started.")
except SetupError as error:
    print(error)
(disk / "filler").unlink()
with embedded_redis(state) as url, Redis.from_url(url) as redis:
    print("Lost:", acknowledged - int(redis.get("charges") or 0))
"""


@pytest.mark.parametrize("when", ["before the first start", "between runs", "while it runs"])
@pytest.mark.slow
def test_a_full_disk_is_called_that_and_nothing_is_lost_once_there_is_room(tmp_path, when):
    mount = [*WITH_OWN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a filesystem here")
    command = [*WITH_OWN_MOUNTS, sys.executable, "-c", FILLING, tmp_path, when]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S / 10)
    said = result.stdout + result.stderr
    assert said.count("is full. Free some space") == 1 + (when == "while it runs"), said
    assert "backup" not in said
    assert result.stdout.endswith("Lost: 0\n"), said
