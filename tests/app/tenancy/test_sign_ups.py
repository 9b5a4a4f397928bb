"""How many tenants a service key can make, each with a budget of its own."""

import asyncio

import pytest

from sordino.app.config.loading import read_config
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.tenancy.policy import TenancySpec
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.metering.directory.directory import Directory
from sordino.metering.store import Scripts, connect
from tests.server import config_of


def admin_of(redis, folder, **template):
    templates = {"customer": template, "paid": {}}
    config = read_config(config_of("a/model", {}, templates=templates), folder, "the test")
    registry = Registry(TenancySpec.of(config, {}, {}), Directory(Scripts(redis)))
    return TenantAdmin(registry, "a service key")


@pytest.mark.slow
async def test_by_default_a_thousand_sign_up_and_then_only_those_are_served(redis_url, tmp_path):
    async with connect(redis_url) as redis:
        admin = admin_of(redis, tmp_path)
        for n in range(1000):
            await admin.ensure(str(n), ["customer"])
        with pytest.raises(ApiError, match="max_tenants, which is 1000"):
            await admin.ensure("one more", ["customer"])
        await admin.ensure("7", ["customer"])
        assert await admin.registry.entry("one more") is None


async def test_sign_ups_that_race_through_several_ingresses_stop_at_the_limit(redis_url, tmp_path):
    async with connect(redis_url) as redis:
        admins = [admin_of(redis, tmp_path, max_tenants=5) for _ in range(20)]
        calls = (each.ensure(str(n), ["customer"]) for n, each in enumerate(admins))
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert sorted(each.reason for each in results if each) == ["too_many_tenants"] * 15

        # The operator is not held to it, and makes room by moving a tenant on.
        admin = admins[0]
        await admin.set(str(results.index(None)), "paid", Overrides())
        await admin.ensure("next", ["customer"])
        await admin.add("by hand", "customer", Overrides())


def test_a_tenant_in_the_config_has_no_such_setting(tmp_path):
    with pytest.raises(SetupError, match="max_tenants: belongs to a template"):
        read_config(config_of("a/model", {"a": {"max_tenants": 1}}), tmp_path, "the test")
