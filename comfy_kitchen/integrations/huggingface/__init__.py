"""Adapters for the parts of accelerate, diffusers and peft that give a tensor class no say.

Each is installed when its library is imported, and changes nothing for plain tensors.
"""

from comfy_kitchen.integrations.huggingface import accelerate, group_offload, peft
from comfy_kitchen.runtime.after_import import after_import

after_import(
    {"accelerate": accelerate.adapt, "diffusers.hooks.group_offloading": group_offload.adapt, "peft": peft.adapt}
)
