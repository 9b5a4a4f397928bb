"""How a chat's thoughts are marked, so that a replica can keep `stop` out of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thoughts:
    """All of it is the chat template's markup, with its control tokens spelled out."""

    marks: tuple[tuple[str, str], ...]  # what opens a thought, and what closes that one
    filler: tuple[str, ...] = ()  # other markup that may stand before the answer
    awaited_close: str = ""  # if the prompt ends inside a thought, what closes it
