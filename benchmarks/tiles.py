"""Time every tile of the INT8 GEMMs on a range of sizes: the data behind comfy_kitchen/ops/gemm/heuristics.py.

python benchmarks/tiles.py tiles.json
"""

from __future__ import annotations

import itertools
from functools import partial

import torch
from measuring import device_us, make_parser, save

from comfy_kitchen.ops.gemm.epilogue import Epilogue
from comfy_kitchen.ops.gemm.heuristics import INT8_GEMM, Launch
from comfy_kitchen.ops.gemm.launch import launch
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.selector import selection

# K, N
LAYERS = [(3072, 12288), (12288, 3072), (5120, 5120), (4096, 1024), (1024, 4096), (14336, 4096), (5120, 13824)]
ROWS = [1, 8, 16, 32, 64, 77, 128, 257, 512, 1024, 2049, 4608]


def candidates(info: devices.DeviceInfo, m: int, n: int, k: int) -> list[Launch]:
    kernels = [kernel for kernel in INT8_GEMM.candidates(info, m) if kernel.name != "int8_gemm_simt"]
    return [option for kernel in kernels for option in kernel.run(info, m, n, k)]


def main() -> None:
    output, device, results = make_parser(__doc__).parse_args().output, torch.device("cuda", 0), []
    for (k, n), m in itertools.product(LAYERS, ROWS):
        a, weight = (torch.randn(count, k, device=device).mul(30).char() for count in (m, n))
        out = torch.empty(m, n, device=device, dtype=torch.bfloat16)
        epilogue = Epilogue(torch.rand(m, device=device), torch.rand(n, device=device), None, None, None, out)
        times = {}
        for kernel in candidates(devices.device_info(device), m, n, k):
            call = partial(launch, selection.module, kernel, a, weight, epilogue)
            times[(kernel.binding, *kernel.options)] = device_us(call, budget_s=0)
        fastest = min(times, key=times.__getitem__)
        print(f"{m:6} x {k:6} x {n:6}: {times[fastest]:8.1f} us with {fastest}")
        results.append({"size": [m, k, n], "us": [[*kernel, time] for kernel, time in times.items()]})
    save(output, sizes=results)


if __name__ == "__main__":
    main()
