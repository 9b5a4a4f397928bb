import re

import pytest

from sordino.app.config.loading import load_config
from sordino.app.config.placement import exposed_neighbours, may_meet
from sordino.app.launch.preflight import checked_tenancy
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.budget import NO_LIMIT, Amounts
from sordino.metering.directory.keys import hash_key

MINIMAL = "model: m\ntenants:\n  acme: {key_env: A}\n"
SENSITIVE = MINIMAL + "  b: {key_env: B, sensitive: true}\n"
UPSTREAM = MINIMAL + "pools: {shared: {upstream: {urls: ['http://h:1']}"
VLLM = MINIMAL + "pools: {shared: {engine: {backend: vllm"
SENSITIVE_ON_VLLM = VLLM.replace("A}", "A, sensitive: true}\n  b: {key_env: B}")
KEYS = {"A": "key-a", "B": "key-b"}


def resolve_tenants(config):
    return checked_tenancy(config, {}).tenants


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)

    def load(text):
        path = tmp_path / "sordino.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path)

    return load


def test_two_fields_give_a_paced_pool_and_a_finite_budget(load, tmp_path):
    config = load(MINIMAL)
    acme = resolve_tenants(config)["acme"]
    assert config.pools[acme.pool].is_gated
    assert acme.account.limits == Amounts(10_000, 5_000_000, 1_024_000_000)
    assert list((rules := checked_tenancy(config, {})).keys) == [hash_key("key-a")]
    assert "key-a" not in repr(rules)
    assert config.state_dir == tmp_path / ".sordino"


@pytest.mark.parametrize(
    "saved",
    [
        MINIMAL.replace("\n", "\r\n").encode(),
        MINIMAL.encode("utf-8-sig"),
        MINIMAL.encode("utf-16"),
        "---\n# a note\n" + MINIMAL + "listen:\nredis:\n",
        MINIMAL.replace("A}", "A, budget: {per: 3600s, tokens: 5_000_000, queries: '10000'}}"),
        MINIMAL.replace("A}", "A, budget: {per: 60 m}, sensitive: no}"),
        MINIMAL.replace("A}", "A, budget: {per: 1 Hour}, cache_group: none}"),
        MINIMAL + "pools: {shared: {pace: Auto, speculation: off}}",
        '{"model": "m", "tenants": {"acme": {"key_env": "A"}}}',
    ],
)
def test_files_as_people_save_them_load_alike(load, saved):
    assert load(saved).model_dump() == load(MINIMAL).model_dump()


