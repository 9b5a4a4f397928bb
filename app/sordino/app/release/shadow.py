"""What a shadow pool's pace would have cost, for the operator's eyes only."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.metering.gate import Gate, replay, wait_in_vain


def tally_name(pool_name: str, pool: PoolPolicy) -> str:
    """Each pace that is tried keeps its own totals."""
    # Totals that were stored before a setting existed are found by a name without it.
    name = re.sub(r", (prompt_pair_us|context_token_us)=0(\.0)?\b(?!\.)", "", f"{pool.tariff}")
    name += f" {pool.config.adapt_bits:g}" * pool.config.adapts
    frames = f" in frames of {pool.config.frame_tokens}" * (pool.config.frame_tokens > 1)
    return f"shadow {pool_name} {name}{frames}"


def shadow_counts(
    gate: Gate, ready_times_s: Sequence[float], waited_until_s: float | None, clock_was_full: bool
) -> dict[str, int]:
    """`waited_until_s` is when a stream that never got its last token ended."""
    if clock_was_full:
        return {"requests": 1, "refused": 1}
    released_s = replay(gate, ready_times_s)
    gave_up = len(released_s) < len(ready_times_s)
    if waited_until_s is not None and not gave_up:
        gave_up = wait_in_vain(gate, waited_until_s)
    counts = {
        "requests": 1,
        "tokens": len(released_s),
        "slips": gate.slips,
        "microbits": gate.spent_microbits,
        "gave_up": int(gave_up),
    }
    if released_s:
        counts |= {
            "answered": 1,
            "first_delay_ms": round((released_s[0] - ready_times_s[0]) * 1000),
            "last_delay_ms": round((released_s[-1] - ready_times_s[len(released_s) - 1]) * 1000),
        }
    return counts


def describe_shadow(tally: Mapping[str, int]) -> str:
    counts = Counter(tally)
    bits, answered = counts["microbits"] / MICROBITS_PER_BIT, max(counts["answered"], 1)
    return (
        f"over {counts['requests']} requests, this pace would have caused {counts['slips']} slips "
        f"and charged {bits:.6f} bits ({bits / max(counts['tokens'], 1):.6f} a token), "
        f"delayed first tokens by {counts['first_delay_ms'] / answered:.0f} ms and last tokens by "
        f"{counts['last_delay_ms'] / answered:.0f} ms on average, given up on {counts['gave_up']} "
        f"and refused {counts['refused']} for a full prompt clock"
    )
