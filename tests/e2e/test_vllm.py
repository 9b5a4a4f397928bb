"""A pool of vLLM, from its start to SIGTERM. The tests share it, and run in order.

They run on the stand-in with a tiny model, or with `--vllm=PROGRAM` on a real vLLM for the CPU,
with SmolLM2.
"""

import contextlib
import json
import os
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import jsonschema
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from sordino.client import Client, SordinoError
from tests import stand_in_vllm
from tests.e2e.helpers import ENGINE, config_of, sordino
from tests.replicas.adapters import reference_adapted, save_adapter
from tests.replicas.models import SMOLLM, download, reference_greedy, reference_model, save_tiny
from tests.server import (
    PATIENCE_S,
    eventually,
    key_of,
    repeating,
    serving,
    still_running,
    titled,
    write_config,
)
from tests.vllm import cpu_engine, running_vllm, servers_among

LONG = "The ferry leaves the harbour at nine, and comes back before the tide turns. " * 20
PUBLIC = "Answer as the harbour master would, and never guess at the tides. " * 6
CHAT = (
    "<|im_start|>system\nBe brief.<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)
SCHEMA = {
    "type": "object",
    "properties": {"canary_city": {"type": "string", "maxLength": 12}, "n": {"enum": [1, 2]}},
    "required": ["canary_city", "n"],
    "additionalProperties": False,
}
ADAPTERS = {
    "wide": {"r": 16},
    "usual": {"size": 0.5, "target_modules": None},
    "mixed": {
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {"up_proj": 4},
        "use_rslora": True,
        "size": 0.05,
    },
}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def command(pytestconfig):
    real = pytestconfig.getoption("vllm")
    return [str(Path(real).absolute())] if real else stand_in_vllm.COMMAND


def save_tiny_smollm(folder):
    """Save a random model with SmolLM2's tokenizer, whose greedy answer to CHAT ends early."""
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM))
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    save_tiny(folder, max_position_embeddings=8192, **ids)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(download(SMOLLM), name), folder / name)
    model = reference_model(folder)
    fifth = reference_greedy(model, tokenizer.encode(CHAT), 5)[-1]
    with torch.no_grad():
        model.lm_head.weight[tokenizer.eos_token_id] = 1.01 * model.lm_head.weight[fifth]
    model.save_pretrained(ending := folder / "ending")  # its old weights are mapped in memory
    (ending / "model.safetensors").replace(folder / "model.safetensors")


@pytest.fixture(scope="module")
def model(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "model"
    if command == stand_in_vllm.COMMAND:
        save_tiny_smollm(folder)
    else:
        shutil.copytree(download(SMOLLM), folder, copy_function=os.symlink)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)  # SmolLM2's own has no tools
    return folder


def engine_of(command, *args):
    engine = cpu_engine(command, *args) | {"kv_cache_tokens": 4096}
    return engine | ENGINE if command == stand_in_vllm.COMMAND else engine


@pytest.fixture(scope="module")
def config(command, model):
    folder = model.parent
    (other_name := folder / "other-name").symlink_to(model)
    replicas = {"min": 1, "max": 2, "target_streams": 3, "grow_after": "2s"}
    replicas["shrink_after"] = "1d"
    pool = {"pace": "none", "give_up_s": PATIENCE_S, "replicas": replicas}
    pool["adapters"] = {"slots": 2, "base_models": [str(other_name)]}
    pool |= {"engine": engine_of(command), "public_prefixes": [PUBLIC]}
    for n, options in enumerate(ADAPTERS.values()):
        save_adapter(other_name, folder / f"{n}", n, **options)
    adapters = {name: {"path": f"{n}"} for n, name in enumerate(ADAPTERS)}
    return write_config(
        folder,
        config_of(
            str(model),
            {"a": {"adapters": adapters}, "b": {}},
            pools={"shared": pool | {"query_bits": 0}},
        ),
    )


@pytest.fixture(scope="module")
def server(config):
    with serving(config) as server:
        yield server


@pytest.fixture
def a(server):
    with Client(server.grpc_address, key_of("a")) as client:
        yield client


def replicas(config):
    report = json.loads(sordino("status", config, "--json").stdout)
    return report["pools"]["shared"]["replicas"]


@contextlib.contextmanager
def paused(model):
    """Hold the stand-in's answers, and its next start. A real vLLM is slow enough by itself."""
    (flag := model / stand_in_vllm.PAUSED).touch()
    try:
        yield
    finally:
        flag.unlink()


def group_of(leader):
    def is_member(process):
        try:
            return os.getpgid(process.pid) == leader.pid
        except ProcessLookupError:
            return False

    return list(filter(is_member, psutil.process_iter()))


