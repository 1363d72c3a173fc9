"""What diffusers itself has for upstream's package works with this one."""

import pytest
import torch

pytest.importorskip("diffusers.quantizers.comfy")

from diffusers import ComfyQuantizationConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn
from support import diffusers_families as families
from support.weights import relative_error

import comfy_kitchen as ck
from comfy_kitchen.integrations.diffusers import from_comfyui


@pytest.mark.parametrize("backend", ["comfy_kitchen_int8", "comfy_kitchen_sol"])
def test_its_attention_backends(backend):
    q, k, v = torch.randn(3, 1, 100, 2, 64)  # two blocks, which sparse attention takes whole
    torch.testing.assert_close(dispatch_attention_fn(q, k, v, backend=backend), dispatch_attention_fn(q, k, v))


# Its layers round their inputs to FP8 or NVFP4 too, where ours keep them in floats.
@pytest.mark.parametrize(("format", "input_error"), [("int8", 0.02), ("fp8", 0.02), ("nvfp4", 0.1)])
def test_its_reader_of_single_files(tmp_path, format, input_error):
    model, file = families.build("wan"), tmp_path / "wan.safetensors"
    model.save_pretrained(folder := tmp_path / "folder")
    ck.quantize_checkpoint(folder, file, format, for_comfyui=True)
    config = ComfyQuantizationConfig(compute_dtype=torch.bfloat16)
    theirs = type(model).from_single_file(str(file), config=str(folder), quantization_config=config)
    ours = from_comfyui(file, dtype=torch.bfloat16)
    assert torch.equal(*(each.blocks[0].attn1.to_q.weight.dequantize() for each in (theirs, ours)))
    with torch.autocast("cpu"):
        assert relative_error(*(families.velocity(each, "wan") for each in (theirs, ours))) < input_error
