"""A reservation that could not hide its party is refused, and the others divide the cache."""

import re

import pytest

from sordino.app.config.reservations import least_stall_bits
from sordino.app.config.schema import Config
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.cache_shares import CacheShares
from tests.app.front import make_config

BANK = {"reserved_share": 0.25}
GROUP = {"budget_groups": {"g": BANK}}
HELD = "since it holds a reservation"
NONE_LEFT = "each of its 1 reservations takes at least one, which leaves none for anyone else"


def config_of(pool=None, tenants=None, **sections):
    tenants = {"bank": BANK, "a": {}} | (tenants or {})
    return Config.model_validate(
        make_config({"front_ms": None} | (pool or {}), tenants, **sections)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"tenants": {"bank": BANK | {"budget_group": "g"}}, "budget_groups": {"g": {}}},
            "tenants.bank.reserved_share: a budget group's members see each other, so reserve for "
            "all of g, or take this tenant out of it",
        ),
        (
            {"tenants": {"bank": BANK | {"cache_group": "c"}, "a": {"cache_group": "c"}}},
            "tenants.bank.cache_group: tenants.a is in c too, and could see what this reserved",
        ),
        (
            {"tenants": {name: BANK | {"cache_group": "c"} for name in ("bank", "a")}},
            "tenants.bank.cache_group: tenants.a is in c too",
        ),
        (
            {
                "tenants": {"a": {"budget_group": "g", "cache_group": "c"}},
                "templates": {"t": {"cache_group": "c"}},
                **GROUP,
            },
            "tenants.a.cache_group: templates.t is in c too",
        ),
        (
            {"pool": {"task": "embed"}},
            "tenants.bank: has a reserved_share, which an embedding pool cannot keep",
        ),
        (
            {"pool": {"engine": {"backend": "vllm", "args": ["--speculative-config", "{}"]}}},
            "cannot run with --speculative-config, and is needed for a reserved_share",
        ),
        (
            {"pool": {"engine": {"backend": "vllm"}, "adapters": {}}},
            "pools.shared: on vLLM, cannot have both adapters and a reserved_share",
        ),
        (
            {"pool": {"upstream": {"urls": ["http://127.0.0.1:1/v1"]}}},
            "pools.shared: has a tenant with a reserved_share, and an upstream cannot keep one",
        ),
        (
            {"pool": {"pace": "none", "replicas": {"min": 0}}},
            f"pools.shared.replicas.min: must be at least 1, {HELD}",
        ),
        ({"pool": {"front_ms": 29}}, f"pools.shared.front_ms: must be at least 30, {HELD}"),
        (
            {"pool": {"stall_bits": least_stall_bits(2) - 1}, "ingress_replicas": 2},
            f"pools.shared.stall_bits: must be at least {least_stall_bits(2)}, to cover the links "
            "of 2 ingress processes",
        ),
        (
            {"tenants": {"a": {"reserved_share": 0.7}}},
            "pools.shared: its tenants' reserved shares add up to 0.95, and may take 0.9 at most",
        ),
        ({"pool": {"engine": {"max_rows": 1}}}, f"pools.shared.engine.max_rows: {NONE_LEFT}"),
        ({"pool": {"adapters": {"slots": 1}}}, f"pools.shared.adapters.slots: {NONE_LEFT}"),
        (
            {
                "pool": {"engine": {"max_step_tokens": 16}},
                "tenants": {f"t{n}": {"reserved_share": 0.01} for n in range(12)},
            },
            "pools.shared.engine.max_step_tokens: each of its 13 reservations takes at least one",
        ),
        (
            {"pool": {"engine": {"kv_cache_tokens": 500}}},
            "pools.shared.engine.kv_cache_tokens: a reserved_share of 0.25 gets 125 of them, and "
            "needs 128",
        ),
    ],
)
def test_a_reservation_is_refused_with_its_reason(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        config_of(**settings)


def test_the_least_of_each_setting_is_taken_and_the_fronts_clock_comes_on():
    engine = {"kv_cache_tokens": 512, "max_rows": 3}
    pool = {"pace": "none", "stall_bits": least_stall_bits(1), "engine": engine}
    members = {name: {"budget_group": "g", "cache_group": "c"} for name in ("x", "y")}
    config = config_of(pool, members, budget_groups={"g": {"reserved_share": 0.65}})
    assert [each.party for each in config.reservations("shared")] == ["group:g", "tenant:bank"]
    assert config.pools["shared"].front_s == 0.03


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        (
            {"bank": BANK | {"guaranteed_cache_tokens": 1030}},
            "tenant:bank's guaranteed_cache_tokens add up to 6 more than its reserved_share of the "
            "cache holds.",
        ),
        (
            {"a": {"guaranteed_cache_tokens": 3080}},
            "its tenants' guaranteed_cache_tokens add up to 8 more than the cache holds.",
        ),
    ],
)
def test_guarantees_must_fit_in_their_own_part_of_the_cache(tenants, message):
    config = config_of({"engine": {"kv_cache_tokens": 4096}}, tenants)
    with pytest.raises(SetupError, match=f"pools.shared.engine.kv_cache_tokens: {message}"):
        CacheShares(config, "shared")


def test_a_guarantee_takes_room_only_from_its_own_part_of_the_cache():
    tenants = {"a": {"guaranteed_cache_tokens": 1024}, "b": {"guaranteed_cache_tokens": 0}}
    shares = CacheShares(config_of({"engine": {"kv_cache_tokens": 4096}}, tenants), "shared")
    (reservation,) = shares.reservations
    assert shares.room_tokens("bank", reservation) == 1024
    assert [shares.room_tokens(name, None) for name in "ab"] == [3072, 2048]
    assert [shares.guaranteed_blocks(name) for name in ("bank", "a", "b")] == [32, 64, 0]
