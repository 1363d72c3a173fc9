"""How much memory a linear layer may hold besides its result and its quantized input."""

import functools
import os
import re

from comfy_kitchen.runtime.notice import warn

SETTING = "COMFY_KITCHEN_SCRATCH_MB"
DEFAULT_MIB = 64


@functools.cache
def scratch_bytes() -> int:
    typed = os.environ.get(SETTING, "").strip()
    match = re.fullmatch(r"0*([1-9]\d{0,6})\s*(mi?b?)?", typed.strip("\"'").lower())
    if typed and not match:
        warn(f"{SETTING}={typed!r} is ignored: it must be a positive whole number of MiB, such as {DEFAULT_MIB}.")
    return (int(match[1]) if match else DEFAULT_MIB) << 20
