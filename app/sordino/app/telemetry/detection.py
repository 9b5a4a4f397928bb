"""Flags traffic that looks like probing. It is a hint for the operator, and refuses nothing."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Flag = Literal["prefix_search", "fast_burn"]

_TINY_ANSWER_TOKENS = 2
_LEAST_PROMPT_TOKENS = 16  # anything shorter is close to everything else that is short
_BINS = 256
# Changing a run of n tokens changes n + 1 pairs in each prompt, so this allows three.
_NEAR = 8
_COMPARED, _WINDOW, _NEAR_IN_WINDOW, _WINDOW_S = 4, 64, 48, 600
# A quarter of a bucket, net of its refill, in a tenth of the time that it takes to fill.
_BURNT, _BURN_WINDOW = 0.25, 0.1
# Slips are shared if this part of the other parties had some, or this many of them.
_SHARED_PART, _SHARED_PARTIES, _SHARED_S = 0.25, 8, 120
_MOST_TENANTS = 4096
_FLAG_AGAIN_S = 600


@dataclass(slots=True)
class _Traffic:
    sketches: deque[NDArray[np.int16]] = field(default_factory=lambda: deque(maxlen=_COMPARED))
    near: deque[float | None] = field(default_factory=lambda: deque(maxlen=_WINDOW))  # when
    peak: tuple[float, float] = (0, 0)  # the most that was left lately, and when
    flagged_s: dict[Flag, float] = field(default_factory=dict)


class Detector:
    """Watches tenants' requests. It keeps counts of hashed pairs of tokens, and no prompt."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[str, _Traffic] = OrderedDict()

    def note_request(
        self, tenant: str, prompt: Sequence[int], answer_tokens: int, now_s: float
    ) -> Flag | None:
        traffic, is_near = self._traffic(tenant), False
        if answer_tokens <= _TINY_ANSWER_TOKENS and len(prompt) >= _LEAST_PROMPT_TOKENS:
            sketch = _sketch(prompt)
            is_near = any(np.abs(sketch - other).sum() <= _NEAR for other in traffic.sketches)
            traffic.sketches.append(sketch)
        traffic.near.append(now_s if is_near else None)
        recent = sum(at_s is not None and now_s - at_s < _WINDOW_S for at_s in traffic.near)
        return _raised(traffic, "prefix_search", now_s) if recent >= _NEAR_IN_WINDOW else None

    def note_balance(
        self, tenant: str, before: float, after: float, per_s: float, now_s: float
    ) -> Flag | None:
        """Note a charge, by the parts of its bucket of bits that were left before and after."""
        traffic = self._traffic(tenant)
        peak, peak_s = traffic.peak
        if before >= peak or now_s - peak_s > _BURN_WINDOW * per_s:
            traffic.peak = peak, _ = before, now_s
        return _raised(traffic, "fast_burn", now_s) if peak - after >= _BURNT else None

    def discount(self, tenant: str, part: float) -> None:
        """Leave out a part of its bucket that a tenant spent through no doing of its own."""
        traffic = self._traffic(tenant)
        traffic.peak = traffic.peak[0] - part, traffic.peak[1]

    def _traffic(self, tenant: str) -> _Traffic:
        traffic = self._tenants.get(tenant) or self._tenants.setdefault(tenant, _Traffic())
        self._tenants.move_to_end(tenant)
        if len(self._tenants) > _MOST_TENANTS:
            self._tenants.popitem(last=False)
        return traffic


class SharedSlips:
    """Tells a pool's trouble from one party's. Times are arguments."""

    def __init__(self) -> None:
        self._seen_s: OrderedDict[str, float] = OrderedDict()
        self._slipped_s: OrderedDict[str, float] = OrderedDict()

    def note(self, party: str, slipped: bool, now_s: float) -> bool:
        """Note a request. Return whether it slipped, and enough other parties did so lately."""
        for times_s, applies in ((self._seen_s, True), (self._slipped_s, slipped)):
            if applies:
                times_s[party] = now_s
                times_s.move_to_end(party)
            while times_s and next(iter(times_s.values())) < now_s - _SHARED_S:
                times_s.popitem(last=False)
        others, enough = len(self._slipped_s) - 1, (len(self._seen_s) - 1) * _SHARED_PART
        return slipped and others >= max(1, min(enough, _SHARED_PARTIES))


def _raised(traffic: _Traffic, flag: Flag, now_s: float) -> Flag | None:
    if now_s - traffic.flagged_s.get(flag, -np.inf) < _FLAG_AGAIN_S:
        return None
    traffic.flagged_s[flag] = now_s
    return flag


def _sketch(prompt: Sequence[int]) -> NDArray[np.int16]:
    """Count a prompt's hashed pairs of tokens.

    The distance between two sketches follows how many tokens differ, whatever the length.
    """
    tokens = np.array(prompt, np.uint64)
    pairs = ((tokens[:-1] << np.uint64(32)) | tokens[1:]) * np.uint64(0x9E3779B97F4A7C15)
    return np.bincount((pairs >> np.uint64(56)).astype(np.intp), minlength=_BINS).astype(np.int16)
