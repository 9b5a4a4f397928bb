"""Gates for tests, with a first due time that is stated and not worked out."""

from dataclasses import dataclass
from types import SimpleNamespace

from sordino.metering.bound.gate import Gate
from sordino.metering.bound.levels import FIXED
from sordino.metering.bound.pacing import EarlyLook, Pacing
from sordino.metering.replay import Replay


@dataclass(frozen=True, kw_only=True)
class Stated(Pacing):
    first_due_s: float = 0
    early: EarlyLook | None = None

    def early_look(self):
        return self.early


def gate_at(tariff, first_due_s, max_tokens, levels=FIXED, purse=None, **facts):
    pacing = Stated(schedule=tariff.schedule, first_due_s=first_due_s, **facts)
    return Gate(tariff, pacing, max_tokens, levels, purse)


def replay(gate, ready_s):
    return Replay(gate, ready_s).run_to_last_token()


def look(gate, tokens):
    """Takes the gate's next look, which finds a frame of so many tokens, or none."""
    looks = gate.looks(SimpleNamespace(tokens_here=lambda _: tokens, let_through=lambda _: False))
    next(looks), next(looks, None)
