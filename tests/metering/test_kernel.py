"""The kernel stays small, and its rules are kept in the one place that the proof names.

These checks read the source, so they catch a mistake and not a disguise.
"""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNEL = ROOT / "metering/sordino/metering/bound"


@cache
def sources(suffix):
    packages = ("app", "metering", "replicas")
    paths = (path for each in packages for path in (ROOT / each / "sordino").rglob(f"*{suffix}"))
    return {path: path.read_text() for path in paths}


def users_of(name):
    """Return the dotted names of the functions that call `name`, or assign to such an attribute."""

    def search(node, where):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            where = f"{where}.{node.name}"
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        used = node if is_assigned else getattr(node, "func", None)
        if used and re.search(rf"(^|\.){re.escape(name)}$", ast.unparse(used)):
            yield where
        for child in ast.iter_child_nodes(node):
            yield from search(child, where)

    texts = ((path.stem, text) for path, text in sources(".py").items() if name in text)
    return {where for stem, text in texts for where in search(ast.parse(text), stem)}


def owners(name):
    return {".".join(where.split(".")[:2]) for where in users_of(name)}


def test_the_bound_rests_on_at_most_3100_lines_and_reservations_on_600_more():
    lines = {"bound": 0, "reservations": 0}
    for path, text in (sources(".py") | sources(".lua")).items():
        if KERNEL in path.parents:
            is_for_reservations = path.parent.name == "reserved" or path.name == "stalls.lua"
            lines["reservations" if is_for_reservations else "bound"] += len(text.splitlines())
    assert 2000 < lines["bound"] <= 3100
    assert 200 < lines["reservations"] <= 600


def test_only_a_purse_charges_for_a_look_and_only_a_hold_fills_one():
    assert owners("_spent_microbits") == {"look.Purse"}
    assert owners("held_microbits") == {"look.Purse", "hold.Hold", "allowances.Allowance"}
    # `sordino plan` pays for its simulated levels from a purse too.
    takers = {"gate.Gate", "levels.LevelHistory", "stalls.Series", "stalls.Jobs"}
    assert owners("purse.take") == takers | {"levels.SimulatedLevels"}
    assert owners("pay_extra") == {"gate.Gate", "levels.SimulatedLevels"}


def test_a_gate_reads_the_secret_in_one_place():
    assert {each for each in users_of("tokens_here") if not each.startswith("ungated.")} == {
        "gate.Gate._is_here",
        "stream.GatedStream.__init__",  # which hands the gate its inbox's
    }


def test_only_the_purses_twin_charges_for_a_look_in_lua():
    def files_with(pattern):
        return {path.name for path, text in sources(".lua").items() if re.search(pattern, text)}

    assert files_with(r"look\.prices\[outcome\]") == {"looks.lua"}
    assert files_with(r"\btake\(") == {"looks.lua", "levels.lua"}
    # The others drain a bucket, close a hold, fill a purse, and give the operator's grants.
    spenders = {"looks.lua", "buckets.lua", "holds.lua", "stalls.lua", "change.lua"}
    assert files_with(r"spent'\] =|'HSET'.*:spent") == spenders


def test_nothing_outside_call_waits_on_the_fronts_clock():
    """A model clock's reports belong to no call, and the kernel holds those too."""
    waiters = {"call.Call", "reports.HeldReports"}
    assert owners("sleep_until") == waiters
    assert owners("dither") | owners("answer_dither") == waiters | {"clock.FrontClock"}
    assert not users_of("call._wait")
