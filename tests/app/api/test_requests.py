"""Each line of requests.jsonl: ordinary requests of real clients, and their right results."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.request import Request
from sordino.replicas.backends.upstream import watch
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.api.served import encoder_of, serving, smollm_with
from tests.app.inputs.templates import Model, real_template
from tests.replicas.models import (
    SMOLLM,
    byte_level_tokenizer,
    download,
    reference_greedy,
    reference_model,
    save_tiny,
    sentencepiece_tokenizer,
    start,
)
from tests.server import eventually
from tests.upstream import upstream_server

pytestmark = pytest.mark.slow

LINES = Path(__file__).with_name("requests.jsonl").read_text().splitlines()
CASES = {case["name"]: case for case in map(json.loads, LINES)}
COVERED = set()
OSLO = '{"city": "Oslo"}'
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
# Ours, in the manner of templates that no package carries.
TURNS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
)
MISTRAL_SMALL = TURNS + (
    "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}[TOOL_CALLS]"
    "{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ '[/INST]' if m.role == 'user' else '</s>' }}{% endfor %}"
)


def cases(*names):
    COVERED.update(names)
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


def like(*starts):
    return [name for name in CASES if name.startswith(starts)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """SmolLM2 with Qwen2.5's template, and a line that shows two of the template's variables."""
    template = "{{ enable_thinking }}{{ reasoning_effort }}" + real_template("qwen2_5")
    folder = smollm_with(tmp_path_factory.mktemp("model") / "it", template)
    with start(folder) as engine:
        yield engine, encoder_of(folder)


@pytest.fixture
async def served(qwen):
    async with serving(*qwen) as front:
        yield front


@pytest.fixture(scope="module")
def tiny_engine(tmp_path_factory):
    """A random model with SmolLM2's tokens, for long prompts whose answers may say anything."""
    shape = {"vocab_size": 49152, "eos_token_id": 2, "max_position_embeddings": 4096}
    folder = save_tiny(tmp_path_factory.mktemp("tiny"), **shape)
    shutil.copy(Path(download(SMOLLM), "tokenizer.json"), folder)
    with start(folder) as engine:
        yield engine


@pytest.fixture
async def served_tiny(tiny_engine, qwen):
    async with serving(tiny_engine, qwen[1]) as front:
        yield front


@pytest.fixture
async def upstream(qwen):
    with upstream_server() as server:
        model = ServedModel(download(SMOLLM), 49152, (2,), 4096)
        backend = UpstreamBackend(Address(server.url, "m", 30), model, ServerLimits(8, 256))
        async with serving(backend, qwen[1], {"upstream": {"urls": [server.url]}}) as front:
            front.server = server
            yield front
        await backend.stop()


async def send(front, case, status=200, **changes):
    reply = await front.http.post(case["route"], content=json.dumps(case["body"] | changes))
    assert reply.status_code == status, reply.text
    return reply.text if case["body"].get("stream") else reply.json()


def calls_in(reply):
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == "tool_calls"
    return [
        (c["function"]["name"], c["function"]["arguments"]) for c in choice["message"]["tool_calls"]
    ]


