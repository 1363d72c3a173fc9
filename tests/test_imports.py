"""Imports point one way, among the package's folders and among those of ops/."""

import ast
import graphlib
from pathlib import Path

import pytest

import comfy_kitchen as ck

PACKAGE = Path(ck.__file__).parent
# A folder may import from those of a lower rank only.
RANKS = {
    "runtime": 0,
    "audit": 1,
    "ops": 1,
    "backends": 2,
    "checks": 2,
    "tensor": 2,
    "adapters": 3,
    "fusion": 4,
    "models": 4,
    "integrations": 5,
    "cli": 6,
}


def folders_of(parent):
    return sorted(path.parent.name for path in parent.glob("*/__init__.py"))


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            base = path.relative_to(PACKAGE.parent).parts[:-level]
            yield from (".".join(filter(None, (*base, module, alias.name))) for alias in node.names)


def imports_from_siblings(folder):
    """For each module or folder beside `folder` that it imports from, one file that does so."""
    prefix = ".".join(folder.parent.relative_to(PACKAGE.parent).parts) + "."
    found = {
        name.removeprefix(prefix).partition(".")[0]: path.relative_to(PACKAGE).as_posix()
        for path in folder.rglob("*.py")
        for name in imported_modules(path)
        if name.startswith(prefix)
    }
    return {sibling: file for sibling, file in found.items() if sibling != folder.name}


@pytest.mark.parametrize("folder", folders_of(PACKAGE))
def test_imports_point_one_way(folder):
    imports = imports_from_siblings(PACKAGE / folder)
    assert "runtime" in imports or folder in ("runtime", "audit")
    assert {name: file for name, file in imports.items() if RANKS.get(name, -1) >= RANKS[folder]} == {}


def test_the_folders_of_ops_have_no_cycle():
    graph = {name: imports_from_siblings(PACKAGE / "ops" / name) for name in folders_of(PACKAGE / "ops")}
    assert graph["common"] == {}
    assert "common" in graph["gemm"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the cycle


def test_the_self_checks_cases_are_filed_as_the_ops_are():
    subjects = {path.stem for path in (PACKAGE / "checks").iterdir() if not path.name.startswith("_")}
    assert subjects - {"case", "cases", "compare"} == set(folders_of(PACKAGE / "ops")) - {"common"}
