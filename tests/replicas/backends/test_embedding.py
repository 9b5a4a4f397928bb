"""Embedding models, against sentence-transformers."""

import asyncio
import contextlib
import json
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch

from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.protocol.request import EmbedRequest
from sordino.replicas.backends.embedding import EmbeddingBackend
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.executor.transformers.embedding import EmbeddingModel
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.embedding_queue import EmbeddingQueue
from tests.replicas.deadlines import due_in
from tests.replicas.models import MINILM, collect, download, make_request, save_tiny_embedder

TEXTS = ["a", " The Ferry leaves at nine.\n", "東京 🍕 [PAD] [SEP] café", "tide and harbour, " * 50]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(autouse=True)
def _torch_keeps_its_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def asking(inputs, party="a", **terms):
    request = make_request(list(chain(*inputs)), 1, party)
    return replace(request, input_tokens=tuple(map(len, inputs)), **terms)


async def encoded(folder, most_tokens=9999, **fields):
    model = find_model(folder, Path(), backend="embedder")
    encoder = PromptEncoder(folder, model.vocab_size, (), model.embedder)
    return (await encoder.encode_inputs(EmbedRequest(**fields), "a", most_tokens)).ids


@contextlib.asynccontextmanager
async def started(folder):
    backend = await EmbeddingBackend.load_model(EngineSettings(folder, "cpu", threads=2))
    try:
        yield backend
    finally:
        await backend.stop()


async def embed(backend, inputs, party="a"):
    (token,) = await collect(backend, asking(inputs, party))
    return np.frombuffer(token.vectors, "<f4").reshape(len(inputs), -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        MINILM,
        ("bert", ("cls", "max", "mean_sqrt_len_tokens", "weightedmean"), True),
        ("roberta", "mean"),
        ("xlm-roberta", "cls"),
        ("distilbert", "mean", True),
        ("mpnet", "mean"),
        ("qwen3", "lasttoken"),
    ],
    ids=str,
)
async def test_vectors_are_sentence_transformers_own_and_the_same_bits_in_any_batch(tmp_path, kind):
    from sentence_transformers import SentenceTransformer

    folder = download(kind) if kind == MINILM else save_tiny_embedder(tmp_path, *kind)
    texts = [*TEXTS, "far too long. " * 400]
    expected = SentenceTransformer(folder, device="cpu").encode(texts, batch_size=1)
    inputs = await encoded(folder, input_texts=texts, truncate_prompt_tokens=-1)
    async with started(folder) as backend:
        assert (await backend.capabilities()).invariant
        alone = np.concatenate([await embed(backend, [each]) for each in inputs])
        together, *_ = await asyncio.gather(
            embed(backend, inputs), *(embed(backend, [[7] * n] * 9, str(n)) for n in (1, 30))
        )
    assert np.array_equal(together, alone)
    assert (
        np.linalg.norm(alone - expected, axis=1) < 1e-4 * np.linalg.norm(expected, axis=1)
    ).all()


@pytest.mark.slow
async def test_the_check_finds_a_last_bit_that_follows_the_batch(tiny, monkeypatch):
    def leaky(model, inputs):
        vectors = real(model, inputs)
        return vectors.nextafter(vectors + 1) if len(inputs) > 1 else vectors

    real = EmbeddingModel.embed
    async with started(tiny) as backend:
        monkeypatch.setattr(EmbeddingModel, "embed", leaky)
        assert not (await backend.capabilities()).invariant


async def test_a_request_that_fails_or_leaves_disturbs_nobody(tiny, monkeypatch):
    async with started(tiny) as backend:
        expected = await embed(backend, inputs := [[5, 6, 7]] * 3)
        leaving = asyncio.create_task(embed(backend, [[9] * 100] * 50, "c"))
        bad, good = embed(backend, [[10**6]], "b"), embed(backend, inputs)
        error, vectors = await asyncio.gather(bad, good, return_exceptions=True)
        leaving.cancel()
        assert isinstance(error, EngineError)
        assert np.array_equal(vectors, expected)
        assert np.array_equal(await embed(backend, inputs), expected)
        assert (backend.stats().running, backend.fault()) == (0, "")

        monkeypatch.setattr(EmbeddingModel, "embed_each", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError):
                await embed(backend, inputs)
        with pytest.raises(EngineError, match="can embed nothing"):
            backend.check_health()


