"""Each request in answers.jsonl, through the real listeners, gives the result that it states.

They are model-written, after kinds of fault that users have reported against other servers.
"""

import contextlib
import json
import re
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from sordino.app.inputs.model_files import find_model
from sordino.replicas.backends.adapter_cache import AdapterCache
from sordino.replicas.backends.upstream import backend as backend_module
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.api.served import encoder_of, serving, smollm_with
from tests.app.api.test_embeddings import assert_same, edit, reference
from tests.app.api.test_embeddings import serving as serving_embedder
from tests.app.front import Front
from tests.app.inputs.templates import real_template
from tests.app.tenancy.test_adapter_templates import client_of, plan_of
from tests.replicas.adapters import limits_of, reference_adapted, save_adapter
from tests.replicas.models import MINILM, SMOLLM, download, reference_greedy, save_tiny, start
from tests.upstream import upstream_server

pytestmark = pytest.mark.slow

LINES = Path(__file__).with_name("answers.jsonl").read_text().splitlines()
CASES = {case["name"]: case for case in map(json.loads, LINES)}
CHECKS = {}
NAMED_BY_ID = (
    "{% if tools %}<|im_start|>tool_declare\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def right_for(*names):
    def register(check):
        CHECKS.update(dict.fromkeys(names, check))
        return check

    return register


class Trial:
    """One case's request, and the servers that its set-up describes."""

    def __init__(self, case, encoders, folder):
        self.case, self.folder, self._encoders = case, folder, encoders
        self.body = case["body"]

    @contextlib.asynccontextmanager
    async def upstream(self, says=None, **traits):
        setup = self.case["setup"]
        if script := re.search(r'the upstream streams (".*")$', setup):
            says = json.loads(script[1])
        named = re.search(r"trl's chat template (\w+)", setup)
        encoder = self._encoders(real_template(named[1]) if named else NAMED_BY_ID)
        traits.setdefault("says", lambda _: says or "Fine.")
        with upstream_server(**traits) as server:
            model = ServedModel(download(SMOLLM), 49152, (2,), 4096)
            backend = UpstreamBackend(Address(server.url, "m", 30), model, ServerLimits(8, 4096))
            async with serving(backend, encoder, {"upstream": {"urls": [server.url]}}) as front:
                front.server = server
                front.prompt = lambda: encoder.vocabulary.tokenizer.decode(
                    server.bodies[-1]["prompt"], skip_special_tokens=False
                )
                yield front
            await backend.stop()

    async def post(self, front, status=200, **changes):
        response = await front.http.post(self.case["route"], json=self.body | changes)
        assert response.status_code == status, response.text
        return response.json()

    async def prompt(self, **changes):
        async with self.upstream() as front:
            await self.post(front, **changes)
            return front.prompt()

    async def reply(self, says=None, status=200):
        async with self.upstream(says) as front:
            return await self.post(front, status)

    async def calls(self):
        (choice,) = (await self.reply())["choices"]
        assert choice["finish_reason"] == "tool_calls"
        functions = (each["function"] for each in choice["message"]["tool_calls"])
        return [(each["name"], json.loads(each["arguments"])) for each in functions]


def assert_in_order(prompt, *texts):
    assert [prompt.count(text) for text in texts] == [1] * len(texts), prompt
    assert sorted(texts, key=prompt.index) == list(texts), prompt


@right_for("results_out_of_order")
async def each_result_stands_where_its_call_does(trial):
    prompt = await trial.prompt()
    assert_in_order(prompt, "\nOslo\n", "\nRome\n", "\n4 C", "\n24 C")


@right_for("results_out_of_order_gpt_oss")
async def each_result_comes_from_its_own_function(trial):
    results = re.findall(r'functions\.(\w+) to=assistant[^"]*"([^"]*)"', await trial.prompt())
    assert sorted(results) == [("get_time", "14:00"), ("get_weather", "4 C")]


@right_for("second_system_dropped", "second_system_refused")
async def both_instructions_reach_the_model(trial):
    assert_in_order(await trial.prompt(), "Be brief.", "Answer in French.", "Hi<")


@right_for("late_developer_dropped", "late_developer_refused")
async def a_late_instruction_reaches_the_model(trial):
    prompt = await trial.prompt()
    assert_in_order(prompt, "Be brief.", "Hi<", "Hello", "More")
    assert_in_order(prompt, "Be brief.", "Answer in French.", "More")


@right_for("tools_never_shown")
async def the_tools_are_shown_or_refused(trial):
    async with trial.upstream() as front:
        response = await front.http.post(trial.case["route"], json=trial.body)
        if response.status_code == 200:
            assert_in_order(front.prompt(), "get_weather", "Looks up weather", "Weather in Oslo?")
        else:
            assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")


@right_for("last_parameter_unclosed", "first_parameter_unclosed")
async def the_call_is_whole_or_marked_as_broken(trial):
    (choice,) = (await trial.reply())["choices"]
    (call,) = choice["message"]["tool_calls"]
    arguments = call["function"]["arguments"]
    if choice["finish_reason"] == "tool_calls":
        assert json.loads(arguments) == {"folder": "tmp", "pattern": "*.log"}
    else:
        assert (choice["finish_reason"], "*.log" in arguments) == ("length", True)
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


@right_for("two_functions_in_one_block")
async def both_calls_are_returned(trial):
    assert await trial.calls() == [("get_weather", {"city": each}) for each in ("Oslo", "Rome")]


@right_for("string_behind_allof")
async def a_string_stays_a_string(trial):
    assert await trial.calls() == [("get_weather", {"city": "10115"})]


@right_for("call_ends_an_open_thought", "call_ends_a_closed_thought", "tools_named_by_id")
async def the_call_is_returned(trial):
    assert await trial.calls() == [("get_weather", {"city": "Oslo"})]


@right_for("stop_inside_thought")
async def the_stop_spares_the_thought(trial):
    message = (await trial.reply())["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Add them.\n\nThat is 4.", "4")


@right_for("effort_ignored")
async def the_prompt_opens_a_thought(trial):
    prompt = await trial.prompt()
    asked = {"reasoning_effort": None, "chat_template_kwargs": {"thinking": True}}
    assert prompt == await trial.prompt(**asked) != await trial.prompt(reasoning_effort=None)


@right_for("effort_high_refused")
async def the_nearest_level_is_used(trial):
    prompts = {each: await trial.prompt(reasoning_effort=each) for each in ("low", "xhigh")}
    assert await trial.prompt() == prompts["xhigh"] != prompts["low"]


@right_for("responses_client_metadata")
async def the_field_is_ignored(trial):
    assert await trial.prompt() == await trial.prompt(client_metadata=None)


@right_for("responses_namespace_tool")
async def the_namespaces_function_is_offered_and_called(trial):
    name = re.search(r'"name": "([^"]*add)"', await trial.prompt())[1]
    reply = await trial.reply(
        f"</think>\n\n<tool_call>\n<function={name}>\n</function>\n</tool_call>"
    )
    call = reply["output"][-1]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "notes", "add")


