"""LoRAs beside the linear layers of a module, so that quantized weights are not rounded a second time."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from comfy_kitchen.adapters import carrying
from comfy_kitchen.adapters.carrying import Factors
from comfy_kitchen.models import stored
from comfy_kitchen.models.lora_file import read_lora
from comfy_kitchen.models.modules import require_module
from comfy_kitchen.models.reader import PathLike

Targets = Mapping[str, str | tuple[str, int]]

_PREFIXES = (
    *("", "base_model.model.", "diffusion_model.", "model.diffusion_model.", "transformer.", "unet."),
    *("lora_unet_", "lora_unet__", "lora_transformer_", "lycoris_"),
)
# A fused layer, and the projections whose rows it has in this order. Those of k and v are of one size.
_FUSED: dict[str, tuple[str | None, str, str]] = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "qkv": ("to_q", "to_k", "to_v"),
    "to_kv": (None, "to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": (None, "add_k_proj", "add_v_proj"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
}


def _finite(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name}: must be finite, not {value}")
    return float(value)


class Lora:
    """A LoRA on a module, as `load_lora` returns it.

    Args:
        pairs: The factors, by their layer's name in the file.
        placed: Each layer that carries some, by its name in the module, and those factors.
        skipped: What was not applied, and why.
    """

    def __init__(
        self,
        pairs: Mapping[str, Factors],
        placed: Mapping[str, tuple[nn.Module, list[Factors]]],
        skipped: Mapping[str, str],
    ) -> None:
        self._pairs, self._placed, self._skipped = pairs, placed, skipped
        # Layers are copied and pickled with their owners, so this object is not one itself.
        self._owner, self._strength = object(), 0.0

    def _attach(self, strength: float) -> None:
        for layer, owned in self._placed.values():
            carrying.carry(layer, self._owner, [factors._replace(scale=factors.scale * strength) for factors in owned])
        self._strength = strength

    @property
    def strength(self) -> float:
        """Multiplies the LoRA. Assigning to it holds from the next call on."""
        return self._strength

    @strength.setter
    def strength(self, strength: float) -> None:
        if not all(self._owner in carrying.owners_of(layer) for layer, _ in self._placed.values()):
            raise RuntimeError("strength: this LoRA has been removed")
        self._attach(_finite("strength", strength))

    @property
    def layers(self) -> list[str]:
        """The names of the layers that carry it."""
        return list(self._placed)

    @property
    def skipped(self) -> dict[str, str]:
        """Each layer or key of the file that was not applied, and why."""
        return dict(self._skipped)

    def parameters(self) -> list[nn.Parameter]:
        """Gives the factors for an optimizer.

        Returns:
            Those of a trainable LoRA. The module does not list them.
        """
        return [x for factors in self._pairs.values() for x in factors[:2] if isinstance(x, nn.Parameter)]

    def state_dict(self) -> dict[str, Tensor]:
        """Gives the factors as they are now, without the strength.

        Returns:
            `lora_up.weight`, `lora_down.weight` and `alpha` after each layer's name in the file.
        """
        return {
            f"{stem}.{name}": tensor.detach().contiguous()
            for stem, (up, down, scale, *_) in self._pairs.items()
            for name, tensor in (
                ("lora_up.weight", up),
                ("lora_down.weight", down),
                ("alpha", torch.tensor(scale * len(down))),
            )
        }

    def remove(self) -> None:
        """Takes it off the module. Other LoRAs stay."""
        for layer, _ in self._placed.values():
            carrying.drop(layer, self._owner)

    def __repr__(self) -> str:
        return f"Lora(layers={len(self._placed)}, strength={self._strength}, skipped={len(self._skipped)})"


class _Layers:
    """Finds the layers that a name in a file stands for."""

    def __init__(self, module: nn.Module, prefix: str | None, targets: Targets) -> None:
        self.by_name = {stored.plain_key(name): layer for name, layer in module.named_modules(remove_duplicate=False)}
        self._prefixes, self._targets = _PREFIXES if prefix is None else (prefix,), targets
        # Each name, also as kohya writes it, with its layers and its place among a fused layer's projections.
        self._known: dict[str, list[tuple[str, str, int | None]]] = defaultdict(list)
        for name in self.by_name:
            parent, _, last = name.rpartition(".")
            parts = [(stored.key_in(parent, part), index) for index, part in enumerate(_FUSED.get(last, ())) if part]
            # Older diffusers files leave out the index.
            short = [(parent, None)] * name.endswith("to_out.0")
            for alias, index in [(name, None), *parts, *short]:
                if not isinstance(self.by_name[name], nn.ModuleList):
                    for spelling in {alias, alias.replace(".", "_")}:
                        self._known[spelling].append((alias, name, index))
        for stem, target in targets.items():
            name, row = target if isinstance(target, tuple) and len(target) == 2 else (target, 0)
            if not (isinstance(name, str) and name in self.by_name and isinstance(row, int)):
                raise ValueError(
                    f"targets: {stem!r} must map to a layer's name or to (name, first row), not {target!r}"
                )

    def _places(self, stem: str, factors: Factors) -> list[tuple[str, int | None]] | str:
        """Layers, each with the first row if the factors are for a part of it."""
        if (target := self._targets.get(stem)) is not None:
            return [(target, None) if isinstance(target, str) else target]
        spellings = (stem, stem.replace(".processor.", "."))
        names = (x.removeprefix(prefix) for x in spellings for prefix in self._prefixes if x.startswith(prefix))
        found = next(filter(None, map(self._known.get, names)), None)
        if found is None:
            return "it matches no layer"
        if len({alias for alias, *_ in found}) > 1:
            return f"it could mean {' or '.join(name for _, name, _ in found)}"

        def first_row(name: str, index: int | None) -> int | None:
            rows = len(factors.up) if factors.up.ndim else 0
            return getattr(self.by_name[name], "out_features", 0) - (3 - index) * rows if index else index

        # diffusers keeps the single projections beside the fused one, and runs either.
        return [(name, first_row(name, index)) for _, name, index in found]

    def place(self, stem: str, factors: Factors) -> list[tuple[str, int]] | str:
        """The layers and their first rows, or the reason why there are none."""
        if isinstance(places := self._places(stem, factors), str):
            return places
        for name, row in places:
            layer, parent = self.by_name[name], self.by_name.get(stored.layer_of(name))
            if not carrying.is_linear(layer):
                return f"{name} is a {type(layer).__name__}, not a linear layer"
            if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
                return f"{type(parent).__name__} uses the weight of {name} without calling it"
            if reason := carrying.misfit(layer, factors._replace(row=row or 0), row is not None):
                return reason
            if factors.down.shape[1] != layer.in_features:
                return f"it takes {factors.down.shape[1]} inputs, and {name} takes {layer.in_features}"
        if not all(x.float().isfinite().all() for x in factors[:2]):
            return "its factors are not finite"
        return [(name, row or 0) for name, row in places]


def _summary(skipped: Mapping[str, str]) -> str:
    shown = [f"{key}: {reason}" for key, reason in list(skipped.items())[:3]]
    return "; ".join(shown) + (f"; and {len(skipped) - 3} more" if len(skipped) > 3 else "") or "it is empty"


@torch.inference_mode(False)
def load_lora(
    module: nn.Module,
    source: PathLike | Mapping[str, Tensor],
    strength: float = 1.0,
    *,
    alpha: float | None = None,
    prefix: str | None = None,
    targets: Targets | None = None,
    trainable: bool = False,
    strict: bool = True,
) -> Lora:
    """Lets a module's linear layers carry a LoRA beside their weights, in addition to those that they have.

    Args:
        module: The model, with float or quantized weights. Those stay as they are.
        source: A safetensors file, a folder with one, or a state dict of kohya, ComfyUI, diffusers or peft.
        strength: Multiplies the LoRA.
        alpha: For layers without an `alpha` key, whose scale is then alpha / rank. By default that of the file's
            settings, or else the rank.
        prefix: What the file has before the module's own names, such as "lora_te1_". By default the usual ones of a
            diffusion model.
        targets: For a layer's name in the file, its name in the module, or (name, first row) for a slice of it.
        trainable: Whether the factors are float32 parameters.
        strict: Whether it is an error if part of the file cannot be applied. Otherwise `Lora.skipped` lists it.

    Returns:
        The `Lora`, which changes the strength and removes it. After a refusal, the module is as it was.
    """
    require_module(module)
    strength, alpha = _finite("strength", strength), None if alpha is None else _finite("alpha", alpha)
    if not (prefix is None or isinstance(prefix, str)):
        raise TypeError(f"prefix: must be a str, not {type(prefix).__name__}")
    if not (targets is None or isinstance(targets, Mapping)):
        raise TypeError(f"targets: must be a dict, not {type(targets).__name__}")
    layers, (found, skipped) = _Layers(module, prefix, targets or {}), read_lora(source, alpha)
    pairs: dict[str, Factors] = {}
    # By identity, since a shared layer has several names.
    names = {layer: name for name, layer in reversed(layers.by_name.items())}
    placed: dict[str, tuple[nn.Module, list[Factors]]] = {}
    for stem, factors in found.items():
        if isinstance(places := layers.place(stem, factors), str):
            skipped[stem] = places
            continue
        up, down = (nn.Parameter(x.to(torch.float32, copy=True)) if trainable else x.clone() for x in factors[:2])
        pairs[stem] = factors = Factors(up, down, factors.scale)
        for name, row in places:
            layer = layers.by_name[name]
            placed.setdefault(names[layer], (layer, []))[1].append(factors._replace(row=row))
    if not pairs:
        raise ValueError(f"source: none of it is a LoRA for this module ({_summary(skipped)})")
    if strict and skipped:
        raise ValueError(f"source: part of it cannot be applied ({_summary(skipped)}). strict=False applies the rest.")
    lora = Lora(pairs, placed, skipped)
    try:
        lora._attach(strength)
    except BaseException:
        lora.remove()
        raise
    return lora


def remove_loras(module: nn.Module) -> None:
    """Takes all LoRAs of `load_lora` off a module, or off a copy of one.

    Args:
        module: The model, or a part of it.
    """
    require_module(module)
    for layer in module.modules():
        for owner in carrying.owners_of(layer):
            carrying.drop(layer, owner)
