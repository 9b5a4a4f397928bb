"""How a model writes reasoning and calls, found by having its chat template write some."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from sordino.app.inputs.answers.marks import ID, INDEX, NAME, Marks, atoms, common_start, is_markup

# Of an assistant's message, or with None of the prompt for one. It gives what follows the user's
# words, with marks for control tokens, or nothing if the template refuses.
Render = Callable[[dict[str, Any] | None], str]

TEXT, THOUGHT, NAMES, IDS = (
    "SordinoText",
    "SordinoThought",
    ("sordino_f", "sordino_g"),
    ("sordinoaa", "sordinobb"),
)
ARGUMENTS = {"sordino_a": "SordinoA", "sordino_b": 4321, "sordino_c": "SordinoC"}
_MOST_MARKUP = 600  # characters round a call's name. More is prose
_TYPES = dict(zip(ARGUMENTS, ("string", "integer", "string"), strict=True))
_PARAMETERS = {
    "type": "object",
    "required": [],
    "properties": {key: {"type": kind, "description": "It."} for key, kind in _TYPES.items()},
}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {"name": name, "description": "It.", "parameters": _PARAMETERS},
    }
    for name in NAMES
]


class Thinking(NamedTuple):
    open: str
    close: str

    def marked(self, marks: Marks) -> "Thinking":
        """Return it with a mark for each control token."""
        return Thinking(marks.marked(self.open), marks.marked(self.close))


# Many templates drop past reasoning, and so show none.
USUAL_THINKING = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")


class KeyValues(NamedTuple):
    """Arguments that are not one JSON object: a name, `first`, and then pairs with `join`."""

    first: str
    none: str  # in place of all that
    join: str
    string: tuple[str, str]  # between a key and its value, and after the value
    other: tuple[str, str]


@dataclass(frozen=True)
class CallFormat:
    """first NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* last"""

    first: str
    middle: str
    between: str | None  # None: the template takes one call in a turn
    last: str
    pairs: KeyValues | None = None

    @property
    def style(self) -> Literal["json", "tags", "python", "braces"]:
        if self.pairs is None:
            return "json"
        return (
            "python" if self.pairs.first == "(" else "braces" if self.pairs.first == "{" else "tags"
        )

    @property
    def trigger(self) -> str:
        """Return the tag with which calls begin, if they begin with one."""
        return next(filter(is_markup, atoms(self.first.lstrip())[:1]), "")

    @property
    def is_bare(self) -> bool:
        """Say whether nothing but its shape tells a call from text."""
        return not any(map(is_markup, atoms(self.first + self.middle)))


@dataclass(frozen=True)
class AnswerFormat:
    thinking: Thinking | None = None
    # Where each part of an answer is a message of its own: the start of any but the first, the
    # start and the end of text, and all markup that stands round text.
    reopen: str = ""
    around_text: tuple[str, str] = ("", "")
    filler: tuple[str, ...] = ()
    calls: CallFormat | None = None


def naming_id(name: str, index: int) -> str:
    """Return the id of a call, for a template that writes a call's id and not its name."""
    return f"functions.{name}:{index}"


def sample(text: str = "", thought: str = "", arguments: Sequence[Any] = ()) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if thought:
        message["reasoning"] = thought
    for name, call_id, own in zip(NAMES, IDS, arguments, strict=False):
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": own}}
        message.setdefault("tool_calls", []).append(call)
    return message


def _with_naming_ids(render: Render) -> Render:
    def renamed(message: dict[str, Any] | None) -> str:
        if message is None or "tool_calls" not in message:
            return render(message)
        calls = [
            call | {"id": naming_id(call["function"]["name"], index)}
            for index, call in enumerate(message["tool_calls"])
        ]
        return render(message | {"tool_calls": calls})

    return renamed


class Turns:
    """The template's samples, from where the model would begin to write up to its end token."""

    def __init__(self, render: Render, ends: Sequence[str]) -> None:
        one_call = render(sample(arguments=[ARGUMENTS]))
        if IDS[0] in one_call and NAMES[0] not in one_call:
            render = _with_naming_ids(render)
        self._render, self._ends = render, ends
        kinds = None, sample(TEXT), sample(TEXT, THOUGHT), sample("", THOUGHT, [ARGUMENTS])
        self.header = common_start(*filter(None, map(render, kinds)))
        self._end = render(sample(TEXT)).partition(TEXT)[2]

    def __call__(self, message: dict[str, Any]) -> str:
        whole = self._render(message)
        turn = whole[len(common_start(whole, self.header)) :]
        cut = min((at for end in self._ends if (at := turn.find(end)) >= 0), default=None)
        return turn.removesuffix(self._end) if cut is None else turn[:cut]


