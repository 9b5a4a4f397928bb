"""Templates and servers that a plain reading of the answer would get wrong."""

import pytest

from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.request import Request
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.api.served import serving
from tests.app.inputs.templates import Model, real_template
from tests.upstream import upstream_server

USER, TOOLS = [{"role": "user", "content": "Hi"}], [{"function": {"name": "find"}}]
# Ours, in the manner of functionary's: each part of an answer names its recipient.
RECIPIENTS = (
    "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{{ '>>>all\n' if m.role == 'assistant' and m.content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}>>>{{ c.function.name }}\n"
    "{{ c.function.arguments | tojson }}{% endfor %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n>>>{% endif %}"
)


def test_a_lead_before_text_is_dropped_and_calls_that_would_be_missed_are_refused(tmp_path):
    model = Model(tmp_path, RECIPIENTS)
    for written, text in [("all\nall is well", "all is well"), ("allow me", "allow me")]:
        assert model.read(Request(messages=USER), written) == ("", text, [], "stop")
    with pytest.raises(ApiError, match="no tool calls that Sordino can read"):
        model.structure(Request(messages=USER, tools=TOOLS))


async def test_a_server_that_drops_control_tokens_is_asked_for_those_that_are_parsed(tmp_path):
    def like_llama_cpp(body):
        text = "[THINK]Hm.[/THINK][TOOL_CALLS]find[ARGS]{}"
        for control in ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"):
            if control not in body.get("preserved_tokens", ()):
                text = text.replace(control, "")
        return text

    model = Model(tmp_path, real_template("mistral_medium_3_5"))
    served = ServedModel(str(tmp_path), model.tokenizer.get_vocab_size(), tuple(model.ends), 4096)
    with upstream_server(says=like_llama_cpp) as server:
        backend = UpstreamBackend(Address(server.url, "m", 30), served, ServerLimits(8, 256))
        async with serving(backend, model.encoder, {"upstream": {"urls": [server.url]}}) as front:
            answer = await front.grpc.complete(USER, tools=[{"name": "find"}], max_tokens=99)
            plain = await front.grpc.complete("Hi", max_tokens=99)
        await backend.stop()
    assert (answer.text, [each.name for each in answer.tool_calls]) == ("", ["find"])
    assert plain.text == "Hm.find{}"
