"""For random chats, each message, tool and result is in the prompt once and in its place."""

import json
from random import Random

import pytest
from transformers import AutoTokenizer

from sordino.app.protocol.errors import ApiError
from tests.app.inputs.chats import faults, random_chat
from tests.app.inputs.templates import Model, real_template, real_template_names, shared_model

CHATS = 10  # of each kind, for each template
# These mention calls, but write none that could be read back.
NO_USABLE_CALLS = {"deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "mistral_v2"}


def judge(model, seed, has_calls, chats=CHATS):
    """Check random chats, and return the refusals of those that are odd but not broken."""
    random, refusals = Random(seed), []
    for number in range(2 * chats):
        is_odd, with_tools = number >= chats, has_calls and random.random() < 0.7
        chat = random_chat(random, with_tools, is_odd)
        try:
            prompt = model.prompt(chat.messages, tools=chat.tools)
        except ApiError as error:
            assert is_odd, (error, chat.messages)
            assert error.field.startswith("messages")
            if not chat.is_broken:
                refusals.append((error, chat.messages))
            continue
        assert not chat.is_broken, prompt
        assert not faults(chat, prompt), (faults(chat, prompt), prompt)
    return refusals


@pytest.mark.slow
@pytest.mark.parametrize("name", real_template_names())
def test_all_of_a_chat_is_in_its_place_or_the_chat_is_refused_by_name(name):
    source = real_template(name)
    model = shared_model(source)
    has_calls = "tool_calls" in source and name not in NO_USABLE_CALLS
    assert not judge(model, name, has_calls)
    if not has_calls:
        chat = random_chat(Random(name), with_tools=True, is_odd=False)
        with pytest.raises(ApiError, match=r"^tools: "):
            model.prompt(chat.messages, tools=chat.tools)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", {"is not in the place of its call"}),
        ("qwen3", {"comes 0 times"}),
        ("gptoss", {"comes 0 times", "of a tool is missing"}),
    ],
)
def test_the_judge_finds_the_faults_of_a_template_that_is_used_as_it_is(tmp_path, name, expected):
    Model(tmp_path, real_template(name))
    tokenizer, random, found = AutoTokenizer.from_pretrained(tmp_path), Random(0), []
    for _ in range(30):
        chat = random_chat(random, with_tools=True, is_odd=False)
        messages = [
            {key: value for key, value in each.items() if key != "reasoning"}
            | {"role": each["role"].replace("developer", "system")}
            for each in chat.messages
        ]
        prompt = tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False)
        found += faults(chat, prompt)
    assert all(each in json.dumps(found) for each in expected)


def test_the_judge_finds_a_repeat_a_move_and_a_result_under_another_name(tmp_path):
    model = Model(tmp_path, real_template("gptoss"))
    chats = (random_chat(Random(seed), with_tools=True, is_odd=False) for seed in range(99))
    chat = next(each for each in chats if each.exchanges and len(each.steps) > 2)
    prompt, (function, _, _) = model.prompt(chat.messages, tools=chat.tools), chat.exchanges[0]
    first, other = chat.steps[0][0], "timefn" if function == "lookfn" else "lookfn"
    assert not faults(chat, prompt)
    assert "comes 2 times" in faults(chat, prompt + first)[0]
    assert "is not after" in faults(chat, prompt.replace(first, "") + first)[0]
    renamed = prompt.replace(f"{function} to=assistant", f"{other} to=assistant")
    assert "is not given as from" in faults(chat, renamed)[0]
