"""Time the PyTorch versions of the row-wise ops, the quantizers and an INT8 layer on one thread of the CPU.

    PYTHONPATH=build/upstream python benchmarks/cpu_ops.py upstream.json
    python benchmarks/cpu_ops.py ours.json --against upstream.json

A time is the least CPU time of several calls, which other work on the machine disturbs least. The exit status is 1 if
one is more than 1.2 times the other file's.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from measuring import Call, earlier, make_parser, save
from torch import Tensor

import comfy_kitchen as ck

TOKENS, WIDTH, HEAD_DIM = 1024, 3072, 128
ALLOWED_RATIO = 1.2
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
OPS = torch.ops.comfy_kitchen


def rows(dtype: torch.dtype, count: int = TOKENS) -> Tensor:
    return torch.randn(count, WIDTH).to(dtype)


def modulated(name: str, dtype: torch.dtype) -> Call:
    return partial(getattr(ck, name), rows(dtype)[None], *rows(dtype, 2)[:, None, None])


def group_norm(dtype: torch.dtype) -> Call:
    video = torch.randn(1, 128, 3, 96, 96).to(dtype, memory_format=torch.channels_last_3d)
    return partial(ck.group_norm_silu_pad3d, video, *torch.randn(2, 128).to(dtype), pad=(1, 1, 1, 1, 2))


def rope(name: str, dtype: torch.dtype) -> Call:
    q, k = (rows(dtype).view(1, -1, TOKENS, HEAD_DIM) for _ in range(2))
    weights = [torch.randn(HEAD_DIM).to(dtype)] if name.startswith("rms") else []
    return partial(getattr(ck, name), q, k, torch.randn(1, 1, TOKENS, HEAD_DIM // 2, 2, 2), *weights)


def dequantize_fp8(dtype: torch.dtype) -> Call:
    return partial(ck.dequantize_per_tensor_fp8, rows(torch.float8_e4m3fn), torch.tensor(0.01), dtype)


def dequantize_int8(dtype: torch.dtype, *group_size: int) -> Call:
    op = OPS.dequantize_int8_convrot_weight_dtype if group_size else OPS.dequantize_int8_simple_dtype
    return partial(op, *ck.quantize_int8_rowwise(rows(dtype)), *group_size, ck.DTYPE_TO_CODE[dtype])


def layer(dtype: torch.dtype) -> Call:
    weight = ck.quantize_int8_rowwise(rows(dtype))
    return partial(ck.int8_linear, rows(dtype, 128), *weight, out_dtype=dtype, convrot=True)


ROWS: dict[str, Callable[[torch.dtype], Call]] = {
    **{name: partial(modulated, name) for name in ("adaln", "rms_adaln")},
    "group_norm_silu_pad3d": group_norm,
    **{name: partial(rope, name) for name in ("apply_rope", "apply_rope_split_half", "rms_rope")},
    "quantize_per_tensor_fp8": lambda dtype: partial(ck.quantize_per_tensor_fp8, rows(dtype), torch.tensor(0.01)),
    "dequantize_per_tensor_fp8": dequantize_fp8,
    "quantize_int8_rowwise": lambda dtype: partial(ck.quantize_int8_rowwise, rows(dtype)),
    "quantize_int8_tensorwise": lambda dtype: partial(ck.quantize_int8_tensorwise, rows(dtype)),
    "dequantize_int8_simple_dtype": dequantize_int8,
    "quantize_int8_convrot_weight": lambda dtype: partial(OPS.quantize_int8_convrot_weight, rows(dtype), 256),
    "dequantize_int8_convrot_weight_dtype": lambda dtype: dequantize_int8(dtype, 256),
    "int8_linear": layer,
}


def cpu_us(call: Call, budget_s: float = 0.3) -> float:
    timer = timeit.Timer(call, timer=time.process_time)
    first = timer.timeit(1)
    return 1e6 * min(timer.repeat(min(20, max(2, int(budget_s / max(first, 1e-3)))), 1))


@torch.inference_mode()
def main() -> int:
    parser = make_parser(__doc__, against=True)
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the rows' names, such as quantize_int8")
    arguments, results = parser.parse_args(), {}
    other = earlier(arguments.against)
    torch.set_num_threads(1)
    # Once a block this large is freed, glibc keeps the smaller ones. Else page faults swamp some rows, by chance.
    torch.empty(31 << 20, dtype=torch.uint8)
    for op, dtype in itertools.product(ROWS, DTYPES):
        if (name := f"{op}/{dtype}").startswith(tuple(arguments.only)):
            torch.manual_seed(0)
            results[name] = cpu_us(ROWS[op](DTYPES[dtype]))
            speed_up = f"{other[name] / results[name]:6.2f}x" if name in other else ""
            print(f"{name:48} {results[name]:12,.0f} µs", speed_up, flush=True)
    save(arguments.output, cpu=f"one thread of a CPU with {torch.backends.cpu.get_cpu_capability()}", us=results)
    return int(any(results[name] > ALLOWED_RATIO * other[name] for name in results.keys() & other.keys()))


if __name__ == "__main__":
    sys.exit(main())
