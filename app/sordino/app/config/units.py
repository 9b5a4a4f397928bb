"""The kinds of value that several sections of the config take."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_NOTHING = ("none", "off", "no", "false")


def seconds(duration: object) -> float:
    units = r"s|m|h|d|(?:sec|second|min|minute|hour|day)s?"
    match = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({units})", str(duration).lower())
    if not match:
        raise ValueError("needs a number and a unit (s, m, h or d), such as 1h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2][0]]


def off_is_none(word: object) -> object:
    return "none" if str(word).lower() in _NOTHING else str(word).lower()


def off_is_absent(name: object) -> object:
    """Read `none` and its like as no name at all.

    Tenants that each wrote `cache_group: none` must not find themselves in one group.
    """
    return None if str(name).lower() in _NOTHING else name


_WITH_UNIT = PlainSerializer("{}s".format, return_type=str, when_used="json")
Duration = Annotated[float, BeforeValidator(seconds), Field(ge=1, le=366 * 86_400), _WITH_UNIT]
Count = Annotated[int, Field(ge=0, le=10**15)]
Bits = Annotated[float, Field(ge=0, le=10**9)]
Share = Annotated[float, Field(gt=0, le=0.9)]
Lanes = Annotated[int, Field(ge=1, le=10**6)]
Nodes = Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$")]
