"""How a backend states which calls it accepts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch


class ShapeRule(ABC):
    @abstractmethod
    def check(self, tensor: torch.Tensor) -> bool: ...

    @abstractmethod
    def describe(self) -> str: ...


@dataclass(frozen=True)
class DivisibleBy(ShapeRule):
    dim: int
    factor: int

    def check(self, tensor: torch.Tensor) -> bool:
        return -tensor.ndim <= self.dim < tensor.ndim and tensor.shape[self.dim] % self.factor == 0

    def describe(self) -> str:
        return f"axis {self.dim} divisible by {self.factor}"


@dataclass(frozen=True)
class MinDims(ShapeRule):
    ndim: int

    def check(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim >= self.ndim

    def describe(self) -> str:
        return f"at least {self.ndim} axes"


@dataclass(frozen=True)
class ExactDims(ShapeRule):
    ndim: int

    def check(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim == self.ndim

    def describe(self) -> str:
        return f"exactly {self.ndim} axes"


@dataclass(frozen=True)
class ParamConstraint:
    """`dtypes` holds torch dtypes, or Python types for a parameter that is no tensor. None allows everything."""

    dtypes: frozenset[Any] | None = None
    devices: frozenset[str] | None = None
    shape_rules: tuple[ShapeRule, ...] = ()

    def check_dtype(self, value: object) -> bool:
        if self.dtypes is None:
            return True
        if isinstance(value, torch.Tensor):
            return value.dtype in self.dtypes
        try:
            return type(value) in self.dtypes or value in self.dtypes
        except TypeError:  # unhashable
            return False

    def check_device(self, tensor: torch.Tensor, default_devices: frozenset[str]) -> bool:
        devices = default_devices if self.devices is None else self.devices
        return "*" in devices or tensor.device.type in devices

    def check_shape(self, tensor: torch.Tensor) -> bool:
        return all(rule.check(tensor) for rule in self.shape_rules)


@dataclass(frozen=True)
class ValidationResult:
    success: bool
    failed_param: str | None = None
    failure_reason: str | None = None

    @staticmethod
    def ok() -> ValidationResult:
        return ValidationResult(True)

    @staticmethod
    def fail(param: str, reason: str) -> ValidationResult:
        return ValidationResult(False, param, reason)

    def __str__(self) -> str:
        return "ok" if self.success else f"{self.failed_param}: {self.failure_reason}"


CallRule = Callable[[Mapping[str, Any]], ValidationResult]


@dataclass(frozen=True)
class FunctionConstraints:
    params: dict[str, ParamConstraint] = field(default_factory=dict)
    default_devices: frozenset[str] = frozenset({"cuda", "cpu"})
    min_compute_capability: tuple[int, int] | None = None
    call_rules: tuple[CallRule, ...] = ()

    def __hash__(self) -> int:
        params = frozenset(self.params.items())
        return hash((params, frozenset(self.default_devices), self.min_compute_capability, tuple(self.call_rules)))


def validate_param(
    name: str, value: object, constraint: ParamConstraint, default_devices: frozenset[str]
) -> ValidationResult:
    if value is None:
        return ValidationResult.ok()
    if not constraint.check_dtype(value):
        allowed = ", ".join(sorted(getattr(kind, "__name__", str(kind)) for kind in constraint.dtypes or ()))
        found = value.dtype if isinstance(value, torch.Tensor) else value
        return ValidationResult.fail(name, f"dtype must be one of {allowed}, not {found!r}")
    if isinstance(value, torch.Tensor):
        if not constraint.check_device(value, default_devices):
            devices = " or ".join(sorted(default_devices if constraint.devices is None else constraint.devices))
            return ValidationResult.fail(name, f"device must be {devices}, not {value.device.type}")
        if not constraint.check_shape(value):
            broken = " and ".join(rule.describe() for rule in constraint.shape_rules if not rule.check(value))
            return ValidationResult.fail(name, f"must have {broken}, not shape {tuple(value.shape)}")
    return ValidationResult.ok()


def validate_function_call(
    constraints: FunctionConstraints, kwargs: Mapping[str, Any], compute_capability: tuple[int, int] | None = None
) -> ValidationResult:
    """The first failure of: the hardware, the parameters in order, the call rules."""

    def results() -> Iterator[ValidationResult]:
        least = constraints.min_compute_capability
        if least is not None and (compute_capability is None or compute_capability < least):
            found = compute_capability or "no GPU"
            yield ValidationResult.fail("__hardware__", f"needs compute capability {least}, found {found}")
        for name, constraint in constraints.params.items():
            yield validate_param(name, kwargs.get(name), constraint, constraints.default_devices)
        for rule in constraints.call_rules:
            yield rule(kwargs)

    return next((result for result in results() if not result.success), ValidationResult.ok())


def with_out_param(base: FunctionConstraints) -> FunctionConstraints:
    """`base` with a 5-D parameter `out` that has x's dtypes."""
    out = ParamConstraint(base.params["x"].dtypes, shape_rules=(ExactDims(5),))
    return replace(base, params={**base.params, "out": out})


def with_w4a8_packed_storage(base: FunctionConstraints) -> FunctionConstraints:
    """`base` with `qdata` and `s_rel` as flat buffers."""
    flat = {name: replace(base.params[name], shape_rules=(ExactDims(1),)) for name in ("qdata", "s_rel")}
    return replace(base, params={**base.params, **flat})
