"""A caller's regex, choice or grammar allows what it says, or is refused by name."""

import json
import random
import re
from itertools import product

import pytest

from sordino.app.inputs.answers.text_constraints import follows_constraint
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.gbnf import Gbnf
from sordino.app.protocol.request import Request, parse
from tests.app.inputs.templates import Model, real_template

CHAT = [{"role": "user", "content": "Hi"}]
SUM = """
# A line may go on with a bar.
root ::= sum
sum ::= term (" + " term)*
term ::= [0-9]+
       | "(" sum ")"
"""
LARK_SUM = '?start: sum\nsum: NUMBER ("+" NUMBER)*\n%import common.NUMBER\n%ignore " "'


def asking(chat=False, **constraint):
    prompt = {"messages": CHAT} if chat else {"prompt": "Hi"}
    request = parse(Request, prompt | {"structured_outputs": constraint})
    request.check()
    return request


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("qwen"), real_template("qwen3"), ["<think>", "</think>"])


@pytest.mark.parametrize(
    ("constraint", "allowed", "forbidden"),
    [
        ({"regex": r"\w+@\w+\.com\n"}, ["a_1@b.com\n"], ["a@b.com", "é@b.com\n", "a@bxcom\n"]),
        ({"regex": r"^\d/\d$"}, ["1/2"], ["1/2 ", "١/2", ""]),
        ({"regex": "a\nb|(?i)c"}, ["a\nb", "C"], ["ab"]),
        ({"regex": r"[\w.-]+[^\d\s]\\"}, ["a.-x\\"], ["a1\\", "a \\", "ax"]),
        ({"regex": ""}, [""], ["a"]),
        (
            {"choice": ["no", "not", '"é\\\n\x7f', ""]},
            ["no", "not", '"é\\\n\x7f', ""],
            ["n", "nono"],
        ),
        ({"choice": ["a.c"]}, ["a.c"], ["abc"]),
        ({"grammar": SUM}, ["12 + (3 + (4))"], ["1 +", "(1", ""]),
        ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "ss"], ["cat", "s"]),
        ({"grammar": r'root ::= "\u00e9\x41" [^\]\-a-c] .'}, ["éAd\n"], ["éA-x", "éA]x", "éAbx"]),
        ({"grammar": 'root ::= root "a" ws | "b"\nws ::= | " "'}, ["b", "baa a"], ["a", "b "]),
        ({"grammar": 'root ::= start\nstart ::= "a"{2,3} "b"{0}'}, ["aa", "aaa"], ["a", "aab"]),
        ({"grammar": LARK_SUM}, ["1.5 + 2"], ["1 +"]),
        ({"grammar": '%llguidance {}\nstart: "x" %json {"type": "integer"}'}, ["x12"], ["x1.5"]),
        ({"json": '{"type": "integer"}'}, ["12"], ["1.5"]),
        ({"json_object": True, "whitespace_pattern": r"[\n ]*"}, ['{"a": [1, 2]}'], ["[]"]),
    ],
)
def test_what_each_kind_allows_alone_and_after_a_thought(qwen, constraint, allowed, forbidden):
    raw, chat = asking(**constraint), asking(chat=True, **constraint)
    for text in allowed + forbidden:
        is_allowed = text in allowed
        assert qwen.allows(raw, text) == is_allowed, text
        assert qwen.allows(chat, text) == is_allowed, text
        assert qwen.allows(chat, f"<think>\nAny words.\n</think>\n\n{text}") == is_allowed, text
        if raw.text_constraint:
            assert follows_constraint(text, raw) == is_allowed, text


def test_other_properties_are_forbidden_on_request_at_any_depth(qwen):
    inner = {"type": "object", "properties": {"properties": {"const": {"properties": 1}}}}
    schema = {"type": "array", "items": {"$ref": "#/$defs/it"}, "$defs": {"it": inner}}
    closed = asking(json=schema, disable_additional_properties=True)
    assert qwen.allows(asking(json=schema), '[{"other": 1}]')
    assert not qwen.allows(closed, '[{"other": 1}]')
    assert qwen.allows(closed, '[{"properties": {"properties": 1}}]')


def random_language(source, depth):
    """Returns one regular language twice: in GBNF, and as Python's regex."""
    if depth == 0:
        return source.choice(
            [('"a"', "a"), ('"ab"', "ab"), ('""', ""), ("[^a]", "[^a]"), (".", ".")]
        )
    (one, its), (other, others) = (random_language(source, depth - 1) for _ in range(2))
    bar, count = source.choice(["", "|"]), source.choice(["", "", "?", "*", "+", "{2}", "{1,2}"])
    return f"({one} {bar} {other}){count}", f"(?:{its}{bar}{others}){count}"


