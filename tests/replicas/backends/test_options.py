"""What a server honours is found by its behaviour, and the rest is refused before Admit."""

import contextlib
from dataclasses import replace

import pytest

from sordino.app.hosting.startup_checks import Promise
from sordino.app.inputs.prompts import PromptEncoder
from sordino.replicas.backends.upstream import checks, limits_check, options_check
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address, _constraint_fields
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.api.served import serving
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.replicas.models import EOS, byte_level_tokenizer, collect, make_request
from tests.upstream import untimed_upstream_server
from tests.virtual_clock import run

A, B = map(byte_level_tokenizer().token_to_id, "ab")


@pytest.fixture
def upstream(tmp_path):
    @contextlib.asynccontextmanager
    async def upstream(**traits):
        traits = {"tokenizer": byte_level_tokenizer(), "eos": EOS, "samples": True} | traits
        with untimed_upstream_server(**traits) as server:
            model = ServedModel(str(tmp_path), EOS + 1, (EOS,), 256)
            backend = UpstreamBackend(Address(server.url, "m", 30), model, ServerLimits(8, 256))
            try:
                yield server, backend
            finally:
                await backend.stop()

    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    return upstream


@pytest.fixture
def front_of(upstream, tmp_path):
    @contextlib.asynccontextmanager
    async def front_of(defaults=(), **traits):
        async with upstream(**traits) as (server, backend):
            promised = Promise.parse(Promise(await backend.capabilities()).dumps()).capabilities
            backend.join(promised)
            encoder = PromptEncoder(str(tmp_path), EOS + 1, [EOS])
            pool = {"upstream": {"urls": [server.url]}}
            policy = {"capabilities": promised, "sampling_defaults": defaults}
            async with serving(backend, encoder, pool, **policy) as front:
                front.server = server
                server.bodies.clear()
                yield front

    return front_of


async def send(front, **fields):
    body = {"prompt": "Hi", "max_tokens": 4, "temperature": 0} | fields
    reply = (await front.http.post("/v1/completions", json=body)).json()
    return reply["error"] if "error" in reply else reply["choices"][0]["text"]


@pytest.mark.parametrize(
    ("ignored", "refused"),
    [
        ((), []),
        (("top_k",), ["top_k"]),
        (("min_p",), ["min_p"]),
        (("repetition_penalty",), ["repetition_penalty"]),
        (("ignore_eos",), ["ignore_eos"]),
        (("min_tokens",), ["min_tokens"]),
        (("stop_token_ids",), ["stop_token_ids"]),
        # Without biases, nothing could show the other two.
        (("logit_bias",), ["logit_bias", "min_tokens", "stop_token_ids"]),
    ],
)
async def test_an_option_that_is_taken_and_ignored_is_found(upstream, ignored, refused):
    async with upstream(ignores=ignored) as (_, backend):
        taken = await limits_check.option_ranges(backend._calls)
        ranges = await options_check.honoured_ranges(backend._calls, taken, EOS, has_ids=False)
    assert (taken, sorted(each.name for each in ranges)) == ((), refused)


async def test_a_server_like_llama_cpp_gets_what_it_honours_and_no_more(front_of):
    async with front_of(ignores=("min_tokens", "stop_token_ids"), notation="grammar") as front:
        for fields, field in [
            ({"min_tokens": 1}, "min_tokens"),
            ({"stop_token_ids": [A]}, "stop_token_ids"),
            ({"structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
            ({"structured_outputs": {"grammar": 'start: "a"'}}, "structured_outputs.grammar"),
            (
                {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
                "structured_outputs.disable_any_whitespace",
            ),
        ]:
            assert (await send(front, **fields))["param"] == field
        assert (front.server.bodies, front.charged().total()) == ([], 0)
        assert await send(front, logit_bias={A: 100}) == "aaaa"
        await send(front, top_p=0, temperature=1)
        assert [front.server.bodies[-1][name] for name in ("temperature", "top_p")] == [0, 1]
        choice = {"structured_outputs": {"choice": ["yes", "no"]}}
        front.server.constrained = "no"
        assert await send(front, **choice) == "no"
        assert front.server.bodies[-1]["grammar"].startswith('root ::= "yes" | "no"\n')
        front.server.constrained = "n"
        assert (await send(front, **choice))["code"] == "constraint_not_met"


async def test_a_server_that_sends_text_alone_may_honour_them_all(front_of):
    async with front_of(notation="regex") as front:
        stopping = {"logit_bias": {A: 100, B: 50}, "stop_token_ids": [A]}
        assert await send(front, **stopping) == ""
        assert await send(front, **stopping, min_tokens=2) == "bb"
        assert (await send(front, **stopping, ignore_eos=True))["param"] == "stop_token_ids"
        regex = {"structured_outputs": {"regex": r"k=\d+"}}
        assert await send(front, **regex, max_tokens=9) == "k=77"
        assert (await send(front, **regex, min_tokens=1))["param"] == "min_tokens"


async def test_a_server_that_takes_a_notation_and_strays_does_not_follow_it(upstream):
    async with upstream(notation="structured_outputs", constrained="k=7") as (_, backend):
        assert not await checks.follows_gbnf(backend._calls)
        assert not await checks.follows_regexes(backend._calls)


@pytest.mark.parametrize("kind", ["gbnf", "regex"])
def test_no_two_tenants_share_the_text_of_a_constraint(kind):
    sampling = SamplingParams(1, **{kind: "a"})
    one, other = (_constraint_fields(sampling, salt, "") for salt in ("01", "02"))
    assert one
    assert all(one[name] != other[name] for name in one)


def test_where_ids_come_back_the_replica_applies_a_stop_token_itself(tmp_path, monkeypatch):
    async def answer():
        backend = backend_on(ModelledServer(), tmp_path, monkeypatch)
        await backend.capabilities()
        return await collect(backend, make_request([1], 5, stop_token_ids=(70,)))

    assert [(token.text, token.finish_reason) for token in run(answer())] == [("", "stop")]


async def test_tokens_from_before_a_failover_count_towards_min_tokens(upstream):
    async with upstream() as (_, backend):
        await backend.capabilities()
        options = {"logit_bias": ((EOS, 100), (B, 50)), "min_tokens": 5, "ignore_eos": False}
        request = replace(make_request([1], 9, **options), produced=(B, B, B))
        assert "".join(token.text for token in await collect(backend, request)) == "bb"


async def test_a_schema_goes_in_the_field_that_the_server_reads(front_of):
    async with front_of(
        notation="json_schema", constrained='{"k": 7}', follows_schemas=False
    ) as front:
        assert (
            await send(front, structured_outputs={"json_object": True}, max_tokens=9) == '{"k": 7}'
        )
        assert "response_format" not in front.server.bodies[-1]


async def test_an_answer_with_no_limit_ends_at_the_longest_that_the_server_takes(front_of):
    async with front_of(refuses=lambda body: body["max_tokens"] > 100) as front:
        reply = await front.http.post("/v1/completions", json={"prompt": "Hi"})
    (choice,) = reply.json()["choices"]
    assert (len(choice["text"]), choice["finish_reason"]) == (64, "length")


async def test_a_models_own_default_that_the_server_ignores_is_refused_before_admit(front_of):
    async with front_of(defaults=(("top_k", 20),), ignores=("top_k",)) as front:
        assert (await send(front))["message"] == "top_k: this pool's engine takes from -1 to 0"
        assert front.charged().total() == 0
        assert await send(front, top_k=0) == "2345"