async def test_the_stand_in_sends_the_events_that_vllm_does(command, tmp_path_factory):
    if command == stand_in_vllm.COMMAND:
        pytest.skip("needs --vllm")
    ids = AutoTokenizer.from_pretrained(download(SMOLLM)).encode(LONG)
    usual = {"prompt": ids[:9], "max_tokens": 6, "temperature": 0, "seed": 1, "cache_salt": "a"}
    usual |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    cases = [
        {},
        {"logprobs": 3, "return_tokens_as_token_ids": True},
        {"structured_outputs": {"grammar": 'start: "yes" | "no"'}},
        {"prompt": ids},
        {"prompt": ids, "cache_prompt": False},
        {"prompt": ids[:256]},
        {"prompt": ids, "cache_salt": "b"},
        {"prompt": (ids * 9)[:2044], "cache_salt": "c"},
        {"prompt": ids * 9},
    ]

    def what_is_read(event):
        if not event["choices"]:
            return event["usage"]["prompt_tokens_details"]["cached_tokens"]
        (choice,) = event["choices"]
        top = choice["logprobs"]["top_logprobs"][0] if choice["logprobs"] else {}
        names = "text", "token_ids", "prompt_token_ids", "finish_reason"
        return [choice[name] for name in names], top

    async def transcript(command):
        found, folder = [], tmp_path_factory.mktemp("s")
        async with running_vllm(command, download(SMOLLM), folder) as session:
            for case in cases:
                reply = await session.post("http://vllm/v1/completions", json=usual | case)
                events = re.findall(r"^data: (\{.*)", await reply.text(), re.M)
                found.append((reply.status, [what_is_read(json.loads(each)) for each in events]))
        return found

    def roughly(event):
        return event if isinstance(event, int) else (event[0], pytest.approx(event[1], abs=1e-3))

    real = await transcript(command)
    expected = [(status, list(map(roughly, events))) for status, events in real]
    assert await transcript(stand_in_vllm.COMMAND) == expected
    assert [events[-1] for _, events in real[3:7]] == [0, 256, 128, 0]


def test_greedy_text_and_counts_are_transformers(model, a):
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM))
    reference, reasons = reference_model(model), set()
    for text in ("The capital of France is", "Emoji: 🍕🍕🍕", "東京は日本の", CHAT, LONG):
        expected = reference_greedy(reference, prompt := tokenizer.encode(text), 20)
        answer = a.complete(text, max_tokens=20, temperature=0)
        assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert answer.usage.prompt_tokens == len(prompt)
        assert answer.usage.completion_tokens == len(expected)
        reasons.add(answer.finish_reason)
    assert reasons == {"stop", "length"}


def test_adapters_give_pefts_text_and_leave_their_batch_mates_alone(model, a):
    def text(name):
        return a.complete(prompt, model=name, max_tokens=12, temperature=0).text

    tokenizer, prompt = AutoTokenizer.from_pretrained(download(SMOLLM)), "To cross a river,"
    models = [reference_adapted(model, model.parent / f"{n}") for n in range(3)]
    made = (reference_greedy(each, tokenizer.encode(prompt), 12) for each in models)
    expected = [*tokenizer.batch_decode(list(made), skip_special_tokens=True), text("")]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(text, [*ADAPTERS, ""] * 3)) == expected * 3
    assert len(set(expected)) == 4


def test_a_tenant_hits_a_public_prefix_and_its_own_and_never_anothers(server, a):
    def hits(client, text):
        return client.complete(text, max_tokens=2, seed=1).usage.cached_tokens

    with Client(server.grpc_address, key_of("b")) as b:
        assert [hits(each, f"Secret. {LONG}") for each in (a, a, b, b)] == [0, 320, 0, 320]
        assert [hits(each, PUBLIC + LONG) for each in (a, a, b, b)] == [64, 384, 64, 384]
    assert a.isolation().cache_scope.mode == "tenant"
    assert a.isolation().prefix_sharing.mode == "public"


def test_schemas_and_forced_calls_are_enforced_and_logprobs_withheld_on_a_cpu(a):
    chat = [{"role": "user", "content": "Hi"}]
    jsonschema.validate(json.loads(a.complete(chat, json_schema=SCHEMA, seed=1).text), SCHEMA)
    tools = [{"name": "find", "parameters": SCHEMA}]
    answer = a.complete(chat, tools=tools, tool_choice="required", seed=1)
    assert (answer.finish_reason, answer.tool_calls[0].name) == ("tool_calls", "find")
    jsonschema.validate(json.loads(answer.tool_calls[0].arguments), SCHEMA)
    with pytest.raises(SordinoError, match="depend on other requests"):
        a.complete("Hi", logprobs=1)


