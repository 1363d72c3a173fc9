"""Makes `import comfy_kitchen` give the copy in this folder, or else, wholly, the installed package.

ComfyUI runs this file before it imports torch, which must stay so. The choice therefore waits for the first import.
"""

from __future__ import annotations

import importlib
import logging
import re
import runpy
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = "comfy_kitchen"
PACK = Path(__file__).resolve().parent
LIBRARY = PACK / "library"
_AGAIN = "Install the node pack again"


def _is_of_package(name: str) -> bool:
    return name.partition(".")[0] == PACKAGE


def _decline(reason: str) -> None:
    logging.warning("comfy-kitchen: the installed package stays in use, not %s: %s", PACK, " ".join(reason.split()))


def _has_installed_package() -> bool:
    # A folder without __init__.py is what an uninstall leaves behind.
    spec = PathFinder.find_spec(PACKAGE)
    return bool(spec and spec.origin)


def _unload(earlier_modules: set[str]) -> None:
    """Takes back all that importing the copy did. Upstream registers torch ops under the same names."""
    plugins = [name for name in set(sys.modules) - earlier_modules if name.startswith(f"{PACKAGE}_")]
    names = [*plugins, *filter(_is_of_package, list(sys.modules))]
    modules = [sys.modules.pop(name) for name in names]
    sys.meta_path[:] = [finder for finder in sys.meta_path if not _is_of_package(type(finder).__module__)]
    if torch := sys.modules.get("torch"):
        for value in [value for module in filter(None, modules) for value in vars(module).values()]:
            if type(value) is torch.library.Library:
                value._destroy()
        allowed = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals([x for x in allowed if not _is_of_package(getattr(x, "__module__", ""))])


def _shortcoming() -> str | None:
    """Why the copy, which is imported by now, would serve this ComfyUI worse than upstream's package."""
    import folder_paths
    import torch

    from comfy_kitchen.integrations.comfyui.lacking import lacking, summary
    from comfy_kitchen.runtime.selector import selection
    from comfy_kitchen.runtime.variants import remedy

    if uses := lacking(Path(folder_paths.__file__).parent):
        return f"{summary(uses)} Install a newer node pack."
    build = selection.torch_build
    if build.variant and not selection.chosen and not selection.requested and torch.cuda.is_available():
        return f"it has no kernels for torch built for {build}. {selection.why_not_loaded()} {remedy(build)}"
    return None


class _Finder:
    """Finds the library and its plugins in this pack. Their modules are then found through their packages."""

    def __init__(self, version: str) -> None:
        # Another copy of this file knows us by this attribute.
        self.comfy_kitchen_pack, self.version = PACK, version

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not re.fullmatch(rf"{PACKAGE}(_\w+)?", name):
            return None
        spec = PathFinder.find_spec(name, [str(LIBRARY)])
        if not spec or not spec.origin:
            return None
        if name == PACKAGE:
            spec.loader = _Loader(spec.origin, self)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, path: str, finder: _Finder) -> None:
        super().__init__(PACKAGE, path)
        self._finder = finder

    def exec_module(self, module: ModuleType) -> None:
        import torch  # noqa: F401 (its failure is not ours, and the warning filters that it sets must last)

        earlier_modules = set(sys.modules)
        try:
            with warnings.catch_warnings(record=True) as held_back:
                super().exec_module(module)
                reason = _shortcoming()
        except Exception as error:
            reason = f"importing it failed with {error!r}. {_AGAIN}, or what it needs."
        else:
            if not reason or not _has_installed_package():
                level = logging.WARNING if reason else logging.INFO
                caveat = f", since no other is installed, although {reason}" if reason else ""
                logging.log(level, "comfy-kitchen: using %s from %s%s", self._finder.version, PACK, caveat)
                for warning in held_back:
                    warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
                return
        _decline(reason)
        sys.meta_path.remove(self._finder)
        _unload(earlier_modules)
        # The import that called us returns whatever is in sys.modules afterwards.
        importlib.import_module(PACKAGE)


def _offer_copy() -> None:
    contents = runpy.run_path(str(PACK / "contents.py"))
    if fault := contents["damage"](PACK):
        _decline(f"it is damaged: {fault}. {_AGAIN}.")
    elif any(map(_is_of_package, list(sys.modules))):
        _decline(f"{PACKAGE} was imported before this script ran, probably by another node's prestartup_script.py.")
    else:
        others = [finder for finder in sys.meta_path if hasattr(finder, "comfy_kitchen_pack")]
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in others]
        finders: list[Any] = [*others, _Finder(contents["read_record"](PACK)[0])]
        newest, *older = sorted(finders, key=lambda finder: contents["order"](finder.version), reverse=True)
        sys.meta_path.insert(0, newest)
        for finder in older:
            logging.warning("comfy-kitchen: %s is a second copy of the pack. Delete it.", finder.comfy_kitchen_pack)


# Copied or linked without a library, the nodes run on the installed package.
if LIBRARY.exists():
    try:
        _offer_copy()
    except Exception as error:
        _decline(f"it is damaged: {error!r}. {_AGAIN}.")
