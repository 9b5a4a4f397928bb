"""What an ingress erases when a new config drops a tenant."""

import asyncio

from sordino.app.hosting.departures import Departures
from tests.app.front import Front, make_plan
from tests.virtual_clock import run


def test_only_the_caches_that_a_tenant_leaves_are_purged_in_the_pools_that_remain():
    async def purge(deployment, owner):
        purged.add((deployment, owner))

    async def reload():
        front, tasks = Front(old), set()
        departures = Departures(
            registry=front.registry,
            path=front.path,
            purge=purge,
            is_configured=lambda pool: pool in new.pools,
            tasks=tasks,
        )
        departures.on_new_config(new.tenancy)
        await asyncio.gather(*tasks)

    staying = {"stays": {}, "member": {"cache_group": "kept"}}
    leaving = {"leaves": {}, "moves": {"cache_group": "left"}, "alone": {"pool": "dedicated"}}
    old, new = make_plan(tenants=staying | leaving), make_plan(tenants=staying | {"moves": {}})
    purged = set()
    run(reload())
    assert purged == {("shared", "tenant:leaves"), ("shared", "group:left")}
