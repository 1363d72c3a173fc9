"""The interface of a layout, and the tables of layouts and of their torch ops."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from comfy_kitchen.tensor.declaration import Format, StoredField

if TYPE_CHECKING:
    from comfy_kitchen.tensor.quantized import QuantizedTensor

Handler = Callable[..., Any]
AnyHandler = TypeVar("AnyHandler", bound=Handler)

LAYOUTS: dict[str, type[QuantizedLayout]] = {}
# Clients edit this table directly, so nothing may cache what it holds.
_LAYOUT_DISPATCH_TABLE: dict[Any, dict[type, Handler]] = {}


@functools.cache
def get_cuda_capability() -> tuple[int, int] | None:
    """The compute capability of the GPU that is current at the first call.

    Returns:
        (major, minor), or None without a GPU.
    """
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


class QuantizedLayout(ABC):
    """All that there is to know about a quantized format. It is never instantiated.

    A subclass has a nested frozen dataclass `Params`, derived from `LayoutParams`, which holds all but the codes. It
    writes `quantize` and `dequantize`, and declares as much of the rest as it wants to take part in.

    Attributes:
        MIN_SM_VERSION: The compute capability from which its matmul is fast.
        FORMATS: Its names in files. The class that sets this is the one that quantizes whole models.
        STORED_FIELDS: The tensors of `Params` that a checkpoint holds beside the codes, in order.
        STORED_OPTIONS: The plain fields of `Params` that a checkpoint holds as JSON, in order.
        UNSTORED_FIELDS: The fields that a loaded weight has at their defaults.
        ROW_AXES: For each tensor of `Params`, the axis that follows the weight's rows, or None if all rows share it.
            Setting this says that row i of the codes is row i of the weight, which lets rows be sliced and sharded.
        SWIZZLED_SCALES: Whether the tensors that follow the rows are in the order of `to_blocked`.
        KEEPS_FLOAT_INPUT: Whether its matmul leaves a float input unquantized. If not, a layer that its file flags as
            full precision dequantizes the weight instead.
    """

    MIN_SM_VERSION: ClassVar[tuple[int, int] | None] = None
    FORMATS: ClassVar[tuple[Format, ...]] = ()
    STORED_FIELDS: ClassVar[tuple[StoredField, ...]] = (StoredField("scale"),)
    STORED_OPTIONS: ClassVar[tuple[str, ...]] = ()
    UNSTORED_FIELDS: ClassVar[tuple[str, ...]] = ()
    ROW_AXES: ClassVar[Mapping[str, int | None] | None] = None
    SWIZZLED_SCALES: ClassVar[bool] = False
    KEEPS_FLOAT_INPUT: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """Quantizes values. A dry run of the converter passes them on the meta device.

        Args:
            tensor: Float values, (N, K) for a weight.
            **kwargs: The layout's options. Those of other layouts are ignored.

        Returns:
            The codes and the `Params`.
        """

    @classmethod
    @abstractmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        """Gives the values as they are stored. `load_model` checks a file by calling this on the meta device.

        Args:
            qdata: The codes.
            params: Their `Params`.

        Returns:
            Values in `params.orig_dtype`, still padded and not transposed.
        """

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor | None, ...]:
        """Takes a quantized tensor apart.

        Args:
            qtensor: A tensor in this layout.

        Returns:
            The codes, then the other tensors that the layout's ops take: by default its `STORED_FIELDS`.
        """
        params = qtensor._params
        return qtensor._qdata, *[getattr(params, field.name) for field in cls.STORED_FIELDS]

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        """Names the tensors that a checkpoint stores.

        Args:
            qdata: The codes.
            params: Their `Params`.

        Returns:
            Each tensor, not copied, by the suffix of its key. The codes have the suffix "".
        """
        fields = {f"_{field.key}": getattr(params, field.name) for field in cls.STORED_FIELDS}
        return {"": qdata} | {suffix: tensor for suffix, tensor in fields.items() if tensor is not None}

    @classmethod
    def stored_options(cls, params: Any) -> dict[str, Any]:
        """Gives what a checkpoint's JSON says of a weight besides its format.

        Args:
            params: The weight's `Params`.

        Returns:
            The values of `STORED_OPTIONS`, by name.
        """
        return {name: getattr(params, name) for name in cls.STORED_OPTIONS}

    @classmethod
    def format_of(cls, qdata: Tensor, params: Any) -> Format | None:
        """Finds the name under which a weight is saved.

        Args:
            qdata: The weight's codes.
            params: Its `Params`.

        Returns:
            Of the `FORMATS` that allow these codes, the first whose options `params` repeats best; or None.
        """

        def differences(format: Format) -> int:
            shared = (name for name in format.options if name in cls.STORED_OPTIONS)
            return sum(getattr(params, name) != format.options[name] for name in shared)

        allowed = (format for format in cls.FORMATS if format.codes_dtype in (None, qdata.dtype))
        return min(allowed, key=differences, default=None)

    @classmethod
    def linear_float_input(cls, x: Tensor, qdata: Tensor, params: Any, bias: Tensor | None) -> Tensor | None:
        """The layout's own kernel for `F.linear`, `mm` and `addmm`. It may quantize the input itself.

        A layout that writes this has a field `transposed: bool = False` in its `Params`.

        Args:
            x: float32, float16 or bfloat16 (..., K).
            qdata: The codes of an (N, K) weight.
            params: Its `Params`.
            bias: Float (N,).

        Returns:
            The result (..., N), or None to have the weight dequantized.
        """
        return None

    @classmethod
    def linear_quantized_input(
        cls, x: QuantizedTensor, qdata: Tensor, params: Any, bias: Tensor | None
    ) -> Tensor | None:
        """In place of `linear_float_input`, for a kernel that needs both operands in the layout.

        Args:
            x: The input (..., K), in this layout.
            qdata: The codes of an (N, K) weight.
            params: Its `Params`.
            bias: Float (N,).

        Returns:
            The result (..., N), or None to have both dequantized.
        """
        return None

    @classmethod
    def prequantized_rotation(cls, qdata: Tensor, params: Any) -> int | None:
        """Says which result of `quantize_linear_input` a weight takes in `linear_prequantized`. It reads no values.

        Args:
            qdata: The codes of an untransposed (N, K) weight.
            params: Its `Params`.

        Returns:
            The `convrot_groupsize` of the input, 1 for no rotation, or None if it takes no INT8 input.
        """
        return None

    @classmethod
    def linear_prequantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        qdata: Tensor,
        params: Any,
        input_dtype: torch.dtype,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
        *,
        out: Tensor | None = None,
        low_rank_input: Tensor | None = None,
        low_rank_up: Tensor | None = None,
    ) -> Tensor:
        """`F.linear` on an input that is INT8 already.

        Args:
            codes: int8 (..., K) from `quantize_linear_input`, rotated as `prequantized_rotation` says.
            scales: Its float32 scales (..., 1).
            qdata: The weight's codes.
            params: Its `Params`.
            input_dtype: The dtype that the input had.
            bias: Float (N,).
            residual: Float (..., N). The result is then `residual + residual_scale * linear`.
            residual_scale: The gate on the linear's result, as for `int8_linear`.
            low_rank_input: (..., rank). An override may lack this and the next, and is then never given them.
            low_rank_up: (N, rank). `low_rank_input @ low_rank_up.T` is added with the bias.

        Returns:
            The result (..., N), in the dtype that `F.linear` gives for that input. There is no gradient.
        """
        raise NotImplementedError(f"{cls.__name__} takes no prequantized input")

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        """Gives the options with which `quantize` makes a tensor's format again.

        Args:
            qtensor: A tensor in this layout.

        Returns:
            Keywords for `quantize`.
        """
        return {}

    @classmethod
    def _weight_only_scales(cls, params: Any) -> tuple[Tensor | None, Tensor | None] | None:
        """The scales that `weight_only_linear` takes beside the codes, if it can read this weight."""
        return None

    @classmethod
    def _check_requantizable(cls, qtensor: QuantizedTensor) -> None:
        """Raises NotImplementedError if no other values can take this tensor's place."""
        return

    @classmethod
    def _requantize(cls, qtensor: QuantizedTensor, values: Tensor, options: dict[str, Any]) -> tuple[Tensor, Any]:
        return cls.quantize(values, **{**cls.requantize_kwargs(qtensor), **options})

    @classmethod
    def linear_input_act(
        cls,
        weight: QuantizedTensor,
        x: Tensor,
        bias: Tensor | None = None,
        input_act: str | None = None,
        input_act_weight: Tensor | None = None,
        input_act_eps: float = 0.0,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
    ) -> Any:
        """A linear with an activation before it and a gated residual after it.

        Args:
            weight: An (N, K) weight in this layout.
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
        return NotImplemented

    @classmethod
    def optimize_for_gemv(cls, weight: QuantizedTensor, storage: Tensor) -> QuantizedTensor:
        """Lets a layout rearrange a weight for small M. No built-in one does.

        Args:
            weight: A weight in this layout.
            storage: The uint8 buffer that it lies in.

        Returns:
            The weight to use from now on.
        """
        return weight

    @classmethod
    def optimize_for_gemm(cls, weight: QuantizedTensor, storage: Tensor) -> QuantizedTensor:
        """Lets a layout rearrange a weight for large M. No built-in one does.

        Args:
            weight: A weight in this layout.
            storage: The uint8 buffer that it lies in.

        Returns:
            The weight to use from now on.
        """
        return weight

    @classmethod
    def supports_fast_matmul(cls) -> bool:
        """Asks whether the GPU has the instructions for this layout's matmul.

        Returns:
            Whether `get_cuda_capability()` reaches `MIN_SM_VERSION`.
        """
        if cls.MIN_SM_VERSION is None:
            return True
        capability = get_cuda_capability()
        return capability is not None and capability >= cls.MIN_SM_VERSION

    @classmethod
    def get_requirements(cls) -> dict[str, Any]:
        """Describes what the layout needs, and what the GPU has.

        Returns:
            `layout`, `min_sm_version`, `current_sm_version` and `fast_matmul_supported`.
        """
        return {
            "layout": cls.__name__,
            "min_sm_version": cls.MIN_SM_VERSION,
            "current_sm_version": get_cuda_capability(),
            "fast_matmul_supported": cls.supports_fast_matmul(),
        }


def get_layout_class(name: str) -> type[QuantizedLayout]:
    """Looks a layout up, or raises KeyError.

    Args:
        name: A name that was given to `register_layout_class`.

    Returns:
        The class that was last registered under it.
    """
    if name not in LAYOUTS:
        raise KeyError(f"no layout is registered as {name!r}; there are {', '.join(LAYOUTS)}")
    return LAYOUTS[name]


def layout_name(layout: str | type[QuantizedLayout]) -> str:
    """A class stands for the name that it is registered under, or for that of a subclass which has replaced it."""
    if isinstance(layout, str):
        return layout
    if not isinstance(layout, type):
        raise TypeError(f"layout_cls: must be a layout's name or class, not {layout!r}")
    if layout.__name__ in LAYOUTS and issubclass(LAYOUTS[layout.__name__], layout):
        return layout.__name__
    for name, registered in LAYOUTS.items():
        if registered is layout:
            return name
    raise KeyError(f"{layout.__name__} is not registered; call register_layout_class first")


def register_layout_op(torch_op: Any, layout_cls: type[QuantizedLayout]) -> Callable[[AnyHandler], AnyHandler]:
    """Makes a function serve a torch op on a layout and its subclasses. The last registration wins.

    Args:
        torch_op: An overload, such as `torch.ops.aten.neg.default`.
        layout_cls: The layout of the op's first quantized argument.

    Returns:
        A decorator for `handler(first_argument, args, kwargs)`.
    """

    def register(handler: AnyHandler) -> AnyHandler:
        _LAYOUT_DISPATCH_TABLE.setdefault(torch_op, {})[layout_cls] = handler
        return handler

    return register


def find_layout_op(torch_op: Any, name: str) -> Handler | None:
    if handlers := _LAYOUT_DISPATCH_TABLE.get(torch_op):
        for layout in get_layout_class(name).__mro__:
            if layout in handlers:
                return handlers[layout]
    return None
