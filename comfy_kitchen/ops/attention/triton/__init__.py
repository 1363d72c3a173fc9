"""Triton kernels for dense attention. Only the modules beside this one import Triton."""

from comfy_kitchen.runtime.triton_backend import implement

implement("int8_attention", f"{__name__}.launchers:int8_attention")
implement("int8_attention_with_lse", f"{__name__}.launchers:int8_attention_with_lse")
implement("quantize_attention", f"{__name__}.launchers:quantize_attention")
implement("attend_quantized", f"{__name__}.launchers:attend_prequantized")
