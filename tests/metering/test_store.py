import asyncio
import contextlib
import socket
from dataclasses import replace

import pytest
from redis import Redis

from sordino.app.launch.embedded_redis import embedded_redis
from sordino.app.launch.ledger_store import check_external
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.budget import (
    Admission,
    History,
    LedgerUnavailableError,
    Refusal,
    Settlement,
    Tally,
)
from sordino.metering.ledger import Ledger
from sordino.metering.log.keyring import LogKey
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.store import REDIS_CLOCK_US, connect
from tests.certificates import issue
from tests.metering.test_ledger import HOLD, claim, spend
from tests.server import eventually
from tests.valkey import WITH_TLS, free_port, valkey

needs_tls = pytest.mark.skipif(not WITH_TLS, reason="needs redis-server on the PATH")

# Scripts see a `redis.call` that writes round numbers as Redis 7.2.0 to 7.2.4 do.
WITH_EXPONENTS = """
local real = redis
local redis = {sha1hex = real.sha1hex, call = function(...)
  local words = {...}
  for i, word in ipairs(words) do
    if type(word) == 'number' and word ~= 0 and word % 1e8 == 0 then
      words[i] = string.format('%.0fe+8', word / 1e8)
    end
  end
  return real.call(unpack(words))
end}
"""


@pytest.fixture
def own_url(tmp_path):
    """For tests that change the server's settings."""
    with embedded_redis(tmp_path / "own") as url:
        yield url


@pytest.fixture
def demote():
    with socket.socket() as absent_master:
        absent_master.bind(("127.0.0.1", 0))
        yield "REPLICAOF", *absent_master.getsockname()


def tls_settings(pki, port):
    files = {"cert": "server.pem", "key": "server.key", "ca-cert": "ca.pem"}
    return [
        *(f"tls-{kind}-file {pki / name}" for kind, name in files.items()),
        *("port 0", f"tls-port {port}", "tls-auth-clients no", "tls-replication yes"),
    ]


@needs_tls
def test_a_password_and_tls(tmp_path, monkeypatch):
    pki, port = issue(tmp_path, "server"), free_port()
    monkeypatch.setenv("LEDGER_PASSWORD", "sk-p@ss")
    server, trust = f"127.0.0.1:{port}/0", f"ssl_ca_certs={pki / 'ca.pem'}"
    with valkey(tmp_path, port, "requirepass sk-p@ss", *tls_settings(pki, port)):
        check_external(f"rediss://:sk-p%40ss@{server}?{trust}")
        check_external(f"rediss://{server}?{trust}&password_env=LEDGER_PASSWORD")
        for url, cause in {
            f"rediss://:sk-wrong@{server}?{trust}": "invalid username-password",
            f"rediss://:sk-p%40ss@{server}": "certificate verify failed",
            f"rediss://{server}?{trust}&password_env=UNSET": "password_env names is not set",
            f"rediss://{server}?pasword=sk-wrong": "option that is not known",
        }.items():
            with pytest.raises(SetupError, match=cause) as refusal:
                check_external(url)
            assert "sk-" not in str(refusal.value)


