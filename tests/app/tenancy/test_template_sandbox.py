"""A tenant's chat template writes what transformers would, within limits on its work."""

import tracemalloc
from importlib.metadata import distribution

import pytest
from jinja2.exceptions import SecurityError
from transformers import PreTrainedTokenizerFast

from sordino.app.tenancy.template_renderer import renderer_of_model
from sordino.app.tenancy.template_sandbox import ChatRenderer
from sordino.app.tenancy.template_steps import TooMuchWorkError
from sordino.metering.directory.entries import AdapterChat
from sordino.replicas.model.lora_config import AdapterError
from tests.replicas.models import byte_level_tokenizer

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
_SHIPPED = sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
# One for each family, and one with the tag that marks an answer for training.
REAL = list({path.name[:4]: path for path in _SHIPPED if "training" not in path.name}.values())
REAL.append(next(path for path in _SHIPPED if "endgeneration" in path.read_text()))
HI = [{"role": "user", "content": "Hi"}]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo", "days": [1, 2]}},
}
ROUND = [
    {"role": "user", "content": "Is it raining? " * 20},
    {"role": "assistant", "content": "", "reasoning_content": "I will look.", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Rain"},
    {"role": "assistant", "content": "Yes.", "name": None},
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where", "enum": ["Oslo", "Rome"]},
        "days": {"type": "array", "description": "When", "items": {"type": "integer"}},
    },
    "required": ["city"],
}
TOOL = {"name": "weather", "description": "Looks outside.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]


def renderer_of(**templates):
    return ChatRenderer(AdapterChat(tuple(templates.items()), tuple(SPECIAL.items())))


def written(renderer, messages, tools=None):
    try:
        return renderer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
    except Exception:
        return None


@pytest.mark.slow
def test_real_templates_write_what_they_do_in_transformers():
    stock, rendered = PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer(), **SPECIAL), 0
    system = [{"role": "system", "content": "Be brief."}]
    chats = [(HI, None), (system + ROUND + HI, TOOLS), ((HI + ROUND[3:]) * 30 + HI, None)]
    for path in REAL:
        stock.chat_template = path.read_text()
        own, of_model = renderer_of(default=stock.chat_template), renderer_of_model(stock)
        for messages, tools in chats:
            expected = written(stock, messages, tools)
            assert written(own, messages, tools) == expected, path.name
            assert written(of_model, messages, tools) == expected, path.name
            rendered += expected is not None
    assert rendered > 2 * len(REAL) > 20


def test_a_chat_with_tools_gets_the_template_for_tools():
    renderer = renderer_of(default="plain", tool_use="{{ tools[0].function.name }}{{ eos_token }}")
    assert (written(renderer, HI), written(renderer, HI, TOOLS)) == ("plain", "weather</s>")


DOUBLING = (
    "{% set n = namespace(x=['a']) %}{% for _ in range(60) %}{% set n.x = GROWN %}{% endfor %}"
)
WIDE = "{% set s = 'a' * 30000 %}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        WIDE + "{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 2000000000 }}",
        "{{ 2000000000 * [1] }}",
        "{{ 9 ** 999999999 }}",
        "{{ '%2000000000d' % 1 }}",
        "{{ '%2000000000d' | format(1) }}",
        "{{ '%2000000000d' is odd }}",
        "{{ '{:2000000000}'.format(1) }}",
        "{{ 'a'['center'](2000000000) }}",
        "{{ [[1]] | tojson(indent=2000000000) }}",
        "{{ 'a\nb' | indent(2000000000) }}",
        "{{ lipsum(2000000000) }}",
        WIDE + "{{ s.replace('a', s) }}",
        WIDE + "{{ s | replace(new=s, old='') }}",
        WIDE + "{{ s.join(s) }}",
        WIDE + "{{ s | map('upper') | join(s) }}",
        WIDE + "{{ ([s] * 30000) | map('upper') | first }}",
        WIDE + "{% for _ in s %}{% set t = s[1:] %}{% endfor %}",
        WIDE + "{{ s }}",
        DOUBLING.replace("GROWN", "n.x + n.x"),
        DOUBLING.replace("GROWN", "n.x ~ n.x"),
        DOUBLING.replace("GROWN", "[n.x, n.x]") + "{{ n }}",
        DOUBLING.replace("GROWN", "[n.x, n.x]") + "{{ n.x | tojson }}",
        DOUBLING.replace("GROWN", "(n.x, n.x)") + "{{ {n.x: 1} | length }}",
        DOUBLING.replace("GROWN", "[n.x, n.x]") + "{{ n.x == [] }}",
        DOUBLING.replace("GROWN", "n.x * n.x").replace("['a']", "3"),
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
    ],
)
def test_a_template_cannot_take_the_ingresss_time_or_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises((TooMuchWorkError, SecurityError)):
            renderer_of(default=source).apply_chat_template(HI)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% if tools %}{{ 'a' | center(9) }}{% endif %}", "uses center"),
        ("{% if tools %}{{ 'a'.zfill(9) }}{% endif %}", "uses zfill"),
        ("{% if %}", "cannot be compiled"),
        ("{{ " + "[" * 5000, "cannot be compiled"),
    ],
    ids=range(4),
)
def test_what_could_never_run_is_refused_when_it_is_compiled(source, reason):
    with pytest.raises(AdapterError, match=reason):
        renderer_of(default=source)
