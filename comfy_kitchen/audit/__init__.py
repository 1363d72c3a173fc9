"""Checks that a wheel or a native module is fit to ship.

Nothing here imports the rest of comfy_kitchen, so a release build can load this package without torch.
"""

from .binary import UnreadableError
from .report import Report
from .targets import audit

__all__ = ["Report", "UnreadableError", "audit"]
