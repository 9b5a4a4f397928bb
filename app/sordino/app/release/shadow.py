"""What a shadow pool's pace would have cost, for the operator's eyes only."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from sordino.app.release.release import AnswerTerms
from sordino.app.release.ungated import Ungated
from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.bound.budget import Settlement, Tally
from sordino.metering.bound.gate import Ending, Gate
from sordino.metering.bound.hold import Hold
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.replay import Replay


def tally_name(pool_name: str, pool: PoolPolicy) -> str:
    """Name the totals of one pace that is tried.

    Redis keeps them by this name, so its form is fixed. A setting at its default is left out if
    totals were stored before it existed.
    """
    config, pace = pool.config, pool.pace
    if pace is None:
        return f"shadow {pool_name} None"
    terms = f"first_ms={pace.first_ms}, prompt_token_ms={pace.prompt_token_ms}"
    terms += f", token_ms={pace.token_ms}"
    if pace.prompt_pair_us:
        terms += f", prompt_pair_us={pace.prompt_pair_us}"
    if pace.context_token_us:
        terms += f", context_token_us={pace.context_token_us}"
    prices = f"late_bits={config.late_bits}, give_up_s={config.give_up_s}"
    name = f"shadow {pool_name} Tariff(pace=Pace({terms}), {prices})"
    if config.adapts:
        name += f" {config.adapt_bits:g}"
    if config.frame_tokens > 1:
        name += f" in frames of {config.frame_tokens}"
    return name


class Shadowed(Ungated):
    """An answer that leaves at once, and is then replayed through the gate of its pace."""

    def __init__(
        self,
        terms: AnswerTerms,
        hold: Hold,
        pool: PoolPolicy,
        tally: str,
        make_gate: Callable[[], Gate],
    ) -> None:
        super().__init__(terms, hold, pool)
        self._tally, self._make_gate = tally, make_gate

    def settlement(self) -> Settlement:
        return replace(super().settlement(), tally=Tally(self._tally, self._counts()))

    def _counts(self) -> dict[str, int]:
        if self._hold.admission.delay_s > self._pool.config.max_wait_s:
            return {"requests": 1, "refused": 1}
        ready_s, gate = self._inbox.ready_s, self._make_gate()
        replay = Replay(gate, ready_s)
        replay.run_to_last_token()
        if not self._inbox.is_finished:  # it went on waiting for the next, until now
            replay.run(until_s=asyncio.get_running_loop().time())
        counts = {
            "requests": 1,
            "tokens": len(replay.released_s),
            "slips": gate.slips,
            "microbits": gate.purse.spent_microbits,
            "gave_up": int(gate.ending is Ending.GAVE_UP),
        }
        if released_s := replay.released_s:
            counts |= {
                "answered": 1,
                "first_delay_ms": round((released_s[0] - ready_s[0]) * 1000),
                "last_delay_ms": round((released_s[-1] - ready_s[len(released_s) - 1]) * 1000),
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
