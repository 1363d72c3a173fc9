"""Skipping the passes that guard against rare values, where a look at the values costs nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from comfy_kitchen.runtime import torch_compat


def surely(condition: Callable[..., Tensor], *tensors: Tensor) -> bool:
    """Whether `condition(*tensors)` holds throughout. False, untried, where the answer would stall a device or a trace.

    So a caller must give the same bits with either answer.
    """
    if torch.compiler.is_compiling() or not all(type(tensor) is Tensor and tensor.is_cpu for tensor in tensors):
        return False
    if torch_compat.has_dispatch_mode() or torch_compat.has_func_transform() or torch_compat.is_jit_tracing():
        return False
    return bool(condition(*tensors).all())


def surely_within(values: Tensor, limit: float) -> bool:
    """`surely` for magnitudes up to `limit`, and no NaN, in one pass."""
    return values.numel() > 0 and surely(lambda x: torch.stack(x.aminmax()).abs() <= limit, values.detach())
