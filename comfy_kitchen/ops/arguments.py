"""What public functions do with their arguments before an `Op` sees them."""

from __future__ import annotations

from typing import Any

import torch


def as_tuple(values: Any) -> Any:
    """A list cannot be part of the key under which a call's backend is cached."""
    return tuple(values) if isinstance(values, list) else values


def for_each_axis(value: Any, axes: int) -> Any:
    """One value stands for all axes."""
    return as_tuple(value) if isinstance(value, (list, tuple)) else (value,) * axes


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
