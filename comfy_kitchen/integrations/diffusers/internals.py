"""All that is used of diffusers without being public. tests/integrations/diffusers/test_internals.py holds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from torch.distributed import ProcessGroup


def add_quantizer(name: str, config: type[Any], quantizer: type[Any]) -> None:
    AUTO_QUANTIZATION_CONFIG_MAPPING[name], AUTO_QUANTIZER_MAPPING[name] = config, quantizer


def add_attention_backend(name: str, function: Callable[..., Any]) -> None:
    """The dispatcher takes only members of an enum, so that gets one more."""
    names: Any = AttentionBackendName
    if name.upper() not in names.__members__:
        member = str.__new__(names, name)
        member._name_, member._value_ = name.upper(), name
        setattr(names, member.name, member)
        names._member_names_.append(member.name)
        names._member_map_[member.name] = names._value2member_map_[name] = member
    attention_dispatch._AttentionBackendRegistry.register(names(name), supports_context_parallel=True)(function)


def context_parallel_attention(forward: Callable[..., Any], parallel: Any, *arguments: Any) -> Any:
    """Ring or Ulysses attention, without a gradient.

    `arguments` are query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa and return_lse. `forward` gets
    the same for each piece of the work.
    """

    def forward_op(context: Any, *piece: Any, **unused: Any) -> Any:
        return forward(*piece)

    return attention_dispatch._templated_context_parallel_attention(
        *arguments, forward_op=forward_op, backward_op=None, _parallel_config=parallel
    )


def token_group(parallel: Any) -> ProcessGroup:
    """The ranks that share a sequence, in the order of their tokens."""
    group: ProcessGroup = parallel.context_parallel_config._flattened_mesh.get_group()
    return group
