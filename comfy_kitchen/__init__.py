"""Fused and quantized kernels for diffusion models: an independent implementation of the comfy-kitchen API."""

from comfy_kitchen import adapters as adapters
from comfy_kitchen import allocation as allocation
from comfy_kitchen import backends as backends
from comfy_kitchen import checks as checks
from comfy_kitchen import constraints as constraints
from comfy_kitchen import exceptions as exceptions
from comfy_kitchen import flash_attention as flash_attention
from comfy_kitchen import float_utils as float_utils
from comfy_kitchen import gated_delta as gated_delta
from comfy_kitchen import int8_decode as int8_decode
from comfy_kitchen import sage_attention as sage_attention
from comfy_kitchen import scaled_mm_v2 as scaled_mm_v2
from comfy_kitchen import tensor as tensor
from comfy_kitchen._version import __version__ as __version__
from comfy_kitchen.allocation import set_allocation_context as set_allocation_context
from comfy_kitchen.exceptions import BackendError as BackendError
from comfy_kitchen.exceptions import BackendNotFoundError as BackendNotFoundError
from comfy_kitchen.exceptions import BackendNotImplementedError as BackendNotImplementedError
from comfy_kitchen.exceptions import NoCapableBackendError as NoCapableBackendError
from comfy_kitchen.float_utils import from_blocked as from_blocked
from comfy_kitchen.float_utils import swap_nibbles as swap_nibbles
from comfy_kitchen.float_utils import to_blocked as to_blocked
from comfy_kitchen.fusion import AccelerationReport as AccelerationReport
from comfy_kitchen.fusion import BlockReport as BlockReport
from comfy_kitchen.fusion import accelerate as accelerate
from comfy_kitchen.fusion import acceleration_report as acceleration_report
from comfy_kitchen.fusion import restore as restore
from comfy_kitchen.integrations import huggingface as _huggingface  # noqa: F401 (enters its adapters)
from comfy_kitchen.models import CheckpointError as CheckpointError
from comfy_kitchen.models import LayerReport as LayerReport
from comfy_kitchen.models import Lora as Lora
from comfy_kitchen.models import load_lora as load_lora
from comfy_kitchen.models import load_model as load_model
from comfy_kitchen.models import quantize_checkpoint as quantize_checkpoint
from comfy_kitchen.models import quantize_model as quantize_model
from comfy_kitchen.models import remove_loras as remove_loras
from comfy_kitchen.models import save_model as save_model
from comfy_kitchen.ops import *  # noqa: F403
from comfy_kitchen.registry import registry as registry
from comfy_kitchen.runtime.backend import get_op as get_op
from comfy_kitchen.runtime.control import disable_backend as disable_backend
from comfy_kitchen.runtime.control import enable_backend as enable_backend
from comfy_kitchen.runtime.control import list_backends as list_backends
from comfy_kitchen.runtime.control import set_backend_priority as set_backend_priority
from comfy_kitchen.runtime.control import use_backend as use_backend
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE as DTYPE_TO_CODE
from comfy_kitchen.runtime.explain import Explanation as Explanation
from comfy_kitchen.runtime.explain import explain as explain
from comfy_kitchen.tensor.shards import prepare_for_fsdp as prepare_for_fsdp

gated_delta_slot_max = gated_delta.SLOT_MAX
gated_delta_ctl_ints = gated_delta.CTL_INTS

# Every function and class above, so that a new op needs no line here.
globals()["__all__"] = sorted(name for name, value in globals().items() if callable(value) and name[0] != "_")
