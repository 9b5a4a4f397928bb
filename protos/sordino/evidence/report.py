"""A tenant's report: the figures that follow from its records, and checking its page.

The page holds the tenant's export, and ends with a seal: a signed line with a hash of all above it.
"""

import hashlib
import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby, pairwise

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sordino.evidence.records import BrokenLogError, Record, authentic, signer_id, verify

SEAL_EVENT = "report"
UNRECORDED = "unrecorded"  # stands for a verdict where a record has none

_RECORDS = re.compile(r'<pre id="records">([^<]*)</pre>')
_SEAL = '<pre id="seal" hidden>'


@dataclass(frozen=True)
class Period:
    """A run of requests that were admitted under the same terms."""

    first: str
    last: str
    requests: int
    policy: Record
    isolation: Record | None  # None if it was not recorded, or is no longer kept

    @property
    def is_bounded(self) -> bool:
        return bool(self.isolation and self.isolation["bounded"] and not self.isolation["unmet"])

    @property
    def visibility(self) -> Record | None:
        """What others could learn of these requests. None if that was not recorded."""
        found: Record | None = (self.isolation or {}).get("visibility")
        return found

    @property
    def verdict(self) -> str:
        return str(self.visibility["verdict"]) if self.visibility else UNRECORDED


@dataclass(frozen=True)
class Figures:
    end: Record  # the export's last line
    periods: list[Period]
    slips: int
    bits: float
    own_bound_bits: float
    levels_bound_bits: float  # what the levels of the tenant's pools can have told
    levels_since: str

    @property
    def bound_bits(self) -> float:
        return self.own_bound_bits + self.levels_bound_bits

    @property
    def requests(self) -> int:
        return sum(period.requests for period in self.periods)

    @property
    def unbounded_requests(self) -> int:
        """The number of requests that no recorded isolation shows to have been under the bound."""
        return sum(period.requests for period in self.periods if not period.is_bounded)

    @property
    def verdicts(self) -> Counter[str]:
        """The number of requests that were hidden, bounded, neither, or `UNRECORDED`."""
        counts: Counter[str] = Counter()
        for period in self.periods:
            counts[period.verdict] += period.requests
        return counts

    @property
    def visibility_periods(self) -> list[Period]:
        """The periods, joined where others could learn the same."""
        joined = []
        for _, run in groupby(self.periods, lambda each: (each.policy["pool"], each.visibility)):
            periods = list(run)
            requests = sum(each.requests for each in periods)
            joined.append(replace(periods[0], last=periods[-1].last, requests=requests))
        return joined


def isolation_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def figures(lines: Sequence[str], seal: Mapping[str, Record]) -> Figures:
    """Compute a report's figures from the lines of its export.

    `seal` has the isolations by digest, and the tenant's budget and levels as they were when the
    report was made.
    """
    *records, end = map(json.loads, lines)
    isolations = {isolation_digest(text): json.loads(text) for text in seal["isolations"].values()}
    admitted = sorted((r for r in records if "charged" in r and "policy" in r), key=_arrival)
    # A request to another pool changes no terms, so each pool has periods of its own.
    periods = _periods(sorted(admitted, key=lambda each: each["policy"]["pool"]), isolations)
    spent = [r for r in records if "charged" in r or "group_bits" in r]
    budgets = [(p.isolation or seal)["budget"] for p in _periods(admitted, isolations)]
    ends = min(datetime.fromisoformat(each) for each in (end["until"], end["at"]) if each)
    span_s = (ends - min(map(_arrival, spent), default=ends)).total_seconds()
    # Levels show to a tenant that spends nothing too.
    levels_since = end["since"] or min(map(_arrival, records), default=ends).isoformat()
    levels_s = max(0, (ends - datetime.fromisoformat(levels_since)).total_seconds())
    return Figures(
        end=end,
        periods=periods,
        slips=sum(r.get("slips", 0) for r in admitted),
        bits=sum(r.get("charged", {}).get("bits", 0) + r.get("group_bits", 0) for r in spent),
        own_bound_bits=_most_bits(budgets or [seal["budget"]], max(0, span_s))
        + seal["budget"]["granted_bits"],
        levels_bound_bits=_most_level_bits(periods, seal.get("levels", {}), levels_s),
        levels_since=levels_since,
    )


def sealed(page: str, seal_line: str) -> str:
    """Append the seal to a page."""
    return f"{page}{_SEAL}{html.escape(seal_line)}</pre>\n"


def page_hash(page: str) -> str:
    return hashlib.sha256(page.encode()).hexdigest()


def is_report(first_line: str) -> bool:
    return first_line.lstrip().startswith("<")


def verify_report(text: str, public_keys: Iterable[Ed25519PublicKey]) -> Figures:
    """Check a report's seal, page and records, and return the figures that follow from them."""
    keys, text = {signer_id(key): key for key in public_keys}, text.replace("\r\n", "\n")
    page, found, rest = text.rpartition(_SEAL)
    seal_line = html.unescape(rest.partition("</pre>")[0])
    if not found or sealed(page, seal_line).rstrip() != text.rstrip():
        raise BrokenLogError(
            "does not end with its seal: it was cut off, added to, or saved anew by a browser"
        )
    try:
        seal = authentic(seal_line, keys)
    except BrokenLogError as error:
        raise BrokenLogError(f"its seal {error}") from None
    records = _RECORDS.search(page)
    if seal["event"] != SEAL_EVENT or seal["sha256"] != page_hash(page) or not records:
        raise BrokenLogError("was edited after it was signed")
    lines = html.unescape(records[1]).splitlines()
    verify(lines, keys.values())
    return figures(lines, seal)


def _periods(records: Sequence[Record], isolations: Mapping[str, Record]) -> list[Period]:
    """Group consecutive records that have the same isolation and policy."""
    periods = []
    for (digest, policy), run in groupby(records, lambda r: (r.get("isolation"), r["policy"])):
        times = [each["arrived"] for each in run]
        periods.append(
            Period(
                first=times[0],
                last=times[-1],
                requests=len(times),
                policy=policy,
                isolation=isolations.get(digest or ""),
            )
        )
    return periods


def _arrival(record: Record) -> datetime:
    return datetime.fromisoformat(record["at"])


def _most_bits(budgets: Sequence[Record], span_s: float) -> float:
    """Bound the bits that these budgets, one after another, allow in `span_s`.

    The bound is a full bucket, plus each rise in its size, plus the quickest refill throughout.
    """
    rises = sum(max(0, later["bits"] - earlier["bits"]) for earlier, later in pairwise(budgets))
    refill = max(each["bits"] / each["per_s"] for each in budgets) * span_s
    return float(budgets[0]["bits"] + rises + refill)


def _most_level_bits(periods: Sequence[Period], now: Record, span_s: float) -> float:
    """Bound the bits that the pools' pace levels can have revealed in `span_s`.

    Each pool adds the most that any of its terms allow: a full bucket, and its refill throughout.
    """
    terms = [(p.policy["pool"], (p.isolation or {}).get("levels")) for p in periods]
    most: dict[str, float] = {}
    for pool, levels in [*terms, *now.items()]:
        if levels:
            bits = levels["bits"] + levels["adapt_bits"] * span_s / 3600
            most[pool] = max(bits, most.get(pool, 0))
    return sum(most.values())