def find_format(turns: Turns, usual: Sequence[Thinking]) -> AnswerFormat:
    """Learn how answers are written from the template's samples.

    `usual` are the common marks of a thought that occur in the template's source.
    """
    thought = next(
        (
            t
            for m in (sample(TEXT, THOUGHT), sample("", THOUGHT, [ARGUMENTS]))
            if THOUGHT in (t := turns(m))
        ),
        "",
    )
    thinking = _thinking(turns.header, thought) or next(iter(usual), None)

    def after_thinking(message: dict[str, Any]) -> str:
        """Return a turn from after its thought, which some templates write even if empty."""
        lead = re.split(f"{TEXT}|{NAMES[0]}", turn := turns(message))[0]
        return turn.partition(thinking.close)[2] if thinking and thinking.close in lead else turn

    before, _, after = after_thinking(sample(TEXT)).partition(TEXT)
    calls, reopen = _calls(lambda *each: after_thinking(sample(arguments=each))), ""
    filler = [before, after]
    if thinking and TEXT in thought:
        reopen = thought.partition(thinking.close)[2].partition(TEXT)[0].removesuffix(before)
        beside = turns(sample(TEXT, THOUGHT, [ARGUMENTS])).partition(thinking.close)[2]
        filler.append(reopen)
        if TEXT in beside.partition(NAMES[0])[0]:
            filler.append(beside.partition(TEXT)[0].removeprefix(reopen))
    if calls:  # after an empty text of the template's, the first call was a further message
        calls = replace(calls, first=calls.first.removeprefix(reopen))
    kept = tuple(dict.fromkeys(each.strip() for each in filler if any(map(is_markup, atoms(each)))))
    return AnswerFormat(thinking, reopen.strip(), (before.strip(), after.strip()), kept, calls)


def _thinking(header: str, turn: str) -> Thinking | None:
    before, _, after = turn.partition(THOUGHT)
    # The prompt may have opened it.
    opening = before.strip() or "".join(atoms(header.rstrip())[-1:])
    closing = "".join(atoms(after.lstrip())[:1])
    is_sound = any(map(is_markup, atoms(opening))) and is_markup(closing)
    return Thinking(opening, closing) if is_sound else None


def _calls(turn: Callable[..., str]) -> CallFormat | None:
    def around_names(*arguments: Any) -> list[str]:
        text = re.sub("|".join(IDS), ID, turn(*arguments))
        for index, name in enumerate(NAMES):
            text = text.replace(f"{name}:{index}", f"{name}:{INDEX}")
            # Of a name that comes twice, the second is before the arguments.
            text = text.replace(name, NAME, max(0, text.count(name) - 1))
        return re.split("|".join(NAMES), text)

    if len(one := around_names(ARGUMENTS)) != 2 or max(map(len, one)) > _MOST_MARKUP:
        return None
    two = around_names(ARGUMENTS, ARGUMENTS)
    (first, rest), to_next = one, two[1] if len(two) == 3 else None
    for separators in ((", ", ": "), (",", ":")):
        if (written := json.dumps(ARGUMENTS, separators=separators)) in rest:
            middle, _, last = rest.partition(written)
            return CallFormat(first, middle, to_next and to_next.partition(written)[2], last)
    words = "|".join(str(word) for pair in ARGUMENTS.items() for word in pair)
    if len(gaps := re.split(words, rest)) != 7:
        return None
    opening, to_string, after_string, to_other, after_other, _, ending = gaps
    close = common_start(after_string, ending)
    join, last = after_string.removeprefix(close), ending.removeprefix(close)
    none = around_names({})[-1].removesuffix(last)
    pairs = KeyValues(
        opening, none, join, (to_string, close), (to_other, after_other.removesuffix(join))
    )
    form = CallFormat(
        first, "", to_next and re.split(words, to_next)[-1].removeprefix(close), last, pairs
    )
    # Python's strings have escapes, and JSON's will do for them.
    return (
        replace(form, pairs=pairs._replace(string=pairs.other)) if form.style == "python" else form
    )
