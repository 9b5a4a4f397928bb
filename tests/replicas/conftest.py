import shutil

import pytest

from tests.replicas.models import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")
