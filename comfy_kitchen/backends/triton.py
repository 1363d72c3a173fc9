"""The ops that have a Triton kernel. Without Triton, calling them raises BackendNotFoundError."""

import importlib
from pathlib import Path

from comfy_kitchen import ops as _ops
from comfy_kitchen.runtime import triton_backend, triton_support
from comfy_kitchen.runtime.op import OPS

for _path in sorted(Path(_ops.__file__).parent.glob("*/triton/__init__.py")):
    importlib.import_module(f"comfy_kitchen.ops.{_path.parent.parent.name}.triton")

if not triton_support.why_absent():
    triton_backend.offer(triton_support.device_types())

globals().update({name: OPS[name].backend_function("triton") for name in triton_backend.DECLARED})
