"""Two chat models, an embedder and adapters behind one key."""

import json
import time

import numpy as np
import openai
import pytest

from sordino.client import Client, SordinoError
from tests import server as as_a_process
from tests.e2e.helpers import http, sordino
from tests.replicas.adapters import reference_adapted, save_adapter
from tests.replicas.models import MINILM, SMOLLM, byte_level_tokenizer, reference_greedy
from tests.server import eventually, key_of, repeating

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = ["The ferry leaves at nine.", "When does the boat depart?", "Quarks have colour."]


def test_three_models_answer_on_one_budget_over_both_transports(service):
    sdk = openai.OpenAI(base_url=f"{service.http_url}/v1", api_key=key_of("three-a"), max_retries=0)
    options, texts, usages = {"max_tokens": 8, "temperature": 0}, [], []
    with sdk, Client(service.grpc_address, key_of("three-a")) as client:
        before = client.budget()
        assert [each.id for each in sdk.models.list()] == ["chat", SMOLLM, "./tiny", MINILM]
        for model in ("chat", "./tiny"):
            over_http = sdk.chat.completions.create(model=model, messages=CHAT, **options)
            over_grpc = client.complete(CHAT, model=model, **options)
            assert (over_http.model, over_http.choices[0].message.content) == (
                model,
                over_grpc.text,
            )
            texts.append(over_grpc.text)
            usages += [over_http.usage, over_grpc.usage]
        assert ["Paris" in each for each in texts] == [True, False]

        in_base64 = sdk.embeddings.create(model=MINILM, input=TEXTS)
        in_floats = sdk.embeddings.create(model=MINILM, input=TEXTS, encoding_format="float")
        alone = [client.embed(text) for text in TEXTS]
        vectors = np.float32([each.embeddings[0].values for each in alone])
        for reply in (in_base64, in_floats):
            assert np.array_equal(np.float32([each.embedding for each in reply.data]), vectors)
        assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]
        assert in_floats.usage.total_tokens == sum(each.usage.prompt_tokens for each in alone)
        assert not any(each.usage.leakage.bounded for each in alone)  # beside unpaced pools
        usages += [each.usage for each in (in_base64, in_floats, *alone)]

        after = client.budget()
        assert client.isolation(model=MINILM).batch_isolation.mode == "shared_invariant"
    assert before.queries.remaining - after.queries.remaining == len(usages)
    spent = sum(each.prompt_tokens + each.completion_tokens for each in usages)
    assert before.tokens.remaining - after.tokens.remaining == spent


def test_bad_embedding_requests_are_refused_by_name(service):
    def post(key="three-a", **body):
        headers = {"authorization": f"Bearer {key_of(key)}"}
        return http.post(f"{service.http_url}/v1/embeddings", json=body, headers=headers)

    for body, field in [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": ["a", ""]}, "input.1"),
        ({"input": ["a", [1]]}, "input.1"),
        ({"input": [[1], []]}, "input.1"),
        ({"input": "word " * 300}, "input.0"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": "a", "max_tokens": 9}, "max_tokens"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "a", "model": "chat"}, "model"),
    ]:
        reply = post(**body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    not_its_own, unknown = (post("small", input="a", model=each) for each in (MINILM, "none"))
    assert not_its_own.json() == unknown.json()
    with (
        Client(service.grpc_address, key_of("three-a")) as client,
        pytest.raises(SordinoError, match="256"),
    ):
        client.embed("word " * 300)

    cut = post(input=["word " * 300, "other " * 300], truncate_prompt_tokens=-1, user="u").json()
    assert cut["usage"]["prompt_tokens"] == 512
    inputs = "a", TEXTS[0], [101, 5, 102]
    sizes = {len(post(input=each).text.partition('"data"')[2]) for each in inputs}
    assert len(sizes) == 1


def test_an_adapter_is_added_and_removed_and_bad_ones_disturb_nobody(service, folder, tmp_path):
    def adapter(*words):
        return sordino("adapter", *words, "--config", folder / "sordino.yaml")

    def ask_as_a_neighbour():
        neighbours_texts.add(neighbour.complete("Hello", model="./tiny", **options).text)
        time.sleep(0.05)

    model, options, neighbours_texts = folder / "tiny", {"max_tokens": 20, "temperature": 0}, set()
    good, large = save_adapter(model, tmp_path / "good"), save_adapter(model, tmp_path / "r", r=17)
    tokenizer = byte_level_tokenizer()
    expected = reference_greedy(reference_adapted(model, good), tokenizer.encode("Hello").ids, 20)
    with (
        Client(service.grpc_address, key_of("small")) as client,
        Client(service.grpc_address, key_of("three-b")) as neighbour,
        repeating(ask_as_a_neighbour),
    ):
        refused = adapter("add", "small", "own", large)
        assert (refused.returncode, "its rank is 17" in refused.stderr) == (1, True)
        assert adapter("add", "small", "own", good).returncode == 0
        eventually(lambda: "own" in client.isolation().models)
        text = client.complete("Hello", model="own", **options).text
        listed = json.loads(adapter("list", "small", "--json").stdout)
        assert [each["name"] for each in listed] == ["own"]
        assert adapter("remove", "small", "own").returncode == 0
        eventually(lambda: "own" not in client.isolation().models)
    (bare,) = neighbours_texts
    assert text == tokenizer.decode(expected) != bare


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_probe_watches_from_an_embedder_a_victim_in_another_pool(service, tmp_path, scheme):
    url = service.http_url if scheme == "http" else f"grpc://{service.grpc_address}"
    words = "--url", url, "--model", "./tiny", "--observer-model", MINILM, "--samples", 2
    words += "--victim-key-env", "V", "--observer-key-env", "O", "--json", tmp_path / "r.json"
    keys = {"V": key_of("small"), "O": key_of("three-b")}
    probe = as_a_process.sordino("probe", *words, "--prompt-words", 8, **keys)
    assert (tmp_path / "r.json").exists(), probe.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["bounded"], "different pools" in report["notes"][0]) == (False, True)
    assert {n: len(each["samples"]) for n, each in report["channels"].items()} == {
        "activity": 6,
        "load": 8,
        "front": 12,
    }
