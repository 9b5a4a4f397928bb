"""Divides another server's time between paced and unpaced requests.

Such a server pauses no stream. So unpaced streams are limited at all times to what a paced stream
could ride beside, and each kind's prompts wait for their kind's credit. Unpaced ones may also use
whatever lead the paced requests have to spare.
"""

import math
from collections.abc import Collection, Iterable

from sordino.replicas.protocol.deadlines import PacedShare
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.paced_share import Credit, spare_lead_s
from sordino.replicas.scheduler.policy import longest_step_s
from sordino.replicas.scheduler.sequence import SequenceState

_GROWTH = 1.15  # unpaced streams may outgrow their time by this much before any is pre-empted
_LONGEST_PAUSE_S = 0.1  # between two calls, for it to count as time in which both kinds waited


class ServerMixer:
    """Remembers what each kind of work is owed. Call `pass_time` before each round of the rest."""

    def __init__(self) -> None:
        self._credits = {True: Credit(), False: Credit()}  # by whether the kind is paced
        self._at_s = -math.inf
        self._is_contended = False

    def pass_time(
        self, seqs: Collection[SequenceState], share: PacedShare, costs: StepCosts, now_s: float
    ) -> None:
        """Give each kind its part of the time since the last call."""
        passed_s, self._at_s = min(now_s - self._at_s, _LONGEST_PAUSE_S), now_s
        longest_s = longest_step_s(share.notice_s, costs)
        self._is_contended = len({seq.party.is_paced for seq in seqs}) == 2
        for is_paced, part in ((True, share.part), (False, 1 - share.part)):
            credit = self._credits[is_paced]
            credit.seconds = max(credit.seconds, -longest_s)
            credit.add(part * passed_s if self._is_contended else longest_s, part * longest_s)

    def charge(self, seq: SequenceState, work_s: float) -> None:
        if self._is_contended:
            self._credits[seq.party.is_paced].seconds -= work_s

    def paced_room_s(self) -> float:
        """Return the time that paced prompts may take now. They must wait if there is none."""
        return self._credits[True].seconds if self._is_contended else math.inf

    @property
    def owes_unpaced(self) -> bool:
        """Whether an unpaced prompt may have its shortest slice, whatever paced requests lose."""
        return self._credits[False].seconds > 0

    def unpaced_slack_s(
        self,
        running: Iterable[SequenceState],
        waiting: Iterable[SequenceState],
        share: PacedShare,
        estimate: CostEstimate,
    ) -> float:
        """Return the time for which the server may be kept busy, by the paced requests' leave."""
        spare_s = spare_lead_s(running, share, self._at_s) / estimate.noise
        if self.paced_room_s() > 0 and any(seq.party.is_paced for seq in waiting):
            spare_s = 0
        return max(spare_s, self._credits[False].seconds)


def has_time_for_row(
    seq: SequenceState, holders: Iterable[SequenceState], share: PacedShare, costs: StepCosts
) -> bool:
    """Say whether one more unpaced stream would leave a paced one its part of every gap."""
    others_s = sum(_row_s(each, costs) for each in holders if not each.party.is_paced)
    return not others_s or others_s + _row_s(seq, costs) <= (1 - share.part) * share.gap_s


def outgrown(
    holders: Collection[SequenceState], share: PacedShare, costs: StepCosts, now_s: float
) -> list[SequenceState]:
    """Return the unpaced streams that must stop, since they have grown and a paced one suffers."""
    if spare_lead_s(holders, share, now_s) > 0:
        return []
    unpaced = sorted((s for s in holders if not s.party.is_paced), key=lambda s: s.seniority)
    left_s = _GROWTH * (1 - share.part) * share.gap_s
    for index, seq in enumerate(unpaced):
        left_s -= _row_s(seq, costs)
        if left_s < 0 and index:
            return unpaced[index:]
    return []


def _row_s(seq: SequenceState, costs: StepCosts) -> float:
    return costs.chunk_s(len(seq.tokens), 1)
