"""The work of making one request's prompt has a limit, which ordinary long chats stay within."""

import pytest
from jinja2.exceptions import SecurityError
from transformers import PreTrainedTokenizerFast

from sordino.app.inputs.chat_template import ChatTemplate
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.request import Request
from sordino.app.tenancy.template_renderer import CountingSandbox, renderer_of_model
from sordino.app.tenancy.template_steps import MOST_STEPS, allowing
from tests.app.inputs.templates import real_template
from tests.app.inputs.test_chat_template import PLAIN, TOOLS, long_chat
from tests.app.tenancy.test_template_sandbox import SPECIAL, renderer_of
from tests.replicas.models import byte_level_tokenizer


def of_model(source):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer(), **SPECIAL)
    tokenizer.chat_template = source
    return ChatTemplate(renderer_of_model(tokenizer))


def of_adapter(source):
    return ChatTemplate(renderer_of(default=source))


def steps_for(template, rounds):
    with allowing(MOST_STEPS) as left:
        template.render(Request(messages=long_chat(rounds), tools=TOOLS), lambda text: text)
    return MOST_STEPS - left.steps


@pytest.mark.parametrize("made", [of_model, of_adapter])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "qwen3_8"])
@pytest.mark.slow
def test_work_grows_with_the_chat_and_leaves_room_for_the_longest(made, name):
    template = made(real_template(name))
    short, long = steps_for(template, rounds=64), steps_for(template, rounds=256)
    assert short < long < 4.4 * short
    assert long * limits.MESSAGES / 512 < MOST_STEPS


@pytest.mark.slow
def test_a_template_that_looks_ahead_from_each_call_takes_a_long_chat_but_not_the_longest():
    template = of_model(real_template("gptoss"))
    assert steps_for(template, rounds=1250) > 0
    with pytest.raises(ApiError, match=r"^messages: .* send fewer messages"):
        steps_for(template, rounds=2040)


def test_all_the_renders_of_a_request_share_one_limit(monkeypatch):
    template = of_adapter(PLAIN)
    request = Request(messages=long_chat(128), tools=TOOLS)
    most_steps = steps_for(template, rounds=128) * 3 // 4  # more than any one render takes
    monkeypatch.setattr("sordino.app.inputs.chat_template.MOST_STEPS", most_steps)
    with pytest.raises(ApiError, match="passes its limits"):
        template.render(request, lambda text: text)


@pytest.mark.parametrize(
    "loop",
    [
        "{% for m in all %}{% if not ns.done %}{{ m.n }}{% set ns.done = m.on %}{% endif %}",
        "{% for m in all %}{% if ns.done %}{% else %}{{ m.n }}{% set ns.done = m.on %}{% endif %}",
        "{% for m in all %}{% if not m.on %}{{ m.n }}{% endif %}",
        "{% for _, m in [(0, all[1]), (0, all[2])] %}{% if not m.on %}{{ m.n }}{% endif %}",
        "{% for m in all %}{% if loop.first %}{% else %}{{ m.n }}{% endif %}",
        "{% for m in all %}{% if not ns.on %}a{% else %}{{ m.n }}{% endif %}",
        "{% for m in all %}{% if not ns.on %}a{% elif m.on %}{{ m.n }}{% endif %}",
        "{% for m in all %}{% if not ns.on %}a{% endif %}{% else %}none",
        "{% for m in all %}{% if not ns.on %}a{% endif %}{{ m.n }}",
    ],
)
def test_a_loop_that_is_ended_early_writes_what_it_would_have(loop):
    source = "{% set ns = namespace(done=false, on=true) %}" + loop + "{% endfor %}."
    sandbox, given = CountingSandbox(), [{"n": n, "on": n == 1} for n in range(4)]
    with allowing(MOST_STEPS):
        expected = sandbox.from_string(source).render(all=given)
        assert sandbox.compiled(source).render(all=given) == expected


@pytest.mark.parametrize("reach", ["m.__class__.x", "m.clear()", "namespace().__class__.x"])
def test_quick_lookups_stay_inside_the_sandbox(reach):
    with allowing(MOST_STEPS), pytest.raises(SecurityError):
        CountingSandbox().compiled("{{ " + reach + " }}").render(m={"a": 1})
