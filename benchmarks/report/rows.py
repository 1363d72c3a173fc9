"""Which rows of the results the page shows, and under what labels."""

MODELS = {"flux": "Flux", "wan": "Wan"}

# Rows of measure.py, which has each of these for both models.
FUSED = [
    "apply_rope",
    "rms_rope",
    "rms_rope_split_half",
    "adaln",
    "rms_adaln",
    "rms_gated_residual",
    "quantize_int8_rowwise",
    "quantize_per_tensor_fp8",
    "dequantize_per_tensor_fp8",
    "quantize_nvfp4",
    "dequantize_nvfp4",
    "quantize_mxfp8",
    "dequantize_mxfp8",
]
LINEAR = {
    "torch/bf16_linear": "torch's, in bfloat16",
    "int8_linear": "INT8",
    "int8_linear_convrot_gelu": "INT8 with ConvRot and GELU",
    "convrot_w4a4_linear": "W4A4",
    "w4a8_linear": "W4A8",
    "svdquant_linear": "SVDQuant",
    "awq_m1": "AWQ, 1 row",
    "awq_m256": "AWQ, 256 rows",
    "fp8_linear": "FP8",
    "nvfp4_linear": "NVFP4, float input",
    "mxfp8_linear": "MXFP8, float input",
}
ATTENTION = {
    "torch/sdpa_cudnn": "torch's, by cuDNN in bfloat16",
    "int8_attention": "`int8_attention`",
    "sol_attn": "`sol_attn`",
    "sol_attn_aug128": "`sol_attn`, `token_aug=128`",
}
ALSO_AS_RTX_30 = ["int8_linear", "w4a8_linear", "int8_attention", "sol_attn"]
FEWER_ROWS_THAN_TORCH = ["awq_m1", "awq_m256"]

# Rows of one shape: those of other_ops.py start with their subject, and the others are measure.py's.
SUBJECTS = ("vae/", "local/", "decoding/", "geometry/", "adapters/")
VAE = {
    "group_norm_silu_pad3d": "`group_norm_silu_pad3d`, 128 channels of 9 x 256 x 256",
    "vae/stats": "`group_norm_stats3d`, the same",
    "fp16_conv3d": "`fp16_conv3d`, the same",
    "vae/conv/(512, 3, 64)": "`fp16_conv3d`, 512 channels of 3 x 64 x 64, with a residual",
    "na3d": "`na3d`, 5 x 7 x 7 in 16 x 64 x 64",
    "local/na2d": "`na2d`, 7 x 7 in 256 x 256",
    "local/windows": "`window_attention`, 15 x 15 in 6 planes",
}
DECODING = {
    "decoding/one_row/(1, 512)": "`flash_attention_decode`, 512 slots",
    "flash_attention_decode": "`flash_attention_decode`, 2 x 16,384 slots",
    "decoding/one_row/(32, 2048)": "`flash_attention_decode`, 32 x 2,048 slots",
    "decoding/drafts/(8, 32768)": "`flash_attention_decode_gqa`, 8 drafts, 32,768 slots",
    "decoding/step_merge": "`flash_attention_decode_step_merge`",
    "decoding/tree_merge": "`flash_attention_decode_tree_merge`",
    "decoding/pages/update": "8-bit KV cache of 32,768 slots, `update`",
    "decoding/pages/attend/1": "8-bit KV cache, `attend` with 1 token",
    "decoding/pages/attend/8": "8-bit KV cache, `attend` with 8 drafts",
    "decoding/immediate/conv/1": "`deltanet_conv_step`, 1 token",
    "decoding/immediate/recurrence/1": "`gated_delta_decode_fused`, 1 token",
    "decoding/deferred/conv/8": "`deltanet_conv_step_deferred`, 8 drafts",
    "decoding/deferred/recurrence/8": "`gated_delta_decode_deferred`, 8 drafts",
}
ADAPTERS = {f"adapters/{kind}": f"`{kind}_merge`" for kind in ("lora", "loha", "lokr")}
MESHES = {
    "geometry/mesh_bvh": "`mesh_bvh`",
    "geometry/closest_point_on_mesh": "`closest_point_on_mesh`, points near the surface",
    "geometry/closest_hit_on_mesh": "`closest_hit_on_mesh`, scattered rays",
    "geometry/camera_rays": "`closest_hit_on_mesh`, a camera's rays",
    "geometry/connected_components": "`connected_components`",
    "geometry/edge_collapse_checks": "`edge_collapse_checks`",
    "geometry/min_cut": "`min_cut`, a grid of a million nodes",
    "geometry/delaunay3d": "`delaunay3d`, 100,000 points",
}
HOST = {
    "host/quantize_per_tensor_fp8": "`quantize_per_tensor_fp8`",
    "host/adaln": "`adaln`",
    "host/rms_rope": "`rms_rope`",
    "host/int8_layer": "`F.linear` on an INT8 `QuantizedTensor`",
}

# Rows of attention_accuracy.py.
HARD_INPUTS = {
    "Gaussian": "Gaussian",
    "peaked rows": "peaked rows",
    "outliers in q and k": "outlying channels in q and k",
    "outliers in v": "outlying channels in v",
    "keys with an offset": "keys with an offset of 40 deviations",
    "32,760 tokens": "32,760 tokens",
    "dinov2-small": "q, k and v of `facebook/dinov2-small`",
}
ATTENTION_MEMORY = {
    "int8_attention": "`int8_attention`",
    "sol_attn": "`sol_attn`",
    "sol_attn, token_aug=128": "`sol_attn`, `token_aug=128`",
    "sol_attn_chunked": "`sol_attn_chunked`, with one chunk of 2,048 rows",
}

# Rows of `comfy-kitchen demo`.
BLOCK = {
    "plain PyTorch": "plain PyTorch",
    "accelerate": "`accelerate`",
    "accelerate, W4A8": "`accelerate`, W4A8",
    "accelerate, INT8, exact": "`accelerate`, INT8, exact attention",
    "accelerate, INT8": "`accelerate`, INT8",
    "accelerate, INT8, sparse": "`accelerate`, INT8, sparse attention",
}
