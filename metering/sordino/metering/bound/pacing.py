"""When one request's first token is due, and whether a look comes before that."""

from dataclasses import dataclass
from typing import NamedTuple

from sordino.metering.bound.budget import Admission
from sordino.metering.bound.look import Look, early_look
from sordino.metering.bound.schedule import Framing, Schedule

_SCOUT_AT_PART = 0.25  # of the time allowed for a first token


class EarlyLook(NamedTuple):
    due_s: float
    look: Look[bool]
    releases: bool  # else only its outcome counts, and the token keeps its due time


@dataclass(frozen=True, kw_only=True)
class Pacing:
    """All that a request's times follow from: the request, the config, and its tenant's own past.

    The ledger gives that past as `admission`. No replica is asked.
    """

    schedule: Schedule
    arrival_s: float = 0
    prompt_tokens: int = 0
    admission: Admission = Admission()  # noqa: RUF009
    public_tokens: int = 0  # of the prompt, which every replica has computed already
    level: int = 0  # of its arrival
    framing: Framing = Framing()  # noqa: RUF009
    load_s: float = 0  # allowed for its adapter, whether or not that is loaded
    scout_chance: float = 0  # of a miss, if it scouts for its tenant's flex window

    @property
    def first_s(self) -> float:
        return self.schedule.first_s(self.level)

    @property
    def backed_work_s(self) -> float:
        """Its prompt's work, if only the prefix that a guarantee backs is cached."""
        return self.work_s(self.admission.expected_cached_tokens)

    @property
    def first_due_s(self) -> float:
        admission = self.admission
        start_s = self.arrival_s + self.load_s + admission.delay_s + admission.miss_delay_s
        return start_s + self.schedule.first_s(self.level, self.backed_work_s)

    @property
    def sooner_if_cached_s(self) -> float:
        """How much sooner it is due if the prefix that no guarantee backs is still cached."""
        first_s, admission = self.schedule.first_s, self.admission
        cached_s = first_s(self.level, self.work_s(admission.unguaranteed_cached_tokens))
        return first_s(self.level, self.backed_work_s) - cached_s + admission.miss_delay_s

    def work_s(self, own_cached_tokens: int) -> float:
        return self.schedule.work_s(self.prompt_tokens, self.public_tokens + own_cached_tokens)

    def early_look(self) -> EarlyLook | None:
        """Return its one look before the due time, if it has one. The price is fixed here."""
        if self.scout_chance:
            due_s = self.first_due_s - (1 - _SCOUT_AT_PART) * self.first_s
            return EarlyLook(due_s, early_look(self.scout_chance), releases=False)
        if self.admission.unguaranteed_cached_tokens:
            due_s = self.first_due_s - self.sooner_if_cached_s
            return EarlyLook(due_s, early_look(self.admission.miss_chance), releases=True)
        return None
