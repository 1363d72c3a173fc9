"""Facts about each GPU, found on first use."""

import functools

from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.variants import remedy


@functools.cache
def native_obstacle(index: int) -> str | None:
    """Why the loaded variant cannot run on a GPU. The driver is asked, so a wrong guess cannot reach a launch."""
    if selection.module is None or selection.chosen is None:
        return selection.why_not_loaded()
    try:
        selection.module.probe(index)
    except RuntimeError as error:
        architectures = ", ".join(selection.chosen.architectures)
        obstacle = f"{selection.chosen.package}, built for {architectures}, cannot run on GPU {index} ({error})"
        old_driver = "driver version is insufficient" in str(error)
        cure = "Update the GPU driver." if old_driver else remedy(selection.torch_build)
        warn(f"{obstacle}, so ops run there as plain PyTorch. {cure}")
        return obstacle
    return None
