"""Today's clients, unchanged but for the address, on the real SmolLM2 with Qwen2.5's template.

The model is small, so the first turn forces a call.
"""

import asyncio
import json
import os
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.app.api.served import encoder_of, serving, smollm_with
from tests.app.inputs.templates import real_template
from tests.replicas.models import SMOLLM, Replaying, download, start

pytestmark = pytest.mark.slow

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
}
ASK = "What is the weather in Oslo?"
SHORT = {"temperature": 0, "max_tokens": 40}
City = Literal["Oslo", "Rome"]


class Weather(BaseModel):
    city: City


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = smollm_with(tmp_path_factory.mktemp("model") / "it", real_template("qwen2_5"))
    with start(folder) as engine:
        yield Replaying(engine), encoder_of(folder)


@pytest.fixture
async def served(qwen):
    """It notes the prompts, so that a test can see the result come back to the model."""

    class Noting:
        def generate(self, request):
            front.prompts.append(qwen[1].vocabulary.tokenizer.decode(request.prompt))
            return qwen[0].generate(request)

    async with serving(Noting(), qwen[1]) as front:
        front.prompts = []
        yield front


def weather(city: City) -> str:
    """Gives a city's weather."""
    return f"Sleet in {city}"


def took_two_turns(served):
    first, second = served.prompts
    return "Sleet in" not in first and "<tool_response>\nSleet in" in second


@pytest.mark.parametrize("how", ["create", "parse", "stream"])
async def test_the_openai_sdks_chat(served, how):
    async def turn(**options):
        options |= {
            "model": "m",
            "messages": chat,
            "tools": [openai.pydantic_function_tool(Weather)],
        }
        if how != "stream":
            return await getattr(served.sdk.chat.completions, how)(**options, **SHORT)
        async with served.sdk.chat.completions.stream(**options, **SHORT) as stream:
            return await stream.get_final_completion()

    chat = [{"role": "user", "content": ASK}]
    message = (await turn(tool_choice="required", parallel_tool_calls=False)).choices[0].message
    (call,) = message.tool_calls
    result = weather(**json.loads(call.function.arguments))
    chat += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = await turn(
        tool_choice="none",
        response_format=Weather if how == "parse" else openai.omit,
        stop="." if how != "parse" else openai.omit,
    )
    assert answer.choices[0].message.content
    assert took_two_turns(served)


@pytest.mark.parametrize("how", ["create", "stream"])
async def test_the_openai_sdks_responses(served, how):
    async def turn(**options):
        options |= {
            "model": "m",
            "input": items,
            "tools": [tool],
            "temperature": 0,
            "max_output_tokens": 40,
        }
        if how == "create":
            return await served.sdk.responses.parse(**options)
        async with served.sdk.responses.stream(**options) as stream:
            return await stream.get_final_response()

    tool, items = openai.pydantic_function_tool(Weather), [{"role": "user", "content": ASK}]
    (call,) = (await turn(tool_choice="required", parallel_tool_calls=False)).output
    output = weather(call.parsed_arguments.city)
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": output}]
    assert isinstance((await turn(tool_choice="none", text_format=Weather)).output_parsed, Weather)
    assert took_two_turns(served)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_the_openai_agents_sdk(served, api, streams):
    import agents

    class Once(agents.AgentHooks):
        async def on_tool_end(self, *_):
            settings.tool_choice = "none"  # or it would call for ever

    settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, **SHORT)
    model, tools = (
        getattr(agents, api)("m", served.sdk),
        [agents.function_tool(weather)],
    )
    agent = agents.Agent(
        "a",
        instructions="Be brief.",
        model=model,
        tools=tools,
        model_settings=settings,
        output_type=Weather,
        hooks=Once(),
        reset_tool_choice=False,
    )
    if streams:
        result = agents.Runner.run_streamed(agent, ASK)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, ASK)
    assert isinstance(result.final_output, Weather)
    assert took_two_turns(served)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatModel"])
async def test_pydantic_ai(served, api, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    async def watch(_, events):
        seen.extend([event async for event in events])

    seen = []

    def settings(ctx):
        return SHORT | {
            "parallel_tool_calls": False,
            "tool_choice": "required" if ctx.run_step <= 1 else "none",
        }

    model = getattr(models, api)("m", provider=OpenAIProvider(base_url=served.url, api_key="a"))
    agent = Agent(model, instructions="Be brief.", tools=[weather], model_settings=settings)
    assert (await agent.run(ASK, event_stream_handler=watch if streams else None)).output
    assert bool(seen) == streams
    assert took_two_turns(served)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("streams", [False, True])
async def test_litellm(served, streams):
    import litellm

    def turn(**options):
        options |= {
            "api_base": served.url,
            "api_key": "a",
            "tools": [openai.pydantic_function_tool(Weather)],
        }
        reply = litellm.completion("openai/m", chat, stream=streams, **options, **SHORT)
        return (litellm.stream_chunk_builder(list(reply)) if streams else reply).choices[0].message

    litellm.telemetry, chat = False, [{"role": "user", "content": ASK}]
    message = await asyncio.to_thread(turn, tool_choice="required", parallel_tool_calls=False)
    (call,) = message.tool_calls
    result = weather(**json.loads(call.function.arguments))
    chat += [
        message,
        {"role": "tool", "tool_call_id": call.id, "name": "Weather", "content": result},
    ]
    assert (await asyncio.to_thread(turn, tool_choice="none")).content
    assert took_two_turns(served)


@pytest.mark.filterwarnings("ignore")
async def test_lm_evaluation_harness_scores_as_it_does_through_transformers(
    served, tmp_path, monkeypatch
):
    import datasets
    import lm_eval.tasks

    def scores(model, /, **arguments):
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            model,
            arguments,
            [dict(task)],
            batch_size=4,
            device="cpu",
            task_manager=manager,
            bootstrap_iters=0,
        )
        pairs = [
            each for sample in found["samples"]["capitals"] for each in sample["filtered_resps"]
        ]
        return found["results"]["capitals"]["acc,none"], *zip(*pairs, strict=True)

    cities = {
        "France": "Paris",
        "Norway": "Oslo",
        "Mali": "Bamako",
        "Australia": "Canberra",
        "Bolivia": "Sucre",
    }
    rows = [{"land": land, "city": n} for n, land in enumerate(cities)]
    task = {"task": "capitals", "output_type": "multiple_choice", "test_split": "test"}
    task |= {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)}}
    task |= {"doc_to_text": "The capital of {{land}} is", "doc_to_target": "city"}
    task |= {"doc_to_choice": list(cities.values()), "metric_list": [{"metric": "acc"}]}
    monkeypatch.setenv("OPENAI_API_KEY", "a")
    ours = {"base_url": f"{served.url}/completions", "tokenizer": download(SMOLLM), "model": "m"}
    accuracy, logprobs, greedy = await asyncio.to_thread(
        lambda: scores("local-completions", **ours)
    )
    expected = scores("hf", pretrained=download(SMOLLM), dtype="float32")
    assert (accuracy, logprobs, greedy) == (
        expected[0],
        pytest.approx(expected[1], abs=1e-3),
        expected[2],
    )
    assert (len(logprobs), set(greedy)) == (25, {True, False})