@pytest.mark.parametrize(
    ("fields", "named", "problem"),
    [
        ({"input_texts": ["a", "b " * 399]}, "input.1", "longer than the model's 400"),
        ({"input_texts": ["a" + " " * 20_000 + "b"]}, "input.0", "longer than"),
        ({"input_ids": [[1], [10**6]]}, "input.1", "the model lacks"),
        ({"input_texts": ["a b c"] * 2000}, "input", "under 9999 tokens"),
        (
            {"input_texts": [" " * 9000] * 20, "truncate_prompt_tokens": -1},
            "input",
            "too long in all",
        ),
        ({"input_texts": ["a"], "dimensions": 5}, "dimensions", "have 72"),
        ({"input_texts": ["a"], "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "3 to 400"),
    ],
)
async def test_an_input_is_never_cut_or_changed_unasked(tiny, fields, named, problem):
    with pytest.raises(ApiError, match=problem) as refused:
        await encoded(tiny, **fields)
    assert refused.value.field == named


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("modules.json", None, "no modules.json"),
        ("modules.json", lambda modules: modules[:1], "Served are a Transformer"),
        ("modules.json", lambda _: [7], "cannot be read"),
        (
            "config.json",
            lambda config: config | {"auto_map": {"AutoModel": "x"}},
            "code of its own",
        ),
        ("1_Pooling/config.json", lambda config: config | {"pooling_mode": "median"}, "unknown"),
        ("config_sentence_transformers.json", lambda c: c | {"truncate_dim": -8}, "truncate_dim"),
        ("config_sentence_transformers.json", lambda _: {"model_type": "ColBERT"}, "a ColBERT"),
        ("config_sentence_transformers.json", lambda _: {"default_prompt_name": "x"}, "not among"),
        ("config.json", lambda c: c | {"matryoshka_dimensions": ["8"]}, "whole numbers"),
        ("sentence_bert_config.json", lambda c: c | {"query_length": 32}, "sets query_length"),
        ("sentence_bert_config.json", lambda c: c | {"transformer_task": "fill-mask"}, "_task"),
        ("sentence_bert_config.json", lambda c: c | {"model_args": {"a": 1}}, "sets model_args"),
        ("tokenizer_config.json", lambda c: c | {"split_special_tokens": True}, "split_special"),
        ("tokenizer_config.json", lambda c: c | {"truncation_side": "left"}, "from the left"),
        ("sentence_bert_config.json", lambda _: {"modality_config": {"message": {}}}, "as chats"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(tiny, tmp_path, file, change, reason):
    path = shutil.copytree(tiny, tmp_path / "model") / file
    path.write_text(json.dumps(change(json.loads(path.read_text())))) if change else path.unlink()
    with pytest.raises(SetupError, match=reason):
        find_model("./model", tmp_path, backend="embedder")


def test_a_folder_with_another_pooling_is_another_model(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "1_Pooling/config.json"
    before = find_model("./model", tmp_path, backend="embedder").id
    path.write_text(path.read_text().replace('"mean"', '"cls"'))
    assert find_model("./model", tmp_path, backend="embedder").id != before


def steps(*requests):
    """Each step's parties, one letter for an input."""
    queue, taken = EmbeddingQueue(40), []
    queue.estimate = CostEstimate(StepCosts(1e-3, 1e-4, 0, 0, 0))
    for request in requests:
        queue.add(request, 0)
    while parts := queue.take_step(0):
        taken.append("".join(part.seq.request.party * len(part.inputs) for part in parts))
    return " ".join(taken)


def test_steps_go_by_due_time_or_by_fair_share_and_flex_goes_last():
    def due(seconds):
        return due_in(seconds, 0.1, 0.5, 1e-4, 1)

    one, many = [[1] * 20], [[1] * 20] * 6
    assert steps(asking(many, "f", tier="flex"), asking(one)) == "af ff ff f"
    assert steps(asking(many), asking(many, "b", weight=2)) == "aa bb bb aa bb aa"
    assert steps(asking(many, deadlines=due(9)), asking(one, "b", deadlines=due(1))) == "ba aa aa a"
    assert steps(asking([[1] * 99]), asking(one, "b"), asking(one, "c")) == "a bc"
    assert steps(asking(one), asking(one, "s", sensitive=True), asking(one, "c")) == "a s c"


def test_it_asks_for_a_level_that_grows_with_the_work():
    def need(requests):
        queue = EmbeddingQueue(256)
        queue.estimate = CostEstimate(StepCosts(1e-3, 1e-3, 0, 0, 0))
        due = due_in(1, 0.1, 0.5, 2.5e-3, 1, adapts=True)
        for n in range(requests):
            queue.add(asking([[1] * 100] * 2, str(n), deadlines=due), 0)
        return queue.load(0).need

    assert 0 == need(1) < need(8) < need(30)
