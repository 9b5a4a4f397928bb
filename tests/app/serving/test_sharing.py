"""Public prefixes, cache groups and sensitive tenants, as the front sees them."""

import os
from pathlib import Path

import pytest

from sordino.app.config.schema import Config, Pool
from sordino.app.inputs.model_files import find_model
from sordino.app.launch.gpus import cluster_gpu_share, gpu_shares
from sordino.app.launch.preflight import tokenised_prefixes
from sordino.app.protocol.errors import SetupError
from sordino.app.serving.reports import isolation_report
from tests.app.front import PACE, Front, ScriptedEngine, make_plan
from tests.replicas.models import DISTILGPT2, SMOLLM, download, save_tiny
from tests.server import config_of
from tests.virtual_clock import run

PUBLIC = "p" * 70
SLOW_PROMPTS = {"pace": PACE | {"prompt_token_ms": 100}, "public_prefixes": [PUBLIC]}


def test_a_public_prefix_is_due_sooner_for_everyone_and_takes_no_room_in_the_history():
    async def calls():
        tenants = {"a": {"guaranteed_cache_tokens": 32}, "b": {"guaranteed_cache_tokens": 0}}
        front, seen = Front(make_plan(SLOW_PROMPTS, tenants)), []
        for tenant, prompt in [
            ("a", PUBLIC + "x" * 60),
            ("a", PUBLIC + "x" * 60),
            ("b", PUBLIC + "x" * 60),
            ("b", PUBLIC[:64]),
            ("b", "x" + PUBLIC),
        ]:
            call = await front.call(1, tenant, prompt)
            seen.append((call.usage.cached_tokens, round(call.times[0] - call.began_at, 3)))
        return seen

    assert run(calls()) == [(64, 8.6), (128, 2.2), (64, 8.6), (48, 3.6), (0, 9.1)]


def test_a_group_shares_a_scope_but_a_paced_member_is_told_of_its_own_history_alone():
    async def calls():
        tenants = {"a": {"cache_group": "c"}, "b": {"cache_group": "c"}, "c": {}}
        front = Front(make_plan(tenants=tenants), ScriptedEngine(cached_tokens=64))
        answers = [await front.call(1, tenant, "x" * 70) for tenant in "aabc"]
        await front.call(1, "b", cache_salt="user")
        return [request.scope for request in front.engine.requests], [
            a.usage.cached_tokens for a in answers
        ]

    (a, _, b, outsider, salted), cached = run(calls())
    assert a == b and len({a, outsider, salted}) == 3
    assert cached == [0, 64, 0, 0]


def test_a_cache_group_pools_its_members_shares():
    groups = {"a": ("g", 32), "b": ("g", 64), "c": ("h", 16), "d": (None, 48), "e": (None, 0)}
    plan = make_plan(
        tenants={
            name: {"cache_group": group, "guaranteed_cache_tokens": tokens}
            for name, (group, tokens) in groups.items()
        }
    )
    assert [tenant.seat.cache_share_blocks for tenant in plan.tenants.values()] == [6, 6, 1, 3, 0]


