import json
import random
from pathlib import Path

import pytest
import yaml

from sordino.app.config.schema import Config
from sordino.app.planning.runs import Arrival
from sordino.app.planning.trace import read_trace
from sordino.app.probe.timings import read_timings
from sordino.app.protocol.errors import SetupError
from tests.app.front import make_config

COSTS = Path(__file__).parents[3] / "cluster/h100-8b-estimate.json"
HEADER = "arrival_s,prompt_tokens,output_tokens"
RICH = 10**6  # adapt_bits that no short trace overspends, so that it is played only once
CLEAN = f"{HEADER},tenant\n0.5,1200,30,é\n2,40,7,b\n"


@pytest.fixture
def trace(tmp_path):
    def write(text):
        (path := tmp_path / "trace.csv").write_bytes(text.encode())
        return path

    return write


@pytest.fixture
def plan(sordino, trace, tmp_path):
    """A quiet spell, and then a burst."""
    rng = random.Random(0)
    times_s = [n / 2 for n in range(30)] + [15 + n / 50 for n in range(50)]
    rows = (f"{s},{rng.randrange(100, 4000)},40,[b]{rng.randrange(4)}" for s in times_s)
    path = trace("\n".join([f"{HEADER},tenant", *rows]))
    usual = "plan", path, "--costs", COSTS, "--plot", tmp_path / "plan.png"
    return lambda *args: sordino(*usual, *args, config=False)


@pytest.mark.slow
def test_levels_spare_the_bits_that_a_fixed_pace_pays_in_a_burst(plan):
    fixed, adaptive = (
        json.loads(plan("--replicas", 1, "--adapt-bits", bits, "--json"))["options"][0]
        for bits in (0, RICH)
    )
    assert fixed["unpaced"] == adaptive["unpaced"]
    assert fixed["paced"]["bits_per_million_tokens"] > 1000
    assert adaptive["paced"]["bits_per_million_tokens"] < 25
    assert fixed["paced"]["pool_bits_an_hour"] == 0 < adaptive["paced"]["pool_bits_an_hour"]


@pytest.mark.slow
def test_it_prints_a_table_and_settings_that_load_and_draws_a_plot(plan, tmp_path):
    printed = plan("--replicas", 1, "--adapt-bits", RICH)
    assert "unpaced " in printed and "were not measured" in printed
    settings = yaml.safe_load(printed[printed.index("pools:") : printed.index(str(tmp_path))])
    config = Config.model_validate(make_config(settings["pools"]["shared"], settings["tenants"]))
    assert config.pools["shared"].adapts and "[b]0" in config.tenants
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_costs_that_were_measured_on_vllm_are_played_with_its_queue(plan, tmp_path):
    sheet = json.loads(COSTS.read_text())
    sheet["engine"]["backend"] = "vllm"
    (path := tmp_path / "vllm.json").write_text(json.dumps(sheet))
    printed = plan("--replicas", 1, "--costs", path, "--adapt-bits", RICH)
    assert "Simulated for vLLM and its queue" in printed


@pytest.mark.slow
def test_each_tier_gets_its_figures_and_a_batch_gets_the_slots_that_it_needs(plan, trace, tmp_path):
    chats = (f"{n},500,20,chat,{['', 'Priority', 'auto'][n % 3]}" for n in range(30))
    trace("\n".join([f"{HEADER},tenant,service_tier", *chats, *["1,200,10,nightly,flex"] * 400]))
    found = json.loads(plan("--replicas", 1, "--adapt-bits", RICH, "--json"))
    option, tenants = found["options"][0], found["settings"]["tenants"]
    requests = {tier: each["requests"] - each["refused"] for tier, each in option["tiers"].items()}
    assert requests == {"priority": 10, "default": 20, "flex": 400}
    assert option["paced"]["p99_request_s"] < 2 < option["tiers"]["flex"]["median_request_s"]
    assert "priority" in tenants["chat"]["tiers"]
    assert tenants["nightly"]["budget"]["concurrent"] >= 400 / 16
    assert " flex " in plan("--replicas", 1, "--adapt-bits", RICH)
    trace(f"{HEADER},service_tier\n1,2,3,batch")
    assert "line 2: service_tier must be one of auto, priority" in plan()


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--adapt-bits", 5], "at least 64"),
        (["--max-token-ms", "inf"], "--max-token-ms: must be a finite number"),
        (["--plot", "plan.txt"], "--plot: must name"),
        (["--costs", "none.json"], "Cannot read none.json"),
        (["--costs", __file__], "Invalid JSON"),
        (["--load", 0.5, "--replicas", 1, "--replicas", 2], "one number of --replicas"),
    ],
)
def test_bad_options_are_refused(plan, args, said):
    assert said in plan(*args)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Requests\n\n" + CLEAN.replace(",", ";").replace(".", ",") + ";;;\n",
        "Tenant\tOutput_Tokens\tnote\tprompt_tokens\tarrival_s\nb\t7\t\t40\t2\ne\u0301\t30\tx\t1200.0\t0.5",
    ],
)
def test_traces_as_people_save_them_read_alike(trace, saved):
    assert read_trace(trace(saved), 8) == [Arrival(0.5, 1200, 30, "é"), Arrival(2, 40, 7, "b")]


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ("", "no header row"),
        (HEADER, "two different times"),
        (CLEAN.replace("1200", "1.200"), "line 2: prompt_tokens must be a whole number"),
        (CLEAN.replace("0.5", "0,5"), "line 2 has more cells"),
        (CLEAN.replace("0.5", "2024-01-02"), "line 2: arrival_s must be a number"),
        (CLEAN.replace(",7,", ",,"), "line 3: output_tokens"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(trace, saved, said):
    with pytest.raises(SetupError, match=said):
        read_trace(trace(saved), 8)


def test_unix_times_will_do_for_arrivals_but_not_for_the_probes_durations(trace):
    rows = "a,1790000000,5,5,1790000000\nb,1790000002,5,5,1790000002\n"
    path = trace(f"arm,arrival_s,prompt_tokens,output_tokens,seconds\n{rows}")
    assert [each.at_s for each in read_trace(path, 1)] == [1790000000, 1790000002]
    with pytest.raises(SetupError, match="line 2: seconds must be a number"):
        read_timings(path)
