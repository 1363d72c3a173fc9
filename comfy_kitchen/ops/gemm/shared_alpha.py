"""Guards the one buffer to which torch's scaled matmul copies the tensor scales of every call in the process.

Torch allocates it on the GPU of the first such call, and does not order the streams that write to it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch
from torch import Tensor


class SharedAlpha:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._device: torch.device | None = None
        self._last_use: torch.cuda.Event | None = None

    def run(self, device: torch.device, matmul: Callable[[], Tensor]) -> Tensor | None:
        """Queues `matmul` behind the buffer's last use. None, with nothing done, if it lies on another GPU."""
        with self._lock:
            if device.type != "cuda":
                return matmul()
            self._device = self._device or device
            if device != self._device:
                return None
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():  # a graph cannot wait for work outside it
                    return matmul()
                stream = torch.cuda.current_stream()
                if self._last_use is not None:
                    stream.wait_event(self._last_use)
                result = matmul()
                self._last_use = stream.record_event(self._last_use)
                return result
