"""The package's functions for choosing among backends."""

from contextlib import AbstractContextManager
from typing import Any

from comfy_kitchen.runtime import triton_support
from comfy_kitchen.runtime.implementation import TRITON
from comfy_kitchen.runtime.registry import registry


def list_backends() -> dict[str, dict[str, Any]]:
    """The state of every known backend.

    Returns:
        By name, in the order of priority: `available`, `disabled`, `unavailable_reason` and `capabilities`, its ops.
    """
    listing = registry.list_backends()
    if listing[TRITON]["available"] and (reason := triton_support.why_no_card()):
        listing[TRITON] |= {"available": False, "unavailable_reason": reason}
    return listing


def disable_backend(name: str) -> None:
    """Takes a backend out of the choice, for the whole process.

    Args:
        name: The backend. An unknown one is accepted.
    """
    registry.disable(name)


def enable_backend(name: str) -> None:
    """Undoes `disable_backend`.

    Args:
        name: The backend. An unknown one is accepted.
    """
    registry.enable(name)


def set_backend_priority(priority: list[str] | str) -> None:
    """Sets the order in which backends are tried.

    Args:
        priority: Their names, the preferred one first. One that is left out is reached only by name.
    """
    registry.set_priority(priority)


def use_backend(name: str) -> AbstractContextManager[None]:
    """Prefers a backend in this thread. Calls that it cannot serve go to the others.

    Args:
        name: A backend that is available and enabled.

    Returns:
        The context manager within which the preference holds.
    """
    return registry.use_backend(name)
