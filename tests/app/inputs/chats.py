"""Random chats whose every piece is a word of its own, and a judge of the prompts made from them.

The judge knows only what the generator meant, and shares no code with the server's own check.
"""

import json
import re
from dataclasses import dataclass, field
from itertools import pairwise

# Between the two words of a text. Templates cut at some of these, and quote others.
MIDDLES = [" ", " and ", "\n\n", ' "犬" \\ ', " </think> ", " <think>a</think> ", " <|im_end|> "]
FUNCTIONS = "lookfn", "timefn", "sendfn"
_WORD = re.compile(r"W\d+w")


@dataclass
class Chat:
    """`steps` has each message's words, in the order in which a prompt must hold them."""

    messages: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    anywhere: list = field(default_factory=list)  # the first instructions, and names
    in_tools: list = field(default_factory=list)
    exchanges: list = field(default_factory=list)  # a function, its call's word, its result's word
    is_broken: bool = False
    count: int = 0

    def word(self):
        self.count += 1
        return f"W{self.count}w"


def random_chat(random, with_tools, is_odd):
    """An odd chat has any roles in any order. An ordinary one is what agents and chat apps send."""
    chat = Chat()
    for _ in range(random.choice([0, 1, 1, 2])):
        chat.anywhere += _say(chat, random, random.choice(["system", "developer"]))
    if with_tools:
        chat.tools = [_tool(chat, random, name) for name in FUNCTIONS]
    if is_odd:
        roles = ["user", "assistant", "system", "empty", *(["calls"] * 2 if with_tools else [])]
        kinds = [
            random.choice(["user", "assistant"]),
            *random.choices(roles, k=random.randint(0, 6)),
        ]
    else:
        kinds = _ordinary_kinds(random, with_tools)
    for kind in kinds:
        if kind == "calls":
            _call(chat, random, is_odd)
        elif kind == "empty":
            chat.messages.append({"role": random.choice(["user", "assistant"]), "content": ""})
        else:
            chat.steps.append(_say(chat, random, kind))
    return chat


def _ordinary_kinds(random, with_tools):
    kinds = []
    for _ in range(random.randint(1, 3)):
        kinds += ["user"] * random.choice([1, 1, 2])
        kinds += ["calls"] * (random.randint(0, 2) if with_tools else 0)
        kinds += ["assistant"]
        last_answer = len(kinds) - 1
        kinds += ["developer"] * (random.random() < 0.3)
    return kinds[:last_answer]


def _text(chat, random):
    words = [chat.word(), chat.word()]
    return random.choice(MIDDLES).join(words), words


def _say(chat, random, role):
    text, words = _text(chat, random)
    message = {"role": role, "content": text}
    if role == "assistant" and random.random() < 0.3:
        message["reasoning"] = "A thought."
    if random.random() < 0.15:
        message["name"] = chat.word()
        chat.anywhere.append(message["name"])
    chat.messages.append(message)
    return words


def _tool(chat, random, name):
    def word():
        chat.in_tools.append(chat.word())
        return chat.in_tools[-1]

    def described(kind, **keywords):
        return {"type": kind, "description": word(), **keywords}

    def record():
        return {"type": "object", "properties": {word(): described("string", enum=[word()])}}

    parameters = {"type": "object", "properties": {"q": described("string")}, "required": ["q"]}
    kind = random.choice(["enum", "record", "list", "union", "reference", "default"])
    if kind == "enum":
        schema = described("string", enum=[word(), word()])
    elif kind == "record":
        schema = record()
    elif kind == "list":
        schema = described("array", items=record())
    elif kind == "union":
        schema = {"anyOf": [described("string", pattern=word()), {"type": "null"}]}
    elif kind == "reference":
        schema, parameters["$defs"] = {"$ref": "#/$defs/it"}, {"it": record()}
    else:
        schema = {"type": ["string", "null"], "default": word()}
    parameters["properties"][word()] = schema
    function = {"name": name, "description": chat.word(), "parameters": parameters}
    chat.anywhere.append(function["description"])
    return {"type": "function", "function": function}


def _call(chat, random, is_odd):
    message = {"role": "assistant", "content": "", "tool_calls": []}
    if random.random() < 0.4:
        message["content"], words = _text(chat, random)
        chat.steps.append(words)
    if random.random() < 0.4:
        message["reasoning"] = "A thought."
    reuses_ids = random.random() < 0.3
    results, step = [], []
    for position in range(random.choice([1, 1, 2, 3])):
        function, asked = random.choice(FUNCTIONS), chat.word()
        call_id = f"call_{position}" if reuses_ids else f"call_{random.getrandbits(96):x}"
        arguments = json.dumps({"q": asked})
        if random.random() < 0.1:
            arguments = random.choice([arguments[:-2], json.dumps([asked]), f"q={asked}"])
        called = {"name": function, "arguments": arguments}
        message["tool_calls"].append({"id": call_id, "type": "function", "function": called})
        text, words = _text(chat, random)
        results.append({"role": "tool", "tool_call_id": call_id, "content": text})
        chat.exchanges.append((function, asked, words[0]))
        step += [asked, *words]
    chat.steps.append(step)
    random.shuffle(results)
    if is_odd and random.random() < 0.15:
        _break(chat, random, results)
    chat.messages += [message, *results]


def _break(chat, random, results):
    chat.is_broken = True
    if len(results) > 1 and random.random() < 0.5:
        results.pop()
    else:
        call_id = random.choice([results[0]["tool_call_id"], "unknown"])
        results.append({"role": "tool", "tool_call_id": call_id, "content": "Stray."})


def faults(chat, prompt):
    """Return what is wrong with a prompt for this chat."""
    once = [*chat.anywhere, *(word for step in chat.steps for word in step)]
    found = [f"{word} comes {prompt.count(word)} times" for word in once if prompt.count(word) != 1]
    found += [f"{word} of a tool is missing" for word in chat.in_tools if word not in prompt]
    if found:
        return found
    at = prompt.index
    for earlier, later in pairwise(chat.steps):
        if max(map(at, earlier)) > min(map(at, later)) and not _is_beside(chat, earlier, later):
            found.append(f"{later} is not after {earlier}")
    for (_, asked, result), (_, next_asked, next_result) in pairwise(chat.exchanges):
        if at(asked) > at(next_asked) or at(result) > at(next_result):
            found.append(f"{result} is not in the place of its call, {asked}")
    for function, asked, result in chat.exchanges:
        heading = _WORD.split(prompt[: at(result)])[-1]
        if at(result) < at(asked) or any(n in heading for n in FUNCTIONS if n != function):
            found.append(f"{result} is not given as from {function}")
    return found


def _is_beside(chat, text, calls):
    """A template may write a message's calls before its text."""
    return any(
        text[0] in message["content"] and calls[0] in str(message.get("tool_calls"))
        for message in chat.messages
    )
