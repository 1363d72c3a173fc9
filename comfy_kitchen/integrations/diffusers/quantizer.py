"""The hooks that diffusers calls while it loads and saves a model with a `KitchenConfig`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

from comfy_kitchen.integrations.diffusers.shards import Shards
from comfy_kitchen.models import stored
from comfy_kitchen.models.convert import work_device
from comfy_kitchen.models.formats import outline
from comfy_kitchen.models.header import PRIVATE_PREFIX, CheckpointError
from comfy_kitchen.models.layers import quantize_layer
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.tensor import QuantizedTensor

# Beside a weight, these say that its values alone are wrong.
_SCALES = {stored.CONFIG, stored.PRE_QUANT_SCALE, "scaled_fp8", "scale_weight", "weight_scale"}


def _refuse_scales(keys: Iterable[str]) -> None:
    if key := next((key for key in keys if key.rpartition(".")[2] in _SCALES), None):
        raise CheckpointError(
            f"The checkpoint is already quantized, and not by save_pretrained, as {key!r} shows. "
            "Load it with load_model, or start from the float model."
        )


def _set_weight(layer: nn.Module, weight: Tensor) -> None:
    layer.weight = nn.Parameter(weight, requires_grad=not isinstance(weight, QuantizedTensor))


class KitchenQuantizer(DiffusersQuantizer):
    """Layers stay `nn.Linear`, and get a QuantizedTensor for a weight.

    diffusers casts each float tensor of a shard, and would round scales. So it sees only a placeholder of each weight
    that is or becomes quantized, and the values are read here.
    """

    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._config = quantization_config
        # None under `from_single_file`, which has read and renamed the tensors itself.
        self._shards: Shards | None = None
        self._layers: dict[str, nn.Module] = {}  # by the key of their weight
        self._uses_disk = False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._uses_disk = isinstance(device_map, dict) and "disk" in device_map.values()

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        if torch_dtype not in (None, *FLOATS):
            raise ValueError(f"dtype: a quantized model computes in float32, float16 or bfloat16, not {torch_dtype}")
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._shards = Shards(checkpoint_files)
        _refuse_scales(self._shards.keys if self.pre_quantized else loaded_keys)
        return sorted(self._shards.keys)

    def _is_stored(self) -> bool:
        return self.pre_quantized and self._shards is not None

    def _process_model_before_weight_loading(self, model: Any, keep_in_fp32_modules: Any = (), **kwargs: Any) -> None:
        """Each weight becomes a quantized one without values, so that `device_map="auto"` counts its true size."""
        weights = {key: like for key, like in model.named_parameters(remove_duplicate=False) if stored.is_weight(key)}
        if self._shards and self._is_stored():
            keys = self._shards.quantized & weights.keys()
            outlines = {key: self._shards.quantized_weight(key, weights[key]).to("meta") for key in sorted(keys)}
        else:
            outlines = self._choose(model, weights, keep_in_fp32_modules)
        for key, weight in outlines.items():
            self._layers[key] = model.get_submodule(stored.layer_of(key))
            _set_weight(self._layers[key], weight.to("meta", copy=True))

    def _choose(self, model: nn.Module, weights: dict[str, Tensor], in_float32: Collection[str]) -> dict[str, Tensor]:
        self._choice = self._config.choice({stored.layer_of(key): tuple(like.shape) for key, like in weights.items()})
        owners = Counter(map(id, weights.values()))

        def reason_to_keep(key: str) -> str | None:
            layer = stored.layer_of(key)
            if not isinstance(model.get_submodule(layer), nn.Linear) or owners[id(weights[key])] > 1:
                return "not an nn.Linear with a weight of its own"
            if any(part in in_float32 for part in layer.split(".")):
                return "the model keeps it in float32"
            reason: str | None = self._choice.reason_to_keep(layer, weights[key].dtype)
            return reason

        reasons = {key: reason_to_keep(key) for key in weights}
        if None not in reasons.values():
            counts = "; ".join(f"{count} are skipped: {why}" for why, count in Counter(reasons.values()).most_common(3))
            raise ValueError(f"quantization_config: leaves {type(model).__name__} no layer to quantize. {counts}.")
        targets = {key: self._choice.targets_of(stored.layer_of(key))[0] for key in weights if reasons[key] is None}
        return {key: outline(tuple(weights[key].shape), weights[key].dtype, target) for key, target in targets.items()}

    def get_cuda_warm_up_factor(self) -> int:
        """diffusers reserves the floats' size over this, which must not exceed four bits for each float32."""
        return 8

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if self._shards is None:
            _refuse_scales(state_dict)
            return state_dict
        tensors = {key.removeprefix(PRIVATE_PREFIX): value for key, value in state_dict.items()}
        for key in tensors.keys() & self._layers.keys():
            layer: Any = self._layers[key]
            if self._uses_disk:
                # diffusers then writes tensors to files without asking, so they must be final.
                tensors[key] = self._read(self._shards, key, torch.device("cpu")).to(layer.weight.dtype)
                _set_weight(layer, tensors[key].to("meta"))
            else:
                # diffusers compares a float weight's shape with the model's.
                shape = (layer.weight if self._is_stored() else tensors[key]).shape
                tensors[key] = torch.empty(shape, dtype=torch.float32, device="meta")
        return {key: value for key, value in tensors.items() if key in self._shards.keys}

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, state_dict: dict[str, Any], **kwargs: Any
    ) -> bool:
        return param_name in self._layers and param_value.shape == model.get_parameter(param_name).shape

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        device = torch.device(device)
        if self._shards is None:
            weight = self._quantized(key, state_dict[key], device)
        else:
            weight = value if self._uses_disk else self._read(self._shards, key, device)
        dtype = value.dtype if value.dtype in FLOATS else kwargs.get("dtype") or torch.get_default_dtype()
        _set_weight(self._layers[key], weight.to(device, dtype))

    def _read(self, shards: Shards, key: str, device: torch.device) -> Tensor:
        if self._is_stored():
            # A copy, so that the model does not keep a mapping of the file for each of its tensors.
            return shards.quantized_weight(key, self._layers[key].get_parameter(stored.WEIGHT)).clone()
        return self._quantized(key, shards.tensor(key), device)

    def _quantized(self, key: str, weight: Tensor, device: torch.device) -> Tensor:
        """From the file's own values, as in the converter. A layer that would lose too much stays in float."""
        if type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point():
            raise CheckpointError(f"The checkpoint has {key!r} as {weight.dtype} codes. Start from the float model.")
        weight = weight if weight.dtype in FLOATS else weight.float()
        work = work_device(None) if device.type == "cpu" else device
        quantized, _ = quantize_layer(stored.layer_of(key), weight, self._choice, work)
        return weight if quantized is None else quantized

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        is_float = not any(isinstance(weight, QuantizedTensor) for weight in model.parameters())
        if is_float and self._config.max_error is not None and not self._is_stored():
            raise ValueError(f"max_error: every layer would lose more than {100 * self._config.max_error:g}%")
        self._shards, self._layers = None, {}
        return model

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Under the prefix that keeps ComfyUI from loading diffusers' names, which it does without their scales."""
        tensors: dict[str, Tensor] = {}
        for key, value in state_dict.items():
            if isinstance(value, QuantizedTensor):
                found = stored.format_of(value)
                tensors |= stored.to_stored(key, value, full_precision=bool(found and found.clips_inputs))
            else:
                tensors[key] = value
        # safetensors refuses tensors that share memory, as the codebooks of layers may.
        parts = {key: part if key in state_dict else part.clone() for key, part in tensors.items()}
        return {PRIVATE_PREFIX + key: part for key, part in parts.items()}, {}

    def _dequantize(self, model: Any) -> Any:
        for layer in model.modules():
            if isinstance(weight := getattr(layer, stored.WEIGHT, None), QuantizedTensor):
                _set_weight(layer, weight.dequantize().contiguous())
        return model
