from decimal import Decimal, localcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sordino.metering.gate import (
    MAX_SLOWDOWN,
    PUNCTUAL_TOKENS_TO_SPEED_UP,
    Gate,
    Start,
    Verdict,
    replay,
)
from sordino.metering.levels.history import LevelHistory
from sordino.metering.levels.ladder import LEVELS
from sordino.metering.pace import RUNG_MICROBITS, EarlyLook, Pace, Tariff
from sordino.replicas.scheduler.timetable import _PUNCTUAL_RUN, _WIDEST_GAP

PACE = Pace(first_ms=2000, prompt_token_ms=10, token_ms=250)
TARIFF = Tariff(PACE)


@pytest.mark.parametrize("late_bits", range(1, 65))
def test_the_prices_at_each_look_satisfy_krafts_inequality(late_bits):
    tariff = Tariff(PACE, late_bits)
    with localcontext(prec=60):

        def weight(microbits):
            return Decimal(2) ** (Decimal(-microbits) / 10**6)

        assert weight(tariff.punctual_microbits) + weight(tariff.slip_microbits) <= 1
        assert weight(tariff.punctual_microbits - 1) + weight(tariff.slip_microbits) > 1
        assert 2 * weight(RUNG_MICROBITS) <= 1


def test_the_default_prices():
    assert TARIFF.punctual_microbits == 23
    assert TARIFF.cover_microbits == 26_000_000


def test_punctual_tokens_leave_on_schedule_however_early_they_were_ready():
    gate = Gate(TARIFF, 3, 4)
    assert replay(gate, [0, 0, 3.5, 0.1]) == [3, 3.25, 3.5, 3.75]
    assert (gate.spent_microbits, gate.slips) == (4 * 23, 0)


def test_a_late_token_leaves_on_a_rung_and_pays_for_every_look():
    gate = Gate(TARIFF, 3, 2)
    assert replay(gate, [3.6, 0]) == [4, 4.5]
    assert (gate.spent_microbits, gate.slips) == (19_000_023, 1)


def test_the_gap_doubles_up_to_eight_times_and_halves_after_sixteen_punctual_tokens():
    gate, gaps = Gate(TARIFF, 0, 100), []
    for slips in [True] * 4 + [False] * 64:
        if slips:
            gate.look(False)
        released_at = gate.look_at_s
        gate.look(True)
        gaps.append(gate.look_at_s - released_at)
    assert gaps == [0.5, 1, 2, 2] + [2] * 15 + [1] * 16 + [0.5] * 16 + [0.25] * 17


def test_the_last_rung_is_at_the_give_up_time():
    gate = Gate(TARIFF, 0, 1)
    assert replay(gate, [120.1]) == []
    assert (gate.look_at_s, gate.spent_microbits) == (120, TARIFF.cover_microbits)
    assert replay(Gate(TARIFF, 0, 1), [120]) == [120]


@given(st.floats(1, 5000), st.floats(0.01, 3600), st.integers(0, len(LEVELS) - 1))
def test_a_gate_gives_up_on_time_and_within_its_cover_at_any_pace(token_ms, give_up_s, level):
    tariff = Tariff(Pace(0, 0, token_ms), give_up_s=give_up_s)
    gate, looks_s = Gate(tariff, 0, 1, Start(level=level)), [0]
    while gate.look(0) is not Verdict.GIVE_UP:
        looks_s.append(gate.look_at_s)
    assert looks_s[-1] == give_up_s
    assert looks_s == sorted(set(looks_s))
    assert gate.spent_microbits <= tariff.cover_microbits


@given(
    st.lists(st.booleans()),
    st.integers(1, 20),
    st.integers(0, 10**8),
    st.floats(0.1, 20),
    st.integers(1, 64),
)
def test_a_gate_that_may_look_can_always_pay(outcomes, late_bits, held, give_up_s, size):
    start = Start(awaited=lambda _: size)
    gate = Gate(Tariff(PACE, late_bits, give_up_s), 0, len(outcomes) * size, start)
    for here in outcomes:
        if not gate.may_look(held) or gate.look(here * size) is Verdict.GIVE_UP:
            break
    assert gate.spent_microbits <= held


@pytest.mark.parametrize("size", [1, 4])
def test_the_hold_wanted_at_a_slip_is_enough_for_the_rest_of_the_stream(size):
    gate = Gate(TARIFF, 0, 10, Start(awaited=lambda _: size))
    assert gate.wanted_microbits(10) == TARIFF.hold_microbits(10)
    gate.look(False)
    held = gate.wanted_microbits(10)
    while gate.frame_tokens:
        assert gate.may_look(held)
        gate.look(gate.frame_tokens)
        assert gate.wanted_microbits(10) <= held


def test_the_scheduler_widens_and_narrows_gaps_as_the_gate_does():
    assert (_WIDEST_GAP, _PUNCTUAL_RUN) == (MAX_SLOWDOWN, PUNCTUAL_TOKENS_TO_SPEED_UP)


def with_levels(*changes, known_until=10**6, **start):
    (history := LevelHistory()).learn([(0, 0), *changes], known_until)
    return Gate(TARIFF, 3, 3, Start(**start), history)


def test_a_gap_follows_the_level_at_the_look_before_it_and_the_context():
    assert replay(with_levels((32, 8)), [0] * 3) == [3, 3.25, 3.25 + 0.25 * LEVELS[8].gap]
    curved = Tariff(Pace(0, 0, 250, context_token_us=1000))
    assert replay(Gate(curved, 3, 3, Start(249)), [0] * 3) == pytest.approx([3, 3.5, 4.001])


def test_a_rise_puts_off_a_first_token_for_a_punctual_price_even_after_it_has_passed():
    gate = with_levels((10, 4), (20, 0))
    assert replay(gate, [6]) == [3 + 2 * (LEVELS[4].first - 1)]
    assert (gate.spent_microbits, gate.slips) == (2 * 23, 0)


def test_a_frame_is_due_when_its_last_token_would_be():
    curved = Tariff(Pace(0, 0, 250, context_token_us=1000))
    singly = replay(Gate(curved, 3, 12, Start(249)), [0] * 12)
    framed = replay(Gate(curved, 3, 12, Start(249, awaited=lambda _: 4)), [0] * 12)
    assert framed[3::4] == pytest.approx(singly[3::4])


def test_a_rise_within_a_frame_puts_it_off_for_a_punctual_price():
    (history := LevelHistory()).learn([(0, 0), (40, 8)], 10**6)
    gate = Gate(TARIFF, 3, 8, Start(awaited=lambda _: 4), history)
    assert replay(gate, [0] * 8)[::4] == [3.75, 4 + 3 * 0.25 * LEVELS[8].gap]
    assert (gate.spent_microbits, gate.slips) == (9 * 23, 0)


def test_a_token_is_not_here_until_its_level_is():
    gate = with_levels(known_until=31)
    assert replay(gate, [0, 0]) == [3]
    assert gate.slips == 1


@pytest.mark.parametrize(
    ("ready_s", "times_s", "microbits"),
    [(0.5, [1, 1.25], 415_038 + 23), (2, [3, 3.25], 2_000_000 + 2 * 23)],
)
def test_an_early_look_that_finds_nothing_is_no_slip(ready_s, times_s, microbits):
    gate = with_levels(early=EarlyLook(1, 0.25))
    assert not gate.may_look(TARIFF.cover_microbits + 1_999_999)
    assert gate.may_look(TARIFF.cover_microbits + 2_000_000)
    assert replay(gate, [ready_s] * 2) == times_s
    assert (gate.spent_microbits, gate.slips, gate.was_early) == (microbits, 0, ready_s < 1)
