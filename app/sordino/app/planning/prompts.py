"""Makes up prompts that share as many tokens as a trace calls cached.

A session's later turn repeats the start of the turn before it. Any other request repeats the start
of one text that is common to its tenant. Whether those tokens are still cached is then up to the
replica's real cache, and whether they shorten a due time is up to the ledger.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, repeat

from sordino.app.planning.runs import Arrival
from sordino.replicas.scheduler.simulation import TOKEN_ID

_COMMON_TOKEN = 2**31  # above any request's number. Scopes keep the tenants apart

_Text = list[tuple[int, int]]  # each token, and how many times in a row it comes


class Prompts:
    """The prompts of one simulation. A request's own tokens are all its `number`."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], _Text] = {}  # each session's last turn and answer

    def tokens(self, arrival: Arrival, number: int) -> tuple[int, ...]:
        return tuple(chain.from_iterable(repeat(*each) for each in self._text(arrival, number)))

    def note_start(self, arrival: Arrival, number: int) -> None:
        """Remember an admitted request, so that its session's next turn can repeat it."""
        if arrival.session:
            text = [*self._text(arrival, number), (TOKEN_ID, arrival.output_tokens)]
            self._latest[arrival.tenant, arrival.session] = text

    def _text(self, arrival: Arrival, number: int) -> _Text:
        source = [(_COMMON_TOKEN, arrival.cached_tokens)]
        if arrival.turn:
            source = self._latest.get((arrival.tenant, arrival.session), [])
        text, repeated = [], 0
        for token, count in source:
            if taken := min(count, arrival.cached_tokens - repeated):
                text.append((token, taken))
                repeated += taken
        return [*text, (number, arrival.prompt_tokens - repeated)]


def has_cached_tokens(trace: Iterable[Arrival]) -> bool:
    return any(each.cached_tokens for each in trace)


def still_cached(trace: Iterable[Arrival], cache_tokens: int) -> list[Arrival]:
    """Lower each request's cached tokens to about what a cache of this size would still hold.

    This is for the estimates that come before a simulation, such as load and lanes.
    """
    held: OrderedDict[object, int] = OrderedDict()  # each text's tokens, least recently used first
    total, found = 0, []
    for number, each in enumerate(trace):
        common, own = (each.tenant, ""), (each.tenant, each.session or number)
        cached = min(each.cached_tokens, held.get(own if each.turn else common, 0))
        found.append(each._replace(cached_tokens=cached))
        tokens = each.prompt_tokens + each.output_tokens
        used: dict[object, int] = {own: tokens if each.session else tokens - each.cached_tokens}
        if each.cached_tokens and not each.turn:
            used[common] = max(each.cached_tokens, held.get(common, 0))
        for text, size in used.items():
            total += size - held.pop(text, 0)
            held[text] = size
        while total > cache_tokens:
            oldest = next(iter(held))
            evicted = min(held[oldest], total - cache_tokens)
            held[oldest], total = held[oldest] - evicted, total - evicted
            if not held[oldest]:
                del held[oldest]
    return found
