"""Sets of dtypes, and the integer codes by which `torch.ops.comfy_kitchen` names them."""

import torch

FLOATS = frozenset({torch.float32, torch.float16, torch.bfloat16})
FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})

DTYPE_TO_CODE = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 5, torch.float8_e5m2: 6}
CODE_TO_DTYPE = {code: dtype for dtype, code in DTYPE_TO_CODE.items()}
