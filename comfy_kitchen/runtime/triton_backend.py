"""The declaration of the Triton backend. Triton itself is imported only for the first call that it may serve."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from comfy_kitchen.constraints import CallRule
from comfy_kitchen.runtime.op import OPS

TRITON = "triton"


class Declaration(NamedTuple):
    path: str
    rules: Sequence[CallRule]
    takes_out: bool


DECLARED: dict[str, Declaration] = {}


def implement(op_name: str, path: str, rules: Sequence[CallRule] = (), takes_out: bool = False) -> None:
    """Gives an op a Triton launcher, as "package.module:function". `Op.implement` describes the arguments."""
    DECLARED[op_name] = Declaration(path, rules, takes_out)


def why_absent() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def device_types() -> set[str]:
    return {"cuda", "xpu", "cpu"} if os.environ.get("TRITON_INTERPRET") == "1" else {"cuda", "xpu"}


def offer(devices: Collection[str]) -> None:
    """Makes the declared launchers a backend for these types of device."""
    for name, (path, rules, takes_out) in DECLARED.items():
        OPS[name].implement(TRITON, path, devices, rules, takes_out=takes_out)
