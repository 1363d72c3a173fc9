"""Lets a linear layer carry low-rank factors beside its weight, which is never read or changed."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from comfy_kitchen.adapters.chunking import is_plain_call
from comfy_kitchen.adapters.low_rank import add_low_rank
from comfy_kitchen.runtime.autocast import concatenate
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.torch_compat import convert_tensors_as, has_dispatch_mode
from comfy_kitchen.tensor.low_rank import linear_with_low_rank

# Attributes of a layer. They are no parameters or buffers, so its `state_dict` stays as it was.
TERMS = "_low_rank_terms"  # all that its forward reads
_OWNED, _HOOK = "_low_rank_by_owner", "_low_rank_hook"


class Factors(NamedTuple):
    """`scale * up @ down`, added to the weight from `row` and `column` on. Pickles name this class and `_blank`."""

    up: Tensor
    down: Tensor
    scale: float = 1.0
    row: int = 0
    column: int = 0


def is_linear(layer: nn.Module) -> bool:
    """ComfyUI's quantized layers are no `nn.Linear`."""
    return hasattr(layer, "in_features") and hasattr(layer, "out_features")


def _shape_of(layer: Any) -> tuple[int, int]:
    return layer.out_features, layer.in_features


def _joined(terms: Sequence[Factors], shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Factors:
    """One pair of the whole shape, whose rank is the sum of theirs."""
    ups, downs = [], []
    for up, down, scale, row, column in terms:
        up = (up.to(device) if scale == 1 else up.to(device).float() * scale).to(dtype)
        down = down.to(device, dtype)
        rows, columns = shape[0] - len(up), shape[1] - down.shape[1]
        ups.append(functional.pad(up, (0, 0, row, rows - row)) if rows else up)
        downs.append(functional.pad(down, (column, columns - column)) if columns else down)
    return Factors(ups[0], downs[0]) if len(terms) == 1 else Factors(concatenate(ups, 1), concatenate(downs))


def _add_terms(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Tensor:
    # A wrapper that was put around the carrying forward still calls it once the factors are gone.
    if not (terms := getattr(layer, TERMS, ())):
        return result
    x = args[0] if args else next(iter(kwargs.values()))
    up, down, *_ = terms[0]
    # Frozen factors are joined already, and an unfused step often waits for the host.
    if len(terms) > 1 or type(up) is not Tensor or up.dtype != result.dtype or up.device != result.device:
        up, down, *_ = _joined(terms, _shape_of(layer), result.device, result.dtype)
    return add_low_rank(result, x, up, down)


def _in_one_gemm(layer: Any, x: Tensor) -> Tensor | None:
    """`accelerate` records under a dispatch mode, and must see the steps apart to fuse the input's quantizer too."""
    terms: Sequence[Factors] = getattr(layer, TERMS, ())
    if not is_plain_call(x) or has_dispatch_mode() or len(terms) != 1 or type(terms[0].up) is not Tensor:
        return None
    return linear_with_low_rank(x, layer.weight, layer.bias, terms[0].up, terms[0].down)


def _blank(like: Any) -> nn.Module:
    return object.__new__(_carrying(like.__class__))


@functools.cache
def _carrying(original: Any) -> type[nn.Module]:
    """A class, since `accelerate` leaves a block with hooks unfused, and torch.compile misses a new hook."""

    class Carrying(original):  # type: ignore[misc]
        _class_without_factors = original

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            is_plain = original.forward is nn.Linear.forward and len(args) == 1 and not kwargs
            if is_plain and not hasattr(self, _HOOK) and (result := _in_one_gemm(self, *args)) is not None:
                return result
            result = original.forward(self, *args, **kwargs)
            return result if hasattr(self, _HOOK) else _add_terms(self, args, kwargs, result)

        def _apply(self, *args: Any, **kwargs: Any) -> Any:
            convert_tensors_as(original, self, *args, **kwargs)
            if owners_of(self):
                _refresh(self)
            return self

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            # The original may be a made class too, which only an instance can pickle.
            return _blank, (object.__new__(original),), self.__getstate__()

    # Some libraries choose layers by the name of their class.
    Carrying.__name__ = original.__name__
    return Carrying


def _refresh(layer: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
    """Frozen factors are joined here, from the originals so that no rounding adds up. Others are at each call."""
    weight = layer.weight
    device = device or (torch.device("cpu") if weight.is_meta else weight.device)
    dtype = dtype or (weight.dtype if weight.dtype in FLOATS else torch.float32)
    frozen: list[Factors] = []
    trained: list[Factors] = []
    for factors in (factors for owned in vars(layer)[_OWNED].values() for factors in owned if factors.scale):
        (trained if isinstance(factors.up, nn.Parameter) else frozen).append(factors)
    # Tensors made in inference mode could not serve a later backward.
    with torch.inference_mode(False), torch.no_grad():
        for parameter in (tensor for factors in trained for tensor in factors[:2] if tensor.device != device):
            parameter.data = parameter.data.to(device)
            parameter.grad = None if parameter.grad is None else parameter.grad.to(device)
        joined = [_joined(frozen, _shape_of(layer), device, dtype)] if frozen else []
    vars(layer)[TERMS] = (*joined, *trained)


def _install(layer: Any) -> None:
    state = vars(layer)
    # Undoing a patch often leaves the class's method behind, bound.
    if state.get("forward") == type(layer).forward.__get__(layer):
        del state["forward"]
    # Another's forward goes around that of the class, and torch owns the class of a parametrized layer.
    if "forward" in state or parametrize.is_parametrized(layer):
        state[_HOOK] = layer.register_forward_hook(_add_terms, with_kwargs=True, prepend=True)
    elif not hasattr(layer, "_class_without_factors"):  # FSDP may have derived its own class from ours
        layer.__class__ = _carrying(layer.__class__)


def _uninstall(layer: nn.Module) -> None:
    state = vars(layer)
    del state[_OWNED]
    state.pop(TERMS, None)
    if hook := state.pop(_HOOK, None):
        hook.remove()
    layer.__class__ = vars(type(layer)).get("_class_without_factors", type(layer))


def owners_of(layer: nn.Module) -> list[Hashable]:
    return list(vars(layer).get(_OWNED, ()))


def carry(
    layer: nn.Module,
    owner: Hashable,
    factors: Sequence[Factors],
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Replaces the factors that `owner` has on the layer. By default they take the weight's device and dtype."""
    if not owners_of(layer):
        _install(layer)
    vars(layer)[_OWNED] = vars(layer).get(_OWNED, {}) | {owner: tuple(factors)}
    _refresh(layer, device, dtype)


def drop(layer: nn.Module, owner: Hashable) -> None:
    """With its last owner gone, the layer is as it was."""
    if owners_of(layer) == [owner]:
        _uninstall(layer)
    elif owner in owners_of(layer):
        vars(layer)[_OWNED] = {other: owned for other, owned in vars(layer)[_OWNED].items() if other != owner}
        _refresh(layer)


def misfit(layer: nn.Module, factors: Factors, is_part: bool) -> str | None:
    """Why the layer cannot take the factors. Unless they are for a part of it, they must cover it."""
    (up, down, _, row, column), (outputs, inputs) = factors, _shape_of(layer)
    if not (
        up.ndim == down.ndim == 2 and up.shape[1] == len(down) and up.is_floating_point() and down.is_floating_point()
    ):
        return f"its factors, {tuple(up.shape)} and {tuple(down.shape)}, are no float matrices of one rank"
    size = len(up), down.shape[1]
    is_within = 0 <= row <= outputs - size[0] and 0 <= column <= inputs - size[1]
    if not (is_within and (is_part or size == (outputs, inputs))):
        return f"it makes a matrix of {size}{f' at {(row, column)}' * is_part}, and the layer has {(outputs, inputs)}"
    return None
