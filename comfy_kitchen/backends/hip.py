"""The ops of the rocm variant. Without it, calling them raises BackendNotFoundError."""

from comfy_kitchen.runtime.builtin import backend_functions, loaded_for
from comfy_kitchen.runtime.selector import selection

_EXT_AVAILABLE = loaded_for("hip", selection) is not None

globals().update(backend_functions("hip"))


def has_wmma() -> bool:
    """Clients take True as a promise of INT8 kernels on AMD's matrix units, and this backend has none."""
    return False
