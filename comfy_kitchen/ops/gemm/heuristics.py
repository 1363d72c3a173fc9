"""Which kernels and tiles a GEMM of (M, K) by (N, K) can get on a device, and an estimate of the fastest."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from comfy_kitchen.ops.common.chunking import ceil_div, roundup
from comfy_kitchen.runtime import scratch
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.kernel_table import Kernel, KernelTable

# The most rows that the GEMV kernels take, and up to which they beat tiles on plain INT8.
MAX_GEMV_ROWS, MAX_INT8_GEMV_ROWS = 32, 8

Tile = tuple[int, int]


class Cost(NamedTuple):
    """Nanoseconds for a tile on an H100, fitted to the output of benchmarks/tiles.py. Only the proportions matter."""

    alone: int  # for 1,024 bytes of K, as the only tile of an SM
    among_others: int
    fixed: int
    quarter: float = 0  # if a short last wave is cut in quarters: the share of the time that a wave of them takes


SM90_TILES = {
    (128, 256): Cost(4720, 4720, 3740),
    (128, 128): Cost(3070, 3140, 1260),
    (64, 128): Cost(2120, 2210, 620),
    (64, 64): Cost(1670, 1800, 190),
}
MMA_TILES = {
    (128, 256): Cost(8480, 7940, 3830, quarter=0.46),
    (128, 128): Cost(7630, 4540, 1500),
    (64, 128): Cost(4160, 3390, 3040),
    (64, 64): Cost(3470, 2420, 860),
    (32, 32): Cost(1730, 1100, 750),
}
INT4_TILES = {tile: MMA_TILES[tile] for tile in [(128, 256), (128, 128), (64, 64)]}
# The same kernels with a low-rank term in their epilogue.
LOW_RANK_BINDINGS = {"gemm_sm90": "int8_low_rank_gemm_sm90", "int8_gemm_mma": "int8_low_rank_gemm_mma"}
# The bindings that split K, with their tiles. Their options are a tile and the count of splits.
SPLIT_K_TILES = {"int8_split_k_mma": [(128, 128), (64, 128), (64, 64)], "int4_split_k_mma": [(64, 128), (64, 64)]}
_SPLITS = (2, 3, 4)
# Beyond these a split only adds partial sums to write and read.
_MIN_SPLIT_BYTES, _MAX_SPLIT_WAVES = 512, 3
# Nanoseconds for the kernel that adds the partial sums, and for each 1,000 of them.
_REDUCTION_FIXED, _REDUCTION_PER_1000 = 5240, 2.9


class Launch(NamedTuple):
    binding: str
    options: tuple[int, ...] = ()  # its arguments between the operands and the epilogue

    def __str__(self) -> str:
        return " ".join([self.binding, *map(str, self.options)])


# Takes M, N and the bytes in a row of the weight. Gives every launch that the device can run, best estimate first.
# They all give the same bits. An empty list leaves the GEMM to another way.
Configure = Callable[[DeviceInfo, int, int, int], list[Launch]]


def _tile_count(tile: Tile, m: int, n: int) -> int:
    return ceil_div(m, tile[0]) * ceil_div(n, tile[1])


def fill(tile: Tile, info: DeviceInfo, m: int, n: int) -> float:
    """The share of the multiprocessors' time that such tiles keep busy."""
    return m * n / (roundup(_tile_count(tile, m, n), info.multiprocessors) * tile[0] * tile[1])


def _time(cost: Cost, info: DeviceInfo, blocks: int, k_bytes: float) -> float:
    full_waves, rest = divmod(blocks, info.multiprocessors)
    is_cut = cost.quarter and full_waves and 2 * rest <= info.multiprocessors
    waves = full_waves + (cost.quarter * ceil_div(4 * rest, info.multiprocessors) if is_cut else rest > 0)
    return max(cost.alone, waves * cost.among_others) * k_bytes / 1024 + waves * cost.fixed


def _sm90(info: DeviceInfo, m: int, n: int, k_bytes: int) -> list[Launch]:
    tiles = sorted(SM90_TILES, key=lambda tile: _time(SM90_TILES[tile], info, _tile_count(tile, m, n), k_bytes))
    return [Launch("gemm_sm90", (info.multiprocessors, *tile)) for tile in tiles]