def test_the_gate_hides_bursts():
    def times(pool, ready_s):
        async def call():
            return (await Front(make_plan(pool), ScriptedEngine(ready_s)).call(12)).times

        return run(call())

    bursts, steady = (lambda n: 0.1 * (n // 4)), (lambda n: 0.1 * n)
    assert times({}, bursts) == times({}, steady)
    assert times({"pace": "none"}, bursts) != times({"pace": "none"}, steady)


def test_the_isolation_report_names_each_control():
    def modes(pool, tenant):
        plan = make_plan(pool, {"a": tenant})
        report = isolation_report(plan.tenants["a"], plan.pools["shared"])
        layers = ("cache_scope", "prefix_sharing", "batch_isolation", "speculation", "frames")
        testable = any("can test for" in gap for gap in report["outside_the_bound"])
        return " ".join(report[layer]["mode"] for layer in layers), testable

    pool = {"speculation": "ngram", "public_prefixes": [PUBLIC]}
    assert modes({}, {}) == ("tenant none shared_invariant none padded_by_default", False)
    assert modes(pool, {"sensitive": True}) == ("tenant public own_invariant none padded", False)
    assert modes(pool, {"cache_group": "g"}) == (
        "cache_group public_and_group shared_invariant ngram_masked padded_by_default",
        False,
    )
    assert modes({"pace": "none", "speculation": "ngram"}, {"cache_group": "g"}) == (
        "cache_group group shared_invariant ngram_visible padded_by_default",
        True,
    )


def config_with(pools, model="m"):
    return Config.model_validate(config_of(model, {"a": {"pool": "p"}}, pools=pools))


@pytest.mark.parametrize(("name", "forms"), [(SMOLLM, 2), (DISTILGPT2, 1)])
@pytest.mark.slow
def test_a_prefix_has_a_chat_form_where_the_model_has_chats(name, forms, tmp_path):
    model = find_model(download(name), tmp_path)
    config = config_with({"p": {"public_prefixes": ["Be brief."]}, "q": {}})
    prefixes = tokenised_prefixes(config, dict.fromkeys(config.pools, model))
    assert (len(prefixes["p"]), prefixes["q"]) == (forms, ())
    with pytest.raises(SetupError, match=r"pools.p.public_prefixes.0: has 9\d\d\d tokens"):
        tokenised_prefixes(config_with({"p": {"public_prefixes": [" a" * 9000]}}), {"p": model})


def test_gpus_are_divided_so_that_every_replica_has_a_place():
    pools = {
        "p": {"replicas": {"min": 1, "max": 3}},
        "q": {"engine": {"gpus": 0.6}},
        "r": {"engine": {"device": "cpu"}},
    }
    assert gpu_shares(config_with(pools), 1) == {"p": 0.13, "q": 0.6, "r": 0}
    assert gpu_shares(config_with(pools), 2) == {"p": 0.4, "q": 0.6, "r": 0}
    assert gpu_shares(config_with(pools), 4) == {"p": 1, "q": 0.6, "r": 0}
    assert gpu_shares(config_with({"p": {}}), 0) == {"p": 0}
    assert gpu_shares(config_with({"p": {"engine": {"quantization": "int8"}}}), 1) == {"p": 0}
    sharded = {"p": {}, "q": {"engine": {"backend": "vllm", "gpus": 4}}}
    assert gpu_shares(config_with(sharded), 5) == {"p": 1, "q": 4}
    with pytest.raises(SetupError, match="3 are too few"):
        gpu_shares(config_with(sharded), 3)
    with pytest.raises(SetupError, match=r"pools\.q\.engine\.gpus: the machine's 0 are too few"):
        gpu_shares(config_with(pools), 0)
    with pytest.raises(SetupError, match=r"pools\.p: no GPU is left"):
        gpu_shares(config_with(pools | {"q": {"engine": {"gpus": 1}}}), 1)


@pytest.mark.parametrize(
    ("engine", "without_gpus", "with_gpus"),
    [
        ({}, 0, 1),
        ({"device": "cuda"}, 1, 1),
        ({"gpus": 0.5}, 0.5, 0.5),
        ({"device": "cpu", "gpus": 0.5}, 0, 0),
    ],
)
def test_what_an_engine_reserves_on_a_cluster(engine, without_gpus, with_gpus):
    pool = Pool(engine=engine)
    assert [cluster_gpu_share(pool, has) for has in (False, True)] == [without_gpus, with_gpus]


def test_a_node_gets_the_model_that_was_deployed_or_none(tmp_path):
    pinned = f"{SMOLLM}@{Path(download(SMOLLM)).name}"
    assert find_model(pinned, tmp_path, on_cluster=True).folder_here(True) == download(SMOLLM)
    assert config_with({"p": {}}, pinned).model_name("p") == SMOLLM
    model = find_model(save_tiny(tmp_path), tmp_path, on_cluster=True)
    assert model.folder_here(True) == str(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as weights:
        weights.seek(-100, os.SEEK_END)
        weights.write(b"retrained")
    with pytest.raises(SetupError, match="not the one that was deployed"):
        model.folder_here(True)
