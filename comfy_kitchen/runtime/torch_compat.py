"""Every private name of torch that the package uses, each with a public or slower way for a torch that lacks it.

What an eager call asks is bound to torch's own function where that exists, so that this module adds no host time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.torch_version import TorchVersion

Subclass = TypeVar("Subclass", bound=Tensor)

# The names below `torch` that were asked for, and whether this torch has each.
PRIVATE_NAMES: dict[str, bool] = {}


def _private(path: str, otherwise: Any = None) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    PRIVATE_NAMES[path] = found is not None
    return otherwise if found is None else found


# Tracing and transforms. Where torch cannot say, the answer is yes: the call then goes through its dispatcher.

has_dispatch_mode: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: True)
has_func_transform: Callable[[], bool] = _private("_C._are_functorch_transforms_active", lambda: True)
is_jit_tracing: Callable[[], bool] = _private("_C._is_tracing", lambda: True)
# True also while a compiler's backend traces the graph that Dynamo captured.
is_in_compiler: Callable[[], object] = _private("_guards.TracingContext.try_get", torch.compiler.is_compiling)
_innermost_transform = _private("_C._functorch.peek_interpreter_stack")


def is_transformed(arguments: Sequence[Any]) -> bool:
    """Whether `torch.func` is at work, for an op's autograd kernel, from which `has_func_transform` may not see it."""
    if _innermost_transform:
        return _innermost_transform() is not None
    return any(isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value for value in arguments)


# Autograd

if _private("autograd.forward_ad._current_level") is not None:

    def in_dual_level() -> bool:
        """Whether forward-mode AD is on, so that any tensor may have a tangent."""
        return forward_ad._current_level >= 0

else:
    _PROBE = torch.empty(0, device="cpu")

    def in_dual_level() -> bool:
        try:
            return forward_ad.unpack_dual(_PROBE).primal is not _PROBE
        except NameError:  # torch itself misses the name, and so cannot enter a level
            return False


_below_autograd = _private("_C._AutoDispatchBelowAutograd")
_after_autograd = _private("_C._after_autograd_keyset")


def call_below_autograd(overload: Any, keyset: Any, *arguments: Any) -> Any:
    """Hands a call on from the op's autograd kernel."""
    if _below_autograd and _after_autograd is not None:
        with _below_autograd():
            return overload.redispatch(keyset & _after_autograd, *arguments)
    with torch.inference_mode():
        result = overload(*arguments)
    return tree_map_only(Tensor, Tensor.clone, result)  # autograd cannot save an inference tensor


_HAS_VERSION, _ever_new = _private("Tensor._version") is not None, itertools.count()


def version_of(tensor: Tensor) -> int:
    """A number that differs after each write to the tensor."""
    return tensor._version if _HAS_VERSION else next(_ever_new)


# Autocast


def _autocast_devices() -> list[str]:
    kinds = "cpu", "cuda", "mps", "xpu", "hpu", "xla", "ipu", "mtia", "maia", "privateuseone"
    return [kind for kind in kinds if _has_autocast(kind) and torch.is_autocast_enabled(kind)]


@functools.cache
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


@contextmanager
def _autocast_off_on_each_device() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in _autocast_devices():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


is_autocast_enabled: Callable[[], bool] = _private("_C._is_any_autocast_enabled", lambda: bool(_autocast_devices()))
without_autocast: Callable[[], AbstractContextManager[Any]] = _private(
    "_C._DisableAutocast", _autocast_off_on_each_device
)

# Matmuls. `fallback.is_unsupported` knows the error, and callers then multiply floats.

_HAS_INT_MM, _HAS_SCALED_MM = _private("_int_mm") is not None, _private("_scaled_mm") is not None


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """INT8 (M, K) by INT8 (K, N), as int32."""
    if not _HAS_INT_MM:
        raise NotImplementedError("this torch has no _int_mm")
    return torch._int_mm(a, b)


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None
) -> Tensor:
    """The scaled matmul of a torch without `torch.nn.functional.scaled_mm`."""
    if not _HAS_SCALED_MM:
        raise NotImplementedError("this torch has no _scaled_mm")
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)


# Tensor subclasses

# As a class's `__torch_function__`, it turns that protocol off.
disabled_torch_function: Any = torch.nn.Parameter.__torch_function__
# The descriptor, for a subclass that overrides `data`.
tensor_data: Any = Tensor.data

shares_storage: Callable[[Tensor, Tensor], bool] = _private(
    "_C._is_alias_of", lambda first, second: Tensor.untyped_storage(first) is Tensor.untyped_storage(second)
)
# How many owners a tensor has: its Python object, its views and the graphs that saved it.
use_count: Callable[[Tensor], int] = _private("Tensor._use_count", lambda tensor: 1)
_make_subclass = _private("Tensor._make_subclass", lambda cls, plain: plain.detach().as_subclass(cls))


