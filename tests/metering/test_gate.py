from decimal import Decimal, localcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sordino.metering.bound.gate import Ending, Tariff
from sordino.metering.bound.levels import LevelHistory
from sordino.metering.bound.look import RUNG_LOOK, Purse, early_look
from sordino.metering.bound.pacing import EarlyLook
from sordino.metering.bound.schedule import (
    LEVELS,
    Framing,
    Pace,
)
from tests.metering.gates import gate_at, look, replay
from tests.metering.levels import held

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
        assert sum(map(weight, RUNG_LOOK.prices.values())) <= 1


def test_the_default_prices():
    assert TARIFF.punctual_microbits == 23
    assert TARIFF.cover_microbits == 26_000_000


def test_punctual_tokens_leave_on_schedule_however_early_they_were_ready():
    gate = gate_at(TARIFF, 3, 4)
    assert replay(gate, [0, 0, 3.5, 0.1]) == [3, 3.25, 3.5, 3.75]
    assert (gate.purse.spent_microbits, gate.slips) == (4 * 23, 0)


def test_a_late_token_leaves_on_a_rung_and_pays_for_every_look():
    gate = gate_at(TARIFF, 3, 2)
    assert replay(gate, [3.6, 0]) == [4, 4.5]
    assert (gate.purse.spent_microbits, gate.slips) == (19_000_023, 1)


def test_the_gap_doubles_up_to_eight_times_and_halves_after_sixteen_punctual_tokens():
    gate, gaps = gate_at(TARIFF, 0, 100), []
    for slips in [True] * 4 + [False] * 64:
        if slips:
            look(gate, 0)
        released_at = gate.look_at_s
        look(gate, 1)
        gaps.append(gate.look_at_s - released_at)
    assert gaps == [0.5, 1, 2, 2] + [2] * 15 + [1] * 16 + [0.5] * 16 + [0.25] * 17


def test_the_last_rung_is_at_the_give_up_time():
    gate = gate_at(TARIFF, 0, 1)
    assert replay(gate, [120.1]) == []
    assert (gate.look_at_s, gate.purse.spent_microbits) == (120, TARIFF.cover_microbits)
    assert replay(gate_at(TARIFF, 0, 1), [120]) == [120]


@given(st.floats(1, 5000), st.floats(0.01, 3600), st.integers(0, len(LEVELS) - 1))
def test_a_gate_gives_up_on_time_and_within_its_cover_at_any_pace(token_ms, give_up_s, level):
    tariff = Tariff(Pace(0, 0, token_ms), give_up_s=give_up_s)
    gate, looks_s = gate_at(tariff, 0, 1, level=level), []
    while gate.ending is not Ending.GAVE_UP:
        looks_s.append(gate.look_at_s)
        look(gate, 0)
    assert looks_s[-1] == give_up_s
    assert looks_s == sorted(set(looks_s))
    assert gate.purse.spent_microbits <= tariff.cover_microbits


@given(
    st.lists(st.booleans()),
    st.integers(1, 20),
    st.integers(0, 10**8),
    st.floats(0.1, 20),
    st.integers(1, 64),
)
def test_a_gate_that_may_look_can_always_pay(outcomes, late_bits, held, give_up_s, size):
    tariff = Tariff(PACE, late_bits, give_up_s)
    gate = gate_at(tariff, 0, len(outcomes) * size, purse=Purse(held), framing=Framing(size))
    for here in outcomes:
        if gate.ending is None:
            look(gate, here * size)  # a purse raises rather than overdraw
    assert gate.purse.spent_microbits <= held


@pytest.mark.parametrize("size", [1, 4])
def test_the_hold_wanted_at_a_slip_is_enough_for_the_rest_of_the_stream(size):
    gate = gate_at(TARIFF, 0, 10, framing=Framing(size))
    assert gate.wanted_microbits(10) == TARIFF.hold_microbits(10)
    look(gate, 0)
    held = gate.purse.held_microbits = gate.wanted_microbits(10)
    while gate.frame_tokens:
        assert gate.is_covered
        look(gate, gate.frame_tokens)
        assert gate.wanted_microbits(10) <= held


def with_levels(*changes, known_until=10**6, **start):
    (history := LevelHistory()).learn(held((0, 0), *changes), known_until)
    return gate_at(TARIFF, 3, 3, history, **start)


def test_a_gap_follows_the_level_at_the_look_before_it_and_the_context():
    assert replay(with_levels((3.2, 8)), [0] * 3) == [3, 3.25, 3.25 + 0.25 * LEVELS[8].gap]
    curved = Tariff(Pace(0, 0, 250, context_token_us=1000))
    assert replay(gate_at(curved, 3, 3, prompt_tokens=249), [0] * 3) == pytest.approx(
        [3, 3.5, 4.001]
    )


def test_a_rise_puts_off_a_first_token_for_a_punctual_price_even_after_it_has_passed():
    gate = with_levels((1, 8), (2, 0))
    assert replay(gate, [6]) == [3 + 2 * (LEVELS[8].first - 1)]
    assert (gate.purse.spent_microbits, gate.slips) == (2 * 23, 0)


def test_a_frame_is_due_when_its_last_token_would_be():
    curved = Tariff(Pace(0, 0, 250, context_token_us=1000))
    singly = replay(gate_at(curved, 3, 12, prompt_tokens=249), [0] * 12)
    framed = replay(gate_at(curved, 3, 12, prompt_tokens=249, framing=Framing(4)), [0] * 12)
    assert framed[3::4] == pytest.approx(singly[3::4])


def test_a_rise_within_a_frame_puts_it_off_for_a_punctual_price():
    (history := LevelHistory()).learn(held((0, 0), (4, 8)), 10**6)
    gate = gate_at(TARIFF, 3, 8, history, framing=Framing(4))
    assert replay(gate, [0] * 8)[::4] == [3.75, 4 + 3 * 0.25 * LEVELS[8].gap]
    assert (gate.purse.spent_microbits, gate.slips) == (9 * 23, 0)


def test_a_token_is_not_here_until_its_level_is():
    gate = with_levels(known_until=78)
    assert replay(gate, [0, 0]) == [3]
    assert gate.slips == 1


@pytest.mark.parametrize(
    ("ready_s", "times_s", "microbits"),
    [(0.5, [1, 1.25], 415_038 + 23), (2, [3, 3.25], 2_000_000 + 2 * 23)],
)
def test_an_early_look_that_finds_nothing_is_no_slip(ready_s, times_s, microbits):
    gate = with_levels(early=EarlyLook(1, early_look(0.25), releases=True))
    for more_microbits, is_covered in ((1_999_999, False), (2_000_000, True), (10**7, True)):
        gate.purse.held_microbits = TARIFF.cover_microbits + more_microbits
        assert gate.is_covered == is_covered
    assert replay(gate, [ready_s] * 2) == times_s
    assert (gate.purse.spent_microbits, gate.slips, gate.was_early) == (microbits, 0, ready_s < 1)
