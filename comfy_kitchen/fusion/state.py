"""A description of all that a block's code can have read. A captured program serves while that stays equal.

Objects count by the attributes that the code names, so a counter or a handle that it never reads changes nothing.
"""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from comfy_kitchen.adapters.carrying import TERMS
from comfy_kitchen.fusion.host import Host
from comfy_kitchen.runtime.torch_compat import MODULE_INTERNALS, has_forward_hooks, module_tables
from comfy_kitchen.tensor import QuantizedTensor

MAX_DEPTH, MAX_ITEMS = 12, 512
MISSING = object()

_AS_IT_IS = frozenset({type(None), int, str, bytes, torch.dtype, torch.device, torch.Size, range, type(...)})
_BY_IDENTITY = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum)


class Forward:
    """The base of what `accelerate` puts in place of a block's `forward`. The description looks past it."""


def has_own_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    # Undoing a patch often leaves the class's method behind, bound.
    is_restored = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module  # type: ignore[union-attr]
    return not (forward is None or isinstance(forward, Forward) or is_restored)


class Description:
    """Collects, besides, the tensors and modules in an order that is the same for all equal descriptions."""

    def __init__(self, names: frozenset[str], host: Host) -> None:
        self._names, self._host = names, host
        self.arguments = range(0)  # the places of the tensors that came with the call
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.classes: set[type] = set()
        self.functions: list[types.FunctionType] = []
        self.is_partial = False  # something was too deep, too large or too opaque to describe
        self._places: dict[int, int] = {}

    def place_of(self, item: Tensor | nn.Module) -> int | None:
        return self._places.get(id(item))

    def of_call(self, call: Any) -> Any:
        first = len(self.tensors)
        description = self.of(call)
        self.arguments = range(first, len(self.tensors))
        return description

    def of(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        kind = type(value)
        if kind in _AS_IT_IS:
            return value
        if kind is bool:
            return (value,)  # True == 1
        if kind is float:
            return value.hex(), kind
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        if isinstance(value, nn.Module):
            return self._of_module(value)
        if isinstance(value, _BY_IDENTITY) or value is MISSING:
            return _Identity(value)
        if depth == 0 or (isinstance(value, tuple | list | set | frozenset | Mapping) and len(value) > MAX_ITEMS):
            self.is_partial = True
            return _Identity(value)
        if isinstance(value, tuple | list | set | frozenset):
            return kind, [self.of(item, depth - 1) for item in value]
        if isinstance(value, Mapping):
            if self._host.is_options(value):
                return kind, self._of_attributes(value, depth)
            return kind, [(self.of(key, depth - 1), self.of(item, depth - 1)) for key, item in value.items()]
        return self._of_object(value, depth)

    def _of_object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            self.functions.append(value)
            cells = [_contents(cell) for cell in value.__closure__ or ()]
            return _Identity(value.__code__), self.of([*cells, *(value.__defaults__ or ())], depth - 1)
        if kind is types.MethodType:
            return self.of(value.__func__, depth - 1), self.of(value.__self__, depth - 1)
        if kind is functools.partial:
            return self.of((value.func, value.args, value.keywords), depth)
        if kind is slice:
            return kind, self.of((value.start, value.stop, value.step), depth)
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name in self._names]
        if not (slots or hasattr(value, "__dict__")):
            # An object of a C extension. What is mutable has no hash, as a rule.
            is_mutable = not isinstance(value, Hashable) or isinstance(value, Iterator)
            self.is_partial |= is_mutable or kind.__module__.startswith("numpy.random")
            return _Identity(value)
        self.classes.add(kind)
        if isinstance(call := getattr(kind, "__call__", None), types.FunctionType):  # noqa: B004 (its code is wanted)
            self.functions.append(call)
        attributes = {name: getattr(value, name, MISSING) for name in slots} | getattr(value, "__dict__", {})
        return kind, self._of_attributes(attributes, depth)

    def _of_attributes(self, attributes: Mapping[str, Any], depth: int) -> list[Any]:
        names = _named(tuple(attributes), self._names)
        counted, values = self._host.counted, []
        for name in names:
            value = attributes[name]
            is_plain = type(value) in _AS_IT_IS
            values.append(value if is_plain else len(value) if name in counted else self.of(value, depth - 1))
        return [names, values]

    def _of_tensor(self, tensor: Tensor) -> Any:
        place = self._places.setdefault(id(tensor), len(self.tensors))
        if place < len(self.tensors):
            return Tensor, place
        self.tensors.append(tensor)
        if isinstance(tensor, QuantizedTensor):
            return (
                tensor.layout_cls,
                self._of_tensor(tensor._qdata),
                [item if type(item) in _AS_IT_IS else self.of(item) for item in vars(tensor._params).values()],
            )
        if tensor.layout is not torch.strided or tensor.is_nested:
            return _Identity(tensor)
        return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def _of_module(self, module: nn.Module) -> Any:
        place = self._places.setdefault(id(module), len(self.modules))
        if place < len(self.modules):
            return nn.Module, place
        self.modules.append(module)
        attributes, (parameters, buffers, children) = vars(module), module_tables(module)
        described = [
            type(module),
            # Hooks on the block itself run around its `forward` as ever.
            place > 0 and has_forward_hooks(module),
            "forward" in attributes and has_own_forward(module),
            self._of_attributes(attributes, MAX_DEPTH),
        ]
        # This runs for each module in each call, so it is spelled for speed.
        for table in (parameters, buffers):
            for name, tensor in table.items():
                described += name, None if tensor is None else self._of_tensor(tensor)
        for name, child in children.items():
            described += name, None if child is None else self._of_module(child)
        return described


def attribute_names(found: Sequence[str] | set[str], host: Host) -> frozenset[str]:
    """Of the names in a block's code, those by which attributes are described."""
    return frozenset({*found, TERMS, *host.watched, *host.counted} - MODULE_INTERNALS - {"forward"})


@functools.lru_cache(maxsize=1024)
def _named(keys: tuple[Any, ...], names: frozenset[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if key in names)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return MISSING


class _Identity:
    """Keeps its object alive, so that no other can take its address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value
