"""Prompts, dimensions and truncation on both transports, against sentence-transformers."""

import asyncio
import contextlib
import json
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from sordino.app.hosting import wire
from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import SetupError
from sordino.client import AsyncClient, SordinoError
from sordino.replicas.backends.embedding import EmbeddingBackend
from sordino.replicas.protocol.settings import EngineSettings
from tests.app.front import Front, make_plan
from tests.replicas.models import save_tiny_embedder

pytestmark = pytest.mark.slow

TEXT = "The river floods the low fields every spring, and the farmers move their cattle uphill."
PROMPTS = {"query": "query: ", "document": "passage: ", "topic": "Name the topic of this: "}
GENERAL = "config_sentence_transformers.json"
EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"), pooling=EVERY_MODE)


@pytest.fixture
def folder(saved, tmp_path):
    before = torch.get_num_threads()
    yield shutil.copytree(Path(saved), tmp_path / "model")
    torch.set_num_threads(before)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def assert_same(vector, expected):
    assert len(vector) == len(expected)
    assert np.linalg.norm(np.array(vector) - expected) < 1e-4 * np.linalg.norm(expected)


class Served:
    def __init__(self, http, client):
        self.http, self.client = http, client

    async def vector(self, given=TEXT, **fields):
        reply = await self.http.post("/v1/embeddings", json={"input": given} | fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"][0]["embedding"]

    async def refusal(self, given=TEXT, **fields):
        reply = await self.http.post("/v1/embeddings", json={"input": given} | fields)
        assert reply.status_code == 400
        error = reply.json()["error"]
        assert error["message"].startswith(f"{error['param']}: ")
        return error["message"]


class OverALink:
    def __init__(self, backend):
        self._backend = backend

    def generate(self, request):
        return self._backend.generate(wire.decode(wire.encode(request)))


@contextlib.asynccontextmanager
async def serving(folder):
    model = find_model(str(folder), Path(), backend="embedder")
    encoder = PromptEncoder(model.folder, model.vocab_size, embedder=model.embedder)
    backend = await EmbeddingBackend.load_model(EngineSettings(model.folder, "cpu", threads=1))
    plan = make_plan({"task": "embed", "pace": "none"})
    try:
        async with (
            Front(plan, OverALink(backend), encoder=encoder).listening() as at,
            httpx.AsyncClient(base_url=at.http_url, headers={"authorization": "Bearer a"}) as http,
            AsyncClient(at.grpc_address, "a") as client,
        ):
            yield Served(http, client)
    finally:
        await backend.stop()


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_each_spelling_of_a_prompt_gives_the_models_own_vector(folder, include_prompt):
    edit(folder / GENERAL, prompts=PROMPTS, default_prompt_name="topic")
    edit(folder / "1_Pooling/config.json", include_prompt=include_prompt)
    model = reference(folder)
    query, document = model.encode_query(TEXT), model.encode_document(TEXT)
    async with serving(folder) as served:
        for fields, expected in [
            ({}, model.encode(TEXT)),
            ({"prompt_name": "topic"}, model.encode(TEXT, prompt_name="topic")),
            ({"input_type": "query"}, query),
            ({"input_type": "search_query"}, query),
            ({"input_type": "document"}, document),
            ({"input_type": "passage", "truncate": "NONE"}, document),
            ({"prompt_name": "search_document"}, document),
        ]:
            assert_same(await served.vector(**fields), expected)
        over_grpc = await served.client.embed(TEXT, input_type="document")
        assert_same(over_grpc.embeddings[0].values, document)

        ids = model.tokenizer("query: " + TEXT).input_ids
        assert_same(await served.vector(ids, input_type="query"), query)
        assert "input.0: must begin with the ids" in await served.refusal(ids, input_type="passage")

        names = "must name one of the model's prompts: query, document, topic"
        assert await served.refusal(prompt_name="x") == f"prompt_name: {names}"
        with pytest.raises(SordinoError, match=f"input_type: {names}"):
            await served.client.embed(TEXT, input_type="clustering")
        assert "the two differ" in await served.refusal(prompt_name="query", input_type="topic")
        too_short = await served.refusal(input_type="query", truncate_prompt_tokens=4)
        assert too_short == "truncate_prompt_tokens: must be -1, or from 5 to 400"


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [({}, ""), ({"document": "", "passage": "p: ", "corpus": "c: "}, "p: ")],
)
async def test_a_document_gets_its_sides_prompt_and_never_the_default(folder, prompts, expected):
    edit(folder / GENERAL, prompts={"query": "query: "} | prompts, default_prompt_name="query")
    async with serving(folder) as served:
        vector = await served.vector(input_type="document")
    assert_same(vector, reference(folder).encode(TEXT, prompt=expected))


