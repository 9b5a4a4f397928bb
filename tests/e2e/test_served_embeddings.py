"""An embedding pool on vLLM, paced with levels, and an unpaced one on an upstream.

They run on the stand-in, or with `--vllm=PROGRAM` on two real vLLMs for the CPU, with MiniLM.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer

from tests import stand_in_embedder
from tests.e2e.helpers import ENGINE, config_of, http, unused_port
from tests.replicas.models import MINILM, download
from tests.server import PATIENCE_S, eventually, key_of, serving, write_config
from tests.stand_in_embedder import unit, vector_of
from tests.vllm import cpu_engine

TEXTS = ["a", " The canary Ferry leaves at nine.\n", "東京 🍕 café", "tide and harbour, " * 50]
POOLS = "own", "theirs"
QUIET_VLLM = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def command(pytestconfig):
    real = pytestconfig.getoption("vllm")
    return [str(Path(real).absolute())] if real else stand_in_embedder.COMMAND


@pytest.fixture(scope="module")
def expected(command):
    if command != stand_in_embedder.COMMAND:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(download(MINILM), device="cpu").encode(TEXTS, batch_size=1)
    tokenizer = Tokenizer.from_file(f"{download(MINILM)}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return np.stack([unit(vector_of(tokenizer.encode(each).ids)) for each in TEXTS])


@pytest.fixture(scope="module")
def upstream(command):
    """Start a server as its operator would, and yield its URL."""

    def answers():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return http.get(f"{url}/models").is_success

    engine, port = cpu_engine(command, "--max-model-len", "256"), unused_port()
    where = "--host", "127.0.0.1", "--port", str(port), "--served-model-name", "theirs"
    words = *engine["command"], "serve", download(MINILM), "--runner", "pooling", *engine["args"]
    threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    environment = os.environ | QUIET_VLLM | threads | {"VLLM_HOST_IP": "127.0.0.1"}
    url = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen([*words, *where], env=environment, start_new_session=True) as process:
        try:
            eventually(answers, PATIENCE_S)
            yield url
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def server(command, upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    shutil.copytree(
        download(MINILM), folder / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    pace = {"first_ms": 300, "prompt_token_ms": 2, "token_ms": 50}
    own = {"model": download(MINILM), "engine": cpu_engine(command) | ENGINE}
    own |= {"pace": pace, "adapt_bits": 2048, "give_up_s": PATIENCE_S}
    theirs = {"model": "./bare", "pace": "none", "engine": {"max_step_tokens": 256}}
    theirs["upstream"] = {"urls": [upstream], "model": "theirs", "exclusive": True}
    pools = {"own": own | {"task": "embed"}, "theirs": theirs | {"task": "embed"}}
    tenants = {name: {"pool": name} for name in POOLS}
    with serving(write_config(folder, config_of(download(MINILM), tenants, pools=pools))) as server:
        yield server


def call(server, pool, route, body=None):
    method, headers = "POST" if body else "GET", {"authorization": f"Bearer {key_of(pool)}"}
    return http.request(method, f"{server.http_url}/v1/{route}", json=body, headers=headers)


@pytest.mark.parametrize("pool", POOLS)
def test_vectors_are_the_models_own_alone_and_together(server, expected, pool):
    def embed(texts):
        reply = call(server, pool, "embeddings", {"input": texts})
        assert reply.is_success, reply.text
        return [each["embedding"] for each in reply.json()["data"]]

    with ThreadPoolExecutor(len(TEXTS)) as threads:
        apart = np.concatenate(list(threads.map(embed, TEXTS)))
    for vectors in (apart, np.array(embed(TEXTS))):
        assert np.linalg.norm(vectors - expected, axis=1).max() < 1e-4
    assert "canary" not in server.output


@pytest.mark.parametrize("pool", POOLS)
def test_what_the_server_would_refuse_is_refused_by_name_before_admission(server, pool):
    for body, field in [
        ({"input": "word " * 255}, "input.0"),
        ({"input": [[101, 10**6, 102]]}, "input.0"),
        ({"input": "a", "dimensions": 16}, "dimensions"),
    ]:
        error = call(server, pool, "embeddings", body).json()["error"]
        assert (error["param"], error["code"] != "engine_refused") == (field, True)
    longest = call(server, pool, "embeddings", {"input": ["word " * 254] * 2})
    assert longest.json()["usage"]["prompt_tokens"] == 512


@pytest.mark.parametrize("pool", POOLS)
def test_the_report_says_who_makes_the_batches_and_what_a_vector_can_show(server, command, pool):
    report = call(server, pool, "isolation").json()
    assert report["cache_scope"]["mode"] == "upstream_off"
    assert report["batch_isolation"]["mode"] == "upstream"
    is_invariant = "were independent" in report["batch_isolation"]["detail"]
    assert is_invariant or command != stand_in_embedder.COMMAND
    gaps = " ".join(report["outside_the_bound"])
    assert ("Output values" not in gaps) == (is_invariant and pool == "own")
    assert ("the upstream's machines" in gaps) == (pool == "theirs")
    assert "logprobs" not in report["batch_isolation"]["detail"]
