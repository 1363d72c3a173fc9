"""What the author of a backend, and a client that probes for kernels, ask of the declared ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from comfy_kitchen.runtime.implementation import EAGER, TRITON
from comfy_kitchen.runtime.op import OPS, AnyOp
from comfy_kitchen.runtime.registry import registry


def get_op(op: str | Callable[..., Any]) -> AnyOp[Any]:
    """The declaration of an op, whose `implement` adds a backend for it.

    Args:
        op: One of the package's ops, or its name.

    Returns:
        The `Op`. Its `names` are the parameters that an implementation takes, in order.
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if name not in OPS:
        raise ValueError(f"op: must be one of comfy_kitchen's ops or its name, not {op!r}")
    return OPS[name]


def _default_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    accelerator = getattr(torch, "accelerator", None)  # from torch 2.6 on
    return accelerator.current_accelerator().type if accelerator and accelerator.is_available() else "cpu"


def _present(device: torch.device) -> torch.device | None:
    """As a tensor on it would give it, or None if the machine has no such device."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    module = getattr(torch, device.type, None)
    if module is None or not module.is_available() or (device.index or 0) >= module.device_count():
        return None
    if device.index is not None:
        return device
    return torch.device(device.type, module.current_device() if hasattr(module, "current_device") else 0)


def is_accelerated(op: str, device: torch.device | str | int | None = None) -> bool:
    """Whether a backend other than eager has the op for the device, and passes its self-check there.

    The device is by default the current accelerator. Priorities and disabled backends do not count, but for Triton:
    ComfyUI has it disabled by default, and would take the PyTorch version for a kernel.
    """
    left_out = (EAGER,) if registry.is_available(TRITON) else (EAGER, TRITON)
    offers = [offer for name, offer in OPS[op].implementations.items() if name not in left_out]
    if not offers:
        return False
    if isinstance(device, int):
        found = _present(torch.device(_default_device_type(), device))
    else:
        found = _present(torch.device(device or _default_device_type()))
    return found is not None and any(offer.takes(found) and not offer.unsupported_reason(found) for offer in offers)