@pytest.mark.parametrize("normalises", [True, False])
async def test_a_matryoshka_vector_is_cut_before_it_is_normalised(folder, normalises):
    edit(folder / "config.json", matryoshka_dimensions=[16, 100])
    edit(folder / GENERAL, truncate_dim=64)
    if normalises:
        last = {"name": "2", "path": "2", "type": "sentence_transformers.models.Normalize"}
        modules = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([*modules, last]))
    model, asked = reference(folder), [None, 16, 100, 432]
    async with serving(folder) as served:
        alone = [await served.vector(dimensions=each) for each in asked]
        assert alone == await asyncio.gather(*(served.vector(dimensions=each) for each in asked))
        over_grpc = await served.client.embed(TEXT, dimensions=16)
        assert_same(over_grpc.embeddings[0].values, alone[1])
        refusal = await served.refusal(output_dimension=17)
    assert refusal == "output_dimension: must be one of 16, 64, 100, 432"
    for each, vector in zip(asked, alone, strict=True):
        assert_same(vector, model.encode(TEXT, truncate_dim=each, normalize_embeddings=normalises))


async def test_a_matryoshka_model_with_no_list_takes_any_length_up_to_its_own(folder):
    edit(folder / "config.json", is_matryoshka=True)
    async with serving(folder) as served:
        assert await served.vector(dimensions=7) == (await served.vector())[:7]
        assert await served.refusal(dimensions=433) == "dimensions: may be 432 at most"


@pytest.mark.parametrize("shape", ["<s> $A </s>", "$A </s>", "<s> $A", "$A", "$A </s> <s>"])
async def test_a_cut_keeps_the_closing_tokens_of_any_tokenizer(folder, shape):
    words = ["<pad>", "<s>", "</s>", "<unk>", *dict.fromkeys(f"query: {TEXT}".split())]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        shape, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    edit(folder / "sentence_bert_config.json", max_seq_length=8)
    edit(folder / GENERAL, prompts=PROMPTS)
    edit(folder / "1_Pooling/config.json", include_prompt=False)
    model = reference(folder)
    ids, spaced = model.tokenizer("query: " + TEXT).input_ids, TEXT.replace(" ", " " * 300)
    async with serving(folder) as served:
        for given in (TEXT, ids, spaced):
            for cut in ({"truncate_prompt_tokens": 8}, {"truncate": "END"}):
                vector = await served.vector(given, input_type="query", **cut)
                assert_same(vector, model.encode_query(TEXT))
        if shape.endswith("$A"):
            assert "no tokens beyond" in await served.refusal(" ", input_type="query")


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("2_Dense/config.json", {"activation_function": "mine.ReLU"}, "no plain layer"),
        ("2_Dense/config.json", {"module_output_name": "other"}, "not work on the pooled"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "not work on"),
        ("tokenizer.json", {"truncation": {"direction": "Left"}}, "from the left"),
        ("adapter_config.json", {}, "PEFT adapter"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_at_start(tmp_path, name, settings, reason):
    save_tiny_embedder(tmp_path, dense=True)
    path = tmp_path / name
    stored = json.loads(path.read_text()) if path.exists() else {}
    if "truncation" in settings:
        edit(tmp_path / "tokenizer_config.json", truncation_side=None)
        cut = {"max_length": 9, "strategy": "LongestFirst", "stride": 0}
        settings = {"truncation": settings["truncation"] | cut}
    path.write_text(json.dumps(stored | settings))
    with pytest.raises(SetupError, match=reason):
        find_model(str(tmp_path), Path(), backend="embedder")
