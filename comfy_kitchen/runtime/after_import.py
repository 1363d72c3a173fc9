"""Runs a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from comfy_kitchen.runtime.notice import warn

Hook = Callable[[Any], None]


def _run(hook: Hook, module: ModuleType) -> None:
    try:
        hook(module)
    except Exception as error:  # another version of the module, whose import must still succeed
        warn(f"this version of {module.__name__} will refuse or misjudge quantized weights: {error!r}")


class _Loader:
    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _run(self._hook, module)


class _Finder:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._hooks[name])
        return spec  # type: ignore[no-any-return]


def after_import(hooks: Mapping[str, Hook]) -> None:
    """Calls each hook with the module of that name: now if it is imported, or else when it is."""
    sys.meta_path.insert(0, _Finder(hooks))
    for name, hook in hooks.items():
        if module := sys.modules.get(name):
            _run(hook, module)
