"""The Protocol of the native module says what the module does. A binding's refusals reveal its parameters."""

import ast
from pathlib import Path

import pytest
import torch
from support.targets import on_gpu

from comfy_kitchen.runtime import kernels as protocol


def _signatures():
    """name: [{parameter: annotation}], for each overload. Python 3.10 keeps no overloads at run time."""
    found = {}
    for path in Path(protocol.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef):
                assert not node.args.args + node.args.kwonlyargs, f"{node.name} takes no keywords"
                parameters = {item.arg: ast.unparse(item.annotation) for item in node.args.posonlyargs[1:]}
                found.setdefault(node.name, []).append(parameters)
    return found


def _maker(dtype):
    return lambda *shape: on_gpu(torch.empty(shape, dtype=dtype))


SIGNATURES = _signatures()
f32, f16, fp8 = map(_maker, (torch.float32, torch.float16, torch.float8_e4m3fn))
i8, u8, i32, i64 = map(_maker, (torch.int8, torch.uint8, torch.int32, torch.int64))

X, A, ROW, ONE = f16(4, 64), i8(4, 64), f16(64), f32(1)
NOISE = False, 0
ROTATED = 64, 8, False, A, f32(4)
ROPE = X, f32(4, 32, 2, 2), ROW, X
W4A8 = i8(4, 32), fp8(4, 4), f32(4), f32(16), None, 16
EPILOGUE = f32(4), f32(4), f32(4), f16(4, 4), f32(4), f16(4, 4)
LOW_RANK = f16(4, 8), f16(32, 8), f32(4), f32(32), f32(32), f16(4, 32), f32(32), f16(4, 32)
CODES, META, RANGES, MEANS = i8(2, 2, 64, 64), f32(2, 2, 8), f32(2, 2, 64), f32(2, 2, 64)
QKV = f16(1, 2, 128, 64)
TOKENS, KV, TAIL = (QKV, None, i32(2)), (CODES, META, CODES), (None, None)
NO_EXTRA = None, None, None, False, None
ATTENTION = QKV, None, 1.0, 2, 2, *KV, RANGES, *TOKENS, 0, None, i32(2, 2, 1), *TAIL, *NO_EXTRA, MEANS, False
PROMOTE = MEANS, 1.0, *KV, RANGES, f32(2, 2), i32(2, 1, 1), i32(2, 1, 64), *TAIL
ROUTES = i32(2, 2, 1), f32(2, 2, 2), None, None, None
SPLITS, STEP = (f32(1, 2, 1, 3, 64), f32(1, 2, 1, 3, 2)), f16(1, 2, 1, 64)
SPLIT_KV, OUTPUT = (*SPLITS, STEP, QKV, QKV, None, None, i32(1), False), (f16(1, 1, 128), f32(1, 2, 1))
CTL, CONV = i32(50), (f16(1, 2, 12), f16(1, 12, 3), f16(12, 4), f16(12))
GATES, VALUES = (f16(1, 8), f16(1, 8), ONE, ONE), (1, 2, 1, 4)
DELTA = f16(1, 2, 8), f32(1, 1, 4, 4), 1, *GATES, f16(*VALUES), f16(4), 1.0, 0.1, f32(*VALUES), f16(*VALUES)
VIDEO, STATS = f16(1, 1, 2, 2, 64), f32(1, 2, 2)
POINTS, BVH = f32(5, 3), (f32(2, 3, 3), i32(2), i32(1, 2), f32(3, 6))
CORNERS, ADJACENCY = (i32(2, 3), i32(6)), (i32(6), i32(6, 2), i32(6, 2))

