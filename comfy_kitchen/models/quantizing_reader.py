"""From a checkpoint to the tensors of a quantized one in memory, with one float layer at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_kitchen.models import stored
from comfy_kitchen.models.choice import MIN_SIZE, Choice, Patterns
from comfy_kitchen.models.convert import Progress, require_some
from comfy_kitchen.models.dequantized import Dequantized
from comfy_kitchen.models.formats import outline
from comfy_kitchen.models.layers import quantize_layer
from comfy_kitchen.models.reader import Checkpoint, PathLike
from comfy_kitchen.tensor import QuantizedTensor

# Of a layer, in float32: the weight, and what quantizing and measuring it take.
_WORKING_COPIES = 4


class QuantizingReader:
    """Reads what `path` has under `prefix`. Quantized layers that are not chosen come out dequantized."""

    def __init__(self, path: PathLike, prefix: str, format: str, *, exclude: Patterns, fp8_inputs: bool) -> None:
        self._source = source = Dequantized(Checkpoint(path), prefix)
        self._prefix, self._fp8_inputs, self.metadata = prefix, fp8_inputs, source.metadata
        self._likes = {key: source.placeholder(key) for key in sorted(source.entries)}
        weights = {key: like for key, like in self._likes.items() if stored.is_weight(key)}
        for key, like in weights.items():
            if like.ndim > 1 and not like.is_floating_point():
                raise source.refuse(f"{key!r} is {like.dtype}")
        shapes = {self._layer(key): tuple(like.shape) for key, like in weights.items()}
        self._choice = Choice(shapes, format, None, exclude, None, MIN_SIZE)
        self._reasons = {
            key: self._choice.reason_to_keep(self._layer(key), like.dtype) for key, like in weights.items()
        }
        require_some(source.path, self._reasons.values())
        chosen = [key for key, reason in self._reasons.items() if reason is None]
        self._buffer_bytes = max(map(source.room_bytes, chosen))
        self.working_bytes = _WORKING_COPIES * 4 * max(weights[key].numel() for key in chosen)

    def _layer(self, key: str) -> str:
        return stored.layer_of(self._prefix + key)

    def read(self, device: torch.device, progress: Progress) -> tuple[dict[str, Tensor], list[str | None]]:
        """Works on `device`. Returns the tensors of a file on the CPU, and why each matrix is in float, or None."""
        tensors, reasons, rooms = {}, {}, {}
        done, total = 0, sum(like.nbytes for like in self._likes.values())
        # All that stays is allocated first. Among the temporaries, it would pin holes that nearly double the heap.
        for key, like in self._likes.items():
            if key not in self._reasons or self._reasons[key]:
                tensors[self._prefix + key] = self._source.copy(key)
            elif self._source.has_format(key, self._choice.target.format):
                tensors |= self._source.recoded(key, self._prefix + key, self._fp8_inputs)
            else:
                rooms[key] = self._room(key)
                continue
            if key in self._reasons:
                reasons[key] = self._reasons[key]
            progress(done := done + like.nbytes, total)
        buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device="cpu")
        for key, room in rooms.items():
            reasons[key] = self._quantize_into(room, key, buffer, device)
            tensors |= {self._prefix + key: self._source.copy(key)} if reasons[key] else room
            progress(done := done + self._likes[key].nbytes, total)
        require_some(self._source.path, reasons.values())
        return tensors, [reason for key, reason in reasons.items() if self._likes[key].ndim == 2]

    def _stored(self, key: str, weight: QuantizedTensor) -> dict[str, Tensor]:
        full_precision = self._choice.target.format.clips_inputs and not self._fp8_inputs
        return stored.to_stored(self._prefix + key, weight, full_precision=full_precision)

    def _room(self, key: str) -> dict[str, Tensor]:
        like = self._likes[key]
        parts = self._stored(key, outline(tuple(like.shape), like.dtype, self._choice.target))
        return {name: torch.empty(part.shape, dtype=part.dtype, device="cpu") for name, part in parts.items()}

    def _quantize_into(self, room: dict[str, Tensor], key: str, buffer: Tensor, device: torch.device) -> str | None:
        """Returns the reason, if the layer has to stay in float after all."""
        values = self._source.tensor(key, buffer, device)
        quantized, report = quantize_layer(self._layer(key), values, self._choice, device)
        if quantized is not None:
            for name, part in self._stored(key, quantized).items():
                room[name].copy_(part)
        return report.skipped
