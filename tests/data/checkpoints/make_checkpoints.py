"""Wrote the checkpoints in this folder, with release 0.2.44 of the original comfy-kitchen on a CPU.

    PYTHONPATH=<folder with that release> python make_checkpoints.py

The files stand for those that users have. Add new ones, but never write an old one again with this project's code.
Each holds a layer "L" under ComfyUI's keys, the release's "decoded" weight, and its "output" for the input "x".
Formats with an encoder also hold the "source" weight, and have the encoder's options in the header.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

INT8, W4A8 = "TensorWiseINT8Layout", "AsymW4A8Int8Layout"
# file: ComfyUI's format, layout, shape, options
ENCODED = {
    "fp8_e4m3": ("float8_e4m3fn", "TensorCoreFP8Layout", (9, 50), {}),
    "fp8_e5m2": ("float8_e5m2", "TensorCoreFP8Layout", (9, 50), {"dtype": "float8_e5m2"}),
    "nvfp4": ("nvfp4", "TensorCoreNVFP4Layout", (37, 70), {}),
    "mxfp8": ("mxfp8", "TensorCoreMXFP8Layout", (37, 140), {}),
    "int8": ("int8_tensorwise", INT8, (9, 50), {}),
    "int8_per_row": ("int8_tensorwise", INT8, (9, 50), {"per_channel": True}),
    "int8_convrot": ("int8_tensorwise", INT8, (4, 512), {"per_channel": True, "convrot": True}),
    "w4a4": ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", (8, 128), {"convrot_groupsize": 64}),
    "w4a8": ("asym_w4a8_int8", W4A8, (6, 256), {}),
    "w4a8_plain": ("asym_w4a8_int8", W4A8, (6, 256), {"codebook": False, "scale_dtype": "float32"}),
    "w4a8_offset": ("asym_w4a8_int8", W4A8, (6, 256), {"symmetric": False, "group_size": 32}),
    **{f"w{bits}a8": (f"w{bits}a8_int8", W4A8, (6, 256), {"bits": bits}) for bits in (3, 5, 6)},
}
STORED_OPTIONS = ("convrot", "convrot_groupsize", "linear_dtype", "group_size", "act_unsigned")


def uniform(low, high, *shape):
    return torch.empty(shape).uniform_(low, high).bfloat16()


def calibrated(layout, shape, codes_shape, **fields):
    params = get_layout_class(layout).Params(orig_dtype=torch.bfloat16, orig_shape=shape, **fields)
    return QuantizedTensor(torch.randint(-128, 128, codes_shape, dtype=torch.int8), layout, params)


def svdquant(rows, codes_shape, scales_shape, up_shape, **fields):
    fields |= {"proj_down": uniform(-0.1, 0.1, 128, 16), "proj_up": uniform(-0.2, 0.2, *up_shape)}
    fields |= {"scale": uniform(0.01, 0.03, *scales_shape), "smooth_factor": uniform(0.5, 2, 128)}
    return calibrated("TensorCoreSVDQuantW4A4Layout", (rows, 128), codes_shape, **fields)


def save(name, format, weight, extra=(), **header):
    config = {key: getattr(weight.params, key) for key in STORED_OPTIONS if hasattr(weight.params, key)}
    tensors = weight.state_dict("L.weight") | dict(extra)
    if format == "mxfp8":  # so that a torch without e8m0 can read the file
        tensors["L.weight_scale"] = tensors["L.weight_scale"].view(torch.uint8)
    tensors["L.comfy_quant"] = torch.tensor(list(json.dumps({"format": format, **config}).encode()), dtype=torch.uint8)
    x = torch.randn(3, weight.shape[1]).bfloat16()
    tensors |= {"decoded": weight.dequantize(), "x": x, "output": torch.nn.functional.linear(x, weight)}
    path = Path(__file__).with_name(f"{name}.safetensors")
    save_file({key: value.contiguous() for key, value in tensors.items()}, path, header or None)


def main():
    torch.manual_seed(0)
    for name, (format, layout, shape, options) in ENCODED.items():
        # Multiples of 1/64, whose rotation is exact in float32 whatever the order of the sum.
        source = (torch.randn(shape) * 48).round().clamp(-255, 255).div(64).bfloat16()
        given = {key: getattr(torch, value) if key.endswith("dtype") else value for key, value in options.items()}
        weight = QuantizedTensor.from_float(source, layout, **given)
        save(name, format, weight, {"source": source}, options=json.dumps(options))
    groups = {"scale": uniform(0.01, 0.03, 2, 8), "zeros": uniform(-0.05, 0.05, 2, 8)}
    save("awq", "awq_w4a16", calibrated("TensorCoreAWQW4A16Layout", (8, 128), (8, 64), **groups))
    save("svdquant", "svdquant_w4a4", svdquant(8, (8, 64), (2, 8), (8, 16), act_unsigned=True))
    save("svdquant_tiled", "svdquant_w4a4", svdquant(128, (1, 2, 32, 128), (1, 2, 128), (1, 16, 128)))


if __name__ == "__main__":
    main()
