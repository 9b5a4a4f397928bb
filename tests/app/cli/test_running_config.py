"""Commands go by the config in force, whatever has become of the file."""

import asyncio
import json

import pytest

from sordino.app.config.schema import Config
from sordino.app.tenancy.policy import TenancySpec
from sordino.app.tenancy.running import RunningConfig, running_config
from sordino.metering.directory.keys import hash_key, key_id
from sordino.metering.presence import Heartbeats
from sordino.metering.store import connect
from tests.app.front import make_config
from tests.server import write_config

TRIAL = {"trial": {"budget": {"bits": 100, "per": "90m"}}}


def running(fields, environ=None, hosts=None):
    config = Config.model_validate(fields)
    return RunningConfig(TenancySpec.of(config, environ or {}, hosts or {}), config.pools)


async def start(redis, config):
    await config.publish(redis)
    await Heartbeats(redis).beat("ingress", "one")


@pytest.mark.parametrize("is_running", [True, False])
def test_an_edited_file_counts_only_once_the_service_has_stopped(
    sordino, redis_url, tmp_path, is_running
):
    async def serve():
        tenants = {"a": {"key_sha256": None, "key_env": "A", "budget": {"bits": 1}}}
        live = make_config({"max_exposure_bits": 150}, tenants, templates=TRIAL)
        async with connect(redis_url) as redis:
            await start(redis, running(live, {"A": "a"}))
            if not is_running:
                await Heartbeats(redis).withdraw("ingress", "one")

    asyncio.run(serve())
    edited = {"templates": TRIAL | {"paid": {}}, "redis": redis_url}
    write_config(
        tmp_path, make_config({"pace": "none", "max_exposure_bits": 9999}, {"b": {}}, **edited)
    )
    assert "Error" not in sordino("tenant", "add", "first", "--template", "trial")
    assert [
        "max_exposure_bits of 150" in sordino("tenant", "add", "second", "--template", "trial"),
        "must be one of" in sordino("tenant", "add", "third", "--template", "paid"),
        "Error" not in sordino("key", "revoke", key_id(hash_key("a"))),
        json.loads(sordino("status", "--json"))["pools"]["shared"]["paced"],
    ] == [is_running] * 4


async def test_it_is_read_back_whole_and_holds_no_prompt_or_engine_argument(redis_url):
    engine = {"backend": "vllm", "args": ["--hf-token", "canary"]}
    pools = {
        "shared": {
            "nodes": "x",
            "engine": engine,
            "adapt_bits": 2048,
        },
        "b": {"nodes": "y", "upstream": {"urls": ["http://127.0.0.1:1"]}},
        "dedicated": {
            "public_prefixes": ["canary"],
            "adapt_bits": 2048,
            "replicas": {"min": 1, "max": 3, "grow_after": "1m"},
        },
    }
    tenants = {
        "a": {"budget_group": "g", "adapters": {"own": {"path": "/x"}}},
        "c": {"pool": "dedicated", "dedicated": {"pace": "none"}},
    }
    groups, templates = (
        {"g": {"bits": 5000, "per": "2h"}},
        {"t": TRIAL["trial"] | {"budget_group": "g"}},
    )
    fields = make_config(None, tenants, pools=pools, budget_groups=groups, templates=templates)
    config = running(fields, hosts={"x": {"h"}, "y": {"h"}})
    async with connect(redis_url) as redis:
        assert await running_config(redis) is None
        await start(redis, config)
        read = await running_config(redis)
    assert read.tenancy == config.tenancy
    assert "b" in read.tenancy.meeting["shared"]
    for fact in ("is_gated", "level_bits", "size", "is_exclusive"):
        assert all(
            getattr(p, fact) == getattr(config.pools[n], fact) for n, p in read.pools.items()
        )
    assert b"canary" not in config.stored[1]