@right_for("responses_web_search_offered")
async def the_turn_goes_on_without_search(trial):
    assert await trial.prompt() == await trial.prompt(tools=trial.body["tools"][:1])


@right_for("responses_default_limit")
async def a_long_thought_reaches_its_answer(trial):
    reply = await trial.reply("7" * 1400 + "\n</think>\n\nHello")
    assert (reply["status"], reply["output"][-1]["content"][0]["text"]) == ("completed", "Hello")
    assert reply["usage"]["output_tokens"] > 1400


@right_for("responses_item_reference")
async def an_unknown_reference_is_refused_with_the_remedy(trial):
    error = (await trial.reply(status=400))["error"]
    assert error["param"].startswith("input") and "store: false" in error["message"]
    assert "store: false" in (Path(__file__).parents[3] / "docs/agents.md").read_text()


@right_for("responses_summary_ignored")
async def the_reasoning_comes_as_a_summary(trial):
    thought = (await trial.reply())["output"][0]
    assert thought["summary"] == [{"type": "summary_text", "text": "Add them up."}]
    async with trial.upstream() as front:
        stream = await front.http.post(trial.case["route"], json=trial.body | {"stream": True})
    events = [json.loads(line[6:]) for line in stream.text.splitlines() if line[:6] == "data: "]
    deltas = (e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta")
    assert "".join(deltas) == "Add them up."


@right_for("chat_reasoning_tokens")
async def both_routes_count_the_same_reasoning_tokens(trial):
    async with trial.upstream() as front:
        usage = (await trial.post(front))["usage"]
        other = (await front.sdk.responses.create(model="m", input="2 + 2?")).usage
    counted = usage["completion_tokens_details"]["reasoning_tokens"]
    assert counted == other.output_tokens_details.reasoning_tokens > 0


@right_for("failed_whole_reply_billed")
async def nothing_unsent_is_billed(trial):
    async with trial.upstream(fault="dies") as front:
        front.server.says = None
        reply = await trial.post(front, 503)
    assert "usage" in json.dumps(reply)
    assert re.findall(r'"completion_tokens": (\d+)', json.dumps(reply)) == ["0"]


def tiny_with_smollms_tokenizer(folder):
    save_tiny(folder, num_hidden_layers=3, vocab_size=49152, bos_token_id=1, eos_token_id=2)
    (tokenizer := AutoTokenizer.from_pretrained(download(SMOLLM))).save_pretrained(folder)
    return str(folder), tokenizer


async def adapted_answer(trial, template=None, **settings):
    """A tiny model's reply with an adapter that PEFT saved, and PEFT's own prompt and answer."""
    base, tokenizer = tiny_with_smollms_tokenizer(trial.folder / "base")
    adapter = save_adapter(base, trial.folder / "tuned", **settings)
    if template:
        tokenizer.chat_template = template
        tokenizer.save_pretrained(adapter)
    body = CASES["adapter_own_template"]["body"]
    prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True).input_ids
    expected = tokenizer.decode(reference_greedy(reference_adapted(base, adapter), prompt, 8))
    plan, limits = plan_of(find_model(base, Path()), adapter), limits_of(base)
    with start(base, adapters=limits) as worker:
        front = Front(plan, AdapterCache(worker, limits), encoder=encoder_of(base))
        async with front.listening() as at, client_of(at) as http:
            reply = (await http.post("/v1/chat/completions", json=body)).json()
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["choices"][0]["message"]["content"] == expected
    return tokenizer.decode(prompt)


