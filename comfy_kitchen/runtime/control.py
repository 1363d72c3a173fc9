"""The package's functions for choosing among backends."""

from contextlib import AbstractContextManager
from typing import Any

from comfy_kitchen.runtime.registry import registry


def list_backends() -> dict[str, dict[str, Any]]:
    """For each backend: `available`, `disabled`, `unavailable_reason` and `capabilities`."""
    return registry.list_backends()


def disable_backend(name: str) -> None:
    """For the whole process. Unknown names are accepted."""
    registry.disable(name)


def enable_backend(name: str) -> None:
    registry.enable(name)


def set_backend_priority(priority: list[str] | str) -> None:
    """The order in which backends are tried. One that is left out is reached only by name."""
    registry.set_priority(priority)


def use_backend(name: str) -> AbstractContextManager[None]:
    """Prefer a backend in this thread, inside a `with` block. Calls that it cannot serve go to the others."""
    return registry.use_backend(name)
