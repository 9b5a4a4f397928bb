"""Calls are damaged at random, and none that is reported as whole has lost or altered anything.

The oracle knows only the chat template. A whole call must be one that was written before the
damage, unless the damage left a sound call: one that the template itself would write so, and in
which no value holds the start of another argument.
"""

import ast
import json
import os
import random
import re
from collections import Counter
from contextlib import suppress
from importlib.metadata import distribution

import pytest
from langchain_core.utils.json import parse_partial_json
from pydantic_core import from_json

from sordino.app.inputs.answers import formats
from tests.app.inputs.calls import IDS_AS_NAMES, SHIPPED, Answer, Call, frames_of, joined, offering
from tests.app.inputs.templates import Model, shared_model

_FOLDER = distribution("trl").locate_file("trl/chat_templates")
SOURCES = {
    each.stem: each.read_text()
    for each in sorted(_FOLDER.glob("*.jinja"))
    if "tool_calls" in each.read_text() and "training" not in each.stem
}
# They do not show a call, or write it in a way that cannot be told from text.
UNREADABLE = "cohere2 deepseek_r1_distill deepseekv3_v3 lfm2_v3 llama3_1_v2 mistral_v2 olmo3_think"
SOURCES = {
    name: source
    for name, source in SOURCES.items()
    if not name.startswith(tuple(UNREADABLE.split()))
} | {"ids as names": IDS_AS_NAMES}
STYLES = (
    "qwen3 qwen3_coder glm5 deepseekv4_1_flash muse_spark gemma4 lfm2_2_5_v4 olmo3_instruct gptoss "
    "mistral_medium_3_5 llama3_1"
)
CASES = int(os.environ.get("DAMAGED_CASES", "40"))

WORDS = ["tmp", "*.log", "two words", "犬🍕", "007", "1e400", "10115", "null", "True", "[1]", ""]
WORDS += [" in ", "\nlines\n\n", "a\tb", 'say "x"', "it's", "C:\\new", '"}}', "')]", "a}, b", "<b>"]
WORDS += ['{"name": "sordino_g", "arguments": {}}', "x=1, y=2)", "a </parameter> b", "</think"]
OTHERS = {
    "count": [0, -7, 12345678901234567890123],
    "ratio": [0.1, 1e-07],
    "flag": [True, False],
    "items": [[], ["a", "b c"], [{"x": "y"}, {"z": True}]],
    "place": [{"x": "1"}, {"inner": {"y": "z"}, "z": "w"}],
}
TYPES = {"count": "integer", "ratio": "number", "flag": "boolean", "items": "array"}
TYPES |= {"place": "object"} | dict.fromkeys(("folder", "pattern", "text"), "string")
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
REQUEST = offering(**dict.fromkeys(formats.NAMES, SCHEMA))
# Each of these that is in the model's text must reach the client, in some field.
TRACED = re.compile("|".join([*TYPES, "tmp", "10115"]).replace("|text", ""))
OPENED_PAIR = re.compile(rf'(<[^<>/]+=|name="|<arg_key>)({"|".join(TYPES)})"?[<>]')
MARK = re.compile(r'<[^<>\s="]*[>=]?|\[[A-Z_]+\]|```|[^\w\s]')


