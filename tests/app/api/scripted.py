"""Real listeners in front of a model that gives a list of answers in turn, a character a token."""

import contextlib
import json
import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.api.served import serving

EVENTS = TypeAdapter(list[ResponseStreamEvent])


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextlib.asynccontextmanager
async def answering(model, *answers, **settings):
    """The last answer is repeated. `front.prompts` has each prompt that the model was given."""

    class Engine:
        async def generate(self, request):
            answer = front.answers.pop(0) if len(front.answers) > 1 else front.answers[0]
            front.prompts.append(model.tokenizer.decode(request.prompt, skip_special_tokens=False))
            for character in answer[: request.sampling.max_tokens]:
                yield EngineOutput(Token(model.ids(character)[0], character))
            yield EngineOutput(Token(model.ends[0], "", "stop"))

    async with serving(Engine(), model.encoder, **settings) as front:
        front.answers, front.prompts = list(answers), []
        yield front


async def respond(front, body, stream=False, headers=None):
    """Return a response and its events, as JSON, once OpenAI's own types have accepted them."""
    reply = await front.http.post("/v1/responses", json=body | {"stream": stream}, headers=headers)
    assert reply.status_code == 200, reply.text
    if not stream:
        Response.model_validate(reply.json())
        return reply.json(), []
    events = [json.loads(each) for each in re.findall(r"^data: (.*)", reply.text, re.M)]
    EVENTS.validate_python(events)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    response = events[-1]["response"]
    ended = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert ended == response["output"]
    return response, events


async def refusal(front, body, route="/v1/responses", headers=None):
    reply = await front.http.post(route, json=body, headers=headers)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]
