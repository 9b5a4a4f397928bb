"""Control tokens have no text in an answer. For parsing, each gets a character that no text has."""

import os
import re
from collections.abc import Iterable, Mapping

# Where a call's markup has its id, its name again, or its number.
ID, NAME, INDEX = "\x01", "\x02", "\x03"
ANY_MARK = "[\ud800-\udfff]"
SPACE = r"\s{0,8}"

_FIRST, _LAST = 0xD800, 0xDFFF  # surrogates, which decoding never gives
_MARK = re.compile(ANY_MARK)
_MARKUP = (
    r"</?[\ud800-\udfff][^<>\n\ud800-\udfff]*>?"  # a tag whose name begins with a control token
    r"|[\ud800-\udfff]|<[^<>\n\ud800-\udfff]*>?|\[[A-Z_/ ]+\]"
)
_ATOM = re.compile(rf"{_MARKUP}|\w+|.", re.DOTALL)
# Models drift from their templates: in spaces, in a call's id, and in a few keys.
_LOOSE = re.compile(
    rf'(?P<id>(?:[\ud800-\udfff]|\[[A-Z_]+\]){ID}(?=[\ud800-\udfff[])|, "id": "{ID}")'
    r'|(?P<key>"(?:arguments|parameters)")|(?P<space>\s+)|(?P<digits>\d+|\x03)|.',
    re.DOTALL,
)
_PUNCTUATION = {
    "{": rf'\{{{SPACE}(?:"type":{SPACE}"function",{SPACE})?',
    "}": rf"{SPACE}\}}",
    ",": f",{SPACE}",
}


class Marks:
    def __init__(self, control_ids: Mapping[str, int], template: str) -> None:
        used_first = sorted(control_ids, key=lambda each: each not in template)
        marks = {text: chr(min(_FIRST + n, _LAST)) for n, text in enumerate(used_first)}
        self.by_id = {control_ids[text]: mark for text, mark in marks.items()}
        self._spellings = {mark: text for text, mark in marks.items()}
        self._marks, longest_first = marks, sorted(marks, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def marked(self, text: str) -> str:
        return self._control.sub(lambda found: self._marks[found[0]], text)

    def spelled(self, text: str) -> str:
        return _MARK.sub(lambda found: self._spellings[found[0]], text)

    def any_of(self, markup: Iterable[str]) -> str:
        """Return a pattern for any one of these, which matches nothing if there are none."""
        return f"(?:{'|'.join(map(self.pattern, markup)) or '(?!)'})"

    def pattern(self, markup: str) -> str:
        """Return a pattern that matches markup loosely.

        It also takes control tokens spelled out, as a server that sends only text gives them.
        """
        parts: list[str] = []
        for found in _LOOSE.finditer(markup):
            text = found[0]
            if found["id"]:
                before, _, after = text.partition(ID)
                parts.append(rf"(?:{self.pattern(before)}\w{{1,40}}{re.escape(after)})?")
            elif found["key"] or found["digits"]:
                parts.append(r"\d{1,9}" if found["digits"] else '"(?:arguments|parameters)"')
            elif text in (ID, NAME):
                parts.append(r"[\w.-]{1,64}")
            elif _MARK.match(text):
                parts.append(f"(?:{text}|{re.escape(self._spellings[text])})")
            elif found["space"]:
                parts.append(SPACE)
            else:
                parts.append(_PUNCTUATION.get(text) or re.escape(text))
        return re.sub(f"(?:{re.escape(SPACE)})+", lambda _: SPACE, "".join(parts))


def visible(text: str) -> str:
    """Return a text without its control tokens."""
    return _MARK.sub("", text)


def atoms(text: str) -> list[str]:
    """Split a text into tags, words and single characters, so that no cut falls inside a tag."""
    return _ATOM.findall(text)


def is_markup(atom: str) -> bool:
    return bool(re.fullmatch(_MARKUP, atom))


def tags_in(*markup: str) -> list[str]:
    """Return the tags and control tokens of some markup, each once."""
    return list(dict.fromkeys(atom for each in markup for atom in atoms(each) if is_markup(atom)))


def common_start(*texts: str) -> str:
    return "".join(os.path.commonprefix(list(map(atoms, texts))))  # noqa: RUF071
