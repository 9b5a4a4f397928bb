"""The vLLM backend on the stand-in, which is batch-invariant here as vLLM may be on a GPU."""

import asyncio
import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from sordino.replicas.backends.upstream import watch
from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.upstream.token_ids import TokenReader
from sordino.replicas.backends.vllm import backend as vllm_backend
from sordino.replicas.backends.vllm import process
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.settings import EngineSettings
from tests.replicas.models import EOS, collect, make_request, random_prompt, save_tiny, start
from tests.server import PATIENCE_S, eventually, still_running
from tests.stand_in_vllm import COMMAND
from tests.vllm import servers_among

INVARIANT = "env", "VLLM_BATCH_INVARIANT=1", *COMMAND
DIGITS = "start: /[0-9]{12}/"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), vocab_size=EOS + 1)


@contextlib.asynccontextmanager
async def started(folder, command=INVARIANT, args=()):
    launch = Launch(command, args, 0, 1024, EngineSettings(folder))
    backend = vllm_backend.VllmBackend(launch, ServedModel(folder, EOS + 1, (EOS,), 1024))
    try:
        backend.found = await backend.capabilities()
        backend.join(backend.found)
        yield backend
    finally:
        await backend.stop()


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def its_server():
    (server,) = servers_among(psutil.Process().children())
    return server


@pytest.mark.slow
async def test_tokens_are_the_engines_own_and_survive_a_failover_and_a_hang(folder, monkeypatch):
    monkeypatch.setattr(EngineSettings, "hung_s", PATIENCE_S)
    monkeypatch.setattr(watch, "_LOOK_EVERY_S", 0.1)
    monkeypatch.setattr(process, "_GRACE_S", 0.5)
    ask = make_request(prompt := random_prompt(300), 20, logprobs=3)
    sampled = replace(ask.sampling, temperature=1, seed=5)
    samplings = [
        ask.sampling,
        sampled,
        replace(sampled, frequency_penalty=1),
        replace(sampled, grammar=DIGITS, ignore_eos=False, logprobs=0),
        replace(sampled, stop=("a", "e", "0"), max_tokens=500),
    ]
    async with started(folder) as backend:
        assert backend.found.invariant and backend.found.reproducible and backend.found.grammars
        with start(folder) as own:
            for sampling in samplings:
                whole = await collect(backend, request := replace(ask, sampling=sampling))
                same_seed = replace(sampling, seed=sampling.seed + len(prompt))
                assert whole == await collect(own, replace(ask, sampling=same_seed))
                produced = tuple(token.id for token in whole[:2])
                assert await collect(backend, replace(request, produced=produced)) == whole[2:]
        with pytest.raises(UpstreamError, match="did not repeat"):
            await collect(backend, replace(ask, sampling=sampled, produced=(1, 2)))

        before, hung = await collect(backend, ask), its_server()
        hung.suspend()
        with monkeypatch.context() as impatient:
            impatient.setattr(backend._watch, "_stall_s", 0.5)
            with pytest.raises(UpstreamError):
                await collect(backend, ask)
        assert "made no token in time" in backend.fault()
        await until(lambda: not backend.fault())
        assert (await collect(backend, ask), still_running([hung])) == (before, [])

        backend.check_health()
        supervisor = backend._vllm
        supervisor._launch = replace(supervisor._launch, command=tuple(COMMAND))  # not invariant
        its_server().kill()
        await until(lambda: supervisor._failure)
        with pytest.raises(UpstreamError, match="its outputs have changed"):
            backend.check_health()
    assert not servers_among(psutil.Process().children())


async def test_a_vllm_that_cannot_start_says_why(folder):
    script = "echo INFO; echo 'ERROR ValueError: no such dtype'; echo 'OSError: see above'; exit 3"
    with pytest.raises(UpstreamError, match=r"status 3: ValueError: no such dtype$"):
        async with started(folder, ("sh", "-c", script)):
            pass


