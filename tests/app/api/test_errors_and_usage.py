"""Errors name fields as their routes spell them, and usage is in the form that clients read."""

import asyncio
import json
import os
import re

import pytest

from sordino.app.api.openai.field_names import respell
from sordino.app.protocol.errors import exhausted, invalid
from sordino.metering.bound.budget import Refusal
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.api.scripted import answering, refusal, respond, thought
from tests.app.api.served import serving
from tests.app.inputs.templates import Model, real_template

USER = {"role": "user", "content": "Hi"}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), real_template("qwen3"))


async def test_a_responses_error_names_the_field_that_the_caller_sent(model):
    def call(call_id, **more):
        return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"} | more

    def result(call_id):
        return {"type": "function_call_output", "call_id": call_id, "output": ""}

    def schema(definition):
        return {"text": {"format": {"type": "json_schema", "name": "n", "schema": definition}}}

    start = [USER, {"type": "reasoning", "content": "Hm."}, call("a"), call("b")]
    async with answering(model, "Done.") as front:
        for fields, param in [
            ({"input": "x" * 5000}, "input"),
            ({"input": "x" * 50_000}, "input"),
            ({"input": [], "instructions": ""}, "input"),
            ({"input": [*start, call("c", arguments=7)]}, "input.4.arguments"),
            ({"input": [*start, result("a"), result("b"), result("c")]}, "input.6.call_id"),
            ({"input": [USER | {"tool_calls": [{}]}]}, "input.0.tool_calls"),
            ({"instructions": 7}, "instructions"),
            ({"max_output_tokens": 5000}, "max_output_tokens"),
            ({"reasoning": {"effort": "No such"}}, "reasoning.effort"),
            ({"reasoning": {"efort": "low"}}, "reasoning.efort"),
            ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
            ({"text": {"fromat": {}}}, "text.fromat"),
            (schema(7), "text.format.schema"),
            (schema({"type": "nothing"}), "text.format"),
            (schema({}) | {"stop": "."}, "stop"),
            ({"include": "reasoning.encrypted_content"}, "include"),
        ]:
            error = await refusal(front, {"instructions": "Be brief.", "input": "Hi"} | fields)
            assert error["param"] == param
            assert error["message"].startswith(f"{param}: ")
            assert not re.search("messages[.:]|max_tokens|response_format", error["message"])
    assert not front.prompts


async def test_a_chats_error_names_the_limit_that_the_caller_sent(model):
    async with answering(model, "Done.", tenant={"budget": {"tokens": 1000}}) as front:
        for name in ("max_tokens", "max_completion_tokens"):
            error = await refusal(front, {"messages": [USER], name: 5000}, CHAT)
            assert (error["param"], error["code"]) == (name, "context_length_exceeded")
            reply = await front.http.post(CHAT, json={"messages": [USER], name: 2000})
            assert f"Lower {name}, " in reply.json()["error"]["message"]


def test_each_name_is_respelled_once():
    names = {"tools.0": "tools.1", "tools.1": "tools.2", "max_tokens": "max_output_tokens"}
    respell(error := invalid("tools.0.name", "repeats tools.1 among the tools"), names)
    assert error.message == "tools.1.name: repeats tools.2 among the tools"
    respell(error := exhausted(Refusal("tokens", False, None)), names)
    assert (error.field, "Lower max_output_tokens" in error.message) == (None, True)


async def test_an_error_counts_prompts_as_the_caller_does(model):
    async with answering(model, "Done.") as front:
        too_many = await refusal(front, {"prompt": ["a"] * 65}, "/v1/completions")
        for prompts in (["a", "b", ""], [[1], "b", [-1]], ["a", "b", 7]):
            error = await refusal(front, {"prompt": prompts}, "/v1/completions")
            assert error["param"] == "prompt.2"
    assert "at most 64" in too_many["message"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_litellm_knows_every_context_error(model):
    os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
    import litellm

    litellm.telemetry = False
    async with answering(model, "Done.") as front:
        address = {"model": "openai/m", "api_base": front.url, "api_key": "a"}
        for characters, limit in [(5000, None), (50_000, None), (2, 5000)]:
            text = "x" * characters
            chat = {"messages": [USER | {"content": text}], "max_tokens": limit}
            with pytest.raises(litellm.ContextWindowExceededError):
                await asyncio.to_thread(litellm.completion, **address, **chat)
            body = {"input": text, "max_output_tokens": limit}
            with pytest.raises(litellm.ContextWindowExceededError):
                await asyncio.to_thread(litellm.responses, **address, **body)


@pytest.mark.parametrize("stream", [False, True])
async def test_every_route_counts_reasoning_tokens_alike_and_sums_its_choices(model, stream):
    async def counted(route, **body):
        reply = await front.http.post(route, json=body | {"stream": stream})
        last = re.findall(r"^data: ({.*)", reply.text, re.M)[-1] if stream else reply.text
        return json.loads(last)["usage"]["completion_tokens_details"]["reasoning_tokens"]

    async with answering(model, thought("Add them.") + "4") as front:
        response, _ = await respond(front, {"input": "Hi"}, stream)
        tokens = response["usage"]["output_tokens_details"]["reasoning_tokens"]
        assert 0 < tokens < response["usage"]["output_tokens"]
        assert await counted(CHAT, messages=[USER]) == tokens
        assert await counted(CHAT, messages=[USER], n=3) == 3 * tokens
        assert await counted("/v1/completions", prompt="Hi") == 0
        assert (await front.grpc.complete([USER])).usage.reasoning_tokens == tokens


async def test_a_websocket_is_told_to_use_http(model):
    async with answering(model, "Done.") as front:
        upgrade = {"connection": "upgrade", "upgrade": "websocket"}
        assert (await front.http.get("/v1/responses", headers=upgrade)).status_code == 426
        assert (await front.http.get("/v1/responses")).status_code == 404


async def test_a_flex_reply_that_fails_reports_no_tokens_and_so_no_reasoning(model):
    class Failing:
        async def generate(self, request):
            for character in "<think>Hm":
                yield EngineOutput(Token(model.ids(character)[0], character))
            raise ConnectionError

    async with serving(Failing(), model.encoder, tenant={"tiers": ["default", "flex"]}) as front:
        body = {"messages": [USER], "max_tokens": 40, "service_tier": "flex"}
        reply = await front.http.post(CHAT, json=body)
    usage = reply.json()["error"]["usage"]
    assert (reply.status_code, usage["completion_tokens"]) == (503, 0)
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 0}
