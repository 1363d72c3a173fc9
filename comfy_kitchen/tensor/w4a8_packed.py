"""The built-in W4A8 codebooks, under the import path that clients use."""

from comfy_kitchen.ops.w4a8_codebook import default_w4a8_codebook as default_w4a8_codebook
