import ast
from pathlib import Path

import pytest

import comfy_kitchen as ck

RANKS = {"runtime": 0, "ops": 1, "tensor": 2, "checks": 2, "adapters": 2, "audit": 2, "models": 3, "cli": 4}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", list(RANKS)[:-1])
def test_imports_point_one_way(layer):
    above = tuple(f"comfy_kitchen.{name}" for name, rank in RANKS.items() if rank > RANKS[layer])
    imports = [
        (path.name, name)
        for path in (Path(ck.__file__).parent / layer).rglob("*.py")
        for name in imported_modules(path)
    ]
    assert imports
    assert [(file, name) for file, name in imports if name.startswith(above)] == []
