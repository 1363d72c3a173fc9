"""GroupNorm, SiLU and padding of a video's frames. PyTorch takes bands of rows, so that little float32 exists."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common.arguments import as_tuple
from comfy_kitchen.ops.common.chunking import block_elements, ceil_div, chunks, rows_within, scratch_chunks
from comfy_kitchen.ops.common.planning import by_name
from comfy_kitchen.ops.common.validation import require_count, require_epsilon, require_shape
from comfy_kitchen.ops.vae.channels_last import as_channels_last, flat, is_channels_last, pixels_rule
from comfy_kitchen.runtime import devices, torch_compat
from comfy_kitchen.runtime.derivatives import needs_derivative
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import AnyOp, Op
from comfy_kitchen.runtime.rules import floats, require_out

# One wave is combined soonest. Frames too many to share it evenly get enough waves to hide the last.
_BLOCKS_PER_SM, _MANY_WAVES = 3, 6
DEVICES_WITH_SLOW_VARIANCE = frozenset({"cpu"})


def group_norm_stats3d(x: Tensor, num_groups: int = 32, eps: float = 1e-6, *, backend: str | None = None) -> Tensor:
    """The GroupNorm statistics of each frame of a video.

    Args:
        x: (B, C, T, H, W), float32, float16 or bfloat16.
        num_groups: It divides C.
        eps: Added to the variance.

    Returns:
        float32 (B * T, num_groups, 2): the mean and `1 / sqrt(variance + eps)`.
    """
    return _STATISTICS(backend, x, num_groups, eps)


def group_norm_silu_pad3d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-6,
    pad: Sequence[int] = (0, 0, 0, 0, 0),
    silu: bool = True,
    zero_pad: bool = False,
    out: Tensor | None = None,
    stats: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """GroupNorm of each frame of a video, then SiLU, then padding.

    Args:
        x: (B, C, T, H, W), float32, float16 or bfloat16.
        weight: Float, of C elements. None skips the GroupNorm.
        bias: Float, of C elements, or None. It is ignored without `weight`.
        num_groups: It divides C.
        eps: Added to the variance.
        pad: (left, right, top, bottom, front). The frames in front are zero.
        silu: Whether to apply SiLU, with or without `weight`.
        zero_pad: Whether the borders of a frame are zero. Otherwise they reflect it.
        stats: float32 (B * T, num_groups, 2) from `group_norm_stats3d`, to use in place of those of x.

    Returns:
        The padded video in x's dtype, as `channels_last_3d`; or `out`, which may have any strides and overlap x.
    """
    pad = as_tuple(pad)
    if out is None:
        return _PADDED(backend, x, weight, bias, num_groups, eps, pad, silu, zero_pad, stats)
    if needs_derivative(x, weight, bias, out, stats):
        result = _PADDED(backend, x, weight, bias, num_groups, eps, pad, silu, zero_pad, stats)
        require_out(out, result.shape, result.dtype, result.device)
        return out.copy_(result)
    return _INTO(backend, x, weight, bias, num_groups, eps, pad, silu, zero_pad, out, stats)


def group_norm_silu_pad3d_out(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    pad: Sequence[int],
    silu: bool,
    zero_pad: bool,
    target: Tensor,
    stats: Tensor | None,
) -> Tensor:
    return _INTO(None, x, weight, bias, num_groups, eps, as_tuple(pad), silu, zero_pad, target, stats)


def _bands(x: Tensor, *terms: Tensor | None) -> list[slice]:
    height = x.shape[3]
    row_size = x.numel() // max(1, height)
    bands = scratch_chunks(height, 2 * torch.float32.itemsize * row_size)
    # Bands that stay in a CPU's cache are many, and in a backward pass each costs as much as the whole.
    if not x.is_cpu or needs_derivative(x, *terms):
        return bands
    return max(bands, chunks(height, rows_within(block_elements(x), row_size)), key=len)


def _check_groups(x: Tensor, groups: int, eps: float) -> None:
    require_epsilon("eps", eps)
    if groups < 1 or x.shape[1] % groups:
        raise RuntimeError(f"num_groups: must divide the {x.shape[1]} channels of x, which {groups} does not")


def _new_statistics(x: Tensor, groups: int, *_: object) -> Tensor:
    return x.new_empty(x.shape[0] * x.shape[2], groups, 2, dtype=torch.float32)


def _per_channel(by_group: Tensor, channels: int) -> Tensor:
    """(B, groups, T) as (B, C, T, 1, 1), with the channels adjacent in memory as those of a video usually are."""
    return by_group.mT.repeat_interleave(channels // by_group.shape[1], 2).mT[..., None, None]


def _var_mean(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Both are (B, groups, T)."""
    grouped, bands = x.unflatten(1, (groups, -1)), _bands(x)
    parts = [torch.var_mean(grouped[..., band, :].float(), (2, 4, 5), correction=0) for band in bands]
    shares = [(band.stop - band.start) / x.shape[3] for band in bands]
    mean = torch.stack([own * share for (_, own), share in zip(parts, shares, strict=True)]).sum(0)
    spreads = [(spread + (own - mean).square()) * share for (spread, own), share in zip(parts, shares, strict=True)]
    return torch.stack(spreads).sum(0), mean


