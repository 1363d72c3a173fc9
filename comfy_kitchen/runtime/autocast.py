"""Keeps autocast out of code that has no `Op` to do so, and that may be traced."""

from __future__ import annotations

import torch


def autocast_off(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def concatenate(tensors: list[torch.Tensor], axis: int = 0) -> torch.Tensor:
    """The CPU's autocast refuses to join tensors of the other 16-bit dtype."""
    with torch.autocast("cpu", enabled=False):
        return torch.cat(tensors, axis)
