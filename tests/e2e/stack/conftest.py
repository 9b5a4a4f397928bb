"""One running service, with the real model, shared by this folder's tests.

It runs in the test process, so that tests can also look at replicas as an operator would.
"""

import pytest

from sordino.app.config.schema import Config
from sordino.app.launch.local import local_service
from tests.replicas.models import SMOLLM
from tests.server import config_of
from tests.upstream import upstream_server

ROOMY = {"queries": 10**6, "bits": 10**6, "concurrent": 100, "per": "366d"}
PUBLIC_PREFIX = "You answer questions for a ferry company, briefly and politely. " * 3 + "Begin."
POOLS = {
    "open": {"pace": "none", "speculation": "ngram", "public_prefixes": [PUBLIC_PREFIX]},
    "paced": {
        "pace": {"first_ms": 400, "prompt_token_ms": 3, "token_ms": 50},
        "adapt_bits": 2048,
        "public_prefixes": [PUBLIC_PREFIX],
    },
    "hopeless": {"pace": {"first_ms": 0, "prompt_token_ms": 0, "token_ms": 5}},
}
TENANTS = {
    **{f"{pool}-{n}": {"pool": pool, "budget": ROOMY} for pool in POOLS for n in "ab"},
    **{f"{pool}-single": {"pool": pool, "budget": ROOMY | {"concurrent": 1}} for pool in POOLS},
    **{name: {"pool": "open", "cache_group": "in-house"} for name in ("sales", "support")},
    "five": {"pool": "open", "budget": ROOMY | {"queries": 5}},
    "poor": {"pool": "hopeless", "budget": {"bits": 90, "per": "30d"}},
    "spent": {"pool": "open", "budget": {"queries": 1, "per": "1d"}},
    **{f"trial-{n}": {"pool": "open", "budget_group": "trials"} for n in range(3)},
}


@pytest.fixture(scope="package")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="package")
def upstreams():
    with upstream_server() as one, upstream_server() as other:
        yield one, other


@pytest.fixture(scope="package")
def service(state_dir, upstreams):
    upstream = {"urls": [each.url for each in upstreams], "exclusive": True}
    config = config_of(
        SMOLLM,
        TENANTS | {"relayed": {"pool": "relayed"}},
        pools=POOLS | {"relayed": {"pace": POOLS["paced"]["pace"], "upstream": upstream}},
        budget_groups={"trials": {"bits": 2, "per": "30d"}},
        listen={"grpc_port": 0, "http_port": 0, "metrics_port": 0},
        meter_replicas=2,
        state_dir=state_dir,
    )
    with local_service(Config.model_validate(config), state_dir, print) as service:
        yield service
