"""From a checkpoint to a quantized one, with one layer in memory at a time."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from comfy_kitchen.models import comfyui, stored
from comfy_kitchen.models.blocks import Shapes
from comfy_kitchen.models.budget import Option, allot, parse_size, size_text
from comfy_kitchen.models.choice import MIN_SIZE, Choice, LayerFormats, Patterns
from comfy_kitchen.models.dequantized import Dequantized
from comfy_kitchen.models.formats import outline
from comfy_kitchen.models.gguf_file import open_checkpoint
from comfy_kitchen.models.header import DTYPES, PRIVATE_PREFIX, CheckpointError
from comfy_kitchen.models.layers import LayerReport, quantize_layer, typical_error
from comfy_kitchen.models.reader import PathLike
from comfy_kitchen.models.renaming import needs_renaming, with_comfyui_names
from comfy_kitchen.models.writer import Writer, checked_target, header_bytes, header_room, writing
from comfy_kitchen.runtime import devices
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.registration import RegisteredFormat

Progress = Callable[[int, int], None]

_HAS_ROOM = "the size to fit has room for it"
_HOW_TO_INCLUDE = " Layers that are left out by default can be named with --include (`include` in Python)."


def require_some(path: Path, reasons: Collection[str | None], advice: str = "") -> None:
    """`reasons` has, for each layer, why it is skipped."""
    if None not in reasons:
        counts = "; ".join(f"{count} are skipped: {why}" for why, count in Counter(reasons).most_common(3))
        raise CheckpointError(f"{path} has no layer to quantize. {counts or 'No tensor is named weight'}.{advice}")


def _key_prefix(source: Dequantized, is_one_file: bool) -> str:
    """A folder or shards are for `load_model`, since ComfyUI opens neither."""
    kind = comfyui.kind_without_scales({key: entry.shape for key, entry in source.entries.items()})
    if kind and (is_one_file or not kind.is_refused_if_unknown):
        advice = "Start from ComfyUI's own file of this model." if kind.is_renamed else "Use it in ComfyUI as it is."
        if kind.is_renamed and needs_renaming(source.entries):
            advice = "Pass --for-comfyui (`for_comfyui` in Python) to rename them."
        other_way = "name the folder that holds it" if kind.is_refused_if_unknown else "call quantize_model"
        raise CheckpointError(
            f"{source.path} is {kind.description}. ComfyUI loads those without their scales, which gives noise. "
            f"{advice} To use it quantized in Python, {other_way}."
        )
    return PRIVATE_PREFIX if kind else ""


def _size(parts: Mapping[str, Tensor]) -> int:
    return sum(part.nbytes for part in parts.values())


def _weight_size(key: str, parts: Mapping[str, Tensor]) -> int:
    """The codes and their scales, without the layer's other tensors."""
    return sum(part.nbytes for name, part in parts.items() if name.startswith(key))


