import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from sordino.app.config.loading import load_config
from tests import benchmarks

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def found(pattern):
    matches = [(p, m) for p, text in PAGES.items() for m in re.findall(pattern, text, re.DOTALL)]
    assert matches
    return matches


def test_every_config_in_the_docs_loads(tmp_path):
    assert load_config(ROOT / "cluster" / "sordino.yaml").tenants
    for _, example in found(r"```yaml\n(.*?)```"):
        (path := tmp_path / "example.yaml").write_text(example)
        assert load_config(path).pools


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

    assert [link for page, link in found(r"\]\(([^):]+)\)") if not leads_on(page, link)] == []


@pytest.mark.slow
def test_every_benchmark_that_the_figures_come_from_still_imports():
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    assert [importlib.import_module(f"tests.benchmarks.{name}") for name in names]
