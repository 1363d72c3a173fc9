"""QuantizedTensor, and how a torch op finds its handler."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen._version import __version__
from comfy_kitchen.ops.common.validation import require_tensor
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.torch_compat import UNSAFE_VIEW, tensor_data, use_count
from comfy_kitchen.tensor.dispatch import aten, is_composite, refuse_writes, returns_views, serve_views_in_any_mode
from comfy_kitchen.tensor.layout import QuantizedLayout, find_layout_op, get_layout_class, layout_name
from comfy_kitchen.tensor.params import Rearrangement, field_values, rearranged
from comfy_kitchen.tensor.transfer import copy_of, is_8_bit_float
from comfy_kitchen.tensor.views import view_of_dequantized
from comfy_kitchen.tensor.wrapper import Wrapper, new_wrapper, refuse_readers_of_addresses

# Handlers for every layout, called as `handler(*args, **kwargs)`.
COMMON_OPS: dict[Any, Callable[..., Any]] = {}

_PARAM_PREFIX = "_param_"
_PARTS = ("_qdata", "_layout_cls", "_params")
# These read no values of their first argument.
_SHAPE_ONLY = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


class QuantizedTensor(Wrapper):
    """Codes and params that stand for a float tensor. A torch op means what it means on the dequantized values.

    Args:
        qdata: The codes, which are not copied or read.
        layout_cls: A registered layout, by name or by class.
        params: That layout's `Params`, which give the tensor its shape and dtype.
        requires_grad: With a QuantizedTensor as the only other argument, the result is `nn.Parameter` of that tensor.
            accelerate makes a parameter anew in this way, by calling its class.
    """

    _qdata: Tensor
    _layout_cls: str
    _params: Any
    # Shares its tensors with another QuantizedTensor, but not its Params object.
    _is_rearranged_view = False

    @staticmethod
    def __new__(
        cls,
        qdata: Tensor,
        layout_cls: str | type[QuantizedLayout] | None = None,
        params: Any = None,
        *,
        requires_grad: bool | None = None,
    ) -> QuantizedTensor:
        if layout_cls is not None and params is not None and requires_grad is None:
            return new_wrapper(cls, params.orig_shape, params.orig_dtype, qdata.device)
        if layout_cls is not None or params is not None or requires_grad is None:
            raise TypeError("QuantizedTensor takes qdata, layout_cls and params, or else a tensor and requires_grad")
        if not isinstance(qdata, QuantizedTensor):
            raise TypeError(
                "qdata: a quantized parameter cannot take plain values, such as those of a float checkpoint or of an "
                "offload folder that was written for the float model"
            )
        return torch.nn.Parameter(qdata, requires_grad)  # type: ignore[return-value]

    def __init__(
        self,
        qdata: Tensor,
        layout_cls: str | type[QuantizedLayout] | None = None,
        params: Any = None,
        *,
        requires_grad: bool | None = None,
    ) -> None:
        if layout_cls is None:
            return
        self._qdata = qdata
        self._layout_cls = layout_name(layout_cls)
        self._params = params

    @classmethod
    def from_float(cls, tensor: Tensor, layout_cls: str | type[QuantizedLayout], **kwargs: Any) -> QuantizedTensor:
        """Quantizes values.

        Args:
            tensor: Float values, (N, K) for a weight.
            layout_cls: A registered layout, by name or by class.
            **kwargs: The options of that layout's `quantize`.

        Returns:
            A tensor of the same shape, dtype and device.
        """
        values, name = _plain_values(tensor), layout_name(layout_cls)
        qdata, params = get_layout_class(name).quantize(values, **kwargs)
        return cls(qdata, name, params)

    def requantize_from_float(self, tensor: Tensor, **kwargs: Any) -> QuantizedTensor:
        """Quantizes other values in this tensor's format, as after merging a LoRA.

        Args:
            tensor: Float values.
            **kwargs: Options of the layout's `quantize`. The others are this tensor's.

        Returns:
            A new tensor.
        """
        self.layout_cls._check_requantizable(self)
        qdata, params = self.layout_cls._requantize(self, _plain_values(tensor), kwargs)
        return type(self)(qdata, self._layout_cls, params)

    def dequantize(self) -> Tensor:
        """Gives the values.

        Returns:
            A plain tensor of this one's shape and dtype.
        """
        return dequantize_to(self, self._params.orig_dtype)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Names the tensors that a checkpoint stores. Only those that are not contiguous are copied.

        Args:
            prefix: The key of the codes, such as "layer.weight".

        Returns:
            Plain tensors, by `prefix` and their suffix.
        """
        stored = self.layout_cls.state_dict_tensors(self._qdata, self._params)
        return {prefix + suffix: tensor.contiguous() for suffix, tensor in stored.items()}

    def linear_input_act(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        input_act: str | None = None,
        input_act_weight: Tensor | None = None,
        input_act_eps: float = 0.0,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
    ) -> Any:
        """Computes `residual + residual_scale * linear(input_act(x))` with this (N, K) weight.

        Args:
            x: The float input (..., K), or (..., 2K) for a gated activation.
            bias: Float (N,).
            input_act: The activation, by a name that `int8_linear` knows.
            input_act_weight: The weight (K,) of `"rms_norm"`.
            input_act_eps: The epsilon of `"rms_norm"`.
            residual: Float (..., N).
            residual_scale: The gate on the linear's result, as for `int8_linear`.

        Returns:
            The result (..., N), or NotImplemented if the layout does not fuse these.
        """
        return self.layout_cls.linear_input_act(
            self, x, bias, input_act, input_act_weight, input_act_eps, residual, residual_scale
        )

    def _prequantized_rotation(self) -> int | None:
        qdata, params = self._qdata, self._params
        if qdata.ndim != 2 or getattr(params, "transposed", False):
            return None
        return self.layout_cls.prequantized_rotation(qdata, params)

    def linear_prequantized(
        self,
        codes: Tensor,
        scales: Tensor,
        input_dtype: torch.dtype,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Runs `F.linear` with this (N, K) weight on an input that is INT8 already.

        Args:
            codes: int8 (..., K) from `quantize_linear_input`, rotated as `prequantized_rotation` says.
            scales: Its float32 scales (..., 1).
            input_dtype: The dtype that the input had.
            bias: Float (N,).
            residual: Float (..., N). The result is then `residual + residual_scale * linear`.
            residual_scale: The gate on the linear's result, as for `int8_linear`.

        Returns:
            The result (..., N), in the dtype that `F.linear` gives for that input. There is no gradient.
        """
        if self._prequantized_rotation() is None:
            raise ValueError(f"codes: {self} takes no prequantized input. Ask prequantized_rotation first.")
        return self.layout_cls.linear_prequantized(
            codes, scales, self._qdata, self._params, input_dtype, bias, residual, residual_scale, out=out
        )

    def optimize_for_gemv(self, storage: Tensor) -> QuantizedTensor:
        """Lets the layout rearrange this weight for small M.

        Args:
            storage: The uint8 buffer that it lies in.

        Returns:
            The weight to use from now on: for the built-in layouts, this one.
        """
        return self.layout_cls.optimize_for_gemv(self, storage)

    def optimize_for_gemm(self, storage: Tensor) -> QuantizedTensor:
        """Lets the layout rearrange this weight for large M.

        Args:
            storage: The uint8 buffer that it lies in.

        Returns:
            The weight to use from now on: for the built-in layouts, this one.
        """
        return self.layout_cls.optimize_for_gemm(self, storage)

    def _copy_with(self, qdata: Tensor | None = None, params: Any = None, clone_params: bool = True) -> QuantizedTensor:
        if params is None:
            params = self._params.clone() if clone_params else self._params
        return type(self)(self._qdata if qdata is None else qdata, self._layout_cls, params)

    def _alias(self) -> QuantizedTensor:
        """Shares the Params object too, so that a write through `p.data` changes all of `p`."""
        alias = self._copy_with(clone_params=False)
        if self._is_rearranged_view:
            alias._is_rearranged_view = True
        return alias

    def _rearranged_view(self, qdata: Tensor, rearrange: Rearrangement) -> QuantizedTensor:
        view = type(self)(qdata, self._layout_cls, rearranged(self._params, rearrange))
        view._is_rearranged_view = True
        return view

    @property
    def params(self) -> Any:
        """The layout's `Params`."""
        return self._params

    @property
    def layout_cls(self) -> type[QuantizedLayout]:
        """The class that is now registered under this tensor's layout name."""
        return get_layout_class(self._layout_cls)

    @property
    def storage_shape(self) -> tuple[int, ...]:
        """The shape of the codes."""
        return tuple(self._qdata.shape)

    @property
    def storage_dtype(self) -> torch.dtype:
        """The dtype of the codes."""
        return self._qdata.dtype

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape of the stored values, padding included."""
        logical = getattr(self.layout_cls, "get_logical_shape_from_storage", tuple)
        return tuple(logical(self.storage_shape))

    @property
    def is_padded(self) -> bool:
        """Whether `padded_shape` differs from `shape`."""
        return tuple(self._params.orig_shape) != self.padded_shape

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of the codes, without the scales."""
        return self._qdata.nbytes

    def data_ptr(self) -> int:
        """The address of the codes, for pinning."""
        refuse_readers_of_addresses()
        return self._qdata.data_ptr()

    def is_pinned(self) -> bool:  # type: ignore[override]
        """Whether the codes are in pinned memory."""
        return self._qdata.is_pinned()

    def storage(self) -> Any:
        """The storage of the codes."""
        refuse_readers_of_addresses()
        return self._qdata.storage()

    @property
    def data(self) -> Tensor:
        """An alias without a gradient. Only a QuantizedTensor can be assigned to it."""
        return tensor_data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: Tensor) -> None:
        """Torch alone would take over the shape, dtype and device, and keep the old codes."""
        if not isinstance(other, QuantizedTensor):
            raise TypeError("data: must be a QuantizedTensor. To store plain values, replace the tensor itself.")
        tensor_data.__set__(self, other)
        for name in (*_PARTS, "_is_rearranged_view"):
            setattr(self, name, getattr(other, name))

    def _use_count(self) -> int:
        """`Module.to` and group offload swap a subclass's content, which torch refuses while a graph has saved it.

        The graph then keeps the old content, as it keeps the `t()` of a plain weight. Only a gradient could go astray.
        """
        return use_count(self) if self.requires_grad else 1

    def __repr__(self) -> str:  # type: ignore[override]
        shapes = f"shape={tuple(self.shape)}, storage_shape={self.storage_shape}"
        return f"QuantizedTensor({shapes}, layout={self._layout_cls}, dtype={self.dtype})"

    def is_shared(self) -> bool:
        """Whether the codes and all scales are in shared memory."""
        return all(part.is_shared() for part in parts_of(self).values())

    def share_memory_(self) -> QuantizedTensor:
        """Moves the codes and scales to shared memory, and returns this tensor."""
        for part in parts_of(self).values():
            part.share_memory_()
        return self

    def _client_attributes(self) -> dict[str, Any]:
        """Among them `_is_param`, which makes a subclass an nn.Parameter. Torch keeps its own caches in capsules."""
        own = (*_PARTS, "_is_rearranged_view")
        return {name: value for name, value in vars(self).items() if name not in own and "_capsule" not in name}

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedTensor:
        # Cloning, unlike a deep copy of the parts, leaves behind the rest of a buffer that they lie in.
        twin = memo[id(self)] = self._copy_with(copy_of(self._qdata))
        vars(twin).update(copy.deepcopy(self._client_attributes(), memo))
        twin.requires_grad_(self.requires_grad)
        if self.is_leaf and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        params = self._params
        if type(params) is getattr(self.layout_cls, "Params", None):
            # As plain values, so that `weights_only` loading needs to trust no class.
            values = field_values(params)
            tensors = {name: _for_pickle(value) for name, value in values.items() if isinstance(value, Tensor)}
            params = {name: value for name, value in values.items() if name not in tensors}, tensors
        state = _for_pickle(self._qdata), self._layout_cls, params, self.requires_grad, self._client_attributes()
        return rebuild_quantized_tensor, state if type(self) is QuantizedTensor else (*state, type(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_PARAM_PREFIX):
            return getattr(self._params, name.removeprefix(_PARAM_PREFIX))
        # Raises again, so that an AttributeError from inside a property keeps its message.
        return object.__getattribute__(self, name)

    def __tensor_flatten__(self) -> tuple[list[str], dict[str, Any]]:
        values = field_values(self._params)
        if any(isinstance(extent, torch.SymInt) for extent in values["orig_shape"]):
            # A compiled graph reuses this context for every size that it serves.
            values["orig_shape"] = None
        tensor_fields = {name: _PARAM_PREFIX + name for name, value in values.items() if isinstance(value, Tensor)}
        return ["_qdata", *tensor_fields.values()], {
            "layout_cls": self._layout_cls,
            "params_class": type(self._params),
            "tensor_fields": tensor_fields,
            "non_tensor_fields": {name: value for name, value in values.items() if name not in tensor_fields},
        }

    def _stable_hash_for_caching(self) -> str:
        """Part of the key of torch's on-disk graphs, whose content depends on the layout's code as well."""
        names, context = self.__tensor_flatten__()
        parts = [getattr(self, name) for name in names]
        facts = [(part.shape, part.stride(), part.dtype, part.device, part.requires_grad) for part in (self, *parts)]
        return hashlib.sha256(repr((__version__, self.layout_cls, context, facts)).encode()).hexdigest()

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: Mapping[str, Tensor], ctx: Mapping[str, Any], outer_size: Any, outer_stride: Any
    ) -> QuantizedTensor:
        tensors = {name: inner_tensors[attribute] for name, attribute in ctx["tensor_fields"].items()}
        values = dict(ctx["non_tensor_fields"])
        if values["orig_shape"] is None:
            values["orig_shape"] = tuple(outer_size)
        params = ctx["params_class"](**values, **tensors)
        return QuantizedTensor(inner_tensors["_qdata"], ctx["layout_cls"], params)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.is_view and torch.is_inference_mode_enabled():
            return serve_views_in_any_mode(_dispatch, func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


def parts_of(tensor: QuantizedTensor) -> dict[str, Tensor]:
    """The codes and all other tensors, by the names that `__tensor_unflatten__` takes."""
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _plain_values(tensor: Tensor) -> Tensor:
    require_tensor("tensor", tensor)
    values = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor
    return values.detach() if values.requires_grad else values


def require_stored_shape(tensor: QuantizedTensor, values: Tensor) -> None:
    """For a layout that requantizes with the calibration of `tensor`, which fits no other matrix."""
    if getattr(tensor._params, "transposed", False):
        raise ValueError(f"a transposed {tensor._layout_cls} tensor cannot be requantized. Requantize its t().")
    if values.shape != tensor.shape or not values.is_floating_point():
        raise ValueError(f"tensor: must be float {tuple(tensor.shape)}, not {values.dtype} {tuple(values.shape)}")


def dequantize_to(tensor: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """The values, dequantized straight to `dtype`."""
    params, float_dtype = tensor._params, dtype if dtype in FLOATS else torch.float32
    if params.orig_dtype != float_dtype:
        params = dataclasses.replace(params, orig_dtype=float_dtype)
    values = tensor.layout_cls.dequantize(tensor._qdata, params)
    if getattr(params, "transposed", False):
        values = values.t()
    if values.shape != tuple(params.orig_shape):
        values = values[tuple(map(slice, params.orig_shape))]
    return values if values.dtype == dtype else values.to(dtype)


def dequantize_args(args: Any) -> Any:
    """Dequantizes every QuantizedTensor in nested tuples, lists and dicts.

    Args:
        args: Any value.

    Returns:
        The same structure, with plain tensors.
    """
    if isinstance(args, QuantizedTensor):
        return args.dequantize()
    if isinstance(args, dict):
        dequantized = copy.copy(args)
        dequantized.update({key: dequantize_args(value) for key, value in args.items()})
        return dequantized
    if isinstance(args, list | tuple):
        items = [dequantize_args(item) for item in args]
        return type(args)(*items) if hasattr(args, "_fields") else type(args)(items)
    return args


def run_dequantized(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    refuse_writes(func, args, kwargs, QuantizedTensor)
    if args and isinstance(first := args[0], QuantizedTensor):
        if func.overloadpacket in _SHAPE_ONLY:
            args = (first._qdata.new_empty((), dtype=first.dtype).expand(first.shape), *args[1:])
        elif returns_views(func):
            return view_of_dequantized(func, args, kwargs)
        elif func is UNSAFE_VIEW:
            args = (first.dequantize().contiguous(), *args[1:])
    return func(*dequantize_args(args), **dequantize_args(kwargs))


def _first_quantized(values: Sequence[Any]) -> QuantizedTensor | None:
    for value in values:
        if type(value) is Tensor:  # the quickest test, and the usual answer
            continue
        if isinstance(value, QuantizedTensor):
            return value
        if isinstance(value, list | tuple) and (found := _first_quantized(value)) is not None:
            return found
    return None


def _dispatch(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if common := COMMON_OPS.get(func):
        return common(*args, **kwargs)
    first = _first_quantized(args)
    if first is not None and (handler := find_layout_op(func, first._layout_cls)):
        return handler(args[0], args, kwargs)
    # Inference mode delivers these whole. Taking them apart as torch does elsewhere gives the same result in any mode.
    if is_composite(func):
        refuse_writes(func, args, kwargs, QuantizedTensor)
        return func.decompose(*args, **kwargs)
    return run_dequantized(func, args, kwargs)


def _for_pickle(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
    """Torch would save the whole buffer that a tensor lies in, and plain pickle cannot load 8-bit floats."""
    if tensor.untyped_storage().nbytes() > tensor.nbytes:
        tensor = copy_of(tensor)
    return tensor.view(torch.uint8) if is_8_bit_float(tensor) else tensor, tensor.dtype


def _from_pickle(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def rebuild_quantized_tensor(
    qdata: tuple[Tensor, torch.dtype],
    layout: str,
    params: Any,
    requires_grad: bool,
    attributes: Mapping[str, Any],
    cls: type[QuantizedTensor] = QuantizedTensor,
) -> QuantizedTensor:
    """Saved files name this function and its module, so both must stay."""
    if not issubclass(cls, QuantizedTensor):
        raise TypeError(f"cls: must be a QuantizedTensor class, not {cls!r}")
    if isinstance(params, tuple):
        values, tensors = params
        params_class = get_layout_class(layout).Params  # type: ignore[attr-defined]
        params = params_class(**values, **{name: _from_pickle(*saved) for name, saved in tensors.items()})
    tensor = cls(_from_pickle(*qdata), layout, params)
    vars(tensor).update(attributes)
    tensor.requires_grad_(requires_grad)
    return tensor


torch.serialization.add_safe_globals([rebuild_quantized_tensor])
