"""The fields that vLLM's users send, over both transports, on SmolLM2."""

import json
import re

import pytest
from transformers import AutoTokenizer

from sordino.client import SordinoError
from tests.app.api.served import encoder_of, serving
from tests.replicas.models import SMOLLM, download, start

pytestmark = pytest.mark.slow

PROMPT, END = "One, two,", 2
SCHEMA = {"type": "object", "properties": {"a": {"const": None}}, "required": ["a"]}


@pytest.fixture(scope="module")
def smollm():
    with start(download(SMOLLM)) as engine:
        yield engine, encoder_of(download(SMOLLM))


@pytest.fixture
async def served(smollm):
    async with serving(*smollm) as front:
        yield front


@pytest.fixture(scope="module")
def token():
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM))

    def token(text):
        (only,) = tokenizer.encode(text, add_special_tokens=False)
        return only

    return token


async def answer(front, **fields):
    """Returns the text, why it ended and its tokens, which both transports must agree on."""
    fields = {"max_tokens": 6, "temperature": 0} | fields
    reply = await front.http.post("/v1/completions", json={"prompt": PROMPT} | fields)
    assert reply.status_code == 200, reply.text
    (choice,), usage = reply.json()["choices"], reply.json()["usage"]
    found = choice["text"], choice["finish_reason"], usage["completion_tokens"]
    other = await front.grpc.complete(PROMPT, **fields)
    assert (other.text, other.finish_reason, other.usage.completion_tokens) == found
    return found


async def test_a_top_p_of_zero_is_greedy(served):
    greedy = await answer(served)
    assert greedy[0] == " three, four, five,"
    assert await answer(served, temperature=2, top_p=0) == greedy


async def test_a_bias_bans_or_forces_a_token(served, token):
    assert "three" not in (await answer(served, logit_bias={token(" three"): -100}))[0]
    for bias in (100, 1e30):
        assert (await answer(served, logit_bias={str(token(" cat")): bias}))[0] == " cat" * 6


async def test_a_stop_token_ends_the_answer_and_is_not_shown(served, token):
    for ignore_eos in (False, True):
        found = await answer(served, stop_token_ids=[token(" four")], ignore_eos=ignore_eos)
        assert found == (" three,", "stop", 3)


async def test_min_tokens_puts_off_every_kind_of_stop(served, token):
    assert await answer(served, logit_bias={END: 100}) == ("", "stop", 1)
    assert await answer(served, logit_bias={END: 100}, min_tokens=3) == (" three, four", "stop", 4)
    assert await answer(served, stop=[","], min_tokens=2) == (" three, four", "stop", 4)
    assert await answer(served, stop=[", f"], min_tokens=2) == (" three", "stop", 3)
    text, _, tokens = await answer(served, stop_token_ids=[token(" three")], min_tokens=6)
    assert ("three" in text, tokens) == (False, 6)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["cat", "dog"]}, "cat|dog"),
        ({"regex": r"\d{2}-[a-c]"}, r"\d{2}-[a-c]"),
        ({"grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"grammar": 'start: "(" /[xy]/ ")"'}, r"\([xy]\)"),
        ({"json": SCHEMA, "disable_additional_properties": True}, '{"a": null}'),
        ({"json": json.dumps({"enum": [7]}), "disable_any_whitespace": True}, "7"),
    ],
)
async def test_an_answer_keeps_to_its_constraint(served, constraint, pattern):
    text, reason, _ = await answer(served, structured_outputs=constraint, max_tokens=12)
    assert re.fullmatch(pattern, text)
    assert reason == "stop"


async def test_a_stop_string_may_go_with_a_regex_as_in_vllms_example(served):
    found = await answer(served, structured_outputs={"regex": "ab\ncd"}, stop=["\n"])
    assert found[:2] == ("ab", "stop")


async def test_a_final_message_is_continued(served):
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": PROMPT}]
    fields = {"continue_final_message": True, "max_tokens": 3, "temperature": 0}
    body = {"messages": chat, "add_generation_prompt": False} | fields
    (choice,) = (await served.http.post("/v1/chat/completions", json=body)).json()["choices"]
    assert choice["message"]["content"] == " three, four"
    assert (await served.grpc.complete(chat, **fields)).text == " three, four"
    forced = await served.grpc.complete(chat, **fields, structured_outputs={"choice": [" six"]})
    assert forced.text == " six"


CHOICE = {"structured_outputs": {"choice": ["a"]}}
JSON = {"structured_outputs": {"json_object": True}}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"logit_bias": {49152: 1}}, "logit_bias"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias.1"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"stop_token_ids": [-1]}, "stop_token_ids.0"),
        ({"stop_token_ids": [1] * 65}, "stop_token_ids"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 10**6}, "min_tokens"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (CHOICE | {"ignore_eos": True}, "ignore_eos"),
        (JSON | {"stop": ["}"]}, "stop"),
        (JSON | {"stop_token_ids": [500]}, "stop_token_ids"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
async def test_a_bad_value_is_refused_by_name_before_any_charge(served, fields, field):
    body = json.dumps({"prompt": PROMPT} | fields)
    reply = await served.http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    with pytest.raises(SordinoError, match=f"{field}: "):
        await served.grpc.complete(PROMPT, **fields)
    assert served.charged().total() == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logit_bias": {"cat": 1}}, "logit_bias: has a key that is not a token id"),
        ({"logit_bias": {"1": 1, "01": 2}}, "logit_bias: names a token twice"),
        ({"guided_regex": "a"}, "guided_regex: is now structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag: "),
        (JSON | {"response_format": {"type": "json_object"}}, "structured_outputs: cannot go"),
        (CHOICE | {"tools": [{"function": {"name": "f"}}]}, "structured_outputs.choice: cannot go"),
        (
            {"continue_final_message": True, "add_generation_prompt": True},
            "add_generation_prompt: ",
        ),
    ],
)
async def test_what_a_chat_may_not_send(served, fields, words):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    reply = await served.http.post("/v1/chat/completions", json={"messages": chat} | fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(words)
