"""Keeps a template from taking a tag in a caller's text, such as `</think>`, for a place to cut."""

import re

from sordino.app.inputs.chats.tracers import Tracers

_TAG = re.compile(r"</?[\w:|]+>|\[/?[A-Z_]+\]|/(?:no_?)?think")
_THOUGHT_START = re.compile(r"\s*(<[\w:]*think\w*>|\[THINK\])")


class TagShield:
    """Hides the tags that a template's source mentions while it renders, and then restores them."""

    def __init__(self, source: str) -> None:
        self._tags = set(_TAG.findall(source))
        self._secret = Tracers().new()

    def hidden(self, text: str) -> str:
        """Return the text with a secret inside each such tag, which `restored` takes out."""

        def broken_up(found: re.Match[str]) -> str:
            tag = found[0]
            return tag[:2] + self._secret + tag[2:] if tag in self._tags else tag

        return _TAG.sub(broken_up, text)

    def restored(self, rendered: str) -> str:
        return rendered.replace(self._secret, "")


def thought_opener(text: str) -> str:
    """Return the tag with which the text begins a thought, or nothing."""
    found = _THOUGHT_START.match(text)
    return found[1] if found else ""


def ends_in_thought(prompt: str) -> bool:
    """Say whether the last thing in a prompt is a tag that begins a thought."""
    last_tag = prompt[max(prompt.rfind("<"), prompt.rfind("[")) :].rstrip()
    return bool(last_tag) and thought_opener(last_tag) == last_tag


def closer_of(opener: str) -> str:
    return f"{opener[0]}/{opener[1:]}"


def split_thought(text: str) -> tuple[str, str]:
    """Split an assistant's text into the whole thought that it begins with, if any, and the rest.

    Some clients send reasoning back in this way, and templates expect it.
    """
    if opener := thought_opener(text):
        thought, closer, rest = text.partition(closer_of(opener))
        if closer:
            return thought + closer, rest
    return "", text
