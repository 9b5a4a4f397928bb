"""A Ray cluster that asks for no token."""

import pytest

from tests.e2e.cluster.nodes import has_only_loopback, ray_cluster
from tests.server import config_of
from tests.valkey import free_port, valkey


@pytest.mark.skipif(not has_only_loopback(), reason="needs a network namespace with loopback alone")
def test_nothing_is_deployed_on_it_even_by_a_client_that_has_a_token(tiny_model, tmp_path):
    with (
        valkey(tmp_path, port := free_port()),
        ray_cluster(tmp_path, [("any", 0)], RAY_AUTH_MODE="disabled") as cluster,
    ):
        pools = {"shared": {"pace": "none"}}
        config = config_of(tiny_model, {"a": {}}, redis=f"redis://127.0.0.1:{port}", pools=pools)
        cluster.env["RAY_AUTH_MODE"] = "token"
        with pytest.raises(AssertionError, match="Start each node with RAY_AUTH_MODE=token"):
            cluster.deploy(config)
        assert not cluster.processes("ServeReplica")
