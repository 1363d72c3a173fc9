"""A hook for programs that manage GPU memory themselves."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

__all__ = ["allocation_context", "set_allocation_context"]

_context: AbstractContextManager[Any] = nullcontext()


def set_allocation_context(context: AbstractContextManager[Any] | None) -> None:
    """Sets the reusable context manager that surrounds each allocation that the library keeps after a call returns.

    It holds for the whole process. Results and temporaries are allocated outside it. None removes it.
    """
    global _context
    if context is not None and not isinstance(context, AbstractContextManager):
        raise TypeError(f"context: must be a context manager or None, not {type(context).__name__}")
    _context = nullcontext() if context is None else context


def allocation_context() -> AbstractContextManager[Any]:
    return _context
