"""A replica's idea of the due times, against the gate's, and the level that it asks for."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sordino.app.admission.engine_requests import deadlines_of
from sordino.metering.bound.budget import Admission
from sordino.metering.bound.descent import TICK_S
from sordino.metering.bound.gate import Gate, Tariff
from sordino.metering.bound.levels import FIXED, LevelHistory
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import LEVELS, Framing, Pace, Schedule
from sordino.replicas.protocol.deadlines import LevelChange
from sordino.replicas.scheduler.timetable import Timetable
from tests.metering.gates import replay
from tests.metering.levels import held

PACE = Pace(500, 1, 40, context_token_us=10)
TARIFF = Tariff(PACE, adapts=True)
TOKENS = 60
levels = st.integers(0, len(LEVELS) - 1)


@example(1, 5, 7, 0)
@given(levels, levels, st.integers(3, 40), st.integers(0, TOKENS - 1))
def test_a_token_is_never_due_later_for_the_replica_than_for_the_gate(old, new, tick, made):
    """The replica has run ahead by `made` tokens when it hears of the change."""
    pacing, history = Pacing(schedule=TARIFF.schedule, prompt_tokens=100, level=old), LevelHistory()
    history.learn(held((0, old), (tick * TICK_S, new)), 10**9)
    looks_s = replay(Gate(TARIFF, pacing, TOKENS, history), [0] * TOKENS)
    timetable = Timetable(deadlines_of(pacing, 0, 1), 0)
    for n in range(made):
        timetable.advance(101 + n, 0)
    timetable.follow(LevelChange(new, tick * TICK_S))
    # It cannot tell whether the gate saw a change this near its first look, so it errs far early.
    least = 0 if abs(pacing.first_due_s - tick * TICK_S) < 0.03 else 0.4
    for n in range(made, TOKENS):
        assert least * looks_s[n] < timetable.due_s <= looks_s[n] + 0.001
        timetable.advance(101 + n, 0)


@given(
    levels, levels, st.integers(3, 40), st.integers(0, TOKENS - 1), st.integers(2, 9), st.booleans()
)
def test_nor_is_a_frames_last_token(old, new, tick, made, size, is_unary):
    pacing = Pacing(
        schedule=TARIFF.schedule, prompt_tokens=100, level=old, framing=Framing(size, is_unary)
    )
    (history := LevelHistory()).learn(held((0, old), (tick * TICK_S, new)), 10**9)
    looks_s = replay(Gate(TARIFF, pacing, TOKENS, history), [0] * TOKENS)
    timetable = Timetable(deadlines_of(pacing, 0, 1), 0)
    for n in range(TOKENS):
        if n == made:
            timetable.follow(LevelChange(new, tick * TICK_S))
        assert n < made or timetable.due_s <= looks_s[n] + 0.001
        timetable.advance(101 + n, 0, pacing.framing.ends_after(n + 1))


@pytest.mark.parametrize("hoped_tokens", [0, 96])
def test_a_token_that_is_late_within_a_punctual_frame_moves_no_due_time(hoped_tokens):
    admission = Admission(unguaranteed_cached_tokens=hoped_tokens, miss_chance=0.25)
    pacing = Pacing(
        schedule=Schedule(PACE), prompt_tokens=100, admission=admission, framing=Framing(4)
    )
    looks_s = replay(Gate(TARIFF, pacing, 8, FIXED), [0] * 8)
    (timetable := Timetable(deadlines_of(pacing, 0, 1), 0)).aim_early(hoped_tokens)
    for n in range(7):
        timetable.advance(101 + n, looks_s[0] - 0.01, n == 3)
    assert (timetable.due_s, timetable.slipped) == (pytest.approx(looks_s[7]), False)


def test_gaps_widen_after_slips_and_narrow_again_as_the_gates_do():
    """The first five tokens each come just too late, and the rest are all ready by then."""
    pacing = Pacing(schedule=Schedule(PACE), prompt_tokens=100)
    ready_s = []
    for n in range(5):
        looks_s = replay(Gate(Tariff(PACE), pacing, n + 1), [*ready_s, 0])
        ready_s.append(looks_s[-1] + 0.001)
    looks_s = replay(Gate(Tariff(PACE), pacing, TOKENS), ready_s + [0] * (TOKENS - 5))
    timetable, dues_s = Timetable(deadlines_of(pacing, 0, 1), 0), []
    for n in range(TOKENS - 1):
        timetable.advance(101 + n, looks_s[n] if n < 5 else 0)
        dues_s.append(timetable.due_s)
    assert dues_s[4:] == pytest.approx(looks_s[5:])
    assert (looks_s[5] - looks_s[4]) > 7 * (looks_s[-1] - looks_s[-2])
