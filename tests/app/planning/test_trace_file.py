import pytest

from sordino.app.planning.trace_file import read_trace
from sordino.app.protocol.errors import SetupError

HEADER = "arrival_s,prompt_tokens,output_tokens"


@pytest.fixture
def read(tmp_path):
    """Returns the trace and its warnings."""

    def read(header, rows, **options):
        (path := tmp_path / "trace.csv").write_text("\n".join([header, *rows]))
        warnings = []
        return read_trace(path, 8, warn=warnings.append, **options), warnings

    return read


@pytest.mark.parametrize("column", ["cached_tokens", "Reused_Tokens"])
def test_cached_tokens_go_by_either_name_and_leave_a_token_to_compute(read, column):
    trace, warnings = read(f"{HEADER},{column}", ["0,90,5,32", "1,90,5,", "2,90,5,90"])
    assert ([each.cached_tokens for each in trace], warnings) == ([32, 0, 89], [])


@pytest.mark.parametrize(
    ("columns", "cells", "said"),
    [
        ("cached_tokens", "91", "line 2: cached_tokens is above prompt_tokens"),
        ("reused_tokens", "half", "line 2: reused_tokens must be a whole number"),
        ("cached_tokens,reused_tokens", "1,1", "keep only one"),
    ],
)
def test_bad_cached_tokens_are_refused(read, columns, cells, said):
    with pytest.raises(SetupError, match=said):
        read(f"{HEADER},{columns}", [f"0,90,5,{cells}", f"1,90,5,{cells}"])


def test_a_session_stays_with_one_tenant_and_counts_its_turns_in_order_of_time(read):
    trace, _ = read(f"{HEADER},session", [f"{30 - n},9,9,{n % 6 or ''}" for n in range(30)])
    assert len({(each.session, each.tenant) for each in trace if each.session}) == 5
    assert len({each.tenant for each in trace if each.session}) > 1
    assert [each.turn for each in trace if each.session == "1"] == [0, 1, 2, 3, 4]
    assert not any(each.turn for each in trace if not each.session)


def test_unknown_columns_are_named(read):
    _, (warning,) = read(f"{HEADER},cache_hits,model,", ["0,9,9,1,m,", "1,9,9,1,m,"])
    assert "ignored: 'cache_hits', 'model'." in warning and "cached_tokens" in warning


def test_times_on_coarse_ticks_are_spread_over_them_in_order_unless_they_are_to_be_kept(read):
    ticks_s = [3 * n - 0.001 * (n % 3) for n in range(15) if n != 7 for _ in range(4)]
    rows = [f"{at_s},{n + 1},9" for n, at_s in enumerate(ticks_s)]
    trace, (warning,) = read(HEADER, rows)
    assert "ticks 3 s apart" in warning
    assert [each.prompt_tokens for each in trace] == list(range(1, len(rows) + 1))
    moved_s = [each.at_s - at_s for each, at_s in zip(trace, ticks_s, strict=True)]
    assert 0 < min(moved_s) < 0.5 and 2.5 < max(moved_s) < 3
    trace, warnings = read(HEADER, rows, keep_times=True)
    assert ([each.at_s for each in trace], warnings) == (ticks_s, [])


@pytest.mark.parametrize(
    "times_s",
    [
        [*range(30), *[5] * 100],  # one real burst
        [n**1.5 for n in range(30)] * 2,  # pairs, on no ticks
        [n / 100 for n in range(30)] * 2,  # ticks too fine to matter
    ],
)
def test_other_times_are_left_alone(read, times_s):
    trace, warnings = read(HEADER, [f"{at_s},9,9" for at_s in times_s])
    assert ([each.at_s for each in trace], warnings) == (sorted(times_s), [])
