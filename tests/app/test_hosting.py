"""The parts of the Serve application that need no running Ray."""

import json
import re
from unittest.mock import Mock

import pytest

from sordino.app.config import Config
from sordino.app.layout import Layout
from sordino.app.local_ray import configure_ray
from sordino.app.model_files import Model
from sordino.app.preflight import Prepared
from sordino.app.tenancy.roster import Rules
from sordino.app.vetting import findings_key
from sordino.metering.store import connect
from tests.app.front import make_config


@pytest.fixture(autouse=True)
def _configured_ray():
    configure_ray()


def blueprint_with(**least_replicas):
    from sordino.app.hosting.blueprint import Blueprint

    pools = {name: {"pace": "none", "replicas": {"min": n}} for name, n in least_replicas.items()}
    config = Config.model_validate(make_config(pools=pools))
    model, prefixes = Model("folder", 4096, 256, (0,), "id"), dict.fromkeys(pools, ())
    prepared = Prepared(Layout(config), Rules.of(config, {}), model, prefixes)
    return Blueprint("id", prepared, {name: (name, f"{name}-id") for name in pools})


@pytest.mark.parametrize("later", [{"shared": 1}, {"shared": 1, "idle": 1}])
async def test_a_pool_is_not_awaited_once_it_is_gone_or_up(redis_url, monkeypatch, later):
    from sordino.app.hosting.pool_clients import PoolClients

    monkeypatch.setattr("ray.serve.get_deployment_handle", Mock())
    async with connect(redis_url) as redis:
        for pool_id in ("shared-id", "idle-id"):
            findings = json.dumps({"invariant": True, "pace": None})
            await redis.set(f"{findings_key(pool_id)}:ready", findings)
        clients = PoolClients(redis)
        await clients.policies(blueprint := blueprint_with(shared=1, idle=0))
        assert clients.has_unvetted(blueprint)
        await clients.policies(blueprint := blueprint_with(**later))
        assert not clients.has_unvetted(blueprint)


def test_serve_drops_a_frozen_replica_after_half_a_minute():
    from ray.serve._private.constants import REPLICA_HEALTH_CHECK_UNHEALTHY_THRESHOLD as MISSES

    from sordino.app.hosting.application import Site, assemble

    site = Site("unix:///unused", "epoch", {"shared": 0}, {})
    ingress = assemble(blueprint_with(shared=1).prepared, site).application._bound_deployment
    _, meter, [pool] = ingress.init_args
    for deployment in (ingress, meter._bound_deployment, pool._bound_deployment):
        assert MISSES * deployment._deployment_config.health_check_timeout_s == 30


def test_each_pool_and_model_has_a_plain_name_of_its_own():
    from sordino.app.hosting.application import pool_deployment_name

    pools = ["a-b", "a:b", "a%3Ab", "a#b", "a/b", "%(args)s", "東" * 99, "a" * 99, "a" * 98]
    names = {pool_deployment_name(pool, model) for pool in pools for model in ("m1", "m2")}
    assert len(names) == 2 * len(pools)
    assert all(re.fullmatch("[A-Za-z0-9-]{1,64}", name) for name in names)
