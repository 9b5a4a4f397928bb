"""Rules for the source, beside those that import-linter holds."""

import ast
import re
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parent.parent
RAY_INTERNALS = ROOT / "app/sordino/app/hosting/ray_internals.py"
PRIVATE = re.compile(r"_[a-z]")
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def private_uses_of_ray(source):
    """List a module's private imports from Ray, and any private name that it uses beside Ray."""
    nodes, imported = list(ast.walk(ast.parse(source))), []
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{each.name}" for each in node.names]
    from_ray = [name for name in imported if name.split(".")[0] == "ray"]
    uses = [name for name in from_ray if re.search(r"\.(_|experimental\b)", name)]
    for node in nodes if from_ray else ():
        if isinstance(node, ast.keyword) and PRIVATE.match(node.arg or ""):
            uses.append(node.arg)
        elif isinstance(node, ast.Attribute) and PRIVATE.match(node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            if not is_own and node.attr not in OF_NAMED_TUPLES:
                uses.append(node.attr)
    return uses


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import node",
        "def late():\n    import ray.experimental.internal_kv",
        "from ray.serve.context import _get_global_client",
        "import ray\nray.init(_temp_dir='x')",
        "from ray import serve\nserve.get_app_handle('x')._init()",
    ],
)
def test_each_kind_of_private_use_is_noticed(source):
    assert len(private_uses_of_ray(source)) == 1


def test_only_one_module_uses_rays_private_parts():
    roots = ("app", "metering", "protos", "replicas")
    sources = {path: path.read_text() for root in roots for path in (ROOT / root).rglob("*.py")}
    users = {path for path, text in sources.items() if "ray" in text and private_uses_of_ray(text)}
    assert users == {RAY_INTERNALS}


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions count, and so do those that only a type checker runs."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    graph = grimp.build_graph(*settings["root_packages"], cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert "sordino.app.cli.service.serve" in imports["sordino.app.cli.commands"]  # in a function
    TopologicalSorter(imports).prepare()  # raises, and names the cycle
