"""What integrations/diffusers/internals.py assumes of diffusers, so that a new version fails here first."""

import copy
import dataclasses
import inspect
import pickle

import pytest

pytest.importorskip("diffusers.models")

from diffusers import ContextParallelConfig
from diffusers.models import attention_dispatch as dispatch
from diffusers.quantizers import DiffusersAutoQuantizer

from comfy_kitchen.integrations.diffusers import KitchenConfig, attention, quantizer, register

ARGUMENTS = ["query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "return_lse"]


def names(function):
    return list(inspect.signature(function).parameters)


def test_a_saved_config_finds_its_quantizer():
    found = DiffusersAutoQuantizer.from_config(KitchenConfig("nvfp4", exclude=["to_q"]).to_dict())
    assert type(found) is quantizer.KitchenQuantizer
    assert found.quantization_config == KitchenConfig("nvfp4", exclude=["to_q"]) != KitchenConfig("nvfp4")
    assert '"format": "nvfp4"' in repr(found.quantization_config)


def test_the_backends_name_is_a_member_like_the_others():
    register(), register()
    member = dispatch.AttentionBackendName("comfy_kitchen")
    assert list(dispatch.AttentionBackendName).count(member) == 1
    assert pickle.loads(pickle.dumps(member)) is copy.deepcopy(member) is member
    assert dispatch._AttentionBackendRegistry._is_context_parallel_available(member)


def test_context_parallel_attention_takes_what_it_gets():
    assert names(dispatch._templated_context_parallel_attention) == [
        *ARGUMENTS,
        *("forward_op", "backward_op", "_parallel_config"),
    ]
    assert names(dispatch._native_attention_forward_op)[1:10] == ARGUMENTS
    assert names(dispatch._native_attention) == names(attention.attention)
    assert "_flattened_mesh" in {field.name for field in dataclasses.fields(ContextParallelConfig)}


def test_importing_the_package_does_not_import_diffusers(python):
    done = python("-c", "import sys, comfy_kitchen.integrations.diffusers; assert 'diffusers' not in sys.modules")
    assert done.returncode == 0, done.stderr