def test_a_killed_replica_takes_its_vllm_and_its_folder_along(tmp_path):
    (private := tmp_path / "private").mkdir()
    code = f"""
import time
from pathlib import Path
from sordino.replicas.backends.vllm.process import Launch, VllmProcess
from sordino.replicas.protocol.settings import EngineSettings
deaf = "sh", "-c", "trap '' TERM; sleep 1d & sleep 1d"
VllmProcess(Launch(deaf, (), 0, 8, EngineSettings("m")), Path("{private}"), Path("{private}/api"))
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as replica:
        family = psutil.Process(replica.pid)
        eventually(lambda: sum(p.name() == "sleep" for p in family.children(recursive=True)) == 2)
        started = family.children(recursive=True)
        replica.kill()
    eventually(lambda: not still_running(started))
    assert not private.exists()


def flags(gpus, *args):
    words = Launch(("vllm",), args, gpus, 4096, EngineSettings("m")).arguments(Path("/s"))
    return dict(zip(words, [*words[1:], ""], strict=True))


def test_vllm_gets_the_gpus_that_ray_gave_the_replica():
    assert flags(4)["--tensor-parallel-size"] == "4"
    assert "--tensor-parallel-size" not in flags(4, "--pipeline-parallel-size", "4")
    assert flags(0.5)["--gpu-memory-utilization"] == "0.45"
    assert flags(1, "--gpu-memory-utilization", "0.8")["--gpu-memory-utilization"] == "0.8"
    assert [flags(n)["--max-num-batched-tokens"] for n in (1, 0)] == ["256", "4096"]
    ours = {"CUDA_VISIBLE_DEVICES": "2,3", "PYTHONPATH": "ours", "VLLM_NO_USAGE_STATS": "0"}
    secrets = ["LEDGER_PASSWORD", "HF_TOKEN", "VLLM_KEY", "RAY_AUTH_TOKEN", "anything"]
    ours |= dict.fromkeys(secrets, "secret")
    gpu, cpu = (
        Launch(("vllm",), (), gpus, 8, EngineSettings("m")).environment(ours, Path("/p"))
        for gpus in (2, 0)
    )
    assert (gpu["CUDA_VISIBLE_DEVICES"], cpu["CUDA_VISIBLE_DEVICES"]) == ("2,3", "")
    assert (gpu["VLLM_BATCH_INVARIANT"], gpu["VLLM_NO_USAGE_STATS"]) == ("1", "1")
    assert not {"ours", "secret"} & set(gpu.values())


async def read(folder, chunks, reason="stop", **sampling):
    async def events():
        for n, ids in enumerate(chunks, 1):
            yield {
                "choices": [
                    {"token_ids": ids, "finish_reason": reason if n == len(chunks) else None}
                ]
            }

    file = Path(folder, "tokenizer.json")
    reader = TokenReader(Vocabulary(file), EOS + 1, {EOS}, Grammars(file, EOS + 1, [EOS]))
    request = make_request([1], 99, ignore_eos=False, **sampling)
    return [token async for token in reader.tokens(request, events(), replays=False)]


async def test_tokens_follow_the_ids_and_never_their_chunks(folder):
    ids = Vocabulary(Path(folder, "tokenizer.json")).tokenizer.encode("a 東京").ids
    whole = await read(folder, [[*ids, EOS]])
    assert "".join(token.text for token in whole) == "a 東京"
    assert await read(folder, [[n] for n in (*ids, EOS)]) == whole
    assert await read(folder, [ids[:3], [], ids[3:], []]) == whole
    assert (await read(folder, [ids]))[-1].finish_reason == "stop"  # at an end token of its own


@pytest.mark.parametrize("ids", [[EOS + 1], [-1], ["canary"], [None], 7])
async def test_ids_that_make_no_sense_are_a_failure(folder, ids):
    with pytest.raises(UpstreamError) as failure:
        await read(folder, [ids])
    assert "canary" not in str(failure.value)


@pytest.mark.parametrize(("digits", "reason"), [(12, "stop"), (11, "length")])
async def test_an_answer_that_its_grammar_does_not_finish_never_looks_finished(
    folder, digits, reason
):
    ids = Vocabulary(Path(folder, "tokenizer.json")).tokenizer.encode("1" * digits).ids
    assert (await read(folder, [[*ids, EOS]], grammar=DIGITS))[-1].finish_reason == reason
