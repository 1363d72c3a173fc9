"""From a float checkpoint to a quantized one, with one layer in memory at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from comfy_kitchen.models import stored
from comfy_kitchen.models.choice import MIN_SIZE, Choice, Patterns
from comfy_kitchen.models.header import DTYPES, CheckpointError
from comfy_kitchen.models.layers import LayerReport, quantize_layer
from comfy_kitchen.models.reader import Checkpoint, PathLike
from comfy_kitchen.models.writer import Writer, header_room, writing
from comfy_kitchen.runtime import devices

# How ComfyUI, GPTQ, AWQ, bitsandbytes and compressed-tensors mark their layers.
_QUANTIZED_KEYS = {
    stored.CONFIG,
    "scaled_fp8",
    "scale_weight",
    "weight_scale",
    "weight_scale_inv",
    "qweight",
    "quant_map",
    "SCB",
}


def _refuse_quantized(source: Checkpoint) -> None:
    marks = [key for key in source.entries if key.rpartition(".")[2] in _QUANTIZED_KEYS]
    matrices = {key: entry for key, entry in source.entries.items() if stored.is_weight(key) and len(entry.shape) == 2}
    narrow = [key for key, entry in matrices.items() if entry.dtype.startswith(("F8", "I8", "U8"))]
    if 2 * len(narrow) > len(matrices):
        marks += narrow
    if marks or stored.OLD_CONFIGS in source.metadata:
        mark = marks[0] if marks else stored.OLD_CONFIGS
        raise CheckpointError(f"{source.path} is already quantized, as {mark!r} shows. Start from the float model.")


def _require_some(source: Checkpoint, reasons: list[str | None]) -> None:
    if None not in reasons:
        counts = "; ".join(f"{count} are skipped: {reason}" for reason, count in Counter(reasons).most_common(3))
        raise CheckpointError(f"{source.path} has no layer to quantize. {counts or 'No tensor is named weight'}.")


def _add_quantized(writer: Writer, key: str, weight: torch.Tensor, choice: Choice, device: torch.device) -> LayerReport:
    quantized, report = quantize_layer(stored.layer_of(key), weight, choice, device)
    if quantized is not None:
        for name, part in stored.to_stored(key, quantized).items():
            writer.add(name, part)
    return report


def quantize_checkpoint(
    source: PathLike,
    target: PathLike,
    format: str,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    max_error: float | None = None,
    min_size: int = MIN_SIZE,
    device: torch.device | str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[LayerReport]:
    """Writes `source`, a safetensors file or shards, to one file with its linear weights in `format`.

    All other tensors and the metadata are copied. `progress` gets the bytes that are done, and those of the whole.
    `device` is the GPU by default, if there is one. docs/models.md describes the other options.
    """
    checkpoint, path = Checkpoint(source), Path(target).expanduser()
    entries = checkpoint.entries
    device = devices.usable(device) or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layers = {key: stored.layer_of(key) for key in entries if stored.is_weight(key)}
    choice = Choice(layers.values(), format, include, exclude, max_error, min_size)
    _refuse_quantized(checkpoint)
    if path.exists() and any(map(path.samefile, [checkpoint.path, *checkpoint.files])):
        raise CheckpointError(f"{path} is the input itself. Quantizing cannot be undone, so name another file.")
    reasons = {
        key: choice.objection(layer, entries[key].shape, DTYPES.get(entries[key].dtype))
        for key, layer in layers.items()
    }
    _require_some(checkpoint, list(reasons.values()))

    chosen = {key for key, reason in reasons.items() if reason is None}
    room = sum(
        stored.layer_room(key) if key in chosen else header_room(key, entry.shape, entry.dtype)
        for key, entry in entries.items()
    )
    # One for all layers: a new one for each would leave holes in the heap, which the system never gets back.
    buffer = torch.empty(max(entries[key].size for key in chosen), dtype=torch.uint8, device="cpu")
    reports, done, whole = {}, 0, sum(entry.size for entry in entries.values())
    with writing(path, room, checkpoint.metadata, overwrite) as writer:
        for key, entry in entries.items():
            if key in chosen:
                reports[key] = _add_quantized(writer, key, checkpoint.tensor(key, buffer), choice, device)
            elif key in layers:
                reports[key] = LayerReport(layers[key], entry.shape, entry.size, entry.size, skipped=reasons[key])
            if key not in chosen or reports[key].skipped:
                writer.add_bytes(key, entry.dtype, entry.shape, entry.size, checkpoint.chunks(key))
            done += entry.size
            if progress:
                progress(done, whole)
    return list(reports.values())
