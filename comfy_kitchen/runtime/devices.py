"""Facts about each GPU, found on first use."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import torch

from comfy_kitchen.runtime import settings
from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.variants import build_remedy

# Turing cards without tensor cores.
_LESSER_TURING = re.compile(r"GTX 16|CMP 30HX|\bMX\d|\bT(400|500|550|600|1000|1200|2000)\b")


class DeviceInfo(NamedTuple):
    """What dispatch may assume of a device. The defaults describe anything that is no GPU of torch.cuda.

    Ops ask for the features, which `describe_nvidia` and `describe_amd` derive. Those of our kernels hold only if the
    GPU has them and the loaded build has code for them.
    """

    capability: tuple[int, int] = (0, 0)  # for torch's kernels: never more than the hardware has
    arch: int = 0  # choose as on this NVIDIA card, such as 86
    compiled: int = 0  # the architecture whose code the driver runs
    multiprocessors: int = 1
    gfx: str = ""  # an AMD card's architecture, such as gfx1100

    has_mma: bool = False  # `mma.sync` on INT8 and float16
    has_bf16_mma: bool = False  # also on bfloat16 and TF32, with `cp.async` and 99 KB of shared memory
    has_fast_fp16_accumulation: bool = False  # a GeForce card, which has half the rate with float32 sums
    has_wgmma: bool = False  # with TMA
    has_wmma: bool = False  # AMD's, on INT4, INT8, float16 and bfloat16
    has_int4_dot: bool = False  # an RDNA card, whose WMMA or dot products take INT4 at twice the rate of INT8

    has_bf16: bool = False  # an NVIDIA card on which torch's fused attention and convolutions take bfloat16
    has_fp8_matmul: bool = False  # in torch
    has_block_scaled_matmul: bool = False  # in torch, for NVFP4 and MXFP8
    is_cdna: bool = False  # AMD's cards for data centres, whose matrix units only torch's kernels use
    has_slow_float_attention: bool = False  # RTX 30 to 50 and the A100, where INT8 has twice the rate of torch's
    prefers_int8: bool = False  # an NVIDIA generation without INT4 units, where W4A4 takes INT8 activations

    @property
    def tier(self) -> str:
        """For display: the folder under csrc/ of the best kernels that the device runs."""
        return "sm90" if self.has_wgmma else "mma" if self.has_mma else "simt"


def describe_nvidia(name: str, real: int, compiled: int, built_for_90a: bool, multiprocessors: int) -> DeviceInfo:
    """Features have a first architecture and no last, unless NVIDIA dropped them, so an unknown card gets its due."""
    assumed = settings.ARCH.read()
    arch = assumed or real
    capability, runnable = divmod(min(arch, real), 10), min(arch, compiled)
    has_mma = runnable >= 75 and not (not assumed and real == 75 and _LESSER_TURING.search(name))
    is_geforce = arch in (75, 86, 89, 120) if assumed else "GeForce" in name
    return DeviceInfo(
        capability,
        arch,
        compiled,
        multiprocessors,
        has_mma=has_mma,
        has_bf16_mma=runnable >= 80,
        has_fast_fp16_accumulation=has_mma and is_geforce,
        has_wgmma=has_mma and arch == real == 90 and built_for_90a,
        has_bf16=arch >= 80,
        has_fp8_matmul=capability >= (8, 9),
        has_block_scaled_matmul=capability >= (10, 0),
        has_slow_float_attention=arch // 10 == 8 or arch >= 120,
        prefers_int8=not 75 <= arch < 90,
    )


def describe_amd(gfx: str, capability: tuple[int, int], multiprocessors: int) -> DeviceInfo:
    return DeviceInfo(
        capability,
        multiprocessors=multiprocessors,
        gfx=gfx,
        has_wmma=gfx.startswith(("gfx11", "gfx120")),
        has_int4_dot=gfx.startswith(("gfx103", "gfx11", "gfx120")),
        has_fp8_matmul=gfx.startswith(("gfx12", "gfx95")),  # an MI300 has one only for other FP8 formats than ours
        is_cdna=gfx.startswith(("gfx908", "gfx90a", "gfx94", "gfx95")),
    )


def _remedy_for_card(index: int) -> str:
    if selection.torch_build.platform == "cuda":
        found = torch.cuda.get_device_properties(index)
        if (found.major, found.minor) < (6, 1):
            return "The kernels need sm_61 (GTX 10) or later."
        if (found.major, found.minor) < (7, 5) and selection.torch_build.variant != "cu12":
            return "CUDA 13 starts at sm_75: install a torch for CUDA 12.6, and then the cu12 variant."
    return build_remedy(selection.torch_build)


@functools.cache
def unsupported_reason(index: int) -> str | None:
    """Why the loaded variant cannot run on a GPU. The driver is asked, so a wrong guess cannot reach a launch."""
    if selection.module is None or selection.chosen is None:
        return selection.why_not_loaded()
    try:
        selection.module.probe(index)
    except RuntimeError as error:
        if "out of memory" in str(error):  # which passes, and so must not be remembered
            raise torch.OutOfMemoryError(str(error)) from error
        architectures = ", ".join(selection.chosen.architectures)
        reason = f"{selection.chosen.package}, built for {architectures}, cannot run on GPU {index} ({error})"
        old_driver = "driver version is insufficient" in str(error)
        cure = "Update the GPU driver." if old_driver else _remedy_for_card(index)
        warn(f"{reason}, so ops run there as plain PyTorch. {cure}")
        return reason
    return None


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    """`device` is a tensor's, and so has an index."""
    if device.type != "cuda":
        return DeviceInfo()
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return describe_amd(
            found.gcnArchName.partition(":")[0], (found.major, found.minor), found.multi_processor_count
        )
    compiled, built_for_90a = 0, False
    if selection.module and selection.chosen and not unsupported_reason(device.index):
        compiled = selection.module.probe(device.index)
        selection.module.imitate(settings.ARCH.read() or 0)
        built_for_90a = any(name.startswith("90a") for name in selection.chosen.architectures)
    real = 10 * found.major + found.minor
    return describe_nvidia(found.name, real, compiled, built_for_90a, found.multi_processor_count)


def usable(device: torch.device | str | int | None) -> torch.device | None:
    """An argument named `device`. Torch refuses a bad one with any of these errors, and only at its first use."""
    if device is None:
        return None
    try:
        return torch.empty(0, device=device.strip().lower() if isinstance(device, str) else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device: torch cannot use {device!r} ({str(error).strip().splitlines()[0]})") from None


def has_float64(device: torch.device) -> bool:
    """MPS has none, nor has the Arc A-series."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def name_of(device: torch.device) -> str:
    if device.type == "xpu":
        return torch.xpu.get_device_name(device)
    found = torch.cuda.get_device_properties(device)
    return f"{found.name}, {device_info(device).gfx or f'sm_{found.major}{found.minor}'}"
