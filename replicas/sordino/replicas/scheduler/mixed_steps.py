"""Fills the built-in engine's steps in a pool that has both paced and unpaced requests.

Paced requests go first, but take only their part of the engine's time, and streams stop at a lead.
Unpaced ones ride in the same passes. They get the rest of the time for certain, and all of it for
as long as every paced request keeps its least lead.
"""

from sordino.replicas.protocol.deadlines import PacedShare
from sordino.replicas.scheduler.builder import ScheduleBuilder
from sordino.replicas.scheduler.costs import LEAST_NOISE
from sordino.replicas.scheduler.paced_share import Credit, spare_lead_s
from sordino.replicas.scheduler.policy import fill_paced, fill_unpaced, longest_step_s
from sordino.replicas.scheduler.sequence import SequenceState, Tenure

_Seqs = list[SequenceState]

_MOST_LEAD = 2  # times a request's `notice_s`


class StepMixer:
    """Remembers, from one step to the next, what each kind of work is owed."""

    def __init__(self) -> None:
        self._paced, self._unpaced = Credit(), Credit()
        self._prompts_first = False  # among unpaced requests

    def fill(
        self,
        builder: ScheduleBuilder,
        share: PacedShare,
        paced: _Seqs,
        unpaced: _Seqs,
        *,
        noise: float,
        rounds: int,
    ) -> None:
        """Fill a step. Paced requests get all of it if no unpaced one can run."""
        # Whoever is here now, the next request of either kind has to wait for this step.
        longest_s = longest_step_s(share.notice_s, builder.costs) * LEAST_NOISE / noise
        earned_s = longest_s
        if unpaced:
            due = _due(paced, unpaced, builder.now_s)
            paced_s = self._add_paced(builder, share.part, due, noise)
            # On a slower engine of their own, the paced requests' step would take this long.
            limit_s = builder.duration_s / share.part
            if not any(_has_prompt_left(seq, builder) for seq in due):
                limit_s = max(limit_s, spare_lead_s(due, share, builder.now_s) / noise)
            if not self._add_unpaced(builder, unpaced, min(limit_s, longest_s), rounds):
                paced_s = builder.duration_s  # nobody else had any use of the pass
            # A step that no unpaced request could have used runs up no debt.
            earned_s = share.part * builder.duration_s - paced_s if builder.chunks else 0
        self._paced.add(earned_s, most_s=share.part * longest_s)
        if paced and not builder.chunks:
            with builder.confined(part=1, most_s=longest_s):
                fill_paced(builder, paced, noise)

    def _add_paced(self, builder: ScheduleBuilder, part: float, due: _Seqs, noise: float) -> float:
        """Add the paced requests' part of a step, and return the time that it adds."""
        step_s = builder.costs.step_s
        allowed_s = self._paced.seconds + step_s * part / (1 - part)  # which this step will earn
        if due and allowed_s > 0:
            with builder.confined(part, most_s=step_s + allowed_s):
                fill_paced(builder, due, noise, drafts=False)
        return builder.duration_s - step_s

    def _add_unpaced(
        self, builder: ScheduleBuilder, seqs: _Seqs, limit_s: float, rounds: int
    ) -> bool:
        """Add unpaced requests, and return whether any could run.

        One long row may take a step past its limit. The next steps then make up for it.
        """
        paced_rows, paced_until_s = len(builder.chunks), builder.duration_s
        most_s = limit_s + self._unpaced.seconds
        if not builder.full and (most_s > paced_until_s or not paced_rows):
            fill_unpaced(builder, seqs, rounds, most_s=most_s, prompts_first=self._prompts_first)
        if paced_rows:
            self._unpaced.add(max(limit_s, paced_until_s) - builder.duration_s, most_s=0)
        else:
            self._unpaced.seconds = 0
        self._note_turns(builder, seqs)
        return len(builder.chunks) > paced_rows

    def _note_turns(self, builder: ScheduleBuilder, seqs: _Seqs) -> None:
        """See that whoever a short step has left out goes first in the next."""
        rows = prompt_tokens = 0
        for seq in seqs:
            chunk = builder.chunks.get(seq)
            seq.missed_steps = seq.missed_steps + 1 if seq.decoding and not chunk else 0
            if chunk and seq.decoding:
                rows += 1
            elif chunk:
                prompt_tokens += chunk.tokens
        is_left = any(_has_prompt_left(seq, builder) for seq in seqs)
        self._prompts_first = is_left and prompt_tokens < rows and not builder.full


def _due(paced: _Seqs, unpaced: _Seqs, now_s: float) -> _Seqs:
    """Return the paced requests that may run beside unpaced ones."""
    if not all(seq.blocks for seq in unpaced):  # it could not take blocks from a row in the step
        paced = [seq for seq in paced if seq.tenure != Tenure.PACED_BORROWED]
    return [seq for seq in paced if not _is_far_ahead(seq, now_s)]


def _is_far_ahead(seq: SequenceState, now_s: float) -> bool:
    """Say whether a stream has its whole lead. In a shadow pool, somebody waits for every token."""
    lead_s = seq.timetable.promised_s - now_s
    return seq.decoding and seq.request.is_gated and lead_s > _MOST_LEAD * seq.timetable.notice_s


def _has_prompt_left(seq: SequenceState, builder: ScheduleBuilder) -> bool:
    chunk = builder.chunks.get(seq)
    return not (seq.decoding or (chunk and chunk.samples))
