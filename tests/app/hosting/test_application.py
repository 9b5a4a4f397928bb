"""The parts of the Serve application that need no running Ray."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest

from sordino.app.config.schema import Config, Pool
from sordino.app.hosting.specs import ClusterSpec, ServiceSpec
from sordino.app.hosting.startup_checks import Promise, promise_key
from sordino.app.inputs.model_files import Model
from sordino.app.launch.local_ray import configure_ray
from sordino.app.planning.calibration import Target
from sordino.app.tenancy.policy import PoolPolicy, TenancySpec
from sordino.metering.bound.schedule import Pace
from sordino.metering.presence import serving_board
from sordino.metering.store import connect, redis_key
from sordino.replicas.backends.base import Capabilities
from tests.app.front import ScriptedEngine, make_config, make_plan
from tests.replicas.models import make_request
from tests.virtual_clock import now, run


@pytest.fixture(autouse=True)
def _configured_ray():
    configure_ray()


def spec_with(**least_replicas):

    pools = {name: {"pace": "none", "replicas": {"min": n}} for name, n in least_replicas.items()}
    config = Config.model_validate(make_config(pools=pools))
    model, prefixes = Model("folder", 4096, 256, (0,), "id"), dict.fromkeys(pools, ())
    deployments = {name: (name, f"{name}-id") for name in pools}
    return ServiceSpec(
        config,
        TenancySpec.of(config, {}, {}),
        dict.fromkeys(pools, model),
        prefixes,
        deployments=deployments,
    )


@pytest.mark.parametrize("later", [{"shared": 1}, {"shared": 1, "idle": 1}])
async def test_a_pool_is_not_awaited_once_it_is_gone_or_up(redis_url, monkeypatch, later):
    from sordino.app.hosting.pool_clients import PoolClients

    monkeypatch.setattr("ray.serve.get_deployment_handle", Mock())
    monkeypatch.setattr("sordino.app.hosting.pool_clients.Peers", Mock())
    async with connect(redis_url) as redis:
        for pool_id in ("shared-id", "idle-id"):
            promise = json.dumps({"invariant": True, "pace": None})
            await redis.set(f"{promise_key(pool_id)}:ready", promise)
        clients = PoolClients(redis)
        await clients.policies(spec := spec_with(shared=1, idle=0))
        assert clients.has_unchecked(spec)
        await clients.policies(spec := spec_with(**later))
        assert not clients.has_unchecked(spec)


def test_listing_replicas_never_starts_a_ray(monkeypatch):
    from ray.serve.exceptions import RayServeException

    from sordino.app.hosting.peers import Peers

    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(RayServeException, match="within a Ray Serve deployment"):
        Peers(Mock())


def test_a_pool_is_woken_again_if_the_replica_that_answered_was_leaving(monkeypatch):
    from sordino.app.hosting import peers, ray_internals

    def notify(targets):
        (callback,) = ray_internals.LongPollClient.call_args.args[1].values()
        callback(targets)

    async def wake():
        if woken_s:
            endpoint = {"host": "h", "port": 1, "certificate": ""}
            new = Mock(replica_metadata={"endpoint": endpoint, "is_clocked": False})
            notify(Mock(running_replicas=[new, Mock(replica_metadata={})]))
        woken_s.append(now())

    async def main():
        nonlocal pool
        pool = peers.Peers(Mock(wake=Mock(remote=wake)))
        return len(await pool.running())

    pool, woken_s = None, []
    for name in ("serve", "CallerLink"):
        monkeypatch.setattr(peers, name, Mock())
    for name in ("LongPollClient", "_get_global_client"):
        monkeypatch.setattr(ray_internals, name, Mock())
    assert (run(main()), woken_s) == (1, [0, 1])


def test_serve_drops_a_frozen_replica_after_half_a_minute():
    from ray.serve._private.constants import REPLICA_HEALTH_CHECK_UNHEALTHY_THRESHOLD as MISSES

    from sordino.app.hosting.application import assemble

    cluster = ClusterSpec("unix:///unused", "epoch", {"shared": 0}, {})
    ingress = assemble(spec_with(shared=1), cluster)[0]._bound_deployment
    *_, meter, [pool] = ingress.init_args
    for deployment in (ingress, meter._bound_deployment, pool._bound_deployment):
        assert MISSES * deployment._deployment_config.health_check_timeout_s == 30


def test_each_pool_and_model_has_a_plain_name_of_its_own():
    from sordino.app.hosting.application import pool_deployment_name

    pools = ["a-b", "a:b", "a%3Ab", "a#b", "a/b", "%(args)s", "東" * 99, "a" * 99, "a" * 98]
    names = {pool_deployment_name(pool, model) for pool in pools for model in ("m1", "m2")}
    assert len(names) == 2 * len(pools)
    assert all(re.fullmatch("[A-Za-z0-9-]{1,64}", name) for name in names)


async def test_an_ingress_takes_on_a_rollouts_pace_and_capabilities_with_its_first_replica(
    redis_url,
):
    from sordino.app.hosting.pool_clients import PoolClients

    old, spec = replace(make_plan().pools["shared"], id="old-id"), spec_with(shared=3)
    promise = Promise(Capabilities(invariant=False), Pace(1, 2, 3))
    async with connect(redis_url) as redis:
        assert await PoolClients(redis).rolled(spec, "shared", old) is old
        await redis.set(promise_key("shared-id"), promise.dumps())
        assert await PoolClients(redis).rolled(spec, "shared", old) is old  # as in a rollback
        for pool_id in ("old-id", "shared-id"):
            await serving_board(redis).post(pool_id, {})
        new = await (pools := PoolClients(redis)).rolled(spec, "shared", old)
        assert await pools.rolled(spec, "shared", new) is new
        adaptive = replace(old, config=Pool(adapt_bits=64))
        assert (await pools.rolled(spec, "shared", adaptive)).pace == old.pace != promise.pace

        await redis.set(promise_key("old-id"), (before := Promise(Capabilities(True))).dumps())
        await redis.delete(redis_key("serving", "shared-id"))  # its only replica has died
        assert (await pools.rolled(spec, "shared", new)).promise == before.id
    assert (new.pace, new.capabilities, new.promise) == (
        promise.pace,
        promise.capabilities,
        promise.id,
    )
    assert new.config == old.config  # which the tenants of the old config rely on


def test_a_request_takes_on_a_newer_promise_only_if_it_differs_in_arithmetic_alone():
    def policy(promise, *capabilities, **more):
        return PoolPolicy(Pool(), None, Capabilities(*capabilities, **more), 99, promise=promise)

    old = policy("old", True, fingerprint="a")
    assert old.promise_after(policy("new", True, fingerprint="b")) == "new"
    assert old.promise_after(policy("new", False)) == "old"


async def test_a_replica_declines_a_request_that_was_admitted_under_another_promise():
    from sordino.app.hosting.services import service_of

    async def tokens(promise, **fields):
        request = replace(make_request([1], 2), promise=promise, **fields)
        return sum([len(frame) async for frame, _ in service.answer(request)])

    spec, new = Mock(adapters=None, reservations=()), Mock(id="new", clock=None)
    service = await service_of(spec, ScriptedEngine(), new, Mock(), "r")
    assert [await tokens(promise) for promise in ("new", "", "old")] == [2, 2, 0]
    assert await tokens("new", is_reserved=True) == 0  # it has no slice to hide that in


@pytest.mark.parametrize(
    ("gpus", "expected"), [(0, (100, 256, True, 8)), (0.5, (100, 2048, False, 32))]
)
def test_a_gpu_has_its_own_defaults_for_what_is_not_stated(gpus, expected):
    from sordino.app.hosting.application import pool_spec_of

    config = Config.model_validate(make_config({"engine": {"max_rows": 100}}))
    spec = replace(spec_with(shared=1), config=config)
    pool = pool_spec_of(spec, "shared", ClusterSpec("", "", {"shared": gpus}, {})).pool
    engine, target = pool.engine, Target.of(pool, 1, gpus > 0)
    sizes = engine.max_rows, target.step_tokens, engine.low_priority, target.concurrency
    assert sizes == expected