class Writer:
    """Writes calls by a model's own template, and knows which parts of them are markup."""

    def __init__(self, folder, name):
        source, shipped = SHIPPED.get(name) or (SOURCES[name], None)
        if shipped:
            self.model = Model(folder, source, response_template=shipped)
        else:
            self.model = shared_model(source)
        self._format = self.model.encoder._format
        self._make_parser = self.model.structure(REQUEST, takes_grammars=False).parser
        self.most_calls = 2 if formats.NAMES[1] in self.text([{}, {}]) else 1
        self._before, _, self._after = self.text([{"text": "Value"}]).partition("Value")
        self._quotes_nothing = self._before.rstrip().endswith(">") and '"|>' not in self._before
        self._has_name_last = bool(shipped)
        self.words = [each for each in WORDS if self._can_write(each)]

    def text(self, calls):
        return self._format.marks.spelled(self._format.turns(formats.sample(arguments=calls)))

    def read(self, text, frame_tokens=10**6):
        return joined(frames_of(self.model, self._make_parser(False), text, frame_tokens))

    def calls(self, rng, words):
        def arguments():
            keys = rng.sample(sorted(TYPES), rng.choice([0, 1, 2, 2, 3, 4]))
            return {key: rng.choice(OTHERS.get(key, words)) for key in keys}

        return [arguments() for _ in range(rng.randint(1, self.most_calls))]

    def parts(self, calls):
        """Return the calls' text in parts, and the places of those that are marks."""
        values, blanked = {}, []
        for call in calls:
            blanked.append(dict(call))
            for key, value in call.items():
                if isinstance(value, str) or key in ("count", "ratio") or self._quotes_nothing:
                    blanked[-1][key], blank = self._blank(value, len(values))
                    values[blank] = self._written(value)
        parts, marks = [], []
        for piece in re.split(r"(Value\d|98765\d)", self.text(blanked)):
            if piece in values:
                parts.append(values[piece])
                continue
            for at, each in enumerate(re.split(f"({MARK.pattern})", piece)):
                marks += [len(parts)] if at % 2 else []
                parts += [each] if each else []
        assert "".join(parts) == self.text(calls)
        return parts, marks

    def would_write(self, text, name, arguments):
        """Say whether `text` has this call, up to the next or the end, as the template would."""

        def plain(written):
            return re.sub(r"[\d.e-]*\d", "0", "".join(written.split()))

        first, second = formats.NAMES
        as_last = self.text([arguments]).replace(first, name)
        if self._has_name_last:
            return plain(as_last) in plain(text)
        before_next = self.text([arguments, {}][: self.most_calls]).partition(second)[0]
        start = len(self.text([{}]).rpartition(first)[0].replace(first, name))
        if plain(text).endswith(plain(as_last[start:])):
            return True
        return self.most_calls > 1 and plain(before_next.replace(first, name)[start:]) in plain(
            text
        )

    def _blank(self, value, number):
        blank = f"Value{number}" if isinstance(value, str) else 987650 + number
        return blank, str(blank)

    def _written(self, value):
        before, _, after = self.text([{"text": self._blank(value, 0)[0]}]).partition(
            self._blank(value, 0)[1]
        )
        return self.text([{"text": value}]).removeprefix(before).removesuffix(after)

    def _can_write(self, word):
        """Some templates put a string between Python's quotes, and escape nothing in it."""
        if not self._before.endswith(("='", '="')):
            return True
        quote = self._before[-1]
        with suppress(SyntaxError, ValueError):
            return ast.literal_eval(f"{quote}{self._written(word)}{quote}") == word
        return False


def damaged(parts, marks, rng):
    """Return the kind of a random damage, and the text with it."""
    parts, place = list(parts), rng.randrange(len(marks))
    at, later = marks[place], marks[min(place + rng.randint(1, 3), len(marks) - 1)]
    match kind := rng.choice(
        ["delete", "double", "swap", "cut", "drop span", "repeat span", "end"]
    ):
        case "delete":
            parts[at] = ""
        case "double":
            parts[at] *= 2
        case "swap":
            parts[at], parts[later] = parts[later], parts[at]
        case "cut":
            middle = rng.randrange(len(parts[at]))
            parts[at] = rng.choice([parts[at][:middle], parts[at][middle + 1 :]])
        case "drop span":
            del parts[at : later + 1]
        case "repeat span":
            parts[at:at] = parts[at : later + 1]
        case "end":
            text = "".join(parts)
            return kind, text[: rng.randrange(len(text))]
    return kind, "".join(parts)


