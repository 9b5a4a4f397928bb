"""A pool's reservations, and all that follows from them and from its frozen costs.

The first replica works these terms out, and the pool's promise keeps them. So they are the same on
every replica and in every ingress, and no later measurement moves them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from sordino.metering.bound.reserved.stalls import ROOMS
from sordino.metering.bound.schedule import Pace
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts

# A step is allowed this many times its modelled cost. A CPU's steps vary more than a GPU's.
_GPU_MARGIN, _CPU_MARGIN = 1.05, 1.15
# A measured pass leaves out the engine's own Python, which on a CPU nothing overlaps.
_CPU_STEP_S, _CPU_ROW_S = 0.001, 0.0001
# A measured row draws with `top_p`, which on a CPU takes at least this for each token of the
# vocabulary. Half of that is the sort.
_CPU_DRAW_TOKEN_S = 9e-9
_LEAST_STEP_S = 0.005  # each step sends every ingress a report
_LEAST_SLACK_S = 0.03
_LONGEST_STEP = 10  # times a pass's fixed cost
# A party may do this many times its dearest single token at once, so that at least half of a turn
# goes to tokens and not to fixed costs.
_TURN_TOKENS = 2
_FRONT_S = 0.1  # for a request's way in and a token's way out
_USUAL_CAUTION = 2  # up to which a reserved party's first token is in time


class Reservation(NamedTuple):
    """What the config reserves for one party."""

    party: str
    share: float
    has_own_pass: bool = False

    def part_of(self, whole: int) -> int:
        """Return how many of a replica's rows, blocks or slots are the party's."""
        return max(1, math.floor(round(self.share * whole, 6)))


def unreserved_part(reservations: Sequence[Reservation], whole: int) -> int:
    """Return how many of a replica's rows, blocks or slots are left to everyone else."""
    return whole - sum(each.part_of(whole) for each in reservations)


@dataclass(frozen=True)
class SliceTerms:
    reservation: Reservation
    rows: int
    step_tokens: int
    # The work that it may do at once. What that takes beyond a step's part comes off later steps.
    turn_s: float

    def turn_for(self, rows_s: float, costs: StepCosts) -> float:
        """Return the turn of requests whose next tokens cost this much in all.

        It is no longer than they need, since the party's streams stand still while it pays it back.
        """
        pass_s = costs.step_s if self.reservation.has_own_pass else 0
        return min(self.turn_s, _TURN_TOKENS * (pass_s + rows_s))


@dataclass(frozen=True)
class ClockTerms:
    costs: StepCosts
    margin: float
    longest_step_s: float
    slices: tuple[SliceTerms, ...]
    draw_part: float = 0  # of `costs.sample_s`, which a greedy row does not take

    @classmethod
    def of(
        cls,
        reservations: Sequence[Reservation],
        costs: StepCosts,
        settings: EngineSettings,
        *,
        context_tokens: int,
        is_invariant: bool,
        on_gpu: bool,
        vocab_size: int = 0,
    ) -> Self:
        """Work out the terms. Where outputs follow the batch, each party gets its own passes."""
        draw_part = 0.0
        if not on_gpu:
            step_s, sample_s = costs.step_s + _CPU_STEP_S, costs.sample_s + _CPU_ROW_S
            draw_part = min(costs.sample_s, _CPU_DRAW_TOKEN_S * vocab_size) / sample_s
            costs = replace(costs, step_s=step_s, sample_s=sample_s)
        costs = replace(costs, step_s=max(costs.step_s, _LEAST_STEP_S))
        slices = []
        for each in reservations:
            own = each._replace(has_own_pass=each.has_own_pass or not is_invariant)
            context = min(context_tokens, own.part_of(settings.kv_cache_tokens))
            token_s = costs.chunk_s(context, 1) + (costs.step_s if own.has_own_pass else 0)
            rows, tokens = own.part_of(settings.max_rows), own.part_of(settings.max_step_tokens)
            slices.append(SliceTerms(own, rows, tokens, turn_s=_TURN_TOKENS * token_s))
        margin = _GPU_MARGIN if on_gpu else _CPU_MARGIN
        dearest_s = 2 * costs.step_s + costs.chunk_s(context_tokens, 1)
        longest_s = max(_LONGEST_STEP * costs.step_s, dearest_s)
        stretch = margin / (1 - sum(each.share for each in reservations))
        return cls(costs, margin, longest_s * stretch, tuple(slices), draw_part)

    @property
    def reservations(self) -> list[Reservation]:
        return [each.reservation for each in self.slices]

    @property
    def reserved_share(self) -> float:
        return sum(each.share for each in self.reservations)

    @property
    def slack_s(self) -> float:
        """How far the engine may lag. It leaves room for every party to take a turn at once."""
        return _LEAST_SLACK_S + self.margin * sum(each.turn_s for each in self.slices)

    @property
    def unreserved_costs(self) -> StepCosts:
        """What everyone else's work costs on the model clock, while nothing has stalled."""
        return self.costs.times(self.margin / (1 - self.reserved_share))

    def slice_of(self, party: str) -> SliceTerms | None:
        return next((each for each in self.slices if each.reservation.party == party), None)

    def pace_of(
        self, own: SliceTerms, *, streams: int, prompt_clocks: int, members: int = 1
    ) -> Pace:
        """Return a pace that a party keeps however much anyone sends, unless there are stalls.

        Its `streams` may take half of its share, and the prompts of all its clocks the rest.
        `members` is how many of its tenants may have requests at once.
        """
        costs, rate = self.costs, own.reservation.share / self.margin
        wait_s = self.longest_step_s + own.turn_s / rate  # from one of its turns to the next
        turns = math.ceil((streams + prompt_clocks) / own.rows)
        if own.reservation.has_own_pass:  # each member has one, and a turn may fit no second
            turns += members - 1
        round_s = turns * wait_s
        row_factor = 2 * streams / rate
        prompt_factor = 2 * _TURN_TOKENS * prompt_clocks / rate
        prompt_token_s = max(
            prompt_factor * costs.token_s, 2 * prompt_clocks * wait_s / own.step_tokens
        )
        cautious_s = 3 * ROOMS[_USUAL_CAUTION].extra_s  # for its input, its step and the report
        return Pace(
            first_ms=math.ceil(1e3 * (_FRONT_S + self.slack_s + cautious_s + 2 * round_s)),
            prompt_token_ms=round(1e3 * prompt_token_s, 3),
            token_ms=math.ceil(1e3 * (round_s + row_factor * costs.chunk_s(0, 1))),
            prompt_pair_us=round(1e6 * prompt_factor * costs.pair_s, 6),
            context_token_us=round(1e6 * row_factor * (costs.key_s + costs.pair_s), 6),
        )
