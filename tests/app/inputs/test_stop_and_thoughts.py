"""`stop` applies to a chat's answer, and not to its thoughts or to the markup round them."""

import random
from dataclasses import replace

import pytest

from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import Request
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.engine.output_processor import OutputProcessor
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.api.served import serving
from tests.app.inputs.calls import SHIPPED, USER, offering
from tests.app.inputs.templates import Model, real_template
from tests.replicas.models import make_request
from tests.upstream import upstream_server

# What comes before a thought's text and after it, and whether the model may leave the thought out.
FORMATS = {
    "qwen3": ("<think>\n", "\n</think>\n\n", True),
    "qwen3_8": ("", "\n</think>\n\n", False),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]", True),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", True),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        False,
    ),
}
STOPS = ["\n", "\n\n", "a", "al", "t", "<", "<t", "think", ">", "犬", " b"]


def tokens_of(model, request, text, fails_after=0):
    """Return the tokens that replicas make of `text`, if the first fails after that many."""
    thoughts, ids = model.structure(request).thoughts, [*model.ids(text), model.ends[0]]
    asked = make_request(model.ids("Hi"), len(ids), stop=tuple(request.stop), thoughts=thoughts)
    tokens = []
    for at, token in enumerate(ids):
        if at in (0, fails_after):
            resumed = replace(asked, produced=tuple(ids[:at]))
            output = OutputProcessor(resumed, model.encoder.vocabulary, frozenset(model.ends))
        tokens.append(output.next_token(Choice(token)))
        if tokens[-1].finish_reason:
            break
    return tuple(tokens)


def reply_to(model, request, tokens):
    frame = model.structure(request).parser(False).parsed(Frame("", tokens, "stop"))
    return frame.reasoning, frame.text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_only_the_answer_is_cut_at_its_first_stop_even_after_a_failover(tmp_path, name):
    def words():
        inner = rng.choices(["a", "l", "\n", " b", "<t", "think", "犬"], k=rng.randint(0, 6))
        return rng.choice(["<b", "x", "t"]) + "".join(inner) + "x"

    model, rng, cut = Model(tmp_path, real_template(name)), random.Random(name), 0
    opening, close, is_optional = FORMATS[name]
    for _ in range(60):
        thought = "" if is_optional and rng.random() < 0.3 else words()
        answer, stop = words(), rng.choice(STOPS)
        text = opening + thought + close + answer if thought else answer
        request = Request(messages=USER, stop=[stop])
        tokens = tokens_of(model, request, text)
        assert reply_to(model, request, tokens) == (thought, answer.partition(stop)[0]), text
        assert tokens_of(model, request, text, rng.randrange(len(tokens))) == tokens
        cut += stop in answer
    assert 10 < cut < 50


def test_white_space_is_the_answers_unless_a_thought_follows_or_has_just_ended(tmp_path):
    model = Model(tmp_path, real_template("qwen3"))
    request = Request(messages=USER, stop=["\n"])
    for text, reply in [
        ("\nSo.", ("", "")),
        ("\n<think>a\nb</think>\n\nSo.\nNo.", ("a\nb", "So.")),
    ]:
        assert reply_to(model, request, tokens_of(model, request, text)) == reply


def test_a_continued_message_has_stop_from_where_its_answer_starts(tmp_path):
    model = Model(tmp_path, real_template("qwen3"))
    for begun, reply in [("<think>\nLet me", (" a\nb", "c")), ("Let me", ("", " a"))]:
        messages = [*USER, {"role": "assistant", "content": begun}]
        request = Request(messages=messages, stop=["\n"], continue_final_message=True)
        assert reply_to(model, request, tokens_of(model, request, " a\nb</think>c\nd")) == reply


def test_a_thought_that_only_the_response_template_knows(tmp_path):
    template, shipped = SHIPPED["shipped json"]
    model = Model(tmp_path, template, response_template=shipped)
    for request in (offering({"stop": ["\n"]}), offering({"stop": ["\n"]}, f={})):
        tokens = tokens_of(model, request, "<hm>a\nb</hm>c\nd")
        assert reply_to(model, request, tokens) == ("a\nb", "c")


def test_a_raw_prompt_has_no_thoughts(tmp_path):
    model, request = Model(tmp_path, real_template("qwen3")), Request(prompt="Hi", stop=["\n"])
    assert "".join(each.text for each in tokens_of(model, request, "<think>a\nb")) == "<think>a"


@pytest.mark.parametrize("name", ["qwen3_8", "gptoss"])
async def test_an_upstream_that_sends_only_text(tmp_path, name):
    model, (opening, close, _) = Model(tmp_path, real_template(name)), FORMATS[name]
    served = ServedModel(str(tmp_path), model.tokenizer.get_vocab_size(), tuple(model.ends), 4096)
    text = f"{opening}Add them.\n\nThat is all.{close}4\n\nMore."
    with upstream_server(says=lambda body: text) as server:
        backend = UpstreamBackend(Address(server.url, "m", 30), served, ServerLimits(8, 256))
        async with serving(backend, model.encoder, {"upstream": {"urls": [server.url]}}) as front:
            answer = await front.grpc.complete(USER, stop=["\n\n", "al"], max_tokens=200)
        await backend.stop()
    assert (answer.reasoning, answer.text) == ("Add them.\n\nThat is all.", "4")