def test_nothing_else_can_reach_it(server):
    (vllm,) = servers_among(server.descendants())
    private = Path(vllm.cmdline()[vllm.cmdline().index("--uds") + 1]).parent
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    group = group_of(vllm)
    ports = [c for p in group for c in p.net_connections("inet") if c.status == "LISTEN"]
    assert {each.laddr.ip for each in ports} <= {"127.0.0.1"}
    assert not [each for each in vllm.net_connections("inet") if each.status == "LISTEN"]
    paths = {c.laddr for p in group for c in p.net_connections("unix") if c.laddr}
    assert {Path(each).parent for each in paths} == {private}
    assert "RAY_AUTH_TOKEN" in vllm.parent().environ().keys() - vllm.environ().keys()


def test_a_killed_vllm_is_replaced_and_its_streams_go_on(server, config, model, a):
    digits = {"type": "string", "pattern": "^[0-9]{60}$"}
    asked = [{"ignore_eos": True, "temperature": 0}, {"json_schema": digits, "temperature": 0}]
    asked[0]["model"] = "wide"
    expected = [a.complete("Count: 1, 2,", max_tokens=80, **each).text for each in asked]
    (old,), before = servers_among(server.descendants()), replicas(config).keys()
    workers = group_of(old)
    with paused(model), ThreadPoolExecutor() as threads:
        streams = [a.generate("Count: 1, 2,", max_tokens=80, **each) for each in asked]
        firsts = list(threads.map(next, streams))
        old.kill()
    texts = [
        "".join(r.text for r in (first, *rest)) for first, rest in zip(firsts, streams, strict=True)
    ]
    assert texts == expected
    assert len(workers) > 2
    assert not still_running(workers)
    eventually(lambda: replicas(config).keys().isdisjoint(before))


def test_the_pool_grows_to_two_replicas_and_both_serve(server, config, model, a):
    def ask(client):
        # Each is a new conversation. A fixed few can all belong to the same replica.
        prompt = f"Number {next(numbers)}"
        list(client.generate(prompt, max_tokens=30, ignore_eos=True, temperature=0))

    def is_growing():
        return len(titled(":pool-", server.descendants())) > 1

    def both_serve():
        served = [each["served"] for each in replicas(config).values()]
        return len(served) == 2 and all(served)

    with Client(server.grpc_address, key_of("b")) as b:
        users, numbers = [partial(ask, client) for client in (a, b) * 4], count()
        with repeating(*users), paused(model):  # so all eight count, however quick the engine is
            eventually(is_growing)
        # The users rest while the new replica starts, since they would take its CPU.
        eventually(lambda: len(replicas(config)) == 2, PATIENCE_S)
        with repeating(*users):
            eventually(both_serve)
    assert len(servers_among(server.descendants())) == 2


def test_nothing_outlives_sigterm_and_no_log_has_a_schema(server, config):
    vllms = servers_among(server.descendants())
    started = [*server.descendants(), *(each for vllm in vllms for each in group_of(vllm))]
    folders = [Path(each.environ()["TMPDIR"]) for each in vllms]
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
    assert folders
    assert not still_running(started)
    assert not any(map(Path.exists, folders))
    logs = [each for each in (config.parent / ".sordino").rglob("*") if each.is_file()]
    everything = b"".join(map(Path.read_bytes, logs))
    assert b"vLLM is stopped, since" in everything
    assert b"canary_city" not in everything


def test_a_reserved_and_a_sensitive_tenant_get_the_answer_that_others_do(command, model, tmp_path):
    pool = {"pace": "none", "engine": engine_of(command), "give_up_s": PATIENCE_S}
    pool |= {"stall_bits": 10**6, "query_bits": 0}  # a busy machine stalls often
    tenants = {"bank": {"reserved_share": 0.25, "sensitive": True}, "other": {}}
    path = write_config(tmp_path, config_of(str(model), tenants, pools={"shared": pool}))
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM))
    expected = reference_greedy(reference_model(model), tokenizer.encode(PUBLIC), 12)

    def text(tenant, **options):
        with Client(server.grpc_address, key_of(tenant)) as client:
            return client.complete(PUBLIC, max_tokens=12, temperature=0, **options).text

    def served_in_its_slice():
        (replica,) = replicas(path).values()
        return replica["clock"]["slices"]["tenant:bank"]["served"]

    with serving(path) as server, ThreadPoolExecutor() as threads:
        texts = threads.map(text, [*tenants] * 2)
        constrained = text("bank", json_schema={"type": "string", "pattern": "^[a-f]{6}$"})
        assert set(texts) == {tokenizer.decode(expected, skip_special_tokens=True)}
        assert len(json.loads(constrained)) == 6
        eventually(lambda: served_in_its_slice() == 3)
