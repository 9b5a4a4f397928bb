import importlib
import json
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from sordino.app.cli.commands import cli
from sordino.app.config.loading import load_config
from sordino.app.config.schema import seconds
from sordino.app.config.section import Section
from sordino.app.telemetry.metrics import Metrics
from tests import benchmarks
from tests.app.front import Front, ScriptedEngine, make_plan
from tests.virtual_clock import run

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
PAGES = {
    path: path.read_text()
    for path in [
        *MANUAL,
        ROOT / "CHANGELOG.md",
        ROOT / "CONTRIBUTING.md",
        *(ROOT / "replicas").glob("*.md"),
    ]
}
SOURCES = [p for top in ("app", "metering", "protos", "replicas") for p in (ROOT / top).rglob("*")]
CODE = "".join(path.read_text() for path in SOURCES if path.suffix in (".py", ".lua", ".proto"))
# Of other programs.
THEIR_FLAGS = {
    *(
        "--enable-prompt-tokens-details",
        "--structured-outputs-config",
        "--no-enable-chunked-prefill",
    ),
    *("--served-model-name", "--api-key", "--max-num-seqs", "--max-num-batched-tokens"),
    *("--max-model-len", "--enable-cache-report", "--special", "--quick", "--help"),
    *("--attention-backend", "--trust-remote-code", "--pipeline-parallel-size", "--scheduler-cls"),
    *("--async-scheduling", "--speculative-config"),
}
THEIR_NAMES = {
    *("extra_headers", "extra_body", "structural_tag", "allowed_token_ids", "file_search"),
    "check_embedding_ctx_length",
    *("model_list", "rpm_limit", "tpm_limit", "max_parallel_requests", "batch_size"),
    *("import_path", "proxy_location", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
}
# The benchmarks' page names their own options and files.
OPERATORS = "".join(PAGES[path] for path in MANUAL if path.name != "benchmarks.md")


def found(pattern):
    matches = [(p, m) for p, text in PAGES.items() for m in re.findall(pattern, text, re.DOTALL)]
    assert matches
    return matches


def test_every_config_in_the_docs_loads(tmp_path):
    assert load_config(ROOT / "cluster" / "sordino.yaml").tenants
    for _, example in found(r"```yaml\n(.*?)```"):
        (path := tmp_path / "example.yaml").write_text(example)
        assert load_config(path).pools


def commands(command=None, name="sordino"):
    """Each one's flags, by its whole name."""
    command = command or typer.main.get_command(cli)
    if not hasattr(command, "commands"):
        return {name: {flag for param in command.params for flag in param.opts}}
    below = (commands(each, f"{name} {word}") for word, each in command.commands.items())
    return {whole: flags for each in below for whole, flags in each.items()}


def test_every_command_is_in_the_manual_and_every_flag_there_is_its_commands():
    known = commands()
    assert [name for name in known if name.removeprefix("sordino ") not in OPERATORS] == []
    for line in re.findall(r"(?:^|[`(\"])(sordino [a-z][^`|#\"\n]*)", OPERATORS, re.MULTILINE):
        (flags,) = (known[name] for name in known if f"{line} ".startswith(f"{name} "))
        assert set(re.findall(r"--[\w-]+", line)) <= flags, line
    alone = set(re.findall(r"`(--[\w-]+)", OPERATORS)) - THEIR_FLAGS
    assert alone <= set().union(*known.values())


def test_every_setting_is_described_with_its_default():
    def sections(parent):
        return {each for child in parent.__subclasses__() for each in (child, *sections(child))}

    page, defaults = PAGES[ROOT / "docs/configuration.md"], {}
    for section in (each for each in sections(Section) if ".config." in each.__module__):
        for name, field in section.model_fields.items():
            defaults.setdefault(name, []).append(field.default)
    assert [name for name in defaults if not re.search(rf"[`{{ ]{name}[`,}}]", page)] == []
    stated = re.findall(r"`(\w+)`(?: [a-z ]+)? \((\d+[smhd]?|true|false)[,) ]", page)
    assert len(stated) > 35
    for name, text in stated:
        value = seconds(text) if re.fullmatch(r"\d+[smhd]", text) else json.loads(text)
        assert value in defaults[name] or name == "front_ms", name  # which follows the pace


def test_every_name_in_the_manual_is_in_the_code():
    names = {
        word
        for span in re.findall(r"`([^`\n]+)`", OPERATORS)
        for word in re.findall(r"\b[a-z]+(?:_[a-z0-9]+)+\b", span)
    }
    known = " ".join([CODE, *metrics(), "sentinel_password_env"])  # which the code puts together
    assert len(names) > 100
    assert {name for name in names - THEIR_NAMES if name not in known} == set()


def metrics():
    families = re.findall(r"# TYPE (\w+)", Metrics().scrape().decode())
    return set(families)


def test_the_metrics_in_the_manual_and_the_alerts_are_those_that_are_served():
    table = PAGES[ROOT / "docs/telemetry.md"].split("## Traces")[0]
    cells = " ".join(re.findall(r"^\| (`[^|]*)", table, re.MULTILINE))
    assert {f"sordino_{name}" for name in re.findall(r"`(\w+)`", cells)} == metrics()
    assert set(re.findall(r"sordino_\w+", (ROOT / "cluster/alerts.yaml").read_text())) <= metrics()


def test_the_spans_attributes_in_the_manual_are_set():
    table = PAGES[ROOT / "docs/telemetry.md"].split("## Traces")[1]
    names = re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\| (`[^|]*)", table, re.MULTILINE)))
    assert [name for name in names if f'"sordino.{name}"' not in CODE] == []
    assert names


def test_the_timeline_of_a_request_is_what_the_gate_does():
    pool = {"pace": {"first_ms": 400, "prompt_token_ms": 2, "token_ms": 50}, "front_ms": 30}
    rows = re.findall(r"^ +(\d+)  (.*)", PAGES[ROOT / "docs/how-it-works.md"], re.MULTILINE)

    def times(words):
        return [int(ms) / 1000 for ms, row in rows if words in row]

    engine = ScriptedEngine(times("makes token").__getitem__)
    seen = run(Front(make_plan(pool), engine).call(3, prompt="x" * 100))
    assert [seen.began_at, *seen.times, seen.ended_at] == pytest.approx(
        times("headers") + times(": sent") + times(" ends;")
    )
    prices = [float(price) for _, row in rows for price in re.findall(r"  ([\d.]+)$", row)]
    assert seen.usage.bits_charged == pytest.approx(sum(prices), abs=1e-7)


def test_the_page_on_the_ceiling_names_each_charge_that_it_does_not_cap():
    section = PAGES[ROOT / "docs/tenants.md"].split("## Capping the observers")[1].split("\n## ")[0]
    assert "grants" in section
    assert "leakage.md#budget-groups" in section  # a group's answers, which its members pay for


def test_every_test_that_the_docs_cite_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for _, name in found(r"`(test_\w+)`") if f"def {name}(" not in source] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def leads_on(page, link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]

    cited = re.findall(
        r"docs/[\w-]+\.md(?:#[\w-]+)?", CODE + (ROOT / "cluster/alerts.yaml").read_text()
    )
    assert [link for link in cited if not leads_on(ROOT / "README.md", link)] == []
    assert [link for page, link in found(r"\]\(([^):]+)\)") if not leads_on(page, link)] == []


@pytest.mark.slow
def test_every_benchmark_that_the_figures_come_from_still_imports():
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    assert [importlib.import_module(f"tests.benchmarks.{name}") for name in names]