@right_for("adapter_own_template")
async def the_adapters_template_is_used(trial):
    template = "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n\n{% endfor %}"
    template += "{% if add_generation_prompt %}### assistant\n{% endif %}"
    assert await adapted_answer(trial, template) == "### user\nHi\n\n### assistant\n"


@right_for("adapter_regex_rank_pattern")
async def the_layer_gets_its_own_rank_and_scale(trial):
    layer = r".*\.layers\.2\..*_proj"
    await adapted_answer(trial, rank_pattern={layer: 4}, alpha_pattern={layer: 64})


async def embedded(trial, **files):
    """The case's vector, from a small model with the same vocabulary, and that model."""
    folder = shutil.copytree(download(MINILM), trial.folder / "embedder")
    for stem, changes in files.items():
        edit(folder / f"{stem}.json", **changes)
    fields = dict(trial.body)
    async with serving_embedder(folder) as served:
        return await served.vector(fields.pop("input"), **fields), reference(folder)


@right_for("embed_ids_cut_lose_end")
async def the_closing_token_is_kept(trial):
    vector, model = await embedded(trial)
    text = model.tokenizer.decode(trial.body["input"][1:7])
    assert model.tokenizer(text).input_ids == [*trial.body["input"][:7], 102]
    assert_same(vector, model.encode(text))


@right_for("embed_named_prompt")
async def a_document_gets_its_own_prompt(trial):
    prompts = {"prompts": {"query": "query: ", "document": "passage: "}}
    settings = prompts | {"default_prompt_name": "query"}
    vector, model = await embedded(trial, config_sentence_transformers=settings)
    assert_same(vector, model.encode_document(trial.body["input"]))


@right_for("embed_matryoshka")
async def the_vector_is_cut_and_normalised_again(trial):
    config = {"is_matryoshka": True, "matryoshka_dimensions": [128, 384]}
    vector, model = await embedded(trial, config=config)
    assert_same(vector, model.encode("Hi", truncate_dim=128, normalize_embeddings=True))


@right_for("top_p_zero")
async def the_answer_is_the_greedy_one(trial):
    folder, _ = tiny_with_smollms_tokenizer(trial.folder)
    with start(folder) as worker:
        async with serving(worker, encoder_of(folder)) as front:
            reply, greedy = await trial.post(front), await trial.post(front, top_p=1, temperature=0)
    assert reply["choices"][0]["text"] == greedy["choices"][0]["text"] != ""


@pytest.fixture(scope="module", autouse=True)
def _one_vocabulary():
    """Each upstream's backend would read the same tokenizer again, which takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend_module, "Vocabulary", cache(backend_module.Vocabulary))
        patch.setattr(backend_module, "Grammars", SimpleNamespace(of=cache(Grammars.of)))
        yield


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return cache(lambda source: encoder_of(smollm_with(tmp_path_factory.mktemp("m") / "m", source)))


@pytest.mark.parametrize("name", CASES)
async def test_each_case_gives_its_right_result(name, encoders, tmp_path):
    await CHECKS[name](Trial(CASES[name], encoders, tmp_path))