class Conversion:
    """What `quantize_checkpoint` will do, decided from the source's header and, for a size to fit, from its errors."""

    def __init__(
        self,
        source: PathLike,
        make_choice: Callable[[Shapes], Choice],
        fp8_inputs: bool,
        fit: int | float | str | None = None,
        for_comfyui: bool = False,
    ) -> None:
        self._fit, self._fp8_inputs = None if fit is None else parse_size(fit), fp8_inputs
        file = open_checkpoint(source)
        self.bytes_before = sum(entry.size for entry in file.entries.values())
        self.source = with_comfyui_names(Dequantized(file)) if for_comfyui else Dequantized(file)
        self._entries = entries = self.source.entries
        layers = {key: stored.layer_of(key) for key in entries if stored.is_weight(key)}
        self._choice = make_choice({layer: entries[key].shape for key, layer in layers.items()})
        self.key_prefix = _key_prefix(self.source, self.source.files == [Path(os.path.expanduser(source))])
        self._reasons = {
            key: self._choice.reason_to_keep(layer, DTYPES.get(entries[key].dtype)) for key, layer in layers.items()
        }
        require_some(self.source.path, self._reasons.values(), _HOW_TO_INCLUDE)
        self._targets = {key: self._choice.targets_of(layers[key]) for key in layers if not self._reasons[key]}
        # An FP8 text encoder beside the model would double in float.
        prefix = comfyui.model_prefix(layers.values())
        self._staying = {
            key: self.source.unchanged(key, self.key_prefix + key, is_outline=True)
            for key in entries
            if key not in self._targets and self.source.can_stay(key) and comfyui.is_companion(key, prefix)
        }
        self._room = sum(map(self._header_room, entries))
        # All but the chosen layers.
        self._fixed = header_bytes(self._room, self.source.metadata) + sum(
            _size(self._staying[key]) if key in self._staying else entry.size
            for key, entry in entries.items()
            if key not in self._targets
        )
        self._inputs = [self.source.path, *self.source.files]
        self._options = {key: self._options_of(key) for key in self._targets}
        if self._fit is not None:
            self._require_fit(self._fit, self._options, "")

    def _header_room(self, key: str) -> int:
        name, entry = self.key_prefix + key, self._entries[key]
        if key in self._staying:
            return sum(header_room(part_key, part.shape) for part_key, part in self._staying[key].items())
        if key not in self._targets:
            return header_room(name, entry.shape, entry.dtype)
        input_scale = header_room(f"{name}.{stored.INPUT_SCALE}", entry.shape) if key in self.source.origins else 0
        return input_scale + max(stored.layer_room(name, target.layout) for target in self._targets[key])

    def _outline(self, key: str, target: RegisteredFormat) -> dict[str, Tensor]:
        if self.source.has_format(key, target.format):
            return self.source.recoded(key, self.key_prefix + key, self._fp8_inputs, is_outline=True)
        return self._stored(key, outline(self._entries[key].shape, self.source.placeholder(key).dtype, target), target)

    def _options_of(self, key: str) -> list[Option]:
        """Their errors are not known yet. Float is one where there is a size to fit, and no pattern gives a format."""
        options = [Option(target, _size(self._outline(key, target))) for target in self._targets[key]]
        is_free = self._fit is not None and not self._choice.rule_for(stored.layer_of(key))
        return [*options, Option(None, self._entries[key].size)] if is_free else options

    def _require_fit(self, fit: int, options: Mapping[str, list[Option]], cause: str) -> None:
        least = self._fixed + sum(min(option.size for option in found) for found in options.values())
        if least > fit:
            names = sorted({target.format.short_name for found in self._targets.values() for target in found})
            raise ValueError(
                f"fit: {self.source.path} cannot fit into {fit:,} bytes{cause}. With {', '.join(names)} it takes at "
                f"least {size_text(least)}, of which {size_text(self._fixed)} are not among the chosen layers."
            )
        largest = [found[-1] for found in self._options.values()]
        whole = self._fixed + sum(option.size for option in largest)
        if whole <= fit and not self.source.origins and not any(option.target for option in largest):
            raise ValueError(f"fit: {self.source.path} fits as it is, with {size_text(self.bytes_before)}")

    def _plan(self, rate: Callable[[str], list[Option]]) -> dict[str, Option]:
        """`rate` gives a layer's options with their errors."""
        if self._fit is None:
            return {key: option for key, (option,) in self._options.items()}
        options = {key: rate(key) for key in self._options}
        self._require_fit(self._fit, options, " without the layers that have NaN or would lose too much")
        return allot(options, self._fit - self._fixed)

    def _is_exact(self, key: str, option: Option) -> bool:
        return option.target is None or self.source.has_format(key, option.target.format)

    def _estimated(self, key: str) -> list[Option]:
        return [
            option._replace(error=typical_error(option.target.format.name))
            if option.target and not self._is_exact(key, option)
            else option
            for option in self._options[key]
        ]

    def _measured(self, key: str, buffer: Tensor, device: torch.device) -> list[Option]:
        weight, options = self.source.tensor(key, buffer, device), []
        for option in self._options[key]:
            if self._is_exact(key, option):
                options.append(option)
                continue
            report = quantize_layer(stored.layer_of(key), weight, self._choice, device, option.target)[1]
            if report.skipped:
                self._reasons[key] = report.skipped
            else:
                options.append(option._replace(error=report.error or 0.0))
        if any(option.target for option in options):
            self._reasons[key] = None
        return options or [Option(None, self._entries[key].size)]

    def preview(self, target: PathLike) -> tuple[list[LayerReport], int]:
        """The reports without their errors, and the size of the file. A size is fitted with typical errors."""
        checked_target(target, True, self._inputs)
        plan, reports = self._plan(self._estimated), []
        for key in self._reasons:
            chosen = plan[key].target if key in plan else None
            reports.append(self._report(key, chosen, self._outline(key, chosen)) if chosen else self._kept(key))
        return reports, self._fixed + sum(option.size for option in plan.values())

    def write(
        self, target: PathLike, device: torch.device, overwrite: bool, progress: Progress | None
    ) -> list[LayerReport]:
        # One for all layers: a new one for each would leave holes in the heap, which the system never gets back.
        buffer = torch.empty(max(map(self.source.room_bytes, self._targets)), dtype=torch.uint8, device="cpu")
        passes = [*self._entries, *(self._targets if self._fit else ())]
        reports, done, whole = {}, 0, sum(map(self._size_before, passes))

        def advance(key: str) -> None:
            nonlocal done
            done += self._size_before(key)
            if progress:
                progress(done, whole)

        def measure(key: str) -> list[Option]:
            options = self._measured(key, buffer, device)
            advance(key)
            return options

        with writing(target, self._room, self.source.metadata, overwrite, self._inputs) as writer:
            plan = self._plan(measure)
            for key in self._entries:
                if key in plan and (chosen := plan[key].target):
                    reports[key] = self._add_quantized(writer, key, chosen, buffer, device)
                elif key in self._reasons:
                    reports[key] = self._kept(key)
                if key not in reports or reports[key].skipped:
                    self._add_kept(writer, key)
                advance(key)
            if not (self._fit and self.source.origins):
                require_some(self.source.path, [report.skipped for report in reports.values()], _HOW_TO_INCLUDE)
            # A layer that moves from a full GPU to the CPU may just miss `max_error` there.
            if self._fit and writer.size() > self._fit:
                raise ValueError(f"fit: the file came to {writer.size():,} bytes, and was not written")
        return list(reports.values())

    def _size_before(self, key: str) -> int:
        return (self.source.origins.get(key) or self._entries[key]).size

    def _report(self, key: str, target: RegisteredFormat | None, parts: Mapping[str, Tensor] | None) -> LayerReport:
        entry, origin = self._entries[key], self.source.origins.get(key)
        after = _weight_size(self.key_prefix + key, parts) if parts else entry.size
        formats = {"format": target.format.name if target else None, "source_format": origin.format if origin else None}
        return LayerReport(stored.layer_of(key), entry.shape, self._size_before(key), after, None, None, **formats)

    def _kept(self, key: str) -> LayerReport:
        report = self._report(key, None, self._staying.get(key))
        return dataclasses.replace(report, skipped=self._reasons[key] or _HAS_ROOM)

    def _stored(self, key: str, weight: QuantizedTensor, target: RegisteredFormat) -> dict[str, Tensor]:
        full_precision = target.format.clips_inputs and not self._fp8_inputs
        return stored.to_stored(self.key_prefix + key, weight, full_precision=full_precision)

    def _add_kept(self, writer: Writer, key: str) -> None:
        name, entry = self.key_prefix + key, self._entries[key]
        if key in self._staying:
            for part_key, part in self.source.unchanged(key, name).items():
                writer.add(part_key, part)
        else:
            writer.add_bytes(name, entry.dtype, entry.shape, entry.size, self.source.chunks(key))

    def _add_quantized(
        self, writer: Writer, key: str, target: RegisteredFormat, buffer: Tensor, device: torch.device
    ) -> LayerReport:
        error: float | None = 0.0
        if self.source.has_format(key, target.format):
            parts = self.source.recoded(key, self.key_prefix + key, self._fp8_inputs)
        else:
            weight = self.source.tensor(key, buffer, device)
            quantized, report = quantize_layer(stored.layer_of(key), weight, self._choice, device, target)
            if quantized is None:
                return dataclasses.replace(self._kept(key), error=report.error, skipped=report.skipped)
            parts, error = self._stored(key, quantized, target), report.error
        for name, part in parts.items():
            writer.add(name, part)
        return dataclasses.replace(self._report(key, target, parts), error=error)