def _var_mean_by_sums(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """For a CPU, whose var_mean is a scalar loop. The sums are of deviations from the mean of every eighth row.

    That is within three standard deviations of the true mean, so at most three bits cancel.
    """

    def summed(values: Tensor) -> Tensor:
        return values.movedim(1, 4).sum((2, 3), dtype=torch.float32)

    def mean(sums: list[Tensor], of: Tensor) -> Tensor:
        totals: Tensor = torch.stack(sums).sum(0).unflatten(2, (groups, -1))
        return (totals.mean(3) / of.shape[3:].numel()).mT

    sample = x.detach()[..., ::8, :]
    rough = mean([summed(sample[..., band, :]) for band in _bands(sample)], sample)
    pivot, sums, squares = _per_channel(rough, x.shape[1]), [], []
    for band in _bands(x):
        deviations = x[..., band, :].to(torch.float32, copy=True).sub_(pivot)
        sums.append(summed(deviations))
        squares.append(summed(deviations.square_()))
    error = mean(sums, x)
    return (mean(squares, x) - error.square()).clamp_min(0), rough + error


def _statistics(x: Tensor, groups: int, eps: float) -> Tensor:
    if x.numel() == 0:
        return _new_statistics(x, groups).zero_()
    variance, mean = (_var_mean_by_sums if x.device.type in DEVICES_WITH_SLOW_VARIANCE else _var_mean)(x, groups)
    return torch.stack([mean, (variance + eps).rsqrt()], 3).transpose(1, 2).reshape(-1, groups, 2).contiguous()


def _native_statistics(kernels: Kernels, x: Tensor, groups: int, eps: float) -> Tensor:
    if x.numel() == 0:
        return _statistics(x, groups, eps)
    stats, (_, channels, _, height, _) = _new_statistics(x, groups), x.shape
    wave = _BLOCKS_PER_SM * devices.device_info(x.device).multiprocessors
    blocks = wave if 4 * len(stats) <= wave else _MANY_WAVES * wave
    rows = ceil_div(height, max(1, blocks // len(stats)))
    kernels.group_norm_stats(
        as_channels_last(x), stats.new_empty(len(stats), ceil_div(height, rows), channels, 3), stats, eps
    )
    return stats


class _Call(NamedTuple):
    """The arguments of `group_norm_silu_pad3d`, in the order of its schema."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    num_groups: int
    eps: float
    pad: Sequence[int]
    silu: bool
    zero_pad: bool
    stats: Tensor | None


def _prepare(call: _Call) -> tuple[object, ...]:
    return tuple(call._replace(pad=as_tuple(call.pad)))


def _with_target(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    pad: Sequence[int],
    silu: bool,
    zero_pad: bool,
    target: Tensor,
    stats: Tensor | None,
) -> tuple[_Call, Tensor]:
    return _Call(x, weight, bias, num_groups, eps, pad, silu, zero_pad, stats), target


def _padded_shape(call: _Call) -> tuple[int, ...]:
    (batch, channels, frames, height, width), (left, right, top, bottom, front) = call.x.shape, call.pad
    return batch, channels, frames + front, height + top + bottom, width + left + right


def _new_result(call: _Call) -> Tensor:
    x = call.x
    return torch.empty(_padded_shape(call), dtype=x.dtype, device=x.device, memory_format=torch.channels_last_3d)


def _check(call: _Call) -> None:
    x, pad, stats = call.x, call.pad, call.stats
    is_five = isinstance(pad, Sequence) and len(pad) == 5
    if not (is_five and all(isinstance(width, numbers.Integral) and int(width) >= 0 for width in pad)):
        raise ValueError(f"pad: must be five ints (left, right, top, bottom, front), none negative, not {pad!r}")
    if not call.zero_pad and (max(pad[:2]) >= max(1, x.shape[4]) or max(pad[2:4]) >= max(1, x.shape[3])):
        raise RuntimeError(f"pad: {pad} cannot be mirrored from frames of {x.shape[3]} by {x.shape[4]}")
    if call.weight is None:
        return
    _check_groups(x, call.num_groups, call.eps)
    require_count("weight", call.weight, x.shape[1])
    require_count("bias", call.bias, x.shape[1])
    require_shape("stats", stats, (x.shape[0] * x.shape[2], call.num_groups, 2), ValueError)
    if stats is not None and (stats.dtype, stats.device) != (torch.float32, x.device):
        raise ValueError(f"stats: must be float32 on {x.device}, not {stats.dtype} on {stats.device}")


def _check_into(call: _Call, out: Tensor) -> None:
    _check(call)
    if (out.shape, out.dtype, out.device) != (wanted := (_padded_shape(call), call.x.dtype, call.x.device)):
        raise ValueError(
            f"out: shape, dtype and device must be {wanted}, not {tuple(out.shape), out.dtype, out.device}"
        )


def _terms(x: Tensor, weight: Tensor, bias: Tensor | None, stats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, factor and bias of each channel of each frame."""
    by_group = stats.view(x.shape[0], x.shape[2], stats.shape[1], 2).transpose(1, 2)
    mean, rstd = (_per_channel(term, x.shape[1]) for term in by_group.unbind(3))
    weight, bias = (torch.zeros_like(weight) if v is None else v for v in (weight, bias))
    return mean, rstd * weight.float().reshape(-1, 1, 1, 1), bias.float().reshape(-1, 1, 1, 1)


def _pad_in_place(frames: Tensor, axis: int, before: int, after: int, zero_pad: bool) -> None:
    end = frames.shape[axis] - after
    for start, count, source in ((0, before, before + 1), (end, after, end - 1 - after)):
        if count:
            border = frames.narrow(axis, start, count)
            border.zero_() if zero_pad else border.copy_(frames.narrow(axis, source, count).flip(axis))


def _fill(call: _Call, out: Tensor) -> Tensor:
    x, (left, right, top, bottom, front) = call.x, call.pad
    if call.weight is not None:
        stats = _statistics(x, call.num_groups, call.eps) if call.stats is None else call.stats.contiguous()
        mean, factor, shift = _terms(x, call.weight, call.bias, stats)
    out[:, :, :front].zero_()
    in_place = x.is_cpu and not needs_derivative(x, call.weight, call.bias, call.stats)
    for band in _bands(x, call.weight, call.bias, call.stats):
        y = x[..., band, :]
        if call.weight is not None and in_place:
            y = y.to(torch.float32, copy=True).sub_(mean)
            torch.addcmul(shift, y, factor, out=y)
        elif call.weight is not None:
            y = torch.addcmul(shift, y - mean, factor)
        out[:, :, front:, top + band.start : top + band.stop, left : left + x.shape[4]] = (
            functional.silu(y, inplace=in_place and call.weight is not None) if call.silu else y
        )
    _pad_in_place(out[:, :, front:, top : top + x.shape[3]], 4, left, right, call.zero_pad)
    _pad_in_place(out[:, :, front:], 3, top, bottom, call.zero_pad)
    return out


def _native_fill(kernels: Kernels, call: _Call, out: Tensor) -> Tensor:
    pixels, (left, _, top, _, _) = as_channels_last(call.x), call.pad
    if call.weight is None:
        stats = bias = None
    elif call.stats is None:
        stats, bias = _native_statistics(kernels, pixels.movedim(4, 1), call.num_groups, call.eps), flat(call.bias)
    else:
        stats, bias = call.stats.contiguous(), flat(call.bias)
    kernels.pad_frames(
        pixels, as_channels_last(out), stats, flat(call.weight), bias, int(left), int(top), call.silu, call.zero_pad
    )
    return out


def _padded(kernels: Kernels | None, call: _Call) -> Tensor:
    """Here and below, `kernels` is None for the PyTorch version."""
    out = _new_result(call)
    return _fill(call, out) if kernels is None else _native_fill(kernels, call, out)


def _into(kernels: Kernels | None, call: _Call, out: Tensor) -> None:
    inputs = call.x, call.weight, call.bias, call.stats
    shares_memory = any(tensor is not None and torch_compat.shares_storage(tensor, out) for tensor in inputs)
    if shares_memory or not (kernels is None or is_channels_last(out)):
        out.copy_(_padded(kernels, call))
    elif kernels is None:
        _fill(call, out)
    else:
        _native_fill(kernels, call, out)


_STEPS_SCHEMA = (
    "Tensor x, Tensor? weight, Tensor? bias, SymInt num_groups, float eps, int[] pad, bool silu, bool zero_pad"
)
_PARAMS = {"x": floats(ExactDims(5)), "weight": floats(), "bias": floats(), "stats": ParamConstraint()}

_STATISTICS = Op(
    group_norm_stats3d,
    family="vae",
    schema="group_norm_stats3d(Tensor x, SymInt num_groups=32, float eps=1e-06) -> Tensor",
    params={"x": _PARAMS["x"]},
    check=_check_groups,
    eager=_statistics,
    formula=_statistics,
    native=_native_statistics,
    native_rules=[pixels_rule],
    fake=_new_statistics,
)

_PADDED = Op(
    group_norm_silu_pad3d,
    family="vae",
    schema=f"group_norm_silu_pad3d({_STEPS_SCHEMA}, Tensor? stats) -> Tensor",
    params=_PARAMS,
    check=by_name(_Call, _check),
    eager=lambda *call: _padded(None, _Call(*call)),
    formula=lambda *call: _padded(None, _Call(*call)),
    native=lambda kernels, *call: _padded(kernels, _Call(*call)),
    names=_Call._fields,
    native_rules=[pixels_rule],
    prepare=lambda *call: _prepare(_Call(*call)),
    fake=lambda *call: _new_result(_Call(*call)),
    any_device=["stats"],
)

_INTO: AnyOp[Tensor] = Op(
    group_norm_silu_pad3d_out,
    family="vae",
    schema=f"group_norm_silu_pad3d_out({_STEPS_SCHEMA}, Tensor(a!) target, Tensor? stats) -> ()",
    params={**_PARAMS, "target": ParamConstraint()},
    check=lambda *call: _check_into(*_with_target(*call)),
    eager=lambda *call: _into(None, *_with_target(*call)),
    native=lambda kernels, *call: _into(kernels, *_with_target(*call)),
    native_rules=[pixels_rule],
    fake=lambda *_: None,
    any_device=["stats", "target"],
    overlapping_target="out",
)