@needs_tls
async def test_spending_survives_a_sentinel_failover(tmp_path):
    pki = issue(tmp_path, "server")
    first, second, watcher, absent = (free_port() for _ in range(4))
    secured = ["requirepass pw", "masterauth pw", "repl-diskless-sync-delay 0"]
    watch = [f"monitor ledger 127.0.0.1 {first} 1", "down-after-milliseconds ledger 2000"]
    watch = [f"sentinel {line}" for line in (*watch, "auth-pass ledger pw")]
    url = f"rediss+sentinel://:pw@127.0.0.1:{absent},127.0.0.1:{watcher}/ledger/0"
    url += f"?ssl_ca_certs={pki / 'ca.pem'}&sentinel_password=other&max_connections=16"
    options = {"password": "pw", "ssl": True, "ssl_ca_certs": pki / "ca.pem"}
    with contextlib.ExitStack() as stack:

        def start(port, *lines, flags=()):
            lines = (*lines, *tls_settings(pki, port))
            return stack.enter_context(valkey(tmp_path, port, *lines, flags=flags))

        master = start(first, *secured)
        start(second, *secured, f"replicaof 127.0.0.1 {first}")
        copy = stack.enter_context(Redis("127.0.0.1", second, **options))
        eventually(lambda: copy.info()["master_link_status"] == "up")
        start(watcher, *watch, "requirepass other", flags=["--sentinel"])
        sentinel = stack.enter_context(
            Redis("127.0.0.1", watcher, **options | {"password": "other"})
        )
        before = sentinel.info()["total_connections_received"]
        ledger = Ledger(connect(url))
        answers = await asyncio.gather(*(spend(ledger, claim()) for _ in range(100)))
        assert sum(isinstance(answer, Admission) for answer in answers) == 5
        assert 0 < sentinel.info()["total_connections_received"] - before < 5
        eventually(lambda: copy.hget("sordino:1:tenant:acme", "queries:spent") == b"5")
        eventually(lambda: [r for r in sentinel.sentinel_slaves("ledger") if r["flags"] == "slave"])
        master.kill()
        async with asyncio.timeout(120):
            while True:
                with contextlib.suppress(LedgerUnavailableError):
                    assert isinstance(await ledger.admit(claim()), Refusal)
                    break
                await asyncio.sleep(0.1)
        assert copy.info()["role"] == "master"
        await ledger._redis.aclose()


async def test_an_unknown_format_is_refused_at_the_start_and_by_every_script(redis_url):
    async with connect(redis_url) as redis:
        await asyncio.to_thread(check_external, redis_url)
        assert await redis.getset("sordino:format", "2") == "1"
        with pytest.raises(
            SetupError, match="holds format '2', and this release reads only format 1"
        ):
            await asyncio.to_thread(check_external, redis_url)
        with pytest.raises(LedgerUnavailableError, match="in format 2"):
            await Ledger(redis).admit(claim())
        assert await redis.keys() == ["sordino:format"]


@pytest.mark.parametrize("cause", ["maxmemory", "good replicas", "read only"])
async def test_a_ping_stores_nothing_and_fails_while_writes_are_refused(own_url, demote, cause):
    commands = {
        "maxmemory": ("CONFIG", "SET", "maxmemory", 1),
        "good replicas": ("CONFIG", "SET", "min-replicas-to-write", 1),
        "read only": demote,
    }
    async with connect(own_url) as redis:
        await Ledger(redis).ping()
        assert await redis.keys() == []
        await redis.execute_command(*commands[cause])
        with pytest.raises(LedgerUnavailableError, match=cause):
            await Ledger(redis).ping()


async def test_a_connection_leaves_a_demoted_master(own_url, redis_url, demote, tmp_path):
    (name := tmp_path / "master").symlink_to(own_url.removeprefix("unix://"))
    async with connect(f"unix://{name}") as redis:
        await redis.execute_command(*demote)
        name.unlink()
        name.symlink_to(redis_url.removeprefix("unix://"))
        assert await Ledger(redis).admit(claim()) == Admission()


async def test_a_full_redis_still_trims_its_log(own_url):
    async with connect(own_url) as redis:
        log, key = Log(redis), LogKey.new()
        await log.note([{"event": "refused"}] * 10)
        await log.seal(key, Retention(10**9, max_records=10))
        await log.note([{"event": "refused"}])
        await redis.config_set("maxmemory", 1)
        await log.seal(key, Retention(10**9, max_records=2))
        assert (await redis.xlen("sordino:1:log"), await log.unsealed()) == (2, 0)


async def test_round_numbers_reach_commands_as_integers(redis_url):
    async with connect(redis_url) as redis:
        prelude, large = REDIS_CLOCK_US + WITH_EXPONENTS, 10**8
        ledger, request = Ledger(redis, prelude), claim(hold=replace(HOLD, microbits=large))
        await ledger.admit(request)
        history = History(("a",), max_blocks=large - 1, lifetime_s=large / 1000)
        counts = {"overload": large}
        await ledger.settle(
            Settlement(request.request_id, request.hold, history, Tally("t", counts), causes=counts)
        )
        assert await ledger.causes("acme") == await ledger.tally("t") == counts
        await Log(redis, prelude).seal(LogKey.new(), Retention(10**9, max_records=large))
