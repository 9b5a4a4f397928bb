"""An adapter that was saved with a tokenizer: its template and end tokens, and what is refused."""

import asyncio
import json
import shutil
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from pydantic import TypeAdapter
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.launch.preflight import with_adapters
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.serving.encoders import IDLE_S
from sordino.app.tenancy.adapters import AdapterAdmin
from sordino.app.tenancy.running import RunningConfig
from sordino.client import AsyncClient
from sordino.metering.directory.entries import AdapterChat
from sordino.metering.store import connect
from sordino.replicas.backends.adapter_cache import AdapterCache
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.front import Front, at_once, make_plan
from tests.replicas.adapters import limits_of, reference_adapted, save_adapter
from tests.replicas.models import (
    byte_level_tokenizer,
    reference_greedy,
    save_tiny,
    sentencepiece_tokenizer,
    start,
)
from tests.virtual_clock import run

BASE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}[assistant]"
OWN = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}### {{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}### assistant\n{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]
END = 257


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("tiny"), vocab_size=260)
    PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(),
        eos_token="</s>",
        extra_special_tokens=["<|end|>"],
        chat_template=BASE,
    ).save_pretrained(folder)
    return find_model(folder, Path())


@pytest.fixture(scope="module")
def encoder(model):
    return PromptEncoder(model.folder, model.vocab_size, model.eos_ids)


@pytest.fixture(scope="module")
def weights(model, tmp_path_factory):
    return save_adapter(model.folder, tmp_path_factory.mktemp("weights"))


@pytest.fixture
def folder(weights, tmp_path):
    return shutil.copytree(Path(weights), tmp_path / "adapter")


def save_tokenizer(model, folder, added=(), save_jinja_files=True, **changes):
    tokenizer = AutoTokenizer.from_pretrained(model.folder, **changes)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder, save_jinja_files=save_jinja_files)
    return tokenizer


def plan_of(model, folder, pool=None, tenants="a"):
    owning = {"adapters": {"tuned": {"path": str(folder)}}} if folder else {}
    plan = make_plan(pool or {"pace": "none"}, dict.fromkeys(tenants, owning))
    return replace(plan, tenancy=with_adapters(plan.tenancy, {"shared": model}))


def chat_of(model, folder):
    return plan_of(model, folder).tenants["a"].adapters[0].chat


def client_of(at):
    return httpx.AsyncClient(base_url=at.http_url, headers={"authorization": "Bearer a"})


@pytest.mark.slow
async def test_a_chat_gets_the_adapters_template_and_pefts_answer(model, encoder, folder):
    tokenizer = save_tokenizer(model, folder, chat_template=OWN)
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    expected = reference_greedy(reference_adapted(model.folder, str(folder)), prompt, 8)
    last = next(n for n in range(1, 8) if expected[n] not in expected[:n])
    ending = shutil.copytree(folder, folder.with_name("ending"))
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": expected[last]}))
    adapters = {"tuned": {"path": str(folder)}, "ending": {"path": str(ending)}}
    plan = make_plan({"pace": "none"}, {"a": {"adapters": adapters}})
    plan = replace(plan, tenancy=with_adapters(plan.tenancy, {"shared": model}))
    with start(model.folder, adapters=(limits := limits_of(model.folder))) as worker:
        front = Front(plan, AdapterCache(worker, limits), encoder=encoder)
        async with (
            front.listening() as at,
            client_of(at) as http,
            AsyncClient(at.grpc_address, "a") as client,
        ):
            asked = {"messages": HI, "max_tokens": 8, "temperature": 0}
            tuned, ended, bare = [
                (await http.post("/v1/chat/completions", json=asked | {"model": name})).json()
                for name in ("tuned", "ending", "m")
            ]
            counted = await http.post("/tokenize", json={"model": "tuned", "messages": HI})
            over_grpc = await client.complete(HI, model="tuned", max_tokens=8, temperature=0)
    assert counted.json()["tokens"] == prompt
    assert tuned["usage"]["prompt_tokens"] == len(prompt) != bare["usage"]["prompt_tokens"]
    assert tuned["choices"][0]["message"]["content"] == tokenizer.decode(expected) == over_grpc.text
    assert ended["choices"][0]["finish_reason"] == "stop"
    assert ended["usage"]["completion_tokens"] == last + 1


