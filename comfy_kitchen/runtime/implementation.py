"""One op on one backend."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from comfy_kitchen.constraints import FunctionConstraints
from comfy_kitchen.exceptions import NoCapableBackendError
from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.registry import registry

EAGER = "eager"
TRITON = "triton"

# Why something cannot run on a device, or None if it can.
DeviceRule = Callable[[torch.device], str | None]
# From a call's arguments to a function of them that has its decisions made.
Specialize = Callable[..., Callable[..., Any]]


class GaveUp(NoCapableBackendError):
    """From a `run` that has the attribute `may_give_up`. It has changed no input, and declines the call from now on."""


@dataclass(frozen=True, eq=False)
class Implementation:
    """`Op.implement` describes the fields. One without constraints wraps a function from `registry.register`."""

    backend: str
    run: Callable[..., Any]
    constraints: FunctionConstraints | None = None
    takes_out: bool = False
    specialize: Specialize | None = None
    unsupported_reason: DeviceRule = lambda device: None

    def takes(self, device: torch.device) -> bool:
        """By the type of the device alone."""
        return self.constraints is not None and bool({"*", device.type} & self.constraints.default_devices)


class LazyFunction:
    """A function given as "package.module:name". A backend whose import fails is withdrawn, with one warning."""

    def __init__(self, backend: str, path: str) -> None:
        self._backend, self._path = backend, path
        self._function: Callable[..., Any] | None = None
        self._failure: str | None = None

    def unsupported_reason(self, device: torch.device) -> str | None:
        if self._function is None and self._failure is None:
            try:
                self._function = pkgutil.resolve_name(self._path)
            except Exception as error:
                self._failure = f"{self._path} could not be imported ({type(error).__name__}: {error})"
                registry.withdraw(self._backend, self._failure)
                warn(f"the backend '{self._backend}' is not used: {self._failure}.")
        return self._failure

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        assert self._function is not None  # its rule has accepted the call
        return self._function(*arguments, **options)
