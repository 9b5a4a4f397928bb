"""Every process pays for its imports at each start, and these libraries take seconds."""

import subprocess
import sys

import pytest

from tests.server import PATIENCE_S

HEAVY = {"torch", "transformers", "numba", "scipy", "matplotlib"}


def loaded_by(*modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=PATIENCE_S)
    return set(said.split())


def test_the_command_starts_without_heavy_libraries_ray_or_the_front():
    assert not loaded_by("sordino.app.cli") & {*HEAVY, "ray", "sordino.app.serving.handler"}


@pytest.mark.slow
def test_the_launcher_and_the_deployments_load_heavy_libraries_only_when_they_need_them():
    loaded = loaded_by("sordino.app.cli.service.serve", "sordino.app.cluster")
    assert {f"sordino.app.hosting.{name}" for name in ("ingress", "meter", "pool")} <= loaded
    assert not loaded & HEAVY