@pytest.mark.slow
def test_a_grammar_without_recursion_allows_exactly_its_language():
    source = random.Random(0)
    texts = ["".join(each) for length in range(5) for each in product("ab", repeat=length)]
    for _ in range(60):
        gbnf, pattern = random_language(source, depth=source.randint(1, 3))
        request = asking(grammar=f"root ::= {gbnf}")
        requests = [request]
        if portable := request.structured_outputs.portable_gbnf:
            requests.append(asking(grammar=portable))
        for each, text in product(requests, texts):
            assert follows_constraint(text, each) == bool(re.fullmatch(pattern, text)), gbnf


@pytest.mark.parametrize(
    ("grammar", "is_portable"),
    [
        (SUM, True),
        ('root ::= item root | item\nitem ::= "a"', True),
        ('root ::= root "a" | "a"', False),
        ('root ::= space root "a" | "a"\nspace ::= " "?', False),
        ('root ::= ("a"?)*', False),
        ('root ::= "a"{0,5000}', False),
    ],
)
def test_what_llama_cpp_would_refuse_is_known_beforehand(grammar, is_portable):
    assert (Gbnf(grammar).as_portable() is not None) == is_portable


def chain(rules, sign, nesting=0):
    """Returns rules that each refer to the next."""
    head = "start" if sign == ":" else "root"
    links = (f'r{n} {sign} "a" {"(" * nesting}r{n + 1}{")" * nesting}' for n in range(rules))
    return "\n".join([f"{head} {sign} r0", *links, f'r{rules} {sign} "b"'])


DEEP_SCHEMA = json.dumps({"type": "object", "required": list(map(str, range(5000)))})


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"regex": "secret("}, "not valid"),
        ({"regex": "secret\\"}, "not valid"),
        ({"regex": "(?=secret)"}, "look-ahead"),
        ({"regex": r"(secret)\1"}, "back-reference"),
        ({"regex": r"\bsecret"}, "word boundary"),
        ({"regex": "a?" * 5000}, "more than 4000"),
        ({"choice": ["secret" * 20_000]}, "more than 65536 bytes"),
        ({"grammar": 'root ::= "a"\nsecret ::= "b'}, "not GBNF, on line 2"),
        ({"grammar": "root ::= secret"}, "does not define"),
        ({"grammar": "start: secret"}, "does not define"),
        ({"grammar": 'secret ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "twice"),
        ({"grammar": 'root ::= ("a"'}, "parenthesis open"),
        ({"grammar": 'root ::= "a")'}, "not open"),
        ({"grammar": "root ::= *"}, "follows no"),
        ({"grammar": "root ::= [b-a]"}, "no character"),
        ({"grammar": r'root ::= "\ud800"'}, "no character"),
        ({"grammar": r"root ::= [\d]"}, "unknown escape"),
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: "a"'}, "may not set options"),
        # Each of these would overflow llguidance's stack.
        ({"grammar": chain(3500, ":")}, "more than 1000"),
        ({"grammar": chain(900, ":", nesting=25)}, "more than 1000"),
        ({"grammar": chain(900, "::=", nesting=25)}, "more than 1000"),
        ({"grammar": f"start: %json {DEEP_SCHEMA}"}, "1000 subschemas"),
        ({"grammar": f"start: %json // hidden\n{DEEP_SCHEMA}"}, "no JSON schema follows"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{secret"}, "not valid JSON"),
    ],
)
@pytest.mark.parametrize("takes_grammars", [True, False])
def test_a_bad_one_is_refused_by_name_and_never_quoted(qwen, constraint, words, takes_grammars):
    with pytest.raises(ApiError, match=words) as refusal:
        qwen.structure(asking(**constraint), takes_grammars)
    assert refusal.value.field == f"structured_outputs.{next(iter(constraint))}"
    assert "secret" not in refusal.value.message


@pytest.mark.parametrize("sign", [":", "::="])
@pytest.mark.parametrize("nesting", [0, 24])
async def test_the_longest_chain_of_rules_fits_a_threads_stack(qwen, sign, nesting):
    rules = (limits.GRAMMAR_PARTS - 2) // (1 + nesting)
    request = asking(grammar=chain(rules, sign, nesting))
    assert (await qwen.encoder.structure(request, [1], "party", True)).grammar
    assert follows_constraint("a" * rules + "b", request)


def test_a_whitespace_pattern_that_forbids_our_layout_is_refused(qwen):
    for pattern in ("", " ", "("):
        with pytest.raises(ApiError, match="whitespace_pattern: must allow"):
            qwen.structure(asking(json_object=True, whitespace_pattern=pattern))
