"""Strict tools, forced calls and schemas, before a server that says whatever it is told to."""

import json

import pytest

from sordino.client import SordinoError
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.api.served import encoder_of, serving, smollm_with
from tests.replicas.models import SMOLLM, download
from tests.upstream import upstream_server

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "days": {"type": "integer", "maximum": 7}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
GOOD, BAD = '{"days":3,\n "city": "\\u004fslo"}', '{"city": "Oslo", "days": 99}'
CHAT = [{"role": "user", "content": "Weather?"}]
STRICT = {"name": "weather", "parameters": SCHEMA, "strict": True}
LOOSE, OTHER = STRICT | {"strict": False}, {"name": "other", "parameters": {"type": "object"}}


def call(arguments, name="weather"):
    return f'<call>{{"name": "{name}", "arguments": {arguments}}}</call>'


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return encoder_of(smollm_with(tmp_path_factory.mktemp("model") / "m", TEMPLATE))


@pytest.fixture
async def front(encoder):
    def goes_on(body):
        begun = encoder.vocabulary.tokenizer.decode(body["prompt"]).partition("assistant\n")[2]
        return front.answer.removeprefix(begun)

    with upstream_server(says=goes_on) as server:
        model = ServedModel(download(SMOLLM), 49152, (2,), 4096)
        backend = UpstreamBackend(Address(server.url, "m", 30), model, ServerLimits(8, 256))
        async with serving(backend, encoder, {"upstream": {"urls": [server.url]}}) as front:
            front.server = server
            yield front
        await backend.stop()


async def over(front, way, tools=(), choice=None, schema=None, **more):
    """Returns all that the client was sent, as text."""
    route, _, streams = way.partition(" ")
    if route == "grpc":
        options = {"json_schema": schema} if schema else {"tools": tools, "tool_choice": choice}
        try:
            return repr(await front.grpc.complete(CHAT, **options, **more))
        except SordinoError as error:
            return error.message
    is_named = choice not in (None, "auto", "required")
    body = {"stream": bool(streams), **more}
    if route == "responses":
        body |= {"input": CHAT, "tools": [{"type": "function", **each} for each in tools]}
        body["tool_choice"] = {"type": "function", "name": choice} if is_named else choice
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    else:
        body |= {"prompt": "Weather:"} if route == "completions" else {"messages": CHAT}
        if tools:
            body["tools"] = [{"type": "function", "function": each} for each in tools]
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = named if is_named else choice
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = await front.http.post(f"/v1/{route}", json=body)
    assert streams or (reply.status_code == 200) == (not reply.json().get("error"))
    return reply.text


CHATS = ["grpc", "chat/completions", "chat/completions stream", "responses", "responses stream"]


@pytest.mark.parametrize("way", CHATS)
async def test_no_call_that_breaks_a_constraint_reaches_a_client(front, way):
    for tools, choice, answer, field in [
        ([STRICT], "auto", call(BAD), "tools"),
        ([STRICT], "weather", call(BAD), "tools"),
        ([STRICT, OTHER], "required", call(BAD), "tools"),
        ([STRICT], "auto", call('{"city": "Oslo"'), "tools"),
        ([LOOSE, OTHER], "required", call(BAD, "invented"), "tools"),
        ([LOOSE, OTHER], "required", '<call>{"name": "Oslo is far too cold.', "tool_choice"),
    ]:
        front.answer = answer
        seen = await over(front, way, tools, choice)
        assert f"{field}: the model" in seen, (tools, choice, answer)
        assert "99" not in seen.partition('"days\\"')[2][:9]


@pytest.mark.parametrize("way", CHATS)
async def test_answers_that_keep_to_their_constraints_are_served(front, way):
    for tools, choice, answer in [
        ([STRICT], "auto", call(GOOD)),
        ([STRICT], "auto", "No city was named."),
        ([STRICT], "weather", call(GOOD)),
        ([STRICT, OTHER], "required", call(BAD, "other")),
        ([LOOSE], "auto", call(BAD)),
    ]:
        front.answer = answer
        seen = await over(front, way, tools, choice)
        assert "the model" not in seen
        assert "city" in seen or way == "chat/completions stream"


async def test_a_later_call_is_checked_too_and_holds_back_the_first(front):
    front.answer = call(GOOD) + call(BAD)
    seen = await over(front, "chat/completions stream", [STRICT], "auto")
    assert ("constraint_not_met" in seen, "weather" in seen) == (True, False)


@pytest.mark.parametrize("way", [*CHATS, "completions", "completions stream"])
async def test_a_schema_that_the_server_enforces_only_in_part_is_checked(front, way):
    field = "text.format" if way.startswith("responses") else "response_format"
    for front.answer in (GOOD, BAD, "Sunny."):
        seen = await over(front, way, schema=SCHEMA)
        assert (f"{field}: the model" in seen) == (front.answer != GOOD)


async def test_a_call_that_is_cut_short_still_ends_with_length(front):
    front.answer = call(GOOD)
    reply = json.loads(await over(front, "chat/completions", [STRICT], "auto", stop=["city"]))
    assert reply["choices"][0]["finish_reason"] == "length"


async def test_a_strict_schema_that_cannot_be_checked_is_refused_before_any_charge(front):
    listed = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    reply = json.loads(await over(front, "chat/completions", [STRICT | {"parameters": listed}]))
    assert (reply["error"]["param"], "uniqueItems" in reply["error"]["message"]) == ("tools", True)
    assert (front.charged().total(), front.server.bodies) == (0, [])


async def test_a_stream_is_not_billed_for_a_call_that_was_held_and_never_sent(front):
    async def billed(answer):
        front.answer = answer
        seen = await over(front, "chat/completions stream", [STRICT], "auto")
        last_event = json.loads(seen.split("data: ")[-2])
        usage = last_event.get("error", last_event)["usage"]
        return usage["prompt_tokens"] > 0, usage["completion_tokens"]

    assert await billed(call(BAD)) == (False, 0)
    has_prompt, text_tokens = await billed("Let me see." + call(BAD))
    assert has_prompt and 0 < text_tokens <= len("Let me see.") // 2
    has_prompt, call_tokens = await billed(call(GOOD))
    assert has_prompt and call_tokens > 20