class Saying:
    def __init__(self, text):
        self.text, self.requests = text, []

    async def generate(self, request):
        self.requests.append(request)
        for letter in self.text:
            yield EngineOutput(Token(byte_level_tokenizer().encode(letter).ids[0], letter))
        yield EngineOutput(Token(END, "", "stop"))


async def test_one_added_at_run_time_has_its_calls_read_by_an_ingress_without_its_folder(
    model, encoder, folder, redis_url
):
    save_tokenizer(model, folder, chat_template=OWN, eos_token="<|end|>")
    plan = plan_of(model, None, {"pace": "none", "adapters": {}})
    engine = Saying('<call>{"name": "look", "arguments": {"at": "Oslo"}}</call>')
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    async with connect(redis_url) as redis:
        await (one := Front(plan, redis=redis)).registry.ready()
        for name in ("tuned", "again"):
            await AdapterAdmin(one.registry, "test").add("a", name, str(folder))
        shutil.rmtree(folder)
        other = Front(plan, engine, redis=redis, encoder=encoder)
        async with other.listening() as at, client_of(at) as http:
            asked = {"messages": HI, "tools": tools, "max_tokens": 99}
            reply = await http.post("/v1/chat/completions", json=asked | {"model": "again"})
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("look", '{"at": "Oslo"}')
    (request,) = engine.requests
    written = AutoTokenizer.from_pretrained(model.folder).decode(request.prompt)
    assert written.endswith("### user\nHi<|end|>### assistant\n")
    assert request.sampling.end_ids == (END,)


def test_a_template_is_found_wherever_transformers_saves_one(model, folder):
    def found():
        return dict(chat_of(model, folder).templates)

    (folder / "chat_template.json").write_text(json.dumps({"chat_template": OWN + "1"}))
    assert found() == {"default": OWN + "1"}
    save_tokenizer(model, folder, chat_template=OWN + "2", save_jinja_files=False)
    assert found() == {"default": OWN + "2"}
    for save_jinja_files in (False, True):
        named = {"default": OWN, "tool_use": f"{OWN}{save_jinja_files}"}
        save_tokenizer(model, folder, (), save_jinja_files, chat_template=named | {"rag": "x"})
        assert found() == named


def test_a_tokenizer_that_changes_nothing_that_is_served_is_the_models_own(model, folder):
    assert chat_of(model, folder) is None
    save_tokenizer(model, folder, pad_token="[PAD]", padding_side="left")
    assert chat_of(model, folder) is None
    save_tokenizer(model, folder, eos_token="<|end|>")
    expected = AdapterChat((("default", BASE),), (("eos_token", "<|end|>"),), (END,))
    assert chat_of(model, folder) == expected


def test_the_commands_read_back_what_a_running_service_checks_adapters_against(model, folder):
    save_tokenizer(model, folder, chat_template=OWN)
    running = RunningConfig(plan_of(model, folder).tenancy, {})
    read = TypeAdapter(RunningConfig).validate_json(running.stored[1]).tenancy
    assert read.adapter_pools["shared"].tokenizer.added["<|end|>"] == END
    assert read.adapter_pools == running.tenancy.adapter_pools
    assert read.tenants["a"].adapters == running.tenancy.tenants["a"].adapters


def lower_cased(path):
    settings = json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}
    path.write_text(json.dumps(settings))


def linked_out(path):
    path.rename(outside := path.parent.with_name("another"))
    path.symlink_to(outside)