# A valid call of each binding, and of each overload in the Protocol's order.
# Tensors that are optional only together are None.
TETS = i32(9, 4), i32(9, 4)
CALLS = [
    ("adaln", X, ROW, ROW, X, 0.1, True),
    ("rms_gated_residual", X, ROW, X, ROW, X, 0.1),
    ("rope", False, 0.1, *ROPE),
    ("rope", False, 0.1, *ROPE, *ROPE),
    ("fused_rowwise", X, None, 0, None, 1, 0.1, ROW, ROW, ROW, 1.0, X, 1, None, X, None),
    ("norm_rope", QKV, 2, False, 0.1, ROW, ROW, f32(128), QKV),
    ("memmove", u8(8), u8(8), i32(3)),
    ("amax_scale", X, 448.0, ONE),
    ("quantize_fp8", X, ONE, fp8(4, 64), ONE),
    ("dequantize_fp8", fp8(4, 64), ONE, X),
    ("stochastic_rounding_fp8", X, u8(4, 64), fp8(4, 64)),
    ("quantize_nvfp4", X, u8(4, 32), u8(512), ONE, True, *NOISE),
    ("dequantize_nvfp4", u8(4, 32), u8(512), X, ONE, True),
    ("quantize_mxfp8", X, fp8(4, 64), u8(512), *NOISE),
    ("dequantize_mxfp8", fp8(4, 64), u8(512), X),
    ("quantize_int8_rowwise", X, A, f32(4), *NOISE),
    ("int8_amax_scale", X, ONE),
    ("quantize_int8_scaled", X, ONE, A, *NOISE),
    ("quantize_rotated_rows", X, *ROTATED, *NOISE),
    ("dequantize_rows", A, False, False, ONE, i32(4), 1, X),
    ("unpack_int4", i8(4, 32), A),
    ("quantize_svdquant", X, ROW, i8(4, 32), f16(1, 4), False),
    ("dequantize_int4_groups", X, 64, i8(4, 32), f16(1, 4), f16(1, 4), None, False),
    ("quantize_w4a8", X, *W4A8, 64, False, *NOISE),
    ("dequantize_w4a8", X, *W4A8, 64),
    ("unpack_w4a8", A, W4A8[2], *W4A8),
    ("quantize_input", X, 0, ROW, 0.1, ROW, *ROTATED),
    ("gemm_epilogue", i32(4, 4), *EPILOGUE),
    ("int8_gemm_simt", A, A, *EPILOGUE),
    ("int4_gemm_simt", A, A, *EPILOGUE),
    ("int8_gemm_mma", A, A, 128, 128, *EPILOGUE),
    ("int8_low_rank_gemm_mma", A, i8(32, 64), 128, 128, *LOW_RANK),
    ("int8_low_rank_gemm_sm90", A, i8(32, 64), 132, 128, 128, *LOW_RANK),
    ("int4_gemm_mma", A, A, 128, 128, *EPILOGUE),
    ("int8_split_k_mma", A, A, 64, 128, 2, i32(8, 4), *EPILOGUE),
    ("int4_split_k_mma", A, A, 64, 128, 2, i32(8, 4), *EPILOGUE),
    ("fp16_gemm_mma", X, X, 128, 128, *EPILOGUE),
    ("gemm_sm90", A, A, 132, 128, 128, *EPILOGUE),
    ("svdquant_gemm_mma", A, A, f16(2, 8), f16(2, 8), f32(4, 8), f16(4, 8), False, *EPILOGUE),
    ("svdquant_gemm_simt", A, A, f16(2, 8), f16(2, 8), f32(4, 8), f16(4, 8), False, *EPILOGUE),
    ("int8_gemv_mma", A, A, *EPILOGUE),
    ("int4_gemv_mma", A, i8(4, 32), *EPILOGUE),
    ("w4a8_gemv_mma", A, 4, *W4A8, *EPILOGUE),
    ("awq_gemv_mma", X, i8(4, 32), 64, f16(1, 4), f16(1, 4), *EPILOGUE),
    ("awq_gemv_simt", X, i8(4, 32), 64, f16(1, 4), f16(1, 4), *EPILOGUE),
    ("merge_low_rank_mma", X, f16(4, 8), f16(8, 64), None, None, 0.5, X),
    ("weight_only_gemm_sm90", f16(4, 128), u8(8, 64), ONE, u8(1024), f16(8), f16(4, 8)),
    ("compact_keys", f16(1, 1, 1, 70), i32(1, 72), f32(1, 1, 1, 70)),
    ("scan_mask", f16(1, 2, 70, 70), i32(2, 2, 1), u8(1, 1, 71)),
    ("block_means", MEANS, MEANS, *TOKENS),
    ("smooth_k", MEANS, f32(2, 64), f32(2, 64)),
    ("sample_keys", QKV, None, None, QKV, f32(2, 64), i32(2, 3, 64)),
    ("quantize_queries", CODES, MEANS, 1.0, *TOKENS),
    ("quantize_keys", CODES, META, f32(2, 64), i32(2, 3, 64), MEANS, *TOKENS, None, None, QKV),
    ("quantize_values", CODES, RANGES, i32(2, 3, 64), *TOKENS, None, None),
    ("route_blocks", f32(2, 2, 2), MEANS, f32(2, 64), META, 1.0, 1.0, -1, *(0, 1) * 3, *ROUTES),
    ("promote_keys_simt", *PROMOTE),
    ("promote_keys_mma", *PROMOTE),
    ("gather_keys", *KV, *KV, i32(256)),
    ("int8_attention_simt", *ATTENTION),
    ("int8_attention_mma", *ATTENTION),
    ("int8_attention_sm90", 132, *ATTENTION),
    ("exact_attention_sm90", *[QKV] * 4, f32(1, 2, 128), 1.0, False, 3, 132),
    ("neighborhood_attention_mma", *[f16(1, 8, 1, 64)] * 4, 1.0, *(2, 0, 2, 1) * 3),
    ("neighborhood_attention_simt", *[f16(1, 8, 1, 64)] * 4, 1.0, *(2, 0, 2, 1) * 3),
    ("split_kv_simt", *SPLIT_KV),
    ("split_kv_mma", *SPLIT_KV, *OUTPUT),
    ("combine_splits", *SPLITS, *OUTPUT),
    ("merge_step_keys", STEP, STEP, STEP, i32(1), *OUTPUT, OUTPUT[0]),
    ("quantize_pages", i8(1, 1, 1, 512, 256), f32(1, 1, 1, 2, 256), f16(1, 1, 4, 256), i32(1), i32(1), True),
    ("causal_conv1d", *CONV, None, f16(1, 12, 2), f16(1, 1, 12, 3)),
    ("causal_conv1d", *CONV, CTL, f16(2, 1, 12, 16), f16(2, 1, 16, 12)),
    ("gated_delta_rule", *DELTA, None, f16(1, 12, 2), f32(1, 1, 1, 4, 4)),
    ("gated_delta_rule", *DELTA, CTL, f16(2, 1, 12, 16), f32(2, 1, 16, 1, 2), f32(2, 1, 16, 1, 2)),
    ("group_norm_stats", VIDEO, f32(1, 1, 64, 3), STATS, 0.1),
    ("pad_frames", VIDEO, VIDEO, None, ROW, ROW, 0, 0, True, True),
    ("conv_epilogue", VIDEO, ROW, VIDEO, VIDEO),
    ("fp16_conv3d_mma", VIDEO, f16(4, 1, 1, 1, 64), 1, 1, 1, 128, 128, *EPILOGUE),
    ("morton_codes", POINTS, i32(6), i64(5), 21),
    ("link_bvh", i64(2), f32(4, 6), i32(1, 2), f32(1, 6)),
    ("closest_point", *BVH, POINTS, i64(5), 1.0, f32(5), POINTS, i64(5)),
    ("closest_hit", *BVH, POINTS, POINTS, 0.0, 1.0, False, f32(5), i64(5)),
    ("insert_points", i64(6, 3), i32(2), *TETS, i32(9), i64(1), i32(6), i32(16), i32(2, 5), i32(2, 5, 8), i32(2, 4), 3),
    ("connected_components", i32(3, 2), i32(4), i64(4)),
    ("add_capacities", i64(4, 2), f32(3), i32(3), -24, 8),
    ("global_relabel", i64(4, 2), i32(5), i32(6, 2), i64(6, 2), i32(4), i32(2, 4), i32(4), 4, 0, 9, 0),
    (
        "push_relabel",
        i64(4, 1),
        i32(5),
        i32(6, 2),
        i64(6, 1),
        i32(4),
        i32(2, 4),
        i32(4),
        4,
        0,
        9,
        i64(4, 1),
        i32(4),
        i32(4),
    ),
    ("count_corners", *CORNERS, i32(6)),
    ("sort_adjacency", *CORNERS, *ADJACENCY, i32(6, 2)),
    ("edge_collapse_checks", *ADJACENCY, POINTS, i32(5, 2), POINTS, 0.5, i32(5), f32(5), u8(5)),
]
# How a binding refuses an argument of another type.
EXPECTS = {"Tensor": "a strided tensor", "int": "an int", "float": "a number", "bool": "a bool"}


