"""docs/architecture.md against the real imports, those inside functions too."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT / "fracbp").with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def imports():
    """For each module, named like `jobs.job`, the modules of fracbp that it imports."""
    paths = {get_module_name(path): path for path in (ROOT / "fracbp").rglob("*.py")}
    del paths["__init__"], paths["__main__"]  # they only pass on to `api` and `cli`
    found = {}
    for module, path in paths.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    names.append(inner if inner.removeprefix("fracbp.") in paths else node.module)
        found[module] = {name.removeprefix("fracbp.") for name in names if name.startswith("fracbp.")}
    return found


def test_each_package_imports_only_from_those_above_it_in_the_table(imports):
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    table = page.partition("## The packages")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"`([\w.]+)`", cell)}
    entries = {module: module if module in rows else module.partition(".")[0] for module in imports}
    assert set(rows) == set(entries.values())
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if entries[other] != entries[module] and rows[entries[other]] >= rows[entries[module]]
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_cycle(imports):
    assert set(TopologicalSorter(imports).static_order()) == set(imports)