def test_names_stay_as_typed_and_anchors_merge(load):
    config = load(
        "model: m\npools: {p: {pace: off}}\n"
        "tenants:\n  007: &base {key_env: A, prompt_lanes: 3}\n  no: {<<: *base, key_env: B}\n"
    )
    assert list(config.tenants) == ["007", "no"]
    assert (config.tenants["no"].prompt_lanes, config.pools["p"].pace) == (3, "none")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "tenants: is required"),
        ("- a list", "must be a mapping"),
        ("model: [", "line 1: not valid YAML"),
        ("model: caf\xe9".encode("latin-1"), "not UTF-8"),
        (MINIMAL + "  acme: {key_env: B}", "line 4: not valid YAML: 'acme' is set twice"),
        (MINIMAL + "drain_s: !!int x", "line 4: not valid YAML"),
        (MINIMAL + "---\n" + MINIMAL, "expected a single document"),
        pytest.param("model: " + "[" * 2000, "nested too deeply", id="deep"),
        (MINIMAL.replace("  acme", "\xa0\xa0acme"), "no-break spaces"),
        (MINIMAL.replace("A}", "A, budget: {tokens: 5,000}}"), "without commas"),
        (MINIMAL.replace("A}", "A, budget: {per: 500ms}}"), "budget.per: needs a number and a"),
        (MINIMAL + "lisen: {}", "lisen: is not a setting; did you mean listen?"),
        (MINIMAL + "pace: none", "pace: does not belong at this level"),
        (MINIMAL + "pools: {p: {pace: fast}}", "pools.p.pace: must be auto, none, or"),
        (MINIMAL + "pools: {p: {pace: }}", "pools.p.pace: must be auto, none, or"),
        (MINIMAL + "pools: {p: {pace: {first_ms: 1}}}", "pools.p.pace.token_ms: is required"),
        (MINIMAL + "pools: {p: {adapt_bits: 8}}", "pools.p: adapt_bits: under 64 an hour"),
        (MINIMAL + "pools: {p: {pace: none, adapt_bits: 99}}", "needs a pace to adapt"),
        (MINIMAL + "pools: {p: {pace: none, shadow: true}}", "pools.p: shadow tries out a pace"),
        (MINIMAL + "pools: {p: {replicas: {min: 0}}}", "pools.p.replicas.min"),
        (MINIMAL + "pools: {p: {}, q: {}}", "tenants.acme.pool: no pool is named 'shared'"),
        (MINIMAL + "listen: {http_port: 9000}", "grpc_port and http_port must differ"),
        (MINIMAL + "redis: sk-secret@ledger", "redis: must be a redis://"),
        (MINIMAL + "  b: {key_env: sk-secret}", "tenants.b.key_env: must be the name of an env"),
        (MINIMAL + "  b: {key: sk-secret}", "tenants.b.key: is not a setting"),
        (MINIMAL + "  b: {key_sha256: sk-secret}", "must be 64 hexadecimal digits"),
        (MINIMAL + "  b:", "tenants.b: needs exactly one of key_env and key_sha256"),
        (MINIMAL + "  b: {key_env: B, budget: {per: 60}}", "budget.per: needs a number and a unit"),
        (MINIMAL + "  b: {key_env: B, budget: {bits: -1}}", "tenants.b.budget.bits"),
        (MINIMAL + "  b: {key_env: B, budget_group: g}", "no budget group is named 'g'"),
        (MINIMAL + "  b: {key_env: B, sensitive: true, cache_group: g}", "tenants.b: a sensitive"),
        (SENSITIVE + "pools: {shared: {pace: none}}", "b.sensitive: needs a paced pool, or one of"),
        (SENSITIVE + "pools: {shared: {shadow: true}}", "b.sensitive: needs a paced pool"),
        (SENSITIVE + "pools: {shared: {}, q: {pace: none}}", "b.sensitive: pool q has no enforced"),
        (MINIMAL + "pools: {shared: {speculation: eagle}}", "speculation: Input should be 'none'"),
        (MINIMAL + "pools: {shared: {public_prefixes: Be brief}}", "public_prefixes: Input should"),
        (UPSTREAM.replace("//", "//me:sk-secret@") + "}}", "with no password"),
        (UPSTREAM + ", speculation: ngram}}", "speculation: does not apply to an upstream"),
        (UPSTREAM + ", replicas: {max: 2}}}", "replicas.max: does not apply"),
        (UPSTREAM + "}, q: {upstream: {urls: ['http://h:1/v1/']}}}", "shared has one of them too"),
        (UPSTREAM.replace("A}", "A, sensitive: true}") + "}}", "with `exclusive: true`"),
        (VLLM + ", args: [--host, 0.0.0.0]}}}", "--host cannot be given: vLLM listens"),
        (VLLM + ", args: [--api_key=sk-secret]}}}", "--api-key cannot be given"),
        (VLLM + ", args: [--enable-log-requests]}}}", "log or trace tenants' text"),
        (VLLM + ", args: [--dtype half]}}}", "give --dtype and its value as two items"),
        (VLLM + ", args: [--max-model-len, 32k]}}}", "needs a plain number"),
        (VLLM + ", args: [--max-num-seqs, 9], max_rows: 8}}}", "by another name, and the two"),
        (VLLM + ", gpus: 1.5}}}", "needs a whole number"),
        (VLLM + ", quantization: int8}}}", "for the built-in engine on the CPU"),
        (VLLM + "}, speculation: ngram}}", "speculation: does not apply to vLLM"),
        (SENSITIVE_ON_VLLM + ", args: [-pp, 2]}}}", "-pp, and is needed for a sensitive tenant"),
        (SENSITIVE_ON_VLLM + "}, task: embed}}", "pool to itself"),
        (
            VLLM + ", args: [--async_scheduling]}, public_prefixes: [Hello]}}",
            "--async-scheduling, and is needed for public_prefixes",
        ),
        (VLLM.replace("backend: vllm", "gpus: 2}}}"), "needs a whole number and `backend: vllm`"),
        (VLLM.replace("backend: vllm", "args: [-O3]}}}"), "are for `backend: vllm`"),
        (MINIMAL + "format: 2", "format: this release reads only format 1, not 2"),
        (MINIMAL + "redis: redis+sentinel://:sk-secret@one,two", "redis: must be a redis://"),
        (MINIMAL + "front_nodes: a b", "front_nodes: must be a label's value"),
        (MINIMAL + "listen: {metrics_port: 8000}", "metrics_port must differ"),
        (MINIMAL + "admin: {key_env: A}", "tenants.acme and admin have the same key"),
        (MINIMAL + "service_keys: {s: {key_env: B, templates: [t]}}", "no template is named 't'"),
        (MINIMAL + "templates: {t: {pool: dedicated}}", "only a tenant in this file"),
        (MINIMAL + "templates: {t: {budget_grup: g}}", "did you mean budget_group?"),
        (MINIMAL + "pools: {p: {pace: none}}\ntemplates: {t: {sensitive: true}}", "t.sensitive"),
        (MINIMAL + "  b: {key_env: B, dedicated: {pace: none}}", "`pool: dedicated`, which is not"),
        (MINIMAL + "  b: {key_env: B, pool: 'dedicated:acme'}", "no pool is named"),
        (MINIMAL + "pools: {shared: {max_exposure_bits: 1000}}", "add up to 1024 bits an hour"),
        (MINIMAL + "  b: {key_env: UNSET}", "the environment variable UNSET is not set"),
        (MINIMAL + "  b: {key_env: A}", "tenants.acme and tenants.b have the same key"),
        (MINIMAL + "  b: {key_env: B, guaranteed_cache_tokens: 40000}", "7232 more than the cache"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause_and_never_its_secrets(load, text, cause):
    with pytest.raises(SetupError, match=re.escape(cause)) as refusal:
        resolve_tenants(load(text))
    assert "sk-secret" not in str(refusal.value)


def test_a_sensitive_tenant_may_have_a_paced_pool_or_an_unpaced_one_to_itself(load):
    alone = SENSITIVE.replace("true}", "true, pool: own}") + "pools: {shared: , own: {pace: none}}"
    for text in (SENSITIVE, alone):
        assert resolve_tenants(load(text))["b"].sensitive


def test_vllms_arguments_are_read_as_its_users_write_them(load, tmp_path):
    listed = "command: [env/bin/vllm], args: [--max-num-seqs, 9, --max_model_len=65536, -O3]"
    typed = "command: env/bin/vllm, args: --max-num-seqs 9 --max_model_len=65536 -O3"
    one, other = (load(f"{VLLM}, {each}}}}}}}").pools["shared"].engine for each in (listed, typed))
    assert one == other
    assert one.command == [f"{tmp_path}/env/bin/vllm"]
    assert (one.max_rows, one.context_tokens, one.kv_cache_tokens) == (9, 65_536, 65_536)


def test_a_group_limits_only_what_it_names_and_is_one_party(load):
    config = load(
        MINIMAL.replace("A}", "A, budget_group: g, prompt_lanes: 9}")
        + "  g: {key_env: B, guaranteed_cache_tokens: 768}\nbudget_groups: {g: {bits: 2.5}}"
    )
    acme, namesake = resolve_tenants(config).values()
    assert acme.group.limits == Amounts(NO_LIMIT, NO_LIMIT, 2_500_000)
    assert (acme.party_lanes, acme.party != namesake.party) == (1, True)
    assert (acme.seat.guaranteed_blocks, namesake.seat.guaranteed_blocks) == (1000, 48)


@pytest.mark.parametrize(
    ("other", "exposed"), [("{}", ()), ("{pace: none}", ("b",)), ("{shadow: true}", ("b",))]
)
def test_a_pool_is_exposed_by_a_neighbour_without_a_gate(load, other, exposed):
    config = load(MINIMAL + f"pools: {{shared: {{}}, b: {other}}}")
    assert exposed_neighbours(config, {}, "shared") == exposed


def test_a_dedicated_tenant_has_a_pool_from_the_pattern_and_its_own_settings(load):
    config = load(
        MINIMAL + "  b: {key_env: B, pool: dedicated, dedicated: {replicas: {min: 0, max: 3}}}\n"
        "pools: {main: {}, dedicated: {pace: none, replicas: {max: 9}}}"
    )
    own = config.pools["dedicated:b"]
    assert (list(config.pools), config.members["tenants.acme"][1]) == (
        ["main", "dedicated:b"],
        ["main"],
    )
    assert (own.pace, own.query_bits, own.replicas.min, own.replicas.most) == ("none", 0, 0, 3)
    alone = load(MINIMAL.replace("A}", "A, pool: dedicated}"))
    assert [pool.is_gated for pool in alone.pools.values()] == [True]
    assert list(load(MINIMAL).pools) == ["shared"]


def test_pools_are_apart_only_if_their_nodes_differ_and_share_no_host(load):
    config = load(
        SENSITIVE + "front_nodes: front\npools: {shared: {nodes: one}, q: {pace: none, nodes: two}}"
    )
    apart = {"one": {"h1"}, "two": {"h2"}, "front": {"h3"}}
    assert checked_tenancy(config, apart).tenants["b"].sensitive
    assert not may_meet(config.pools["shared"].nodes, config.front_nodes, apart)
    for together, hosts in (
        (config, {"one": {"h1"}, "two": {"h1", "h2"}, "front": {"h1"}}),
        (config.on_one_machine(), {}),
    ):
        assert may_meet(together.pools["shared"].nodes, together.front_nodes, hosts)
        with pytest.raises(SetupError, match="pool q has no enforced pace"):
            checked_tenancy(together, hosts)