def _overloads(name):
    return zip(SIGNATURES[name], (call[1:] for call in CALLS if call[0] == name), strict=True)


def _refusal(kernels, name, arguments):
    try:
        kernels.plan(name, *arguments)
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


def _built(kernels):
    """A build has all bindings of a tier, or none."""
    present = {name for name in dir(kernels) if not name.startswith("_")}
    lacking = tuple(tier for tier in ("_mma", "_sm90") if not any(name.endswith(tier) for name in present))
    return present, {name for name in SIGNATURES if not name.endswith(lacking)}


@pytest.fixture(params=sorted(SIGNATURES.keys() - {"plan", "probe", "imitate"}))
def name(request, kernels):
    if request.param not in _built(kernels)[1]:
        pytest.skip("this build lacks the tier")
    return request.param


def test_the_protocol_has_the_modules_bindings(kernels):
    present, declared = _built(kernels)
    assert present == declared
    assert all(hasattr(protocol.Kernels, name) for name in SIGNATURES)


def test_the_names_order_and_count_of_parameters(kernels, name):
    lengths = {len(parameters) for parameters in SIGNATURES[name]}
    for parameters, arguments in _overloads(name):
        assert len(arguments) == len(parameters)
        assert _refusal(kernels, name, arguments) == ""
        for count, parameter in enumerate(parameters):
            refusal = _refusal(kernels, name, arguments[:count])
            assert refusal.startswith(f"{parameter}: ") or (count in lengths and not refusal)
        takes_more = len(arguments) < max(lengths) and name == "rope"
        surplus = "k: " if takes_more else "plane_windows: " if name.startswith("neighborhood") else "too many"
        assert _refusal(kernels, name, (*arguments, "text")).startswith(surplus)


def test_the_types_of_parameters(kernels, name):
    for parameters, arguments in _overloads(name):
        for index, (parameter, annotation) in enumerate(parameters.items()):
            if annotation == "None":
                assert arguments[index] is None
                continue
            wrong_type = f"{parameter}: must be {EXPECTS[annotation.removesuffix(' | None')]}"
            before, after = arguments[:index], arguments[index + 1 :]
            takes_none = any("None" in overload.get(parameter, "") for overload in SIGNATURES[name])
            refusals = (wrong_type, f"{parameter}: must be None") if takes_none else wrong_type
            assert _refusal(kernels, name, (*before, "text", *after)).startswith(refusals)
            assert _refusal(kernels, name, (*before, None, *after)).startswith(wrong_type) != takes_none
