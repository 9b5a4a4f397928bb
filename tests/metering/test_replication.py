"""What takes rights away survives a failover, on a real master, replica and Sentinel."""

import asyncio
import contextlib
import signal
from types import SimpleNamespace

import pytest
from redis import Redis, ResponseError

from sordino.app.tenancy.keys import KeyAdmin
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.client import SordinoError
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.store import connect
from tests.app.front import Front
from tests.app.tenancy.test_tenancy import Code, plan_with, serving
from tests.server import eventually
from tests.valkey import free_port, valkey

DURABLE = "appendonly yes", "appendfsync always", "repl-diskless-sync-delay 0"


@pytest.fixture
def servers(tmp_path):
    first, second, watcher = (free_port() for _ in range(3))
    # Sentinel gives nobody up until a test says so, however slow the machine is.
    watch = f"monitor ledger 127.0.0.1 {first} 1", "down-after-milliseconds ledger 600000"
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(valkey(tmp_path, first, *DURABLE))
        follows = f"replicaof 127.0.0.1 {first}"
        replica = stack.enter_context(valkey(tmp_path, second, *DURABLE, follows))
        to_master, to_replica, to_sentinel = (
            stack.enter_context(Redis("127.0.0.1", port)) for port in (first, second, watcher)
        )
        eventually(lambda: to_replica.info()["master_link_status"] == "up")
        lines = (f"sentinel {line}" for line in watch)
        stack.enter_context(valkey(tmp_path, watcher, *lines, flags=["--sentinel"]))

        def replicas_flags():
            return [each["flags"] for each in to_sentinel.sentinel_slaves("ledger")]

        def cut_replica_off():
            """It stays silent, and whatever the master writes from now on never reaches it."""
            replica.send_signal(signal.SIGSTOP)
            to_master.client_kill_filter(_type="replica")

        def give_replica_up():
            to_sentinel.sentinel_set("ledger", "down-after-milliseconds", 2000)
            eventually(lambda: "s_down" in replicas_flags()[0])

        def begins_a_failover():
            with contextlib.suppress(ResponseError):  # it has not heard from the replica lately
                to_sentinel.sentinel_failover("ledger")
                return True
            return False

        eventually(lambda: replicas_flags() == ["slave"])
        yield SimpleNamespace(
            url=f"redis+sentinel://127.0.0.1:{watcher}/ledger/0",
            masters_url=f"redis://127.0.0.1:{first}/0",
            master=master,
            replica=replica,
            to_replica=to_replica,
            replicas_flags=replicas_flags,
            cut_replica_off=cut_replica_off,
            give_replica_up=give_replica_up,
            fail_over=lambda: eventually(begins_a_failover),
        )


@pytest.mark.slow
async def test_no_change_that_takes_rights_away_is_acknowledged_while_a_replica_lacks_it(servers):
    async with connect(servers.url) as redis, serving(redis) as s:
        await s.admin("AddTenant", name="t", template="trial")
        key = await s.admin("CreateKey", tenant="t")
        servers.cut_replica_off()
        for method, fields in [
            ("RotateKey", {"id": key.id}),
            ("RevokeKey", {"id": key.id}),
            ("SetTenant", {"name": "t", "settings": {"bits": 1}}),
            ("SuspendTenant", {"name": "t"}),
            ("RemoveTenant", {"name": "t"}),
            ("RemoveTenant", {"name": "t"}),
        ]:
            if method == "SuspendTenant":
                await asyncio.to_thread(servers.give_replica_up)
            with pytest.raises(SordinoError, match="only 0 of Redis's 1 replicas have it") as error:
                await s.admin(method, **fields)
            assert error.value.code == Code.UNAVAILABLE
        assert await s.code(key.key) == Code.UNAUTHENTICATED
        assert "s_down" in servers.replicas_flags()[0]
        await s.admin("AddTenant", name="only gives", template="trial")


async def test_without_sentinel_it_waits_for_the_replicas_that_are_connected(servers):
    async with connect(servers.masters_url) as redis:
        admin = TenantAdmin(Front(plan_with(), redis=redis).registry, "test")
        await admin.add("t", "trial", Overrides())
        servers.replica.send_signal(signal.SIGSTOP)
        with pytest.raises(LedgerUnavailableError, match="a failover could undo it"):
            await admin.switch("t", "suspended")


async def test_a_revocation_that_was_acknowledged_survives_the_failover(servers):
    async def until_it_works(work):
        async with asyncio.timeout(120):
            while True:
                with contextlib.suppress(LedgerUnavailableError):
                    return await work()
                await asyncio.sleep(0.1)

    async with connect(servers.url) as redis:
        keys = KeyAdmin(Front(plan_with(), redis=redis).registry, "test")
        revoked, kept = [await keys.create("a", "", None) for _ in range(2)]
        await until_it_works(lambda: keys.revoke(revoked["id"]))
        servers.cut_replica_off()
        with pytest.raises(LedgerUnavailableError):
            await keys.revoke(kept["id"])
        servers.master.kill()
        servers.master.wait()
        servers.replica.send_signal(signal.SIGCONT)
        await asyncio.to_thread(servers.fail_over)
        await until_it_works((front := Front(plan_with(), redis=redis)).registry.refresh)
        assert servers.to_replica.info()["role"] == "master"
        errors = [(await front.call(1, each["key"])).error for each in (revoked, kept)]
    # The second shows that this failover did lose what was not acknowledged.
    assert [error and error["reason"] for error in errors] == ["invalid_api_key", None]
