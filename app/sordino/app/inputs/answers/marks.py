"""Control tokens have no text in an answer. For parsing, each gets a character that no text has."""

import os
import re
from collections.abc import Mapping

ID, NAME = "\x01", "\x02"  # where a call's markup has its id, or its name again

_FIRST, _LAST = 0xD800, 0xDFFF  # surrogates, which decoding never gives
_MARK = re.compile("[\ud800-\udfff]")
_MARKUP = r"[\ud800-\udfff]|<[^<>\n\ud800-\udfff]*>?|\[[A-Z_/ ]+\]"
_ATOM = re.compile(rf"{_MARKUP}|\w+|.", re.DOTALL)
_SPACE = r"\s{0,8}"
# Models drift from their templates: in spaces, in a call's id, and in a few keys.
_LOOSE = re.compile(
    rf'(?P<id>(?:[\ud800-\udfff]|\[[A-Z_]+\]){ID}(?=[\ud800-\udfff[])|, "id": "{ID}")'
    r'|(?P<key>"(?:arguments|parameters)")|(?P<space>\s+)|(?P<digits>\d+)|.',
    re.DOTALL,
)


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

    def pattern(self, markup: str) -> str:
        """Matches it loosely. A server that sends only text spells its control tokens out."""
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
                parts.append(_SPACE)
            else:
                parts += [_SPACE] * (text == "}") + [re.escape(text)] + [_SPACE] * (text in "{,")
                parts += [f'(?:"type":{_SPACE}"function",{_SPACE})?'] * (text == "{")
        return re.sub(f"(?:{re.escape(_SPACE)})+", lambda _: _SPACE, "".join(parts))


def visible(text: str) -> str:
    return _MARK.sub("", text)


def atoms(text: str) -> list[str]:
    """Tags, words and single characters, so that no cut falls inside a tag."""
    return _ATOM.findall(text)


def is_markup(atom: str) -> bool:
    return bool(re.fullmatch(_MARKUP, atom))


def common_start(*texts: str) -> str:
    return "".join(os.path.commonprefix(list(map(atoms, texts))))  # noqa: RUF071