@cases(
    *like("history_", "sdk_", "tool_"),
    "lone_surrogate",
    "own_cut_call_replayed",
    "prompt_cache_key",
)
async def test_the_chat_goes_on(served_tiny, case):
    usage = (await send(served_tiny, case, seed=1))["usage"]
    assert usage["completion_tokens"] == case["body"]["max_tokens"]
    if "tools" in case["body"]:
        forced = {
            "type": "function",
            "function": {"name": case["body"]["tools"][-1]["function"]["name"]},
        }
        reply = await send(served_tiny, case, tool_choice=forced, max_tokens=64, temperature=0)
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"][0] == "{"


@cases("include_obfuscation")
async def test_a_stream_is_answered(served, case):
    assert (await send(served, case)).count('"delta"') == 2


@cases("chat_template_kwargs", "reasoning_effort")
async def test_the_field_reaches_the_template(served, case):
    usage, tokens = (
        (await send(served, case))["usage"],
        (await send(served, case | {"route": "/tokenize"}))["tokens"],
    )
    text = AutoTokenizer.from_pretrained(download(SMOLLM)).decode(tokens)
    assert text.startswith("Truelow<" if case["name"] == "reasoning_effort" else "False<")
    assert usage["prompt_tokens"] == len(tokens)
    await send(served, case, 400, chat_template_kwargs={"chat_template": "{{ 1 }}"})


@cases("echo_logprobs")
async def test_a_prompts_logprobs_are_transformers_even_if_it_is_cached(served, case):
    model = reference_model(download(SMOLLM))
    for prompt in (case["body"]["prompt"][0], *[case["body"]["prompt"][0] * 25] * 2):
        (choice,) = (await send(served, case, prompt=[prompt]))["choices"]
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        first, *own, new = choice["logprobs"]["token_logprobs"]
        assert own == pytest.approx(expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3)
        best = [max(each.values()) for each in choice["logprobs"]["top_logprobs"][1:]]
        assert (first, [*best[:-1], new]) == (
            None,
            pytest.approx(expected.amax(1).tolist(), abs=1e-3),
        )
        assert choice["text"] == "".join(choice["logprobs"]["tokens"])
    over_grpc = await served.grpc.complete(prompt, echo=True, logprobs=0, max_tokens=0)
    assert [each.chosen.logprob for each in over_grpc.prompt_logprobs[1:]] == own


@cases("max_tokens_zero")
async def test_no_token_is_made_or_charged(served, case):
    (choice,), usage = (reply := await send(served, case))["choices"], reply["usage"]
    assert (choice["message"]["content"], choice["logprobs"], usage["completion_tokens"]) == (
        "",
        None,
        0,
    )
    assert len(choice["prompt_logprobs"]) == usage["prompt_tokens"] == served.charged()["tokens"]
    assert all(each["logprob"] < 0 for each in choice["prompt_logprobs"][1:])


@cases("min_p", "repetition_penalty")
async def test_the_option_is_applied(served, case):
    await send(served, case)
    prompt, model = [504, 3575, 282] * 3, reference_model(download(SMOLLM))
    own = (
        {"min_p": 1, "seed": 1}
        if case["name"] == "min_p"
        else {"repetition_penalty": 1.5, "temperature": 0}
    )
    model.generation_config.repetition_penalty = own.get("repetition_penalty", 1)
    expected = AutoTokenizer.from_pretrained(download(SMOLLM)).decode(
        reference_greedy(model, prompt, 12)
    )
    assert (await served.grpc.complete(prompt, max_tokens=12, **own)).text == expected
    del own[case["name"]]
    assert (await served.grpc.complete(prompt, max_tokens=12, **own)).text != expected


@cases("prompt_list")
async def test_each_prompt_gets_its_choices_in_order(served, case):
    options = {"seed": 1, "n": 2, "echo": True}
    choices = (await send(served, case, **options))["choices"]
    alone = [
        c
        for p in ("One", "Two")
        for c in (await send(served, case, **options, prompt=p))["choices"]
    ]
    assert [(c["index"], c["text"]) for c in choices] == [
        (n, c["text"]) for n, c in enumerate(alone)
    ]
    before = served.charged()["queries"]
    await send(served, case, 400, prompt=["One", "Two " * 5000])
    assert served.charged()["queries"] == before
    assert "16 at most" in (await send(served, case, 400, prompt=["a"] * 17))["error"]["message"]


@cases("schema_pattern_properties")
async def test_a_schema_with_a_dead_end_is_refused_before_any_charge(served, case):
    assert "patternProperties" in (await send(served, case, 400))["error"]["message"]
    assert served.charged().total() == 0


@cases("eos", "generation_config_defaults")
async def test_the_models_own_files(tmp_path, case):
    generation = {"eos_token_id": [0, 7042], "do_sample": True, "top_k": 1, "temperature": 0.01}
    folder = smollm_with(tmp_path / "it", config={"eos_token_id": 0}, generation_config=generation)
    defaults, encoder = find_model(folder, Path()).sampling_defaults(), encoder_of(folder)
    with start(folder) as engine:
        for asked in (defaults, ()) if case["name"] != "eos" else [()]:
            async with serving(engine, encoder, sampling_defaults=asked) as front:
                if case["name"] == "eos":
                    (choice,) = (await send(front, case))["choices"]
                    assert (choice["finish_reason"], "\n" in choice["message"]["content"]) == (
                        "stop",
                        False,
                    )
                    continue
                for own in ({}, {"temperature": 1, "top_k": 0}):
                    texts = {
                        c["text"] for c in (await send(front, case, n=4, seed=1, **own))["choices"]
                    }
                    assert (len(texts) == 1) == bool(asked and not own)


@cases("gemma3_upstream_config")
def test_an_upstreams_config_may_lack_its_context(tmp_path, case):
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert find_model(str(tmp_path), Path(), backend="upstream").context_tokens == 131_072


def encoder_with(folder, tokenizer, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return PromptEncoder(str(folder), tokenizer.get_vocab_size())


@cases("double_bos")
async def test_one_bos(tmp_path, case):
    (tokenizer := byte_level_tokenizer()).add_special_tokens([bos := "<|begin_of_text|>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, 257)]
    )
    encoder = encoder_with(tmp_path, tokenizer, bos_token=bos)
    for fields, count in [
        ({"add_special_tokens": False}, 1),
        ({}, 1),
        ({"add_special_tokens": True}, 2),
        ({"prompt": "Hi"}, 1),
    ]:
        assert (await encoder.encode(Request(**case["body"] | fields), "a", 99)).count(257) == count


@cases("phi3_typed_control")
@pytest.mark.parametrize("is_legacy", [True, False])
async def test_only_a_typed_tag_is_tokenised_otherwise(tmp_path, case, is_legacy):
    """Built like Phi-3's tokenizer: its control tokens swallow the spaces after them."""
    tokenizer = sentencepiece_tokenizer()
    if not is_legacy:
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    controls = [
        AddedToken(f"<|{each}|>", rstrip=True, normalized=False)
        for each in ("user", "end", "assistant")
    ]
    tokenizer.add_special_tokens(["<s>", *controls])
    encoder = encoder_with(tmp_path, tokenizer, chat_template=real_template("phi3"))
    untyped = json.loads(json.dumps(case["body"]).replace("<s>", "<z>"))
    typed, plain = [
        await encoder.encode(Request(**each), "a", 999) for each in (case["body"], untyped)
    ]
    s, z = map(tokenizer.token_to_id, "sz")
    assert typed == [s if each == z else each for each in plain]


@cases(
    "gpt_oss_channels",
    "tools_llama_type_first",
    "tools_ministral_text",
    "tools_mistral_small",
    "tools_qwq",
    "tools_xml_template",
)
def test_what_each_model_really_writes(tmp_path, case):
    analysis = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant"
    wait, to = (
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
        " to=functions.get_weather",
    )
    typed, tag = '"type": "function", "name": "get_weather"', "<parameter=city>\nOslo\n</parameter>"
    template, texts = {
        "gpt_oss_channels": (
            real_template("gptoss"),
            {
                f"{analysis}<|channel|>final<|message|>Hello": ("Greet.", "Hello", 0),
                f"{analysis}<|channel|>commentary{to} <|constrain|>json<|message|>{OSLO}": (
                    "Greet.",
                    "",
                    1,
                ),
                f"{wait}{to}<|channel|>commentary json<|message|>{OSLO}": (
                    "",
                    "Wait.",
                    1,
                ),
            },
        ),
        "tools_llama_type_first": (
            real_template("llama3_1"),
            {
                f'<|python_tag|>{{{typed}, "parameters": {OSLO}}}': (
                    "",
                    "",
                    1,
                ),
                "; ".join([f'{{"name":"get_weather","arguments":{OSLO}}}'] * 2): ("", "", 2),
                '{"name": "Ann", "parameters": {}}': ("", '{"name": "Ann", "parameters": {}}', 0),
            },
        ),
        "tools_ministral_text": (
            real_template("mistral_medium_3_5"),
            {"get_weather is a tool": ("", "get_weather is a tool", 0)},
        ),
        "tools_mistral_small": (
            MISTRAL_SMALL,
            {
                f"[TOOL_CALLS]get_weather{own}[ARGS]{OSLO}": ("", "", 1)
                for own in ("", "[CALL_ID]a1b2c3d4e")
            },
        ),
        "tools_qwq": (
            real_template("qwen2_5") + "{{ '<think>\n' if add_generation_prompt }}",
            {f"Hm.\n</think>\n\n{CALL % 'Oslo'}": ("Hm.", "", 1)},
        ),
        "tools_xml_template": (
            real_template("qwen3_5_nothink"),
            {
                f"<tool_call>\n<function=get_weather>\n{tag}\n</function>\n</tool_call>": (
                    "",
                    "",
                    1,
                )
            },
        ),
    }[case["name"]]
    model, request = (
        Model(tmp_path, template + "{# <|constrain|> </think> #}"),
        Request(**case["body"]),
    )
    for text, (thought, content, calls) in texts.items():
        assert model.read(request, text)[:3] == (thought, content, [("get_weather", OSLO)] * calls)
    assert not model.structure(request).grammar or model.allows(request, text)
    reference = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        **{"conversation": case["body"]["messages"], "tools": case["body"]["tools"]},
        add_generation_prompt=True,
    )
    assert model.encoder._encode(request) == reference["input_ids"]


@cases("mistral_long_call_id")
def test_an_id_is_shortened_for_a_template_that_insists(tmp_path, case):
    model = Model(tmp_path, MISTRAL_SMALL)
    assert OSLO in model.tokenizer.decode(model.encoder._encode(Request(**case["body"])))


@cases("up_text_then_call", "up_two_calls", "up_strict")
async def test_an_upstreams_calls_are_read(upstream, case):
    cities = ["Oslo", "Rome"] if case["name"] == "up_two_calls" else ["Oslo"]
    text = "Let me look." if case["name"] == "up_text_then_call" else ""
    upstream.server.says = lambda _: "\n".join(
        [text] * bool(text) + [CALL % each for each in cities]
    )
    reply = await send(upstream, case)
    assert calls_in(reply) == [("get_weather", f'{{"city": "{each}"}}') for each in cities]
    assert reply["choices"][0]["message"]["content"] == (text or None)


@pytest.mark.parametrize("is_cut", [False, True])
async def test_over_grpc_a_call_that_was_cut_short_is_marked_as_broken(upstream, is_cut):
    whole = CALL % "Oslo"
    upstream.server.says = lambda _: whole[: whole.index("slo")] if is_cut else whole
    chat, tools = [{"role": "user", "content": "Hi"}], [{"name": "get_weather"}]
    (call,) = (await upstream.grpc.complete(chat, tools=tools, max_tokens=99)).tool_calls
    assert (call.name, call.broken) == ("get_weather", is_cut)


@cases("up_named", "up_required")
async def test_an_upstream_is_made_to_call_by_the_end_of_its_prompt(upstream, case):
    def goes_on(body):
        begun = tokenizer.decode(body["prompt"]).rpartition("assistant\n")[2]
        return (CALL % "Oslo").removeprefix(begun) if begun else "No."

    tokenizer, upstream.server.says = AutoTokenizer.from_pretrained(download(SMOLLM)), goes_on
    other = {"type": "function", "function": {"name": "other"}}
    for tools in (case["body"]["tools"], [other, *case["body"]["tools"]]):
        assert calls_in(await send(upstream, case, tools=tools)) == [("get_weather", OSLO)]
    assert (await send(upstream, case, tool_choice="auto"))["choices"][0]["message"][
        "content"
    ] == "No."


@cases("up_think", "uptool_zod_record")
async def test_an_upstreams_reasoning_is_set_apart(upstream, case):
    upstream.server.says = lambda _: "<think>\nA greeting.\n</think>\n\nHello"
    message = (await send(upstream, case, max_tokens=50))["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"]) == ("Hello", "A greeting.")


@cases("upstream_hung")
async def test_a_hung_upstream_is_reported_as_down(upstream, case, monkeypatch):
    monkeypatch.setattr(watch, "_LOOK_EVERY_S", 0.05)
    monkeypatch.setattr(upstream.engine._watch, "_stall_s", 0.1)
    upstream.engine.join(upstream.plan.pools["shared"].capabilities)
    upstream.server.running.clear()
    assert "is down" in await asyncio.to_thread(eventually, upstream.engine.fault)
    await send(upstream, case, 503)
    assert (
        "sordino_pool_replicas_down"
        in (Path(__file__).parents[3] / "cluster/alerts.yaml").read_text()
    )


def test_every_line_has_a_test():
    assert (CASES.keys(), len(CASES)) == (COVERED, 43)