def quantize_checkpoint(
    source: PathLike,
    target: PathLike,
    format: str | Sequence[str] | None = None,
    *,
    fit: int | float | str | None = None,
    layer_formats: LayerFormats = None,
    include: Patterns = None,
    exclude: Patterns = None,
    max_error: float | None = None,
    min_size: int = MIN_SIZE,
    device: torch.device | str | None = None,
    overwrite: bool = False,
    fp8_inputs: bool = False,
    for_comfyui: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> list[LayerReport]:
    """Writes a checkpoint with the linear weights of its blocks quantized. Other tensors and the metadata are copied.

    Args:
        source: A safetensors file, an index of shards, a folder with one of those, or a GGUF file.
            Layers that are quantized there are decoded first.
        target: The one safetensors file to write.
        format: A format of a registered layout, such as "int8", by either of its names. With `fit`, those to choose
            among: by default int8, fp8, nvfp4 and w4a4, which ComfyUI loads.
        fit: The largest size of the file, in bytes or as text such as "12GB". Each layer's error is measured in each
            format, and the bytes go where they remove the most of it.
        layer_formats: Other formats for the chosen layers that match a pattern, as in {"mlp": "nvfp4"}. The last wins.
        include: Patterns such as "blocks.*.mlp". Only these layers are quantized, in blocks or not.
        exclude: Patterns of layers that stay as they are. This outranks `include`.
        max_error: A layer stays as it is if its weight would lose more than this share of its norm.
        min_size: A layer stays as it is if N or K is less.
        device: Where to work. By default the GPU, if there is one.
        overwrite: Whether `target` may be replaced.
        fp8_inputs: Lets ComfyUI cast the inputs of FP8 layers to FP8 unscaled: faster, but wrong for large ones.
        for_comfyui: Gives diffusers' Flux, Wan, Qwen-Image or Z-Image the names and fused projections of ComfyUI.
            Patterns then match those names.
        dry_run: Reads only the header, writes nothing and measures no errors.
        progress: Is called after each tensor with the bytes that are done, and those of the whole. `fit`
            reads the chosen layers twice.

    Returns:
        A report for each tensor named `weight`.
    """
    choice = partial(
        Choice,
        format=format,
        include=include,
        exclude=exclude,
        max_error=max_error,
        min_size=min_size,
        layer_formats=layer_formats,
        is_mixed=fit is not None,
    )
    device, conversion = work_device(device), Conversion(source, choice, fp8_inputs, fit, for_comfyui)
    return conversion.preview(target)[0] if dry_run else conversion.write(target, device, overwrite, progress)


def work_device(device: torch.device | str | None) -> torch.device:
    return devices.usable(device) or torch.device("cuda" if torch.cuda.is_available() else "cpu")
