import os
from pathlib import Path
from unittest import mock

import pytest

from tests.e2e.helpers import SPARING_RAY
from tests.replicas.models import save_tiny

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file or folder here in one process of `--dist loadgroup`, with its server."""
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(HERE).parts[0]))


@pytest.fixture(scope="package", autouse=True)
def usual_environment():
    """Suit the environment to a busy machine, and yield the one from before."""
    usual = dict(os.environ)
    folders = str(HERE / "startup"), os.environ.get("PYTHONPATH")
    python_path = os.pathsep.join(filter(None, folders))
    with mock.patch.dict(os.environ, SPARING_RAY, PYTHONPATH=python_path):
        yield usual


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)