def fault_in(answer, calls, text, writer):
    """Return what is wrong with the answer that was read from `text`, or None."""
    reason = "tool_calls" if answer.calls else "stop"
    if answer.finish_reason != ("length" if any(c.is_broken for c in answer.calls) else reason):
        return "the wrong finish reason"
    originals = dict(zip(formats.NAMES, calls, strict=False))
    for name, arguments in answer.whole_calls:
        is_original = name in originals and as_pairs(arguments) <= as_pairs(originals[name])
        has_swallowed = any(OPENED_PAIR.search(str(each)) for each in arguments.values())
        if not is_original and (has_swallowed or not writer.would_write(text, name, arguments)):
            return "an altered argument"
    seen = answer.reasoning + answer.content + "".join(c.name + c.arguments for c in answer.calls)
    if Counter(TRACED.findall(text)) - Counter(TRACED.findall(seen)):
        return "a lost argument"
    return None


def as_pairs(arguments):
    return {json.dumps(pair, sort_keys=True) for pair in arguments.items()}


def assert_no_client_parses(arguments):
    with pytest.raises(ValueError):
        json.loads(arguments)
    with pytest.raises(ValueError):
        from_json(arguments, allow_partial="trailing-strings")
    with suppress(ValueError):
        assert parse_partial_json(arguments) is None, arguments


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SOURCES, *SHIPPED])
def test_a_call_that_is_reported_as_whole_has_lost_and_altered_nothing(tmp_path, name):
    writer, rng, outcomes = Writer(tmp_path, name), random.Random(name), Counter()
    for case in range(CASES):
        if case % 5 == 0:
            calls = writer.calls(rng, writer.words)
            parts, marks = writer.parts(calls)
            answer = writer.read("".join(parts))
            assert answer.whole_calls == list(zip(formats.NAMES, calls, strict=False))
            assert answer.finish_reason == "tool_calls"
        kind, text = damaged(parts, marks, rng)
        answer = writer.read(text)
        assert fault_in(answer, calls, text, writer) is None, (kind, text, answer)
        for call in answer.calls:
            outcomes[call.is_broken] += 1
            if call.is_broken:
                assert_no_client_parses(call.arguments)
        if case % 10 == 0:
            assert writer.read(text, frame_tokens=rng.randint(1, 9)) == answer
    assert outcomes[True] and outcomes[False]


@pytest.mark.parametrize("name", STYLES.split())
def test_a_value_that_holds_its_formats_own_marks_comes_back_as_it_is_or_as_broken(tmp_path, name):
    writer, rng, whole = Writer(tmp_path, name), random.Random(name), 0
    parts, marks = writer.parts([{"folder": "tmp", "text": "x"}, {}][: writer.most_calls])
    for _ in range(CASES):
        start = rng.choice(marks)
        value = f"a{''.join(parts[start : start + rng.randint(1, 12)])}b"
        if any(writer.model.tokenizer.id_to_token(end) in value for end in writer.model.ends):
            continue
        calls = [{"pattern": value, "count": 0}]
        answer = writer.read(text := writer.text(calls))
        assert fault_in(answer, calls, text, writer) is None, (text, answer)
        whole += answer.whole_calls == [(formats.NAMES[0], calls[0])]
    assert whole > CASES // 5


def test_the_oracle_catches_a_reader_that_takes_whatever_pairs_it_finds(tmp_path):
    def lenient(text):
        calls = []
        for name, body in re.findall(r"<function=(\w+)>(.*?)</tool_call>", text, re.S):
            pairs = re.findall(r"<parameter=(\w+)>\n(.*?)\n</parameter>", body, re.S)
            calls.append(Call(name, json.dumps(dict(pairs))))
        return Answer("", "" if calls else text, calls, "tool_calls" if calls else "stop", 0)

    writer, rng = Writer(tmp_path, "qwen3_coder"), random.Random(0)
    calls = [{"folder": "tmp", "pattern": "*.log"}]
    parts, marks = writer.parts(calls)
    assert fault_in(lenient(text := "".join(parts)), calls, text, writer) is None
    texts = [damaged(parts, marks, rng)[1] for _ in range(100)]
    faults = {fault_in(lenient(text), calls, text, writer) for text in texts}
    assert faults == {None, "a lost argument", "an altered argument"}
