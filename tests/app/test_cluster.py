"""The builder, which `sordino deploy`, `serve deploy` and KubeRay all go through."""

import os
import subprocess
import sys

import pytest

from tests.server import PATIENCE_S, config_of, write_config

# In a process of its own, since Ray reads its mode once. It stops where it would first ask Ray.
BUILD = """
import sys, ray
from sordino.app.cluster import build

ray.nodes = lambda: sys.exit("It went on to the nodes.")
build({"config": sys.argv[1]})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "outcome"),
    [("disabled", "Start each node with RAY_AUTH_MODE=token"), ("token", "It went on")],
)
def test_nothing_is_built_for_a_cluster_that_asks_for_no_token(tmp_path, redis_url, mode, outcome):
    path = write_config(tmp_path, config_of("a/model", {"a": {}}, redis=redis_url))
    result = subprocess.run(
        [sys.executable, "-c", BUILD, path],
        env=os.environ | {"RAY_AUTH_MODE": mode},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert outcome in result.stderr
