"""One running service, with real models, shared by this folder's tests.

It runs in the test process, so that tests can also look at replicas as an operator would.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sordino.app.config.loading import load_config
from sordino.app.launch.local import local_service
from tests.e2e.helpers import ENGINE, config_of
from tests.e2e.stack.routes import grpc_client
from tests.replicas.models import MINILM, SMOLLM, save_tiny
from tests.server import PATIENCE_S, write_config
from tests.upstream import upstream_server

ROOMY = {"queries": 10**6, "bits": 10**6, "concurrent": 100, "per": "366d"}
# For counting what is spent: it takes most of an hour to refill by one.
SMALL = {"queries": 1000, "tokens": 10**4, "bits": 10**4, "per": "366d"}
PUBLIC_PREFIX = "You answer questions for a ferry company, briefly and politely. " * 3 + "Begin."
POOLS = {
    "open": {"pace": "none", "speculation": "ngram", "public_prefixes": [PUBLIC_PREFIX]},
    "paced": {
        "pace": {"first_ms": 400, "prompt_token_ms": 3, "token_ms": 50},
        "adapt_bits": 2048,
        "aliases": ["chat"],
        "public_prefixes": [PUBLIC_PREFIX],
    },
    "hopeless": {
        "model": "./tiny",
        "pace": {"first_ms": 0, "prompt_token_ms": 0, "token_ms": 1},
        "adapters": None,
    },
    "vectors": {"model": MINILM, "task": "embed", "adapt_bits": 2048},
}
THREE_MODELS = ["paced", "hopeless", "vectors"]
WITH_SMOLLM = ["open", "paced"]
TENANTS = {
    **{f"{pool}-{n}": {"pool": pool, "budget": ROOMY} for pool in WITH_SMOLLM for n in "ab"},
    **{
        f"{pool}-single": {"pool": pool, "budget": ROOMY | {"concurrent": 1}}
        for pool in WITH_SMOLLM
    },
    **{name: {"pool": "open", "cache_group": "in-house"} for name in ("sales", "support")},
    **{f"{pool}-counted": {"pool": pool, "budget": SMALL} for pool in WITH_SMOLLM},
    "three-a": {"pools": THREE_MODELS, "budget": SMALL},
    "three-b": {"pools": THREE_MODELS, "budget": {"bits": 10**6}},
    "small": {"pool": "hopeless", "budget": ROOMY},
    "flexible": {"pool": "hopeless", "budget": ROOMY | {"concurrent": 1}},
    "refused": {"pool": "paced"},
    "relayed": {"pool": "relayed"},
    "five": {"pool": "open", "budget": ROOMY | {"queries": 5}},
    "poor": {"pool": "hopeless", "budget": {"bits": 90, "per": "366d"}},
    "spent": {"pool": "open", "budget": {"queries": 1, "per": "1d"}},
    **{f"trial-{n}": {"pool": "open", "budget_group": "trials"} for n in range(3)},
}


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """It holds the service's config, its state and a tiny model."""
    folder = tmp_path_factory.mktemp("stack")
    save_tiny(folder / "tiny")
    (folder / "tiny" / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    return folder


@pytest.fixture(scope="package")
def upstreams():
    with upstream_server() as one, upstream_server() as other:
        yield one, other


@pytest.fixture(scope="package")
def service(folder, upstreams):
    upstream = {"urls": [each.url for each in upstreams], "exclusive": True}
    usual = {"engine": ENGINE, "give_up_s": PATIENCE_S}
    pools = {name: pool | usual for name, pool in POOLS.items()}
    pools["relayed"] = {"pace": POOLS["paced"]["pace"], "upstream": upstream}
    config = config_of(
        SMOLLM,
        TENANTS,
        pools=pools,
        budget_groups={"trials": {"bits": 2, "per": "30d"}},
        meter_replicas=2,
    )
    with local_service(load_config(write_config(folder, config)), folder, print) as service:
        yield service


@pytest.fixture(scope="package", autouse=True)
def flex_flex_and_default(service):
    """Three calls at once, for a tenant with one slot.

    A flex request's first token is due after 15 s, so they run beside the other tests.
    """

    def ask(tier):
        return client.complete("Hi", max_tokens=4, temperature=0, service_tier=tier)

    with ThreadPoolExecutor(3) as threads, grpc_client(service, "flexible") as client:
        yield [threads.submit(ask, tier) for tier in ("flex", "flex", "default")]