def holding(text):
    return lambda path: path.write_text(text)


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("tokenizer.json", lambda p: sentencepiece_tokenizer().save(str(p)), "another vocabulary"),
        ("tokenizer.json", lower_cased, "splits text into other tokens"),
        ("tokenizer.json", holding("{"), "tokenizer.json is damaged"),
        ("added_tokens.json", holding('{"<new>": 258}'), "adds the token '<new>'"),
        ("tokenizer_config.json", holding('{"eos_token": "STOP"}'), "eos_token, 'STOP', is not"),
        ("tokenizer_config.json", holding('{"added_tokens_decoder": 1}'), "cannot be read"),
        ("generation_config.json", holding('{"eos_token_id": [260]}'), "that the model lacks"),
        ("chat_template.jinja", linked_out, "leads out of its folder"),
        ("chat_template.jinja", holding("{% for %}"), "cannot be compiled"),
        ("chat_template.jinja", holding("Hello"), "leaves out a user's message"),
        ("chat_template.jinja", holding("{{ 'a' * 999999999 }}"), "passes its limits"),
        ("chat_template.jinja", holding(OWN * 999), "more than 65,536 characters"),
    ],
)
def test_a_tokenizer_that_cannot_be_served_is_refused_at_start(model, folder, name, spoil, reason):
    save_tokenizer(model, folder)
    spoil(folder / name)
    with pytest.raises(SetupError, match=rf"tenants\.a\.adapters\.tuned\.path: .*{reason}"):
        chat_of(model, folder)


async def test_added_tokens_and_too_many_templates_are_refused_at_run_time(
    model, folder, redis_url
):
    async with connect(redis_url) as redis:
        front = Front(plan_of(model, None, {"pace": "none", "adapters": {}}), redis=redis)
        await front.registry.ready()
        admin = AdapterAdmin(front.registry, "test")
        for number in range(8):
            (folder / "chat_template.jinja").write_text(f"{OWN}{{# {number:>60000} #}}")
            await admin.add("a", str(number), str(folder))
        await admin.add("a", "the same again", str(folder))
        (folder / "chat_template.jinja").write_text(f"{OWN}{{# {8:>60000} #}}")
        with pytest.raises(ApiError, match="characters of different chat templates"):
            await admin.add("a", "8", str(folder))
        save_tokenizer(model, folder, added=["<new>"])
        with pytest.raises(ApiError, match="adds the token '<new>' as id 258"):
            await admin.add("a", "new", str(folder))


def test_learning_takes_a_fixed_time_whatever_it_costs_and_whoever_else_has_the_template(
    model, encoder, folder, monkeypatch
):
    def seen(learning_s, has_neighbour):
        async def slowly(executor, party, work):
            if executor._threads._thread_name_prefix == "learn":
                await asyncio.sleep(learning_s)
            return work()

        async def chat(at_s, tenant="a"):
            await asyncio.sleep(at_s)
            call = await front.call(1, tenant, None, messages=HI, model="tuned")
            return [round(each - at_s, 6) for each in (call.began_at, *call.times)]

        async def play():
            nonlocal front
            front = Front(plan, encoder=encoder)
            others = [chat(at_s, "b") for at_s in (0, 500)] if has_neighbour else []
            own = [chat(at_s) for at_s in (10, 10.1, 20, 21 + IDLE_S)]
            return (await asyncio.gather(*own, *others))[: len(own)]

        front = None
        monkeypatch.setattr("sordino.app.inputs.tenant_executor.TenantExecutor.run", slowly)
        return run(play())

    save_tokenizer(model, folder, chat_template=OWN)
    plan = plan_of(model, folder, {"front_ms": 30}, tenants="ab")
    first, meanwhile, later, after_idling = times = seen(0, has_neighbour=False)
    assert seen(0.2, has_neighbour=False) == seen(0.1, has_neighbour=True) == times
    assert first == meanwhile == after_idling
    assert first[0] > later[0] + 0.2


def test_a_template_that_is_too_costly_to_learn_is_refused_by_name(
    model, encoder, folder, monkeypatch
):
    async def error(**fields):
        front = Front(plan, encoder=encoder)
        return (await front.call(1, model="tuned", **fields)).error

    save_tokenizer(model, folder, chat_template=OWN)
    plan = plan_of(model, folder)
    monkeypatch.setattr("sordino.app.inputs.tenant_executor.TenantExecutor.run", at_once)
    monkeypatch.setattr("sordino.app.serving.encoders._MOST_LEARNING_STEPS", 500)
    assert run(error(prompt=None, messages=HI))["field"] == "model"
    assert run(error(prompt="Hi")) is None
