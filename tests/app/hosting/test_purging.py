"""What an ingress erases when a new config drops a tenant."""

import asyncio
from types import SimpleNamespace

from sordino.app.launch.local_ray import configure_ray
from tests.app.front import Front, make_plan
from tests.virtual_clock import run


def test_only_the_caches_that_a_tenant_leaves_are_purged_in_the_pools_that_remain():
    configure_ray()
    from sordino.app.hosting.ingress import Ingress

    class Unstarted(Ingress):
        def __init__(self):
            pass

        def __del__(self):
            pass

    async def purge(deployment, owner):
        purged.add((deployment, owner))

    async def reload():
        front, ingress = Front(old), Unstarted()
        ingress._registry, ingress._path, ingress._tasks = front.registry, front.path, set()
        ingress._pools, ingress._pool_configs = SimpleNamespace(purge=purge), new.pools
        ingress._purge_for_leavers(new.tenancy)
        await asyncio.gather(*ingress._tasks)

    staying = {"stays": {}, "member": {"cache_group": "kept"}}
    leaving = {"leaves": {}, "moves": {"cache_group": "left"}, "alone": {"pool": "dedicated"}}
    old, new = make_plan(tenants=staying | leaving), make_plan(tenants=staying | {"moves": {}})
    purged = set()
    run(reload())
    assert purged == {("shared", "tenant:leaves"), ("shared", "group:left")}