def make_subclass(cls: type[Subclass], plain: Tensor) -> Subclass:
    """An instance of `cls` on the memory of `plain`, detached."""
    made: Subclass = _make_subclass(cls, plain)
    return made


def _make_hollow_subclass(
    cls: type[Subclass],
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    storage_offset: int = 0,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> Subclass:
    """The memory is allocated, never touched, and given back."""
    if strides is None:
        plain = torch.empty(shape, dtype=dtype, device=device)
    else:
        plain = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    made = make_subclass(cls, plain)
    plain.untyped_storage().resize_(0)
    return made


# (cls, shape, strides=None, storage_offset=0, *, dtype, device): an instance of `cls` that has no memory.
make_wrapper_subclass: Callable[..., Any] = _private("Tensor._make_wrapper_subclass", _make_hollow_subclass)

_storage_address = _private("_C._storage_address")
_set_access_error = _private("_C._set_storage_data_ptr_access_error_msg")  # from torch 2.6 on
_set_write_error = _private("_C._set_throw_on_mutable_data_ptr")


def forbid_data_access(wrapper: Tensor, message: str) -> None:
    """Makes native code that asks for the address of a wrapper's memory raise, as far as this torch can."""
    if _set_access_error and _storage_address:
        _set_access_error(_storage_address(wrapper), message)
    elif _set_write_error:
        _set_write_error(wrapper)


_without_dispatch = _private("_C._DisableTorchDispatch")


def restride_(tensor: Tensor, like: Tensor) -> None:
    """From `__torch_dispatch__`, gives `tensor` the geometry of `like`, which has its class and its storage."""
    if _without_dispatch:
        with _without_dispatch():
            tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
    else:
        tensor_data.__set__(tensor, like)


# ATen's ops. One that this torch lacks is None, and so matches no call.

TO_COPY = _private("ops.aten._to_copy.default")
PIN_MEMORY = _private("ops.aten._pin_memory.default")
UNSAFE_VIEW = _private("ops.aten._unsafe_view.default")
HAS_COMPATIBLE_SHALLOW_COPY_TYPE = _private("ops.aten._has_compatible_shallow_copy_type.default")


def to_copy(tensor: Tensor, **options: Any) -> Tensor:
    """`tensor.to(...)` that always copies, with the options that `__torch_dispatch__` gets for `TO_COPY`."""
    if TO_COPY:
        copied: Tensor = TO_COPY(tensor, **options)
        return copied
    taken = {name: options[name] for name in ("device", "dtype", "non_blocking", "memory_format") if options.get(name)}
    return tensor.to(**taken, copy=True)


_has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key")


def has_composite_kernel(func: Any) -> bool:
    """Whether `func.decompose` expresses an overload by other ops."""
    if _has_kernel:
        return bool(_has_kernel(func.name(), "CompositeImplicitAutograd"))
    try:
        return bool(func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))
    except AttributeError:  # torch itself misses the name, and so cannot decompose
        return False


_HAS_SCHEMA = _private("ops.aten.add.Tensor._schema") is not None


def written_arguments(func: Any) -> list[tuple[int | None, str]]:
    """The position and name of each argument that an overload writes to. One given only by name has no position."""
    if not _HAS_SCHEMA:
        return [(0, "self")] if func.name().partition(".")[0].endswith("_") else [(None, "out")]
    return [
        (None if argument.kwarg_only else position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


# Modules, for `accelerate`. Without dispatch modes it captures nothing, and if it cannot see hooks it assumes some.
TorchDispatchMode: Any = _private("utils._python_dispatch.TorchDispatchMode", object)
# On CUDA its GELU is the tanh form. Without it, the GELU is a pass of its own.
addmm_activation: Any = _private("_addmm_activation")
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_GLOBAL_HOOKS = [_private(f"nn.modules.module._global_forward{kind}_hooks", True) for kind in ("", "_pre")]


def has_global_forward_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    state = vars(module)
    return bool(state.get("_forward_hooks", True) or state.get("_forward_pre_hooks", True))


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its own parameters, buffers and children. Torch's public iterators cost more than a block's launches."""
    try:
        return module._parameters, module._buffers, module._modules
    except AttributeError:
        own = module.named_parameters(recurse=False), module.named_buffers(recurse=False), module.named_children()
        return tuple(map(dict, own))


# The arguments and results of an op nest only tuples, lists and dicts, so torch's private pytrees are not needed.


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, tuple | list | dict):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in tree_leaves(item)]


def tree_map_only(kind: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `change` applied to each leaf of the class, or classes, `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: tree_map_only(kind, change, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [tree_map_only(kind, change, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    return tree


# Torch does not require the package `packaging`, and carries a copy of its `Version`.
VendoredVersion: Any = _private("_vendor.packaging.version.Version", TorchVersion)


def convert_tensors_as(cls: type[Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """What that class does for `Module.to` and its like, for a subclass that overrides it."""
    cls._apply(module, *args, **kwargs)
