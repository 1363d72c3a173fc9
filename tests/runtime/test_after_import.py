"""A hook runs on a module whichever is imported first, and cannot break the import."""

import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from comfy_kitchen.runtime.after_import import after_import

NAME = "a_watched_module"


@pytest.fixture(autouse=True)
def _watched_module(tmp_path, monkeypatch):
    (tmp_path / f"{NAME}.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    sys.modules.pop(NAME, None)


@pytest.mark.parametrize("is_imported", [False, True])
def test_each_hook_runs_once(is_imported):
    seen = []
    if is_imported:
        importlib.import_module(NAME)
    for _ in range(2):  # as with two copies of this package
        after_import({NAME: lambda module: seen.append(module.value), "an_absent_module": seen.append})
    assert importlib.util.find_spec(NAME).loader.get_source(NAME) == "value = 3"
    assert importlib.util.find_spec("an_absent_module") is None
    assert seen == [3, 3] * is_imported
    assert type(importlib.import_module(NAME).__loader__) is SourceFileLoader
    assert seen == [3, 3]


def test_a_hook_that_fails_only_warns():
    after_import({NAME: lambda module: module.renamed})
    with pytest.warns(RuntimeWarning, match=f"{NAME}.*renamed"):
        assert importlib.import_module(NAME).value == 3