def _mma(
    whole_k: str, split_k: str, tiles: dict[Tile, Cost], info: DeviceInfo, m: int, n: int, k_bytes: int
) -> list[Launch]:
    times = {Launch(whole_k, tile): _time(cost, info, _tile_count(tile, m, n), k_bytes) for tile, cost in tiles.items()}
    for tile, splits in itertools.product(SPLIT_K_TILES[split_k], _SPLITS):
        blocks, sums = splits * _tile_count(tile, m, n), splits * m * n
        if (
            k_bytes >= splits * _MIN_SPLIT_BYTES
            and blocks <= _MAX_SPLIT_WAVES * info.multiprocessors
            and 4 * sums <= scratch.scratch_bytes()
        ):
            reduction = _REDUCTION_FIXED + _REDUCTION_PER_1000 * sums / 1000
            times[Launch(split_k, (*tile, splits))] = _time(MMA_TILES[tile], info, blocks, k_bytes / splits) + reduction
    return sorted(times, key=times.__getitem__)


_int8_mma = functools.partial(_mma, "int8_gemm_mma", "int8_split_k_mma", MMA_TILES)
_int4_mma = functools.partial(_mma, "int4_gemm_mma", "int4_split_k_mma", INT4_TILES)


def has_low_rank_kernel(launch: Launch, n: int) -> bool:
    if launch.binding == "gemm_sm90":
        return n % 32 == 0
    return launch.binding in LOW_RANK_BINDINGS and launch.options != min(MMA_TILES)


def takes_gemv(info: DeviceInfo, m: int) -> bool:
    """Whether the GEMV kernels, which stream the weight, take so many rows."""
    return info.has_mma and m <= MAX_GEMV_ROWS


# The problem is M.
INT8_GEMM: KernelTable[[int], Configure] = KernelTable(
    Kernel("int8_gemv_mma", takes_gemv, lambda *_: [Launch("int8_gemv_mma")], lambda info, m: m <= MAX_INT8_GEMV_ROWS),
    Kernel("int8_gemm_sm90", lambda info, m: info.has_wgmma, _sm90),
    Kernel("int8_gemm_mma", lambda info, m: info.has_mma, _int8_mma),
    Kernel("int8_gemm_simt", lambda info, m: True, lambda *_: [Launch("int8_gemm_simt")]),
)
INT8_BY_INT4_GEMM: KernelTable[[int], Configure] = KernelTable(
    Kernel("int4_gemv_mma", takes_gemv, lambda *_: [Launch("int4_gemv_mma")]),
    Kernel("unpack_int4", lambda info, m: True, lambda *_: []),
)
INT4_GEMM: KernelTable[[int], Configure] = KernelTable(
    Kernel("int4_gemm_mma", lambda info, m: info.has_mma, _int4_mma, lambda info, m: m > MAX_GEMV_ROWS),
    Kernel("int4_gemm_simt", lambda info, m: info.has_int4_dot, lambda *_: [Launch("int4_gemm_simt")]),
    Kernel("int8_input", lambda info, m: True, lambda *_: []),
)
FLOAT_GEMM: KernelTable[[int], Configure] = KernelTable(
    Kernel("float_gemm_sm90", lambda info, m: info.has_wgmma, _sm90),
    Kernel("torch", lambda info, m: True, lambda *_: []),
)

# Each table, and the bits in an element of its weight.
GEMMS = {
    "int8": (INT8_GEMM, 8),
    "int8_by_int4": (INT8_BY_INT4_GEMM, 4),
    "int4": (INT4_GEMM, 4),
    "float": (FLOAT_GEMM, 16),
}


def candidates(name: str, info: DeviceInfo, m: int, n: int, k: int) -> tuple[Launch, ...]:
    """The launches that may compete for a GEMM, best estimate first. Without any, it goes another way."""
    table, bits = GEMMS[name]
    best = table.select(info, m)
    launches = best.run(info, m, n, k * bits // 8)
    # Integer sums are exact in any order, so other rows agree. The last row is for cards that have nothing else.
    if launches and bits < 16:
        for other in table.candidates(info, m):
            if other not in (best, table.kernels[-1]):
                launches = [*launches, *other.run(info, m, n, k * bits // 8)]
    return tuple(launches)
