"""The CUDA path's logic, without a GPU.

Triton reads TRITON_INTERPRET when it is imported, so each mode has a process of its own.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from sordino.app.launch.local_ray import _quiet_home
from sordino.replicas.executor.cuda.memory import Memory, pool_blocks
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.settings import EngineSettings

pytestmark = pytest.mark.slow

GIB, MIB = 2**30, 2**20


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("name", "interpret"), [("interpreted", "1"), ("compiled", "0")])
def test_kernels(name, interpret, tmp_path, cache):
    """Triton keeps what it has compiled by a digest of the source, the options and itself."""
    checks = Path(__file__).with_name(f"cuda_{name}.py")
    compiled = cache.mkdir("triton")
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(compiled)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    subprocess.run([*command, f"--basetemp={tmp_path / 'own'}"], env=environment, check=True)


def test_the_engine_and_the_gpus_kernels_import_no_numba():
    pytest.importorskip("triton")
    executor = "sordino.replicas.executor"
    modules = ["sordino.replicas.backends.builtin", "sordino.replicas.backends.embedding"]
    modules += [f"{executor}.{name}" for name in ("cuda.graphs", "transformers.cuda")]
    script = f"import sys, {', '.join(modules)}; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def pool_gib(free_gib=63, **settings):
    memory = Memory(80 * GIB, free_gib * GIB, held_bytes=16 * GIB, working_bytes=2 * GIB)
    return pool_blocks(memory, EngineSettings("", **settings), 2 * MIB, scratch_blocks=512) / 512


def test_the_pool_fills_what_is_left_of_the_share_and_free():
    reserve = 2 * 2 + 1 + 0.25
    assert pool_gib() == 80 - 16 - 1 - reserve
    assert pool_gib(gpu_share=0.5) == 40 - 16 - 1 - reserve
    assert pool_gib(free_gib=20) == 20 - reserve


def test_a_pool_below_kv_cache_tokens_is_refused():
    assert pool_gib(free_gib=6, kv_cache_tokens=6144) == 0.75
    with pytest.raises(UnsupportedModelError, match="needs 6160 tokens, but 6144 fit"):
        pool_gib(free_gib=6, kv_cache_tokens=6160)
    with pytest.raises(UnsupportedModelError, match=r"but 0 fit.*20%"):
        pool_gib(gpu_share=0.2)


def test_a_local_start_keeps_tritons_cache_in_the_real_home(tmp_path, monkeypatch):
    """Ray's processes get a private home, which ends with the run."""
    pytest.importorskip("triton")
    for name in ("TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    script = "import triton; print(triton.knobs.cache.dir)"
    with _quiet_home(tmp_path):
        found = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert Path(found.strip()) == Path.home() / ".triton/cache"
